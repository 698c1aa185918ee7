"""Reductions that drop a NaN, round an integer, overflow, or ignore an argument."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from onnx_ops import targets
from onnx_ops.exporter.torchlib_fixes.integers import is_onnx_runtime, reduced_axes
from onnx_ops.exporter.torchlib_fixes.registry import fixes

aten = torch.ops.aten

_LARGEST_FLOAT64_IN_INT64 = 2.0**63 - 1024


@torch.library.custom_op("onnx_ops::plain_extreme", mutates_args=())
def plain_extreme(x: Tensor, axes: list[int], smallest: bool) -> Tensor:
    """ReduceMin or ReduceMax as it is, with its axes kept."""
    return x.amin(axes, True) if smallest else x.amax(axes, True)


plain_extreme.register_fake(
    lambda x, axes, smallest: x.new_empty([1 if a in axes else n for a, n in enumerate(x.shape)])
)


def _extreme(smallest: bool, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if not (axes := reduced_axes(x, dim)):
        return x.clone()
    if x.is_floating_point():  # ONNX Runtime skips a NaN. Only a NaN makes a sum of magnitudes one.
        has_nan = x.abs().sum(axes, keepdim=True).isnan()
        result = torch.where(has_nan, math.nan, plain_extreme(x, axes, smallest))
    elif x.dtype in (torch.int32, torch.int64) and is_onnx_runtime() and targets.current().minds_gpu:
        result = _extreme_by_float64(x, axes, smallest)
    else:
        result = plain_extreme(x if x.dtype.itemsize > 2 else x.int(), axes, smallest).to(x.dtype)
    return result if keepdim else result.squeeze(axes)


def _extreme_by_float64(x: Tensor, axes: list[int], smallest: bool) -> Tensor:
    """CUDA would round integers to float32. One pass finds the leading 53 bits, and another the rest."""
    rounded = x.double().clamp(max=_LARGEST_FLOAT64_IN_INT64)
    leading = plain_extreme(rounded, axes, smallest)
    if x.dtype == torch.int32:
        return leading.int()
    rest = torch.where(rounded == leading, (x - leading.long()).double(), math.inf if smallest else -math.inf)
    return leading.long() + plain_extreme(rest, axes, smallest).long()


def _place(smallest: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """That of the first NaN, if there is one."""
    if dim is None:
        place = _place(smallest, x.flatten(), 0)
        return place.reshape([1] * x.ndim) if keepdim else place
    if not x.ndim:
        return torch.zeros_like(x, dtype=torch.int64)
    place = (torch.argmin if smallest else torch.argmax)(x if x.dtype != torch.bool else x.int(), dim, keepdim)
    if not x.is_floating_point():
        return place
    flags = x.isnan().float()
    # By the op that is being fixed, as the other would get this fix too.
    first_nan = torch.argmin(-flags, dim, keepdim) if smallest else torch.argmax(flags, dim, keepdim)
    return torch.where(flags.sum(dim, keepdim) > 0, first_nan, place)


def _extreme_and_place(smallest: bool, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    place = (torch.argmin if smallest else torch.argmax)(x.int() if x.dtype == torch.bool else x, dim, keepdim)
    return _extreme(smallest, x, dim, keepdim), place


for _smallest, _name in ((False, "max"), (True, "min")):
    fixes(getattr(aten, _name).default, getattr(aten, f"a{_name}").default)(functools.partial(_extreme, _smallest))
    fixes(getattr(aten, f"arg{_name}").default)(functools.partial(_place, _smallest))
    fixes(getattr(aten, _name).dim)(functools.partial(_extreme_and_place, _smallest))


@fixes(aten.linalg_vector_norm.default)
def _norm(x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if math.isinf(ord):
        return _extreme(ord < 0, x.to(dtype or x.dtype).abs(), dim, keepdim)
    if dim is None and keepdim and x.ndim:
        return torch.linalg.vector_norm(x, ord, reduced_axes(x, dim), keepdim, dtype=dtype)
    return NotImplemented


@fixes(aten.diagonal.default, aten.diagonal_copy.default)
def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """torchlib sums a product with a mask, which lets a NaN in from off the diagonal."""
    top, left = max(-offset, 0), max(offset, 0)
    length = torch.sym_max(torch.sym_min(x.shape[dim1] - top, x.shape[dim2] - left), 0)
    steps = torch.arange(length, device=x.device)
    return aten._unsafe_index(x.movedim((dim1, dim2), (-2, -1)), [*[None] * (x.ndim - 2), steps + top, steps + left])


@fixes(aten.trace.default)
def _trace(x: Tensor) -> Tensor:
    return x.diagonal().sum()


@fixes(aten.mean.dim)
def _mean(x: Tensor, dim: Any, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    """torchlib converts the result, and not the input."""
    return NotImplemented if dtype in (None, x.dtype) else x.to(dtype).mean(dim, keepdim)


@fixes(aten.softmax.int)
def _softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    return NotImplemented if dtype in (None, x.dtype) else x.to(dtype).softmax(dim)


@fixes(aten.log_softmax.int)
def _log_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    if (dtype or x.dtype) == torch.float64 and x.ndim:  # in which LogSoftmax hides a NaN
        shifted = x.double() - plain_extreme(x.double(), [dim % x.ndim], False)
        return shifted - shifted.exp().sum(dim, keepdim=True).log()
    return NotImplemented if dtype in (None, x.dtype) else x.to(dtype).log_softmax(dim)


@fixes(aten.logsumexp.default)
def _logsumexp(x: Tensor, dim: Any, keepdim: bool = False) -> Any:
    """ReduceLogSumExp is wrong beside an infinity, and keeps integers."""
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    if not (axes := reduced_axes(x, dim)):
        return x.clone()
    largest = plain_extreme(x, axes, False)
    shift = torch.where(largest.abs() == math.inf, 0, largest)
    result = (x - shift).exp().sum(axes, keepdim=True).log() + shift
    return result if keepdim else result.squeeze(axes)
