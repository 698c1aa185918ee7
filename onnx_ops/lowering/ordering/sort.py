"""The one stable sort. NaN is larger than infinity, and the two zeros are equal, as in PyTorch."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np
from onnxscript import ir

from onnx_ops import targets
from onnx_ops.formats.families import Sort
from onnx_ops.graph import control, emit
from onnx_ops.graph.expression import (
    INT32,
    INT64,
    Dim,
    Tensor,
    as_tensor,
    at_most,
    binary,
    cast,
    exceeds,
    if_less,
    larger,
    product,
    smaller,
    vector,
)
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.indexing import counts
from onnx_ops.lowering.ordering import merging
from onnx_ops.targets import Strategy, tuning


def argsort(x: Tensor, descending: bool = False, may_be_dense: bool = True) -> Tensor:
    """The order of the last axis, with ties as they came."""
    length, target = x.shape[-1], targets.current()
    if at_most(length, 1) or x.numel == 0:
        return emit.full(x.shape, 0)
    limit = target.longest_sort
    keys = emit.widened("arithmetic", x)

    def by_kernel() -> Tensor:
        return emit.reshape(Sort(keys.dtype, descending).node(keys=emit.lines(keys)), keys.shape)

    def in_rows_if_dense() -> Tensor:
        low, span, is_dense = dense_range(keys, length // tuning().fewest_ties)
        offsets = cast(keys, INT64) - low
        order = _merged_rows(span - 1 - offsets if descending else offsets, emit.size_of(span), stable=True)
        return control.branch(is_dense, order, _stable(keys, descending), (keys,))

    return cheapest(
        Way(Strategy.SORT_BY_KERNEL, by_kernel, keys.dtype in Sort.types),
        Way(
            Strategy.SORT_IN_ROWS,
            in_rows_if_dense,
            x.rank == 1 and keys.dtype.is_integer() and not limit,
            may_be_dense and not target.minds_gpu and not at_most(length, tuning().few_reduced),
        ),
        Way(Strategy.SORT_WHOLE, lambda: _stable(keys, descending), not is_too_long(length, length)),
        Way(Strategy.SORT_BY_MERGING, lambda: _by_merging(keys, descending), bool(limit)),
    )


def is_too_long(count: Dim, length: Dim) -> bool:
    """Whether the target's TopK may refuse to pick `count` of `length`. Any other unknown count is likely small."""
    limit = targets.current().longest_sort
    return limit is not None and (exceeds(count, limit) or (count == length and not at_most(length, limit)))


def _by_merging(x: Tensor, descending: bool) -> Tensor:
    """Sort runs that TopK can take, and merge those."""
    *outer, length = x.shape
    width = larger(smaller(length, 2 ** tuning().sorted_run_bits), 1)
    runs = (length + width - 1) // width
    filler = emit.full((*outer, runs * width - length), _last_key(x.dtype, descending), x.dtype)
    table = emit.reshape(emit.concat([x, filler], x.rank - 1), (product(outer) * runs, width))
    in_runs = emit.reshape(_stable(table, descending), (product(outer), runs, width))
    order = in_runs + emit.placed(emit.strided(runs, width), 0, 2)
    order = emit.sliced(emit.reshape(order, (product(outer), runs * width)), 1, 0, length, length)
    keys, level = _moderate(emit.lines(x))
    return emit.reshape(merging.merged_order(order, width, runs, (keys, level), descending), x.shape)


def _last_key(dtype: ir.DataType, descending: bool) -> float:
    if dtype.is_floating_point():
        return -math.inf if descending else math.nan
    limits = np.iinfo(dtype.numpy())
    return limits.min if descending else limits.max


def dense_range(x: Tensor, room: Dim) -> tuple[Tensor, Tensor, Tensor]:
    """The start and the length of a range that holds 0 and these 1-d integers, and whether it fits in `room`."""
    low, high = counts.extent(x)
    return cast(low, INT64), cast(high - low, INT64) + 1, high - low < room


def grouping_order(keys: Tensor, bound: Dim) -> Tensor:
    """An ascending order of 1-d keys in [0, bound), of any length. On a GPU, ties may come in any order."""
    return _bit_by_bit(keys, bound) if targets.current().longest_sort else _merged_rows(keys, bound, stable=False)


def _top(keys: Tensor, descending: bool = False) -> tuple[Tensor, Tensor]:
    """The last axis sorted, and where each key came from. On CUDA, ties are not in order at every length."""
    length = keys.shape[-1]
    count = if_less(0, keys.numel, length, 0) if keys.rank > 1 else length  # sorting no rows may crash the runtime
    node = Tensor(keys.dtype, (), "TopK", (keys, vector([count])), {"axis": -1, "largest": int(descending)})
    shape = (*keys.shape[:-1], count)
    ordered, origin = emit.outputs(node, [Tensor(keys.dtype, shape), Tensor(INT64, shape)])
    return emit.reshape(ordered, keys.shape), emit.reshape(origin, keys.shape)


