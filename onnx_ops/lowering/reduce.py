"""The ways to write with a reduction."""

from __future__ import annotations

import math

from onnx_ops import targets
from onnx_ops.lowering import addressing, emit, segments
from onnx_ops.lowering.combine import Reduction
from onnx_ops.lowering.expression import (
    BOOL,
    INT32,
    INT64,
    Tensor,
    at_most,
    cast,
    constant,
)
from onnx_ops.lowering.plan import Index, Plan
from onnx_ops.lowering.read import read, take
from onnx_ops.lowering.strategy import Strategy, cheapest
from onnx_ops.lowering.write import SHORT_ROW, along_one_axis, fitted, write

# Sorting has a fixed cost, for which ScatterElements handles about this many elements.
_FEW_ELEMENTS = 16_384


def accumulate(plan: Plan, values: Tensor, reduction: Reduction) -> Tensor:
    """`plan.data` with `values`, which broadcast, reduced into the selected elements."""
    values = fitted(values, plan.shape)
    if 0 in plan.shape:
        return plan.data
    target = targets.current()
    view, axis, positions, rows = along_one_axis(plan, values)

    def in_place() -> Tensor:
        total = emit.widened("arithmetic", emit.expand(values, plan.shape))
        return write(plan, reduction.finish(read(plan), total, constant(1)))

    def combined_first(combine: segments.Combine, distinct: bool) -> Tensor:
        keys = addressing.scaled(Index(positions, trusted=len(plan.indices) > 1), view.shape[axis])
        keys, totals, counts = combine(keys, view.shape[axis], rows, axis, reduction)
        new = reduction.finish(take(view, axis, keys), totals, emit.placed(counts, axis, view.rank))
        return write(Plan(view, {axis: Index(keys, distinct, trusted=True)}, axis), new)

    def by_scatter() -> Tensor:
        return scatter_reduce(view, axis, emit.placed(positions, axis, view.rank), rows, reduction)

    wide_rows = not at_most(plan.row, SHORT_ROW)
    result = cheapest(
        Strategy("reduce distinct", in_place, plan.distinct),
        Strategy(
            "reduce by buckets",
            lambda: combined_first(segments.by_buckets, distinct=True),
            # The Reduce operators are inexact for large integers.
            target.has_nonzero and reduction.dtype.is_floating_point(),
            target.sorts_duplicates and wide_rows and not _scatter_is_cheap(view, rows, reduction),
        ),
        Strategy("reduce by scatter", by_scatter, target.has_reducing_scatter),
        Strategy("reduce by scan", lambda: combined_first(segments.by_scan, distinct=False)),
    )
    return emit.reshape(result, plan.data.shape)


def _scatter_is_cheap(data: Tensor, values: Tensor, reduction: Reduction) -> bool:
    """All but a plain sum also pass several times over the data, which then has to be small too."""
    plain_sum = reduction.name == "sum" and reduction.include_self and emit.widened("arithmetic", data) is data
    return at_most(values.numel, _FEW_ELEMENTS) and (plain_sum or at_most(data.numel, 8 * _FEW_ELEMENTS))


def scatter_reduce(data: Tensor, axis: int, index: Tensor, values: Tensor, reduction: Reduction) -> Tensor:
    """Reduce with ScatterElements. Where the index has size 1 and the values do not, they span the data."""
    base, values = emit.widened("arithmetic", data), emit.widened("arithmetic", values)
    spanned = [dim == 1 and whole != 1 for dim, whole in zip(index.shape, values.shape, strict=True)]
    count_shape = tuple(1 if spans else dim for spans, dim in zip(spanned, data.shape, strict=True))
    counts = emit.scatter_elements(
        emit.full(count_shape, 0, INT32), axis, index, emit.full(index.shape, 1, INT32), "add"
    )
    if not reduction.include_self:
        base = emit.where(counts > 0, reduction.identity, base)
    if reduction.operator == "Add" or not data.dtype.is_floating_point():
        if any(spanned):
            index = addressing.spread(emit.flatten(index), data.shape[axis], axis, values.shape)
        total = emit.scatter_elements(base, axis, index, values, reduction.scatter_attribute)
    else:
        total = (_product if reduction.name == "prod" else _extreme)(base, axis, index, values, reduction)
    counts = counts + 1 if reduction.include_self else emit.where(counts > 0, counts, 1)
    return cast(reduction.averaged(total, counts), data.dtype)


# A min, max or mul scatter erases NaN on the CPU, and on CUDA never returns once its target holds
# one. So the target is repeated in banks, and values that could make a NaN go to banks of their own.


def _banked(
    banks: list[Tensor], axis: int, index: Tensor, routes: list[Tensor], values: Tensor, reduction: Reduction
) -> list[Tensor]:
    """Reduce each value into the first bank, or into bank `i + 1` where `routes[i]` is set."""
    length = banks[0].shape[axis]
    dtype = INT32 if at_most(length * len(banks), 2**31 - 1) else INT64
    slot = home = emit.lookup(emit.iota(length, dtype=dtype), index)
    for bank, route in enumerate(routes, start=1):
        slot = emit.where(route, home + length * bank, slot)
    filled = emit.scatter_elements(emit.concat(banks, axis), axis, slot, values, reduction.scatter_attribute)
    return [emit.sliced(filled, axis, length * bank, length * (bank + 1), length) for bank in range(len(banks))]


def _extreme(base: Tensor, axis: int, index: Tensor, values: Tensor, reduction: Reduction) -> Tensor:
    identity, nan = reduction.identity, emit.unary("IsNaN", values, BOOL)
    empty = emit.full(base.shape, identity, base.dtype)
    ordinary, marks = _banked([empty, empty], axis, index, [nan], emit.where(nan, -identity, values), reduction)
    # A mark is the opposite infinity, so adding the identity makes NaN of it and of nothing else.
    return reduction.pair(reduction.pair(base, ordinary), marks + identity)


def _product(base: Tensor, axis: int, index: Tensor, values: Tensor, reduction: Reduction) -> Tensor:
    def kinds(x: Tensor) -> list[Tensor]:
        return [x.equals(0), emit.unary("Abs", x).equals(math.inf), emit.unary("IsNaN", x, BOOL)]

    zero, infinite, nan = kinds(base)
    special, ones = zero | infinite | nan, emit.full(base.shape, 1, base.dtype)
    routes = kinds(values)
    banks = [emit.where(special, 1, base), ones, ones, ones]
    ordinary, zeros, infinities, marks = _banked(
        banks, axis, index, routes, emit.where(routes[2], 0, values), reduction
    )
    factor = emit.where(~special, 1, base) * zeros * infinities * (marks / marks)
    # Beside a zero or an infinity only the sign of the rest counts, even if it overflowed or underflowed.
    sign = emit.where(ordinary + emit.unary("Reciprocal", ordinary) < 0, -1, ones)
    return factor * emit.where(~factor.equals(1), sign, ordinary)
