"""Checking that an index is in range. CUDA's operators do not, and ONNX counts every negative index from the end.

One op by itself checks its index on the spot. Within a whole model it only leaves a marker node, from which
passes/checks/ makes one check for each index.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator

import numpy as np

from onnx_ops import targets
from onnx_ops.graph import emit, guards
from onnx_ops.graph.expression import (
    BOOL,
    INT32,
    INT64,
    OWN,
    Dim,
    Shape,
    Size,
    Tensor,
    as_tensor,
    at_most,
    cast,
    constant,
    if_less,
    product,
    smaller,
    vector,
)

MARKER = "InRange"


@dataclasses.dataclass(frozen=True)
class Policy:
    """How the calls in one graph check their indices."""

    is_on: bool = True
    is_deferred: bool = False  # to a marker
    always_wraps: bool = False  # as ONNX's own operators do
    # A size, measured as early in the graph as is known to be right. Its check then need not wait for what follows.
    earliest: Callable[[Size], Size] = lambda size: size


@dataclasses.dataclass(frozen=True)
class Range:
    """What an index must satisfy. A side that is known to hold, or that the runtime tests, is left out."""

    length: Dim
    wraps: bool  # a negative position counts from the end
    count: Dim = 1  # the index is broadcast this many times. With 0, none of it is used
    has_low: bool = True
    has_high: bool = True
    # For a matrix such as a list of edges, whose rows different ops read: for each row, whether it wraps all the same.
    rows_that_wrap: tuple[bool, ...] = ()

    def limits(self, index: Tensor) -> tuple[Dim, Dim]:
        extremes = np.iinfo(index.dtype.numpy() if targets.current().has_64_bits else np.int32)
        high = smaller(self.length - 1, extremes.max) if index.dtype == INT32 else self.length - 1
        low = -1 - high if self.wraps else 0
        return if_less(0, self.count, low, extremes.min), if_less(0, self.count, high, extremes.max)

    def bounds(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest position, as tensors that broadcast to the index."""

        def as_a_bound(limit: Dim) -> Tensor:
            return (
                cast(vector([limit]), index.dtype)
                if isinstance(limit, Size) and index.rank
                else as_tensor(limit, index.dtype)
            )

        low, high = map(as_a_bound, self.limits(index))
        if self.rows_that_wrap:
            wrapping = as_a_bound(dataclasses.replace(self, wraps=True).limits(index)[0])
            low = emit.where(emit.placed(constant(self.rows_that_wrap, BOOL), 0, index.rank), wrapping, low)
        return low, high

    def holds_of(self, index: Tensor) -> Tensor:
        if index.op == "Constant" and index.numel and not self.rows_that_wrap:
            return self._holds_of_numbers(int(index.attributes["value"].min()), int(index.attributes["value"].max()))
        low, high = self.bounds(index)
        outside = [index < low] * self.has_low + [index > high] * self.has_high
        return emit.none_set(functools.reduce(operator.or_, outside))

    def _holds_of_numbers(self, least: int, greatest: int) -> Tensor:
        too_short = max(greatest, -1 - least) if self.wraps or least >= 0 else emit.END
        holds = vector([self.length]) > too_short
        return holds if self.count == 1 else holds | vector([self.count]).equals(0)


@dataclasses.dataclass(frozen=True)
class _Collector:
    op: str
    policy: Policy
    markers: list[Tensor]


_call: contextvars.ContextVar[_Collector | None] = contextvars.ContextVar("onnx_ops ranges", default=None)


@contextlib.contextmanager
def collected(op: str, policy: Policy) -> Iterator[list[Tensor]]:
    """The markers that a call of this op leaves. Outside such a call, no index is checked."""
    token = _call.set(call := _Collector(op, policy, []))
    try:
        yield call.markers
    finally:
        _call.reset(token)


def checked(index: Tensor, length: Dim, *, wraps: bool, batch: Shape | None = None) -> Tensor:
    """An argument that indexes an axis of this length. `batch` is its shape once it is broadcast with other indices."""
    call, small = _call.get(), index.compact
    if call is None or not call.policy.is_on or index.dtype not in (INT32, INT64):
        return index
    batch = index.shape if batch is None else batch
    count = product(dim for dim in batch if isinstance(dim, Size) and dim not in small.shape)
    needed = _needed(index, Range(length, wraps or call.policy.always_wraps, count))
    if needed is None or 0 in batch:
        return index
    if call.policy.is_deferred:
        early = call.policy.earliest(length) if isinstance(length, Size) else length
        call.markers.append(marker(small, dataclasses.replace(needed, length=early), call.op))
        return index
    return emit.expand(guards.checked(small, needed.holds_of(small), cause(needed)), index.shape)


def _needed(index: Tensor, wanted: Range) -> Range | None:
    """Every operator of the CPU provider rejects a position that ONNX does not allow."""
    target, known = targets.current(), index.bounds
    has_low = not known.is_nonnegative and (target.minds_gpu or not wanted.wraps)
    has_high = target.minds_gpu and not known.is_below(wanted.length)
    if index.op == "Constant":
        positions = index.attributes["value"]
        has_low &= not at_most(-int(positions.min(initial=0)), wanted.length if wanted.wraps else 0)
        has_high &= not at_most(int(positions.max(initial=-1)) + 1, wanted.length)
    is_needed = targets.settings().has_checks and (has_low or has_high)
    return dataclasses.replace(wanted, has_low=has_low, has_high=has_high) if is_needed else None


def cause(needed: Range) -> str:
    if not needed.has_high and not needed.wraps and not needed.rows_that_wrap:
        return "an index is negative"
    size = f" for size {needed.length}" if isinstance(needed.length, int) else ""
    return f"an index is {'' if needed.wraps else 'negative or '}out of range{size}"


def marker(index: Tensor, needed: Range, op: str) -> Tensor:
    """Like a check, it yields a zero."""
    flags = {name: int(getattr(needed, name)) for name in ("wraps", "has_low", "has_high")}
    return Tensor(
        INT64, (1,), OWN + MARKER, (index, vector([needed.length]), vector([needed.count])), flags | {"caller": op}
    )
