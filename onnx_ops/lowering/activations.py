"""Activations in other operators than their own."""

from __future__ import annotations

from onnx_ops.graph import emit
from onnx_ops.graph.expression import Tensor, cast


def sigmoid(x: Tensor) -> Tensor:
    """Right to the last digits of a tiny result too. On the CPU, ONNX Runtime's is right only to within 1e-7."""
    wide = emit.widened("arithmetic", x)
    return cast(emit.unary("Reciprocal", emit.unary("Exp", emit.unary("Neg", wide)) + 1.0), x.dtype)


def softplus(x: Tensor) -> Tensor:
    """max(x, 0) + log(1 + exp(-|x|)), which cannot overflow. ONNX Runtime's is slower, and may lack float64."""
    wide = emit.widened("arithmetic", x)
    small = emit.unary("Exp", emit.unary("Neg", emit.unary("Abs", wide)))
    rounded = small + 1.0
    lost = small - (rounded - 1.0)  # which is all of the answer where x is far below 0
    return cast(emit.unary("Relu", wide) + (emit.unary("Log", rounded) + lost), x.dtype)
