"""Reductions by ScatterElements, the one reducing operator whose CPU threads cannot race.

A bank is one of several tensors in the shape of the target, joined along the axis so that one scatter fills them all.
"""

from __future__ import annotations

import functools
import math

from onnx_ops import targets
from onnx_ops.graph import control, emit
from onnx_ops.graph.expression import (
    BOOL,
    INT32,
    INT64,
    Shape,
    Tensor,
    at_most,
    cast,
    constant,
    exceeds,
    is_static,
    product,
)
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.indexing.counts import tally
from onnx_ops.lowering.reducing.combine import Reduction
from onnx_ops.targets import Strategy, tuning


def scatter_reduce(data: Tensor, axis: int, index: Tensor, values: Tensor, reduction: Reduction) -> Tensor:
    """The index has the shape of the values, or size 1 on every other axis, along which they span the data."""
    base, values = emit.widened("arithmetic", data), emit.widened("arithmetic", values)
    tally_shape = data.shape if index.shape == values.shape else _line(data, axis)
    counts = tally(tally_shape, axis, index)
    counts = counts if data.dtype.is_floating_point() else cast(counts, INT64)
    if reduction.name == "mean":
        hit = counts > 0
    else:
        hit = emit.scatter_elements(
            emit.full(tally_shape, False, BOOL), axis, index, emit.full(index.shape, True, BOOL)
        )
    if not reduction.include_self:
        base = emit.where(hit, reduction.identity, base)
    if reduction.operator == "Add" or not data.dtype.is_floating_point():
        (total,) = _into_banks([base], axis, index, [], values, reduction)
    else:
        total = (_product if reduction.name == "prod" else _extreme)(base, axis, index, values, reduction)
    counts = counts + 1 if reduction.include_self else emit.where(hit, counts, 1)
    return cast(reduction.averaged(total, counts), data.dtype)


def _line(data: Tensor, axis: int) -> Shape:
    return tuple(dim if other == axis else 1 for other, dim in enumerate(data.shape))


def _into_banks(
    banks: list[Tensor], axis: int, index: Tensor, routes: list[Tensor], values: Tensor, reduction: Reduction
) -> list[Tensor]:
    """Reduce each value into the first bank, or into bank `i + 1` where `routes[i]` is set."""
    shape, length = banks[0].shape, banks[0].shape[axis]
    # The CPU kernel walks each line along the axis, so it is several times quicker with rows merged into that axis.
    # On a GPU merging pays only by the narrower index.
    merges = (
        not at_most(values.numel, tuning().small)
        if targets.current().minds_cpu
        else at_most(tuning().large, values.numel)
    )
    merges = merges and index.shape != values.shape and not routes
    merges = merges and not exceeds(banks[0].numel, tuning().sparse_share * values.numel)  # undoing it may copy
    row_shape = shape[axis + 1 :] if merges else ()
    row = product(row_shape)
    slot = index
    if routes or row != 1:
        dtype = INT32 if at_most(length * row * len(banks), 2**31 - 1) else INT64
        slot = home = emit.lookup(emit.strided(length, row, dtype), index)
        for bank, route in enumerate(routes, start=1):
            slot = emit.where(route, home + length * row * bank, slot)
        if row != 1 and at_most(row, 2 * tuning().short_row) and at_most(banks[0].numel, values.numel):
            # A CPU is slow to broadcast along so short a row, and quicker to look it up.
            table = emit.reshape(emit.iota(length * row, dtype=dtype), (length, *row_shape))
            slot = emit.gather(table, 0, emit.flatten(index))
        elif row != 1:
            slot = slot + emit.reshape(emit.iota(row, dtype=dtype), row_shape)
    data, slot = emit.concat(banks, axis), emit.expand(slot, values.shape)

    def merged(x: Tensor) -> Tensor:
        return emit.flatten(x, axis) if row_shape else x

    filled = emit.reshape(_scattered(merged(data), axis, merged(slot), merged(values), reduction), data.shape)
    return [emit.sliced(filled, axis, length * bank, length * (bank + 1), length) for bank in range(len(banks))]


