"""A Reshape that computes a shape which is fixed after all.

ONNX Runtime 1.30 joins it with a later Reshape to a fixed shape, and then fails to load the model.
"""

from __future__ import annotations

from onnxscript import ir

from onnx_ops.graph import emit, nodes
from onnx_ops.graph.expression import Tensor, is_static
from onnx_ops.graph.nodes import RESHAPING, inputs, is_op, is_typed, made_by, stored
from onnx_ops.passes.analysis.inference import leaf
from onnx_ops.passes.rules import rule


def candidates(graph: ir.Graph) -> list[ir.Node]:
    """Those whose result a rule has reshaped again."""
    ours = (node for node in nodes.all_nodes(graph) if is_op(node, *RESHAPING) and rule.origin(node) is not node)
    earlier = (made_by(x, "Reshape") for node in ours for x in nodes.through(inputs(node)[0], "Identity", *RESHAPING))
    return [node for node in dict.fromkeys(earlier) if node and stored(node.inputs[1]) is None]


def state_the_shape(node: ir.Node) -> Tensor:
    data, result = inputs(node)[0], node.outputs[0]
    rule.decline_unless(is_typed(data, result) and is_static(leaf(result)), "its shape may vary")
    return emit.reshape(leaf(data), leaf(result).shape)
