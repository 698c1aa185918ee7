"""Rules for what torchlib makes of reducing no elements. They change the answer to PyTorch's, so only `export` asks."""

from __future__ import annotations

import math

import numpy as np
from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import emit, nodes
from onnx_ops.graph.expression import BOOL, INT64, Tensor, constant
from onnx_ops.graph.nodes import inputs, is_op, is_typed, made_by, stored
from onnx_ops.passes.analysis.inference import Knowledge, leaf
from onnx_ops.passes.rules.rule import Lift, decline_unless


def has_a_negative_axis(node: ir.Node) -> bool:
    """Whether it reduces along one, and its input may be empty."""
    is_a_reduction = nodes.is_standard(node) and node.op_type.startswith("Reduce") and len(node.inputs) > 1
    if not (is_a_reduction and is_typed(node.inputs[0], node.outputs[0])):
        return False
    axes, count = stored(node.inputs[1]), leaf(inputs(node)[0]).numel
    return axes is not None and bool((axes < 0).any()) and not (isinstance(count, int) and count)


def count_axes_from_the_front(node: ir.Node, _: Knowledge) -> Lift:
    """For an empty input, ONNX Runtime 1.30 leaves a negative axis as it is."""
    x, like, axes = leaf(inputs(node)[0]), leaf(node.outputs[0]), stored(node.inputs[1])
    assert axes is not None
    return Lift.to(Tensor(like.dtype, like.shape, node.op_type, (x, constant(axes % x.rank)), nodes.settings(node)))


def may_reduce_nothing(node: ir.Node) -> bool:
    if not is_op(node, "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin") or not is_typed(node.outputs[0]):
        return False
    if node.op_type == "ReduceSum" and not targets.current().minds_gpu:
        return False
    shape, axes = inputs(node)[0].shape, stored(node.inputs[1]) if len(node.inputs) > 1 else None
    if shape is None:
        return True
    reduced = list(shape) if axes is None or not axes.size else [shape[axis] for axis in axes.ravel().tolist()]
    return not all(isinstance(dim, int) and dim for dim in reduced)


def fix_an_empty_reduction(node: ir.Node, _: Knowledge) -> Lift:
    """The mean of nothing is NaN, where ReduceMean gives 0. `any` and `all` become extremes, which have none."""
    result, data = _keeping_its_axes(node), inputs(node)[0]
    if node.op_type == "ReduceSum":
        decline_unless(result.op != "ReduceSum", "it is right already")
        return Lift.to(result)
    is_empty = Tensor(INT64, (), "Size", (Tensor(ir.DataType.UNDEFINED, (), value=data),)).equals(0)
    if node.op_type == "ReduceMean":
        decline_unless(result.dtype.is_floating_point(), "integers have no NaN")
        return Lift.to(emit.where(is_empty, math.nan, result))
    flags = made_by(data, "Cast")
    decline_unless(flags and inputs(flags)[0].dtype == BOOL and result.dtype.is_integer(), "it is no `any` or `all`")
    return Lift.to(emit.where(is_empty, int(node.op_type == "ReduceMin"), result))


def _keeping_its_axes(node: ir.Node) -> Tensor:
    """On CUDA, a reduction that drops an empty axis fails. So the axes are dropped afterwards."""
    like, given = leaf(node.outputs[0]), [Tensor(ir.DataType.UNDEFINED, (), value=x) for x in inputs(node)]
    settings = nodes.settings(node)
    axes = stored(node.inputs[1]) if len(given) > 1 else np.zeros(0)
    if settings.get("keepdims", 1) or settings.get("noop_with_empty_axes") or axes is None:
        return Tensor(like.dtype, like.shape, node.op_type, tuple(given), settings)
    kept = Tensor(like.dtype, like.shape, node.op_type, tuple(given), settings | {"keepdims": 1})
    return Tensor(like.dtype, like.shape, "Squeeze", (kept, *given[1 : 2 if axes.size else 1]))
