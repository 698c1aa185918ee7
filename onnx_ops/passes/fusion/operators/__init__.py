"""The operators that a program can compute, each with the rule that writes it as terms."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops.formats.families import DOUBLE, FLOAT
from onnx_ops.graph.nodes import inputs, is_a_wait, is_op, is_standard, is_typed
from onnx_ops.passes.fusion.operators import arithmetic, lookups, moves, products
from onnx_ops.passes.fusion.tracing import TYPES

RULES = arithmetic.RULES | lookups.RULES | moves.RULES | products.RULES


def obstacle(node: ir.Node) -> str | None:
    """Why no program can compute it. Without one, tracing may still find that it works across edges."""
    if not (is_standard(node) and node.op_type in RULES) or is_a_wait(node):
        return "no program has its operator"
    if not is_typed(*inputs(node), *node.outputs):
        return "a type or a rank is unknown"
    for value in (inputs(node)[0], node.outputs[0]):
        if value.dtype not in (*TYPES[FLOAT], DOUBLE):
            return f"no kernel computes on {value.dtype}"
    if len(node.outputs) > 1 and node.op_type != "Split":
        return "it has results that serve training"
    return products.obstacle(node) if node.op_type in products.RULES else None


def computed_operands(node: ir.Node) -> list[ir.Value]:
    """Of a node with no obstacle: the inputs that a program may compute too. Tables and weights must be stored."""
    if lookups.looks_up(node):
        return []
    if is_op(node, "GridSample"):
        return inputs(node)[1:]
    return inputs(node)[:1] if is_op(node, "Gemm", "Conv", "BatchNormalization") else inputs(node)


def is_dear(node: ir.Node) -> bool:
    """Whether to compute it twice costs more than to store its result."""
    return is_op(node, *products.RULES, "GridSample", "Softmax", "LayerNormalization")
