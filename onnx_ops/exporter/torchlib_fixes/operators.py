"""The translations that the decompositions of this folder need, and the fixes that need a loop."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir, opset18

from onnx_ops import targets
from onnx_ops.aten import calls, checks
from onnx_ops.exporter.translate import table
from onnx_ops.graph import control, emit
from onnx_ops.graph.expression import INT64, Tensor, binary, cast
from onnx_ops.lowering.activations import softplus
from onnx_ops.lowering.indexing.read import take

op: Any = opset18  # whose annotations are for scripts, and not for traced values


def _plain_extreme(x: Any, axes: list[int], smallest: bool) -> Any:
    return (op.ReduceMin if smallest else op.ReduceMax)(x, op.Constant(value_ints=axes), keepdims=1)


def _shifted(x: Tensor, axis: int, places: Tensor, identity: float) -> Tensor:
    """The elements at `places` along the axis, and the scan's identity where a place lies before the start."""
    earlier = take(x, axis, binary("Max", places, 0))
    return emit.where(emit.aligned(places < 0, axis, x.rank), identity, earlier)


def _logcumsumexp(self: Tensor, dim: int) -> Tensor:
    """A parallel scan. torchlib subtracts the maximum of the whole axis, so that earlier terms underflow."""
    if not self.rank:
        return self
    axis = checks.axis_of(dim, self)

    def absorb(distance: Tensor, partial: Tensor) -> tuple[Tensor]:
        earlier = _shifted(partial, axis, emit.iota(self.shape[axis]) - distance, -math.inf)
        gap = emit.where(earlier.equals(partial), 0, emit.unary("Abs", earlier - partial))
        return (binary("Max", earlier, partial) + softplus(emit.unary("Neg", gap)),)

    return cast(control.doubling(self.shape[axis], (emit.widened("arithmetic", self),), absorb)[0], self.dtype)


def _cumprod(self: Tensor, dim: int, *, dtype: int | None = None) -> Tensor:
    """A parallel scan. torchlib has none."""
    usual = self.dtype if self.dtype.is_floating_point() else INT64
    x = cast(self, usual if dtype is None or dtype < 0 else ir.DataType(dtype))
    if not x.rank:
        return x
    axis = checks.axis_of(dim, x)

    def absorb(distance: Tensor, partial: Tensor) -> tuple[Tensor]:
        return (_shifted(partial, axis, emit.iota(x.shape[axis]) - distance, 1) * partial,)

    return cast(control.doubling(x.shape[axis], (emit.widened("arithmetic", x),), absorb)[0], x.dtype)


def entries(settings: targets.Settings) -> dict[Any, Callable[..., Any]]:
    return {
        torch.ops.onnx_ops.plain_extreme.default: _plain_extreme,
        torch.ops.onnx_ops.determinant.default: lambda x: op.Det(x),
        torch.ops.onnx_ops.contract.default: lambda left, right, equation: op.Einsum(left, right, equation=equation),
        torch.ops.aten.cumprod.default: table.entry(calls.Op("aten::cumprod", _cumprod), settings),
        torch.ops.aten.logcumsumexp.default: table.entry(calls.Op("aten::logcumsumexp", _logcumsumexp), settings),
    }
