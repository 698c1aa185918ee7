"""Rules for Slice and Gather, so that a later write can be folded through their views, and a read pass earlier ones."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops.aten import checks
from onnx_ops.graph import history
from onnx_ops.graph.expression import Tensor
from onnx_ops.graph.nodes import attribute, inputs
from onnx_ops.lowering.indexing.indices import axis_plan
from onnx_ops.lowering.indexing.layers import read_past_writes
from onnx_ops.passes.analysis import patterns
from onnx_ops.passes.analysis.inference import Knowledge, dims
from onnx_ops.passes.analysis.patterns import Tensors
from onnx_ops.passes.rules.rule import Lift, aten, decline, decline_unless, resolved, values_among


def take_a_slice(node: ir.Node, knowledge: Knowledge) -> Lift:
    if (found := patterns.slice_of(node, knowledge)) is None:
        decline("it does not go forward along one known axis")
    data, (axis, span) = inputs(node)[0], found
    return Lift(
        [data, *values_among(span)], lambda tensors: aten("slice.Tensor", tensors[data], axis, *resolved(span, tensors))
    )


def select(node: ir.Node, knowledge: Knowledge) -> Lift:
    data, position = inputs(node)
    decline_unless(not dims(position), "it takes several positions")
    axis, at = attribute(node, "axis", 0), [patterns.number_if_known(position, knowledge)]
    return Lift([data, position], lambda tensors: aten("select.int", tensors[data], axis, *resolved(at, tensors)))


def read_rows_of_a_layer(node: ir.Node, _: Knowledge) -> Lift:
    data, positions = inputs(node)
    decline_unless(dims(positions) and history.load(data), "it is a plain read already")

    def lower(tensors: Tensors) -> Tensor:
        axis = checks.axis_of(attribute(node, "axis", 0), tensors[data])
        if (rows := read_past_writes(axis_plan(tensors[data], axis, tensors[positions]))) is None:
            decline("it is a plain read already")
        return rows

    return Lift([data, positions], lower)
