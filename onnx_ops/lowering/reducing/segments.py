"""Combining the rows that share a key, without a reducing scatter.

Each way takes 1-d `keys` in [0, length) and one row of `values` for each, along `axis`. It returns
keys, the reduction of all the rows that have each, and how many rows that was.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from onnx_ops import targets
from onnx_ops.graph import emit
from onnx_ops.graph.expression import (
    INT64,
    Dim,
    Tensor,
    as_tensor,
    binary,
    constant,
    larger,
    product,
    replaced,
    smaller,
    vector,
)
from onnx_ops.lowering.indexing.read import take
from onnx_ops.lowering.reducing.combine import Reduction
from onnx_ops.targets import tuning

Combined = tuple[Tensor, Tensor, Tensor]
Combine = Callable[[Tensor, Dim, Tensor, int, Reduction], Combined]


def by_buckets(keys: Tensor, length: Dim, values: Tensor, axis: int, reduction: Reduction) -> Combined:
    """Reduce together the keys that have equally many rows. Each key is returned once.

    Such keys form a dense block, so nothing is padded, and a hub is just a block of its own.
    """
    order = _argsort(keys, length)
    starts = _run_starts(emit.lookup(keys, order))
    counts = _next(starts, keys.numel) - starts
    by_count = _sorted_rows(counts)[1]
    starts, counts = emit.lookup(starts, by_count), emit.lookup(counts, by_count)

    block_rows = larger(tuning().block // larger(product(replaced(values.shape, axis)), 1), 1)
    firsts = _run_starts(counts + emit.running_total(counts) / block_rows)
    ends = _next(firsts, counts.numel)

    def block(step: Tensor) -> Tensor:
        first, end = (emit.size_of(emit.gather(bounds, 0, step)) for bounds in (firsts, ends))
        count = emit.size_of(emit.gather(counts, 0, first.vector))
        places = emit.placed(emit.iota(count), 0, 2) + emit.sliced(starts, 0, first, end, end - first)
        rows = emit.gather(values, axis, emit.lookup(order, places))
        return reduction.along(emit.widened("arithmetic", rows), axis)

    dtype = targets.current().wide("arithmetic", values.dtype)
    totals = emit.concat_loop(firsts.numel, block, axis, replaced(values.shape, axis, counts.numel), dtype)
    return emit.lookup(keys, emit.lookup(order, starts)), totals, counts


def _previous(x: Tensor, first: Dim) -> Tensor:
    return emit.sliced(emit.concat([vector([first]), x], 0), 0, 0, -1, x.numel)


def _next(x: Tensor, last: Dim) -> Tensor:
    return emit.sliced(emit.concat([x, vector([last])], 0), 0, 1, emit.END, x.numel)


def _run_starts(ascending: Tensor) -> Tensor:
    return emit.true_positions(ascending > _previous(ascending, -1))


def _sorted_rows(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The last axis sorted, ties in their first order, and where each key came from."""
    ordered = Tensor(INT64, keys.shape, "TopK", (keys, vector(keys.shape[-1:])), {"axis": -1, "largest": 0})
    return ordered, dataclasses.replace(ordered, output=1)


def _argsort(keys: Tensor, bound: Dim) -> Tensor:
    """A stable order of keys in [0, bound).

    TopK sorts many short rows far faster than one long one, and on all threads. A histogram of each
    row then merges them; the rows are kept few enough for it to be no larger than the keys.
    """
    count = keys.numel
    rows = larger(smaller(count // larger(bound, 1), tuning().sort_rows), 1)
    if rows == 1:
        return _sorted_rows(keys)[1]
    width = (count + rows - 1) // rows
    # A single row needs no merging, so all its keys share one cell: a huge bound then costs nothing.
    spacing = smaller(rows - 1, 1)
    cells = bound * spacing + 1
    filler = emit.expand(vector([bound]), (rows * width - count,))
    ordered, origin = _sorted_rows(emit.reshape(emit.concat([keys, filler], 0), (rows, width)))
    cell = emit.flatten(ordered * spacing + emit.placed(emit.iota(rows, cells), 0, 2))
    by_row = emit.scatter_elements(emit.full((rows * cells,), 0), 0, cell, emit.full(cell.shape, 1), "add")

    def flipped(table: Tensor, *shape: Dim) -> Tensor:
        return emit.flatten(emit.transpose(emit.reshape(table, shape), (1, 0)))

    merged_ends = flipped(emit.running_total(flipped(by_row, rows, cells)), cells, rows)
    place = emit.iota(cell.numel) + emit.lookup(merged_ends - emit.running_total(by_row), cell)
    origin = emit.flatten(origin + emit.placed(emit.strided(rows, width), 0, 2))
    return emit.sliced(emit.scatter_elements(origin, 0, place, origin), 0, 0, count, count)


def by_scan(keys: Tensor, length: Dim, values: Tensor, axis: int, reduction: Reduction) -> Combined:
    """Sort, then let each row take in the rows 1, 2, 4 and so on before it that share its key.

    No shape depends on the data, so every key is returned as often as it came, with the same total.
    """
    count = keys.numel
    order = _radix_argsort(keys, length)
    keys, places = emit.lookup(keys, order), emit.iota(count)

    def absorb(step: Tensor, partial: Tensor) -> Tensor:
        before = places - _power_of_two(step)
        clamped = binary("Max", before, 0)
        apart = (before < 0) | (emit.lookup(keys, clamped) < keys)
        merged = reduction.pair(emit.gather(partial, axis, clamped), partial)
        return emit.where(emit.placed(apart, axis, partial.rank), partial, merged)

    totals = emit.loop(_bits(count), take(emit.widened("arithmetic", values), axis, order), absorb)

    def place_of(is_edge: Tensor) -> Tensor:
        table = emit.scatter_elements(emit.full((length + 1,), 0), 0, emit.where(is_edge, keys, length), places)
        return emit.lookup(table, keys)

    first, last = place_of(keys > _previous(keys, -1)), place_of(keys < _next(keys, length))
    return keys, take(totals, axis, last), last - first + 1


def _radix_argsort(keys: Tensor, bound: Dim) -> Tensor:
    """A stable order of keys in [0, bound), one bit at a time. TensorRT's TopK stops at a few thousand."""
    places = emit.iota(keys.numel)

    def partition(step: Tensor, order: Tensor) -> Tensor:
        shifted = emit.lookup(keys, order) / _power_of_two(step)
        bit = shifted - shifted / 2 * 2
        ones_so_far = emit.running_total(bit)
        ones_after = emit.sliced(ones_so_far, 0, -1, emit.END, 1) - ones_so_far
        place = emit.where(bit > 0, as_tensor(keys.numel - 1) - ones_after, places - ones_so_far)
        return emit.scatter_elements(order, 0, place, order)

    return emit.loop(_bits(bound), places, partition)


_POWERS = constant([2**bit for bit in range(31)])


def _power_of_two(exponent: Tensor) -> Tensor:
    return emit.gather(_POWERS, 0, exponent)


def _bits(bound: Dim) -> Dim:
    """How many bits the numbers in [0, bound) need."""
    if isinstance(bound, int):
        return max(bound - 1, 0).bit_length()
    return emit.total(bound > _POWERS)