def _stable(x: Tensor, descending: bool = False) -> Tensor:
    """Sort, then sort again by each key's rank and a number that breaks its ties."""
    axis, length = x.rank - 1, x.shape[-1]
    keys, level = _moderate(x)
    ordered, origin = _top(keys, descending)
    tie_break = origin + cast(emit.gather_elements(level, axis, origin), INT64) * (0 - length if descending else length)
    flat = emit.flatten(ordered)
    is_tie = flat.equals(counts.previous(flat))
    rank = emit.reshape(emit.running_total(~is_tie), x.shape)
    reordered = emit.gather_elements(origin, axis, _top(rank * (8 * length) + tie_break)[1])

    def level_first() -> Tensor:
        """WebGPU's TopK takes no integers, but it keeps ties in order."""
        by_level = _top(cast(level, ir.DataType.FLOAT), descending)[1]
        by_key = _top(emit.gather_elements(keys, axis, by_level), descending)[1]
        return emit.gather_elements(by_level, axis, by_key)

    def after_a_look() -> Tensor:
        # A tie across two rows may raise a false alarm, unless each row's numbers lie above those before.
        numbers = emit.flatten(tie_break)
        if x.rank > 1:
            rows = emit.reshape(emit.strided(product(x.shape[:-1]), 8 * length), (*x.shape[:-1], 1))
            numbers = emit.flatten(tie_break + rows)
        disordered = emit.any_set(is_tie & (numbers < counts.previous(numbers)))
        return control.branch(disordered, reordered, origin, (is_tie, tie_break, origin))

    look_pays = targets.current().minds_cpu and not at_most(x.numel, tuning().few_sorted)
    return cheapest(
        Way(Strategy.TIES_BY_A_FIRST_SORT, level_first, not targets.current().has_integer_sort),
        Way(Strategy.TIES_AFTER_A_LOOK, after_a_look, fast=look_pays),
        Way(Strategy.TIES_BY_A_SECOND_SORT, lambda: reordered),
    )


def _moderate(x: Tensor) -> tuple[Tensor, Tensor]:
    """Keys that stay inside their type's limits, and a level from -2 to 3 that orders those which were moved.

    TopK's comparisons are undefined for NaN. On CUDA it pads with a limit, and may return the padding for a tie.
    """
    if not x.dtype.is_floating_point():
        limits = np.iinfo(x.dtype.numpy())
        level = cast(x.equals(int(limits.max)), x.dtype) - cast(x.equals(int(limits.min)), x.dtype)
        return x - level, level

    def count(*flags: Tensor) -> Tensor:
        return functools.reduce(operator.add, (cast(flag, INT32) for flag in flags))

    inside = float(np.nextafter(np.finfo(x.dtype.numpy()).max, 0, dtype=x.dtype.numpy()))
    level = count(x > inside, x.equals(math.inf)) - count(x < -inside, x.equals(-math.inf))
    keys = binary("Max", emit.where(x < inside, x, inside), -inside)
    return keys, level + count(emit.is_nan(x)) * 3


def _merged_rows(keys: Tensor, bound: Dim, stable: bool) -> Tensor:
    """The order of 1-d keys in [0, bound).

    TopK sorts many short rows far faster than one long one, and on all threads. A histogram of each
    row then merges them; the rows are kept few enough for it to be no larger than the keys.
    """
    count = keys.numel
    rows = 1 if bound == emit.END else larger(smaller(count // larger(bound, 1), tuning().sort_rows), 1)
    if rows == 1:
        return _stable(keys) if stable else _top(keys)[1]
    width = (count + rows - 1) // rows
    # A single row needs no merging, so all its keys share one cell: a huge bound then costs nothing.
    spacing = smaller(rows - 1, 1)
    cells = bound * spacing + 1
    filler = emit.expand(vector([bound]), (rows * width - count,))
    table = emit.reshape(emit.concat([keys, filler], 0), (rows, width))
    if stable:  # keys that differ have no ties
        origin = _top(table * width + emit.iota(width))[1]
        ordered = emit.gather_elements(table, 1, origin)
    else:
        ordered, origin = _top(table)
    cell = emit.flatten(ordered * spacing + emit.placed(emit.iota(rows, cells), 0, 2))
    by_row = emit.scatter_elements(emit.full((rows * cells,), 0), 0, cell, emit.full(cell.shape, 1), "add")

    def flipped(table: Tensor, *shape: Dim) -> Tensor:
        return emit.flatten(emit.transpose(emit.reshape(table, shape), (1, 0)))

    merged_ends = flipped(emit.running_total(flipped(by_row, rows, cells)), cells, rows)
    place = emit.iota(cell.numel) + emit.lookup(merged_ends - emit.running_total(by_row), cell)
    origin = emit.flatten(origin + emit.placed(emit.strided(rows, width), 0, 2))
    return emit.sliced(emit.scatter_elements(origin, 0, place, origin), 0, 0, count, count)


def _bit_by_bit(keys: Tensor, bound: Dim) -> Tensor:
    """A radix sort of 1-d keys in [0, bound), for a target whose TopK stops at a few thousand."""
    places = emit.iota(keys.numel)

    def partition(power: Tensor, order: Tensor) -> tuple[Tensor]:
        shifted = emit.lookup(keys, order) / power
        bit = shifted - shifted / 2 * 2
        ones_so_far = emit.running_total(bit)
        ones_after = emit.sliced(ones_so_far, 0, -1, emit.END, 1) - ones_so_far
        place = emit.where(bit > 0, as_tensor(keys.numel - 1) - ones_after, places - ones_so_far)
        return (emit.scatter_elements(order, 0, place, order),)

    return control.doubling(bound, (places,), partition)[0]


def row_order(table: Tensor) -> Tensor:
    """The order of a matrix's rows, as words in a dictionary: by the last column first, and the first column last."""
    count, width = table.shape

    def by_column(step: Tensor, order: Tensor) -> tuple[Tensor]:
        column = emit.lookup(emit.gather(table, 1, as_tensor(width - 1) - step), order)
        return (emit.lookup(order, argsort(column)),)

    return control.repeat(width, (emit.iota(count),), by_column)[0]
