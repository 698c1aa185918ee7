"""Rules for what torchlib makes of reducing no elements. They change the answer to PyTorch's, so only `export` asks."""

from __future__ import annotations

import math

from onnxscript import ir

from onnx_ops.graph import emit
from onnx_ops.graph.expression import BOOL, INT64, Tensor
from onnx_ops.graph.nodes import inputs, is_op, is_typed, made_by, stored
from onnx_ops.passes.analysis.inference import leaf
from onnx_ops.passes.rules.rule import decline_unless


def may_reduce_nothing(node: ir.Node) -> bool:
    if not is_op(node, "ReduceMean", "ReduceMax") or not is_typed(node.outputs[0]):
        return False
    shape, axes = inputs(node)[0].shape, stored(node.inputs[1]) if len(node.inputs) > 1 else None
    if shape is None:
        return True
    reduced = list(shape) if axes is None or not axes.size else [shape[axis] for axis in axes.ravel().tolist()]
    return not all(isinstance(dim, int) and dim for dim in reduced)


def mend_an_empty_reduction(node: ir.Node) -> Tensor:
    """The mean of nothing is NaN, where ReduceMean gives 0. `any` is false, where ReduceMax gives a number's limit."""
    like, given = leaf(node.outputs[0]), [Tensor(ir.DataType.UNDEFINED, (), value=x) for x in inputs(node)]
    settings = {name: found.value for name, found in node.attributes.items()}
    result = Tensor(like.dtype, like.shape, node.op_type, tuple(given), settings)
    if node.op_type == "ReduceMean":
        decline_unless(like.dtype.is_floating_point(), "integers have no NaN")
        return emit.where(Tensor(INT64, (), "Size", (given[0],)).equals(0), math.nan, result)
    flags = made_by(inputs(node)[0], "Cast")
    decline_unless(flags and inputs(flags)[0].dtype == BOOL and like.dtype.is_integer(), "it is no `any`")
    return emit.where(result < 0, 0, result)
