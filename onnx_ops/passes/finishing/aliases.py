"""Keeping a size from being freed while it is still needed.

With a GPU provider, ONNX Runtime plans the memory of the device's nodes and of the host's nodes apart. A Shape runs
on the device, and may take over the buffer of an earlier one. A Squeeze of it runs on the host, and only points into
that buffer. Neither plan sees both facts, so the buffer is freed before the Squeeze's result is read.
The same holds for Size, and for the other operators that only reshape.
"""

from __future__ import annotations

import numpy as np
from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import nodes, record
from onnx_ops.graph.expression import INT64, Tensor, constant
from onnx_ops.graph.nodes import attribute, inputs, is_op, made_by, stored
from onnx_ops.passes import editing

_ALIASING = (*nodes.RESHAPING, "Identity")
_NEUTRAL_OPERANDS = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def copy_reshaped_sizes(model: ir.Model, _: bool) -> None:
    if not targets.current().is_onnx_runtime:
        return
    record.start_pass(model.graph)
    for node in nodes.all_nodes(model.graph):
        is_an_alias = is_op(node, *_ALIASING) and not node.outputs[0].is_graph_output()
        if is_an_alias and (measuring := made_by(_source_of(inputs(node)[0]), "Shape", "Size")):
            _copy_its_data(node, measuring)


def _copy_its_data(alias: ir.Node, measuring: ir.Node) -> None:
    data, result = inputs(alias)[0], alias.outputs[0]
    sizes = Tensor(INT64, (1,), value=data, holds_sizes=True)
    if made_by(data, "Shape") and result.shape is not None and result.shape.rank() == 0:
        editing.replace(result, editing.emitted(Tensor(INT64, (), "Gather", (sizes, constant(0))), alias))
        editing.prune([result])
        return
    if is_op(measuring, "Size"):
        copy = Tensor(INT64, (), "Max", (sizes,))  # Concat takes no scalar
    else:
        copy = Tensor(INT64, (1,), "Concat", (sizes,), {"axis": 0})
    alias.replace_input_with(0, editing.like(data, editing.emitted(copy, alias)))


def _source_of(value: ir.Value) -> ir.Value:
    """What stands for the value once the runtime has dropped the nodes that change nothing."""
    while (node := value.producer()) and (source := _passed_on_by(node)):
        value = source
    return value


def _passed_on_by(node: ir.Node) -> ir.Value | None:
    if is_op(node, *_NEUTRAL_OPERANDS):
        left, right = inputs(node)
        neutral = _NEUTRAL_OPERANDS[node.op_type]
        return left if _is_just(right, neutral) else right if _is_just(left, neutral) else None
    is_a_cast_to_int64 = is_op(node, "Cast") and attribute(node, "to") == INT64
    is_a_whole_slice = is_op(node, "Slice") and _is_just(node.inputs[2], np.iinfo(np.int64).max)
    return node.inputs[0] if is_a_cast_to_int64 or is_a_whole_slice or is_op(node, "Expand") else None


def _is_just(value: ir.Value | None, number: int) -> bool:
    is_single = value is not None and (value.const_value is None or value.const_value.size == 1)
    found = stored(value) if is_single else None
    return found is not None and found.size == 1 and found.item() == number
