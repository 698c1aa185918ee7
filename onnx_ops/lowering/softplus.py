"""Softplus in other operators. ONNX Runtime's own is several times slower on the CPU, and may lack float64."""

from __future__ import annotations

from onnx_ops.graph import emit
from onnx_ops.graph.expression import Tensor, cast


def softplus(x: Tensor) -> Tensor:
    """max(x, 0) + log(1 + exp(-|x|)), which cannot overflow."""
    wide = emit.widened("arithmetic", x)
    small = emit.unary("Exp", emit.unary("Neg", emit.unary("Abs", wide)))
    rounded = small + 1.0
    lost = small - (rounded - 1.0)  # which is all of the answer where x is far below 0
    return cast(emit.unary("Relu", wide) + (emit.unary("Log", rounded) + lost), x.dtype)
