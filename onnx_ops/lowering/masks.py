"""Writes through masks. Their result has a known shape, so most need no NonZero."""

from __future__ import annotations

import functools
import math

from onnx_ops import targets
from onnx_ops.lowering import emit, indices
from onnx_ops.lowering.combine import Reduction
from onnx_ops.lowering.expression import (
    INT32,
    INT64,
    Dim,
    Shape,
    Tensor,
    as_tensor,
    at_most,
    binary,
    broadcast,
    cast,
    exceeds,
    larger,
    padded,
    product,
    replaced,
    vector,
)
from onnx_ops.lowering.plan import Index
from onnx_ops.lowering.read import take
from onnx_ops.lowering.reduce import accumulate
from onnx_ops.lowering.strategy import SHORT_ROW, SMALL, Strategy, cheapest
from onnx_ops.lowering.write import fitted, write

# On CUDA, CumSum runs on one block of threads at best. It suits few rows, or rows long enough to outweigh it.
_LONGEST_COUNT, _LONG_ROW = 4096, 256


def fill(data: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    """`value` where the mask is set and `data` elsewhere. All three broadcast."""
    shape = broadcast(data.shape, mask.shape, value.shape)
    if 0 in shape:
        return emit.full(shape, 0, data.dtype)
    mask = mask.compact
    can_gather = bool(shape) and padded(value.shape, 1)[-1] == 1 and not exceeds(shape[-1], 2**31 - 1)
    # On a CPU, Where branches on each element of a mask that varies along the last axis. A constant still
    # gets one, as runtimes know that pattern from attention.
    branches = padded(mask.shape, 1)[-1] != 1 and not at_most(product(shape), SMALL)
    gather_pays = targets.current().minds_cpu and branches and not value.literal
    return cheapest(
        Strategy("fill by gather", lambda: _fill_by_gather(data, mask, value, shape), can_gather, gather_pays),
        Strategy("fill by where", lambda: emit.expand(_fill_by_where(data, mask, value), shape)),
    )


def _fill_by_gather(data: Tensor, mask: Tensor, value: Tensor, shape: Shape) -> Tensor:
    """Append the value to each row, and read it in place of the masked elements."""
    axis, length = len(shape) - 1, shape[-1]
    origin = binary("Max", cast(mask, INT32) * length, emit.iota(length, dtype=INT32))
    # On CUDA, a Concat of unequal parts takes longer than all the rest, so there the value fills a whole row.
    appended = emit.expand(value, shape if targets.current().minds_gpu else replaced(shape, axis, 1))
    extended = emit.concat([emit.expand(data, shape), appended], axis)
    return emit.gather_elements(extended, axis, emit.expand(origin, shape))


def _fill_by_where(data: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    """Where would lose the sign of a value of -0.0, so it is used alone only if there can be none."""
    if not data.dtype.is_floating_point() or (value.op == "Constant" and not _is_negative_zero(value)):
        return emit.where(mask, value, data)
    wide, fill_value = emit.widened("Where", data), emit.widened("Where", value)
    if not value.literal:
        return cast(emit.where(mask, 1, wide) * emit.where(~mask, 1, fill_value), data.dtype)
    # The operands are negated for -0.0. For any other constant the exporter's optimizer removes the multiplications.
    if value.numel == 1:
        fill_value = emit.reshape(fill_value, ())
    inverse = emit.unary("Reciprocal", emit.widened("arithmetic", fill_value))
    sign = emit.where(inverse.equals(-math.inf), -1, as_tensor(1, wide.dtype))
    return cast(emit.where(mask, fill_value * sign, wide * sign) * sign, data.dtype)


def _is_negative_zero(value: Tensor) -> bool:
    return repr(float(value.attributes["value"].item())) == "-0.0"


def scatter_in_order(data: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Fill the places where the mask, shaped like `data`, is set with successive elements of `source`."""
    if data.numel == 0:
        return data
    rows = indices.row_mask(mask)
    row_shape = data.shape[rows.rank :]
    rows = emit.flatten(rows)
    view = emit.reshape(data, (rows.numel, *row_shape))
    lead = source.rank - len(row_shape)
    if lead > 0 and source.shape[lead:] == row_shape:
        available = product(source.shape[:lead])
    else:
        available = source.numel // larger(product(row_shape), 1)
        source = emit.cropped(emit.flatten(source), (available * product(row_shape),))
    source = emit.reshape(source, (available, *row_shape))

    def gathered(origin: Tensor) -> Tensor:
        return take(emit.concat([view, source], 0), 0, emit.reshape(origin, data.shape[: data.rank - len(row_shape)]))

    def by_counting() -> Tensor:
        return gathered(emit.where(rows, emit.running_total(rows) + (rows.numel - 1), emit.iota(rows.numel)))

    def by_origins() -> Tensor:
        positions = emit.true_positions(rows)
        sources = emit.iota(positions.numel, start=rows.numel)
        return gathered(emit.scatter_elements(emit.iota(rows.numel), 0, positions, sources))

    def by_positions() -> Tensor:
        plan = indices.key_plan(view, [rows])
        # The Reshape fails if the source is too short, where a single row would be broadcast.
        used = emit.cropped(source, plan.shape)
        return write(plan, Tensor(used.dtype, plan.shape, "Reshape", (used, vector(plan.shape)), {"allowzero": 1}))

    target = targets.current()
    # No scatter of long rows is quick on both a CPU and a GPU, but a gather is.
    gather_pays = target.minds_cpu and not at_most(product(row_shape), SHORT_ROW)
    count_is_cheap = at_most(rows.numel, _LONGEST_COUNT) or at_most(_LONG_ROW, product(row_shape))
    result = cheapest(
        Strategy(
            "mask by counting", by_counting, fast=count_is_cheap and (gather_pays or at_most(data.numel, 32 * SMALL))
        ),
        Strategy("mask by origins", by_origins, target.has_nonzero, gather_pays),
        Strategy("mask by positions", by_positions, target.has_nonzero),
    )
    return emit.reshape(result, data.shape)


def put_without_nonzero(data: Tensor, key: indices.Key, values: Tensor, reduction: Reduction | None) -> Tensor:
    """`index_put` with each mask turned into as many positions as it could select.

    The surplus repeats the last real write, or adds zero.
    """
    view, entries = indices.merge_masked_axes(data, key)
    masks = {axis: entry for axis, entry in entries.items() if indices.is_mask(entry)}
    others = {axis: entry for axis, entry in entries.items() if axis not in masks}
    counts = {axis: emit.total(mask) for axis, mask in masks.items()}
    # A plan of the true shapes, which checks the arguments and is never emitted.
    true = indices.plan_of(
        view,
        {
            axis: Index(Tensor(INT64, (counts[axis],)))
            if axis in masks
            else indices.integer_index(entry, view.shape[axis])
            for axis, entry in entries.items()
        },
    )
    values = fitted(values, true.shape)
    if 0 in true.shape or view.numel == 0 or values.numel == 0:
        return data
    count, count_axis = true.batch[-1], true.position + len(true.batch) - 1
    lengths = [mask.numel for mask in masks.values()] + [padded(entry.shape, 1)[-1] for entry in others.values()]
    capacity = count if isinstance(count, int) else functools.reduce(larger, lengths)
    steps = emit.iota(capacity)

    def stretched(x: Tensor, axis: int, length: Dim) -> Tensor:
        if x.rank == 0 or x.shape[axis] == 1 or length == count == capacity:
            return x
        # A spare first element gives an axis that is empty at run time something to repeat.
        spare = emit.concat([emit.full(replaced(x.shape, axis, 1), 0, x.dtype), x], axis)
        return take(spare, axis, binary("Min", steps + 1, length))

    plan = indices.plan_of(
        view,
        {
            axis: Index(stretched(_compacted(masks[axis]), 0, counts[axis]), trusted=True)
            if axis in masks
            else Index(stretched(index.positions, index.positions.rank - 1, padded(index.positions.shape, 1)[-1]))
            for axis, index in true.indices.items()
        },
    )
    values = stretched(values, count_axis, values.shape[count_axis])
    if reduction:
        surplus = ~(emit.iota(plan.batch[-1]) < count)
        result = accumulate(plan, emit.where(emit.placed(surplus, count_axis, values.rank), 0, values), reduction)
    else:
        result = write(plan, values)
        if not isinstance(count, int):
            result = emit.where(as_tensor(count).equals(0), view, result)
    return emit.reshape(result, data.shape)


def _compacted(mask: Tensor) -> Tensor:
    """The positions where a 1-d mask is set, followed by zeros up to its own length."""
    length = mask.numel
    slot = emit.where(mask, emit.running_total(mask) - 1, length)
    return emit.cropped(emit.scatter_elements(emit.full((length + 1,), 0), 0, slot, emit.iota(length)), (length,))
