"""Rules for the views that a Slice or a Gather takes, so that a later write can be folded through them."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops.graph.nodes import attribute, inputs
from onnx_ops.passes.analysis import patterns
from onnx_ops.passes.analysis.inference import Knowledge, dims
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
    decline_unless(not dims(position), "it is a plain read already")
    axis, at = attribute(node, "axis", 0), [patterns.number_if_known(position, knowledge)]
    return Lift([data, position], lambda tensors: aten("select.int", tensors[data], axis, *resolved(at, tensors)))
