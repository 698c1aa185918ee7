"""A Reshape that computes a shape which is fixed after all.

ONNX Runtime 1.30 joins it with a later Reshape to a fixed shape, and then fails to load the model.
"""

from __future__ import annotations

from onnxscript import ir

from onnx_ops.graph import emit, nodes
from onnx_ops.graph.expression import is_static
from onnx_ops.graph.nodes import RESHAPING, inputs, is_op, is_typed, stored
from onnx_ops.passes.analysis.inference import Knowledge, leaf
from onnx_ops.passes.rules import rule
from onnx_ops.passes.rules.rule import Lift


def is_reshaped_again(node: ir.Node) -> bool:
    """Whether it is a Reshape to a computed shape, whose result some rule has reshaped once more."""
    return is_op(node, "Reshape") and stored(node.inputs[1]) is None and _reaches_a_new_view(node.outputs[0])


def _reaches_a_new_view(value: ir.Value) -> bool:
    views = [node for node, place in value.uses() if not place and is_op(node, "Identity", *RESHAPING)]
    return any(
        (node.op_type in RESHAPING and rule.origin(node) is not node)
        or (not nodes.is_a_wait(node) and _reaches_a_new_view(node.outputs[0]))
        for node in views
    )


def state_the_shape(node: ir.Node, _: Knowledge) -> Lift:
    data, result = inputs(node)[0], node.outputs[0]
    rule.decline_unless(is_typed(data, result) and is_static(leaf(result)), "its shape may vary")
    return Lift.to(emit.reshape(leaf(data), leaf(result).shape))
