"""torch_scatter's compiled operators, written with PyTorch's scatters. Its composites are Python already.

Unlike PyTorch's, its extremes skip NaN, give 0 for an empty group, and come with the first position that holds them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onnx_ops.exporter import torch_private

Result = Tensor | tuple[Tensor, Tensor]


def _along(x: Tensor, axis: int, rank: int) -> Tensor:
    """With unit axes. A 1-d tensor comes to lie along `axis`, and any other starts from the first."""
    leading = axis if x.ndim == 1 else 0
    return x[(None,) * leading + (...,) + (None,) * (rank - leading - x.ndim)]


def _resized(src: Tensor, axis: int, length: Any) -> list[Any]:
    return [*src.shape[:axis], length, *src.shape[axis + 1 :]]


def _counts(index: Tensor, axis: int, shape: list[Any], dtype: torch.dtype) -> Tensor:
    """How many terms each group has. It keeps the unit axes of the index."""
    zeros = index.new_zeros(_resized(index, axis, shape[axis]), dtype=dtype)
    return zeros.scatter_add(axis, index, torch.ones_like(index, dtype=dtype))


def _extreme(name: str, src: Tensor, index: Tensor, axis: int, start: Tensor) -> tuple[Tensor, Tensor]:
    """Only a term that beats the start counts. Without one, the position is the number of terms."""
    count, terms = src.shape[axis], src.detach()
    if src.is_floating_point():
        terms = torch.where(terms.isnan(), -math.inf if name == "max" else math.inf, terms)
    best = start.detach().scatter_reduce(axis, index, terms, f"a{name}")
    wins = (terms == best.gather(axis, index)) & (terms != start.gather(axis, index))
    places = torch.where(wins, _along(torch.arange(count, device=src.device), axis, src.ndim), count)
    positions = index.new_full(start.shape, count).scatter_reduce(axis, index, places, "amin")
    if torch_private.is_tracing_gradients():  # PyTorch would share the gradient among ties
        padded = torch.cat([src, src.new_zeros(_resized(src, axis, 1))], axis)
        best = torch.where(positions < count, padded.gather(axis, positions), best)
    return best, positions


def _worst(name: str, dtype: torch.dtype) -> float:
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return limits.min if name == "max" else limits.max


def _reduced(
    name: str, src: Tensor, index: Tensor, axis: int, out: Tensor | None, length: Any, rounding: str
) -> Result:
    """The index has as many axes as `src`, to which it broadcasts. `rounding` is that of a mean of integers."""
    if out is None and length is None:
        length = torch_private.as_a_size(torch.cat([index.flatten(), index.new_full((1,), -1)]).amax() + 1)
    shape, spread = list(out.shape) if out is not None else _resized(src, axis, length), index.expand(src.shape)
    if name in ("min", "max"):
        worst = _worst(name, src.dtype)
        best, positions = _extreme(name, src, spread, axis, src.new_full(shape, worst) if out is None else out)
        return torch.where(best == worst, 0, best) if out is None else out.copy_(best), positions
    if name == "mul":  # with no terms at all, the library starts from zeros
        start = (index.new_full(shape, src.numel()) > 0).to(src.dtype) if out is None else out
        totals = start.scatter_reduce(axis, spread, src, "prod")
    else:
        totals = (src.new_zeros(shape) if out is None else out).scatter_add(axis, spread, src)
    if name == "mean":
        terms = index.expand(_resized(index, axis, src.shape[axis]))
        counts = _counts(terms, axis, shape, torch.promote_types(src.dtype, torch.float32)).clamp(min=1)
        totals = (
            (totals / counts).to(src.dtype)
            if src.is_floating_point()
            else totals.div(counts.long(), rounding_mode=rounding).to(src.dtype)
        )
    return totals if out is None else out.copy_(totals)


def _scatter(name: str, src: Tensor, index: Tensor, dim: int, out: Tensor | None, dim_size: Any) -> Result:
    axis = dim % src.ndim
    return _reduced(name, src, _along(index, axis, src.ndim), axis, out, dim_size, "floor")


def _require_ascending(op: str, numbers: Tensor, what: str) -> None:
    torch_private.require((numbers[..., :-1] <= numbers[..., 1:]).all(), f"{op}: {what} must be sorted")


def _segment_coo(name: str, src: Tensor, index: Tensor, out: Tensor | None, dim_size: Any) -> Result:
    _require_ascending("segment_coo", index, "the index")
    return _reduced(name, src, _along(index, 0, src.ndim), index.ndim - 1, out, dim_size, "trunc")


def _bounds_passed(op: str, indptr: Tensor, count: Any, rank: int) -> Tensor:
    """For each of so many positions: 0 before the first group, 1 within that, and so on."""
    _require_ascending(op, torch.cat([indptr.new_zeros(*indptr.shape[:-1], 1), indptr], -1), "indptr")
    torch_private.require((indptr[..., -1:] <= count).all(), f"{op}: indptr must stay within the rows")
    positions = torch.arange(count, device=indptr.device).expand(*indptr.shape[:-1], -1)
    return _along(torch.searchsorted(indptr.contiguous(), positions.contiguous(), right=True), 0, rank)


def _segment_csr(name: str, src: Tensor, indptr: Tensor, out: Tensor | None) -> Result:
    """The rows before the first group and after the last make a group each, which is then dropped."""
    axis, groups = indptr.ndim - 1, indptr.shape[-1] - 1
    owners = _bounds_passed("segment_csr", indptr, src.shape[axis], src.ndim)
    if name in ("min", "max"):
        start = src.new_full(_resized(src, axis, groups + 2), _worst(name, src.dtype))
        best, positions = (
            x.narrow(axis, 1, groups) for x in _extreme(name, src, owners.expand(src.shape), axis, start)
        )
        best = torch.where(_along(indptr[..., :-1] == indptr[..., 1:], 0, src.ndim), 0, best)
        return best if out is None else out.copy_(best), positions
    totals = _reduced(name, src, owners, axis, None, groups + 2, "trunc")
    assert isinstance(totals, Tensor)
    return totals.narrow(axis, 1, groups) if out is None else out.copy_(totals.narrow(axis, 1, groups))


def _gathered(src: Tensor, index: Tensor, axis: int) -> Tensor:
    return src.gather(axis, _along(index, 0, src.ndim).expand(_resized(src, axis, index.shape[axis])))


def _gather_coo(src: Tensor, index: Tensor, out: Tensor | None) -> Tensor:
    _require_ascending("gather_coo", index, "the index")
    rows = _gathered(src, index, index.ndim - 1)
    return rows if out is None else out.copy_(rows)


def _gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None) -> Tensor:
    """A position in no group keeps what `out` holds. The library leaves it uninitialised otherwise."""
    axis, groups = indptr.ndim - 1, indptr.shape[-1] - 1
    torch_private.assume(src.shape[axis] == groups)
    count = torch_private.as_a_size(indptr.flatten()[-1]) if out is None else out.shape[axis]
    passed = _bounds_passed("gather_csr", indptr, count, indptr.ndim)
    rows = _gathered(src, (passed - 1).clamp(0, groups - 1), axis)
    return (
        rows
        if out is None
        else out.copy_(torch.where(_along((passed > 0) & (passed <= groups), 0, src.ndim), rows, out))
    )


_REDUCTIONS = "sum", "mean", "min", "max"
OPERATORS: dict[str, Callable[..., Any]] = {
    **{f"torch_scatter::scatter_{name}": functools.partial(_scatter, name) for name in (*_REDUCTIONS, "mul")},
    **{f"torch_scatter::segment_{name}_coo": functools.partial(_segment_coo, name) for name in _REDUCTIONS},
    **{f"torch_scatter::segment_{name}_csr": functools.partial(_segment_csr, name) for name in _REDUCTIONS},
    "torch_scatter::gather_coo": _gather_coo,
    "torch_scatter::gather_csr": _gather_csr,
}