def _scattered(data: Tensor, axis: int, index: Tensor, values: Tensor, reduction: Reduction) -> Tensor:
    """A CPU gives a line to one thread. So a long one is cut into lanes, which each add into a target of their own."""
    count, length = values.numel, data.numel
    lanes = math.gcd(count, tuning().lanes) if isinstance(count, int) and count and isinstance(length, int) else 1
    while lanes > 2 and not at_most(4 * lanes * length, count):
        lanes //= 2

    def in_lanes() -> Tensor:
        places, terms = (emit.reshape(x, (lanes, count // lanes)) for x in (index, values))
        sums = emit.scatter_elements(emit.full((lanes, length), 0, data.dtype), 1, places, terms, "add")
        return data - (constant(0, data.dtype) - emit.reduced("ReduceSum", sums, 0))  # which keeps a -0.0

    is_sum = reduction.operator == "Add" and data.dtype.is_floating_point()
    pays = targets.current().minds_cpu and at_most(tuning().block, count) and at_most(4 * lanes * length, count)
    return cheapest(
        Way(Strategy.SUM_IN_LANES, in_lanes, is_sum and data.rank == 1 and lanes > 1 and length != 0, pays),
        Way(
            Strategy.SUM_IN_ONE_LANE,
            lambda: emit.scatter_elements(data, axis, index, values, reduction.scatter_attribute),
        ),
    )


# A min, max or mul scatter erases NaN on the CPU, and on CUDA never returns once its target holds
# one. So the values that could make a NaN go to banks of their own, where they cannot.


def _extreme(base: Tensor, axis: int, index: Tensor, values: Tensor, reduction: Reduction) -> Tensor:
    identity, nan = reduction.identity, emit.is_nan(values)
    empty = emit.full(base.shape, identity, base.dtype)
    ordinary, marks = _into_banks([empty, empty], axis, index, [nan], emit.where(nan, -identity, values), reduction)
    # A mark is the opposite infinity, so adding the identity makes NaN of it and of nothing else.
    nans = marks + identity

    def with_base(*parts: Tensor) -> Tensor:
        if not is_static(base):  # on CUDA, a Max or Min of three empty tensors fails
            return functools.reduce(reduction.pair, parts, base)
        return Tensor(base.dtype, base.shape, reduction.operator, (base, *parts))

    def after_a_look() -> Tensor:
        (plain,) = _into_banks([empty], axis, index, [], values, reduction)
        may_hold_nan = emit.unary("IsNaN", emit.grand_total(values), BOOL)
        return with_base(control.branch(may_hold_nan, reduction.pair(ordinary, nans), plain, (index, values)))

    # Routing takes a CPU three times as long as the scatter. A GPU minds an If more: it rules out CUDA graphs.
    look_pays = targets.current().minds_cpu and not at_most(values.numel, tuning().small)
    return cheapest(
        Way(Strategy.EXTREME_AFTER_A_LOOK, after_a_look, fast=look_pays),
        Way(Strategy.EXTREME_IN_BANKS, lambda: with_base(ordinary, nans)),
    )


def _product(base: Tensor, axis: int, index: Tensor, values: Tensor, reduction: Reduction) -> Tensor:
    def kinds(x: Tensor) -> list[Tensor]:
        return [x.equals(0), emit.unary("Abs", x).equals(math.inf), emit.is_nan(x)]

    zero, infinite, nan = kinds(base)
    special, ones = zero | infinite | nan, emit.full(base.shape, 1, base.dtype)
    routes = kinds(values)
    banks = [emit.where(special, 1, base), ones, ones, ones]
    ordinary, zeros, infinities, marks = _into_banks(
        banks, axis, index, routes, emit.where(routes[2], 0, values), reduction
    )
    factor = emit.where(~special, 1, base) * zeros * infinities * (marks / marks)
    # Beside a zero or an infinity only the sign of the rest counts, even if it overflowed or underflowed.
    sign = emit.where(ordinary + emit.unary("Reciprocal", ordinary) < 0, -1, ones)
    return factor * emit.where(~factor.equals(1), sign, ordinary)
