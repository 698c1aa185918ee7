"""Writes through masks. Their result has a known shape, so most need no NonZero."""

from __future__ import annotations

import math

from onnx_ops import targets
from onnx_ops.graph import emit, guards
from onnx_ops.graph.expression import (
    INT32,
    INT64,
    Shape,
    Tensor,
    as_tensor,
    at_most,
    binary,
    broadcast,
    cast,
    exceeds,
    if_less,
    is_static,
    larger,
    padded,
    product,
    replaced,
    vector,
)
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.indexing import counts, indices
from onnx_ops.lowering.indexing.read import take
from onnx_ops.lowering.indexing.write import write
from onnx_ops.targets import Strategy, tuning


def fill(data: Tensor, mask: Tensor, value: Tensor) -> Tensor:
    """`value` where the mask is set and `data` elsewhere. All three broadcast."""
    shape = broadcast(data.shape, mask.shape, value.shape)
    if 0 in shape:
        return emit.full(shape, 0, data.dtype)
    mask = mask.compact
    can_gather = bool(shape) and padded(value.shape, 1)[-1] == 1 and not exceeds(shape[-1], 2**31 - 1)
    # On a CPU, Where branches on each element of a mask that varies along the last axis. A constant still
    # gets one, as runtimes know that pattern from attention.
    branches = padded(mask.shape, 1)[-1] != 1 and not at_most(product(shape), tuning().small)
    gather_pays = targets.current().minds_cpu and branches and not value.literal
    # Otherwise it starts afresh for each row, which costs more than a short one. A run-time float takes three passes.
    is_one_row = bool(shape) and padded(mask.shape, 1)[-1] == 1 and product(value.shape[:-1]) == 1
    has_short_rows = is_one_row and at_most(shape[-1], 2 * tuning().short_row)
    where_is_slow = has_short_rows or (data.dtype.is_floating_point() and not value.literal)
    rows_pay = targets.current().minds_cpu and where_is_slow and not at_most(product(shape), tuning().small)
    return cheapest(
        Way(Strategy.FILL_BY_ROWS, lambda: _fill_by_rows(data, mask, value, shape), is_one_row, rows_pay),
        Way(Strategy.FILL_BY_GATHER, lambda: _fill_by_gather(data, mask, value, shape), can_gather, gather_pays),
        Way(Strategy.FILL_BY_WHERE, lambda: emit.expand(_fill_by_where(data, mask, value), shape)),
    )


def _fill_by_rows(data: Tensor, mask: Tensor, row: Tensor, shape: Shape) -> Tensor:
    """Append the row to the others, and read it in place of those that are masked."""
    rows = emit.lines(emit.expand(data, shape))
    count, width = rows.shape
    flags = emit.reshape(emit.expand(mask, (*shape[:-1], 1)), (count,))
    extended = emit.concat([rows, emit.expand(emit.reshape(row, (1, row.numel)), (1, width))], 0)
    origin = binary("Max", cast(flags, INT64) * count, emit.iota(count))
    return emit.reshape(take(extended, 0, origin), shape)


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
    if not data.dtype.is_floating_point() or (value.op == "Constant" and not _holds_negative_zero(value)):
        return emit.where(mask, value, data)
    wide, fill_value = emit.widened("Where", data), emit.widened("Where", value)
    if not value.literal:
        return cast(emit.where(mask, 1, wide) * emit.where(~mask, 1, fill_value), data.dtype)
    # The operands are negated for -0.0. For any other constant the exporter's optimizer removes the multiplications.
    if value.numel == 1:
        fill_value = emit.reshape(fill_value, ())
    inverse = emit.unary("Reciprocal", emit.widened("arithmetic", fill_value))
    sign = emit.where(inverse.equals(-math.inf), -1, as_tensor(1, wide.dtype))

    def signed(x: Tensor) -> Tensor:
        return Tensor(x.dtype, broadcast(x.shape, sign.shape), "Mul", (x, sign))

    return cast(signed(emit.where(mask, signed(fill_value), signed(wide))), data.dtype)


def _holds_negative_zero(value: Tensor) -> bool:
    return any(repr(float(number)) == "-0.0" for number in value.attributes["value"].flat)


def origins(mask: Tensor, sources: Tensor) -> Tensor:
    """For data with new rows appended: each position itself, or where the 1-d mask is set, that new row."""
    return emit.where(mask, sources + mask.numel, emit.iota(mask.numel))


def merged(data: Tensor, axis: int, mask: Tensor, new: Tensor) -> Tensor:
    """Along an axis, `new` where the 1-d mask is set and `data` elsewhere. Unlike Where, it keeps every bit of both."""
    count = mask.numel
    dtype = INT32 if at_most(2 * count, 2**31 - 1) else INT64
    both = emit.concat([data, emit.expand(new, data.shape)], axis)
    return take(both, axis, cast(mask, dtype) * count + emit.iota(count, dtype=dtype))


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
    # Any source has enough rows of no elements.
    source = emit.reshape(source, (if_less(0, product(row_shape), available, rows.numel), *row_shape))
    if targets.current().minds_gpu and not at_most(rows.numel, source.shape[0]):
        selected = cast(emit.grand_total(cast(rows, counts.counting_type(rows.numel))), INT64)
        rows = guards.checked(rows, ~(selected > source.shape[0]), "the source is too short for the mask")

    def gathered(origin: Tensor) -> Tensor:
        return take(emit.concat([view, source], 0), 0, emit.reshape(origin, data.shape[: data.rank - len(row_shape)]))

    def by_counting() -> Tensor:
        return gathered(origins(rows, emit.running_total(rows) - 1))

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
    gather_pays = target.minds_cpu and not at_most(product(row_shape), tuning().short_row)
    count_is_cheap = at_most(rows.numel, tuning().longest_count) or at_most(tuning().long_row, product(row_shape))
    count_pays = count_is_cheap and (gather_pays or at_most(data.numel, 32 * tuning().small))
    result = cheapest(
        Way(Strategy.MASK_BY_COUNTING, by_counting, fast=count_pays or (target.is_captured and is_static(data))),
        Way(Strategy.MASK_BY_ORIGINS, by_origins, target.has_nonzero, gather_pays),
        Way(Strategy.MASK_BY_POSITIONS, by_positions, target.has_nonzero),
    )
    return emit.reshape(result, data.shape)
