"""Keeping a number exact beside a matrix product in float64. It changes the answer, so only `export` asks."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops.graph import emit
from onnx_ops.graph.expression import Tensor
from onnx_ops.graph.nodes import inputs, is_op, is_typed, stored
from onnx_ops.passes.analysis.inference import Knowledge, leaf
from onnx_ops.passes.rules.rule import Lift


def scales_a_product(node: ir.Node) -> bool:
    if not (is_op(node, "Mul", "Div") and is_typed(*node.outputs) and node.outputs[0].dtype == ir.DataType.DOUBLE):
        return False
    neighbours = [*(x.producer() for x in inputs(node)), *node.outputs[0].consumers()]
    has_a_number = any((array := stored(x)) is not None and array.size == 1 for x in inputs(node))
    return has_a_number and any(is_op(neighbour, "MatMul") for neighbour in neighbours)


def keep_from_the_product(node: ir.Node, _: Knowledge) -> Lift:
    """On CUDA the runtime would draw the number into the product, as a float32. It does not look past a Neg."""
    like = leaf(node.outputs[0])
    left, right = (Tensor(like.dtype, (), value=x) for x in inputs(node))
    is_left_the_number = stored(inputs(node)[0]) is not None
    operands = (left, emit.unary("Neg", right)) if is_left_the_number else (emit.unary("Neg", left), right)
    return Lift.to(emit.unary("Neg", Tensor(like.dtype, like.shape, node.op_type, operands)))
