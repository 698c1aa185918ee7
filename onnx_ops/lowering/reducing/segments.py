"""Combining the rows that share a key, without a reducing scatter.

Each way takes 1-d `keys` in [0, length) and one row of `values` for each, along `axis`. It returns
keys, the reduction of all the rows that have each, and how many rows that was.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx_ops import targets
from onnx_ops.graph import control, emit
from onnx_ops.graph.expression import (
    Dim,
    Tensor,
    binary,
    larger,
    product,
    replaced,
)
from onnx_ops.lowering.indexing.counts import compacted
from onnx_ops.lowering.indexing.read import take
from onnx_ops.lowering.ordering import runs
from onnx_ops.lowering.ordering.sort import grouping_order
from onnx_ops.lowering.reducing.combine import Reduction
from onnx_ops.targets import tuning

Combined = tuple[Tensor, Tensor, Tensor]


def by_buckets(keys: Tensor, length: Dim, values: Tensor, axis: int, reduction: Reduction) -> Combined:
    """Sort, and reduce each run of equal keys. Each key is returned once."""
    order = grouping_order(keys, length)
    starts = emit.true_positions(runs.starts_a_run(emit.lookup(keys, order)))
    counts = runs.ends(starts, keys.numel) - starts

    def rows(places: Tensor) -> Tensor:
        return emit.gather(values, axis, emit.gather(order, 0, places))

    by_count, totals = in_buckets(starts, counts, rows, values, axis, reduction)
    return emit.lookup(keys, emit.lookup(order, emit.lookup(starts, by_count))), totals, emit.lookup(counts, by_count)


def in_buckets(
    starts: Tensor, counts: Tensor, rows: Callable[[Tensor], Tensor], like: Tensor, axis: int, reduction: Reduction
) -> tuple[Tensor, Tensor]:
    """Reduce together the runs that have equally many rows, at least one. Returns their order, and their totals.

    Such runs form a dense block, so nothing is padded, and a hub is just a block of its own.
    """
    by_count = grouping_order(counts, emit.END)
    starts, counts = emit.lookup(starts, by_count), emit.lookup(counts, by_count)
    block_rows = larger(tuning().block // larger(product(replaced(like.shape, axis)), 1), 1)
    firsts = emit.true_positions(runs.starts_a_run(counts + emit.running_total(counts) / block_rows))
    # What can be is done before the loop, each of whose nodes runs for every block.
    first_runs, last_runs = emit.placed(firsts, 0, 2), emit.placed(runs.ends(firsts, counts.numel), 0, 2)
    lengths, column_of_starts = emit.lookup(counts, firsts), emit.placed(starts, 0, 2)

    def block(step: Tensor) -> Tensor:
        first, end = (emit.size_of(emit.gather(limits, 0, step)) for limits in (first_runs, last_runs))
        offsets = emit.iota(emit.size_of(emit.gather(lengths, 0, step)))
        places = emit.sliced(column_of_starts, 0, first, end, end - first) + offsets
        # The runs go first: ONNX Runtime is slow to reduce a short leading axis.
        return reduction.along(emit.widened("arithmetic", rows(places)), axis + 1)

    dtype = targets.current().wide("arithmetic", like.dtype)
    return by_count, control.concat_loop(firsts.numel, block, axis, replaced(like.shape, axis, counts.numel), dtype)


def by_scan(keys: Tensor, length: Dim, values: Tensor, axis: int, reduction: Reduction) -> Combined:
    """Sort, then let each row take in the rows 1, 2, 4 and so on before it that share its key.

    No shape depends on the data, so every key is returned as often as it came, with the same total.
    """
    count, order = keys.numel, grouping_order(keys, length)
    keys, places = emit.lookup(keys, order), emit.iota(count)

    def absorb(distance: Tensor, partial: Tensor) -> tuple[Tensor]:
        before = places - distance
        clamped = binary("Max", before, 0)
        apart = (before < 0) | (emit.lookup(keys, clamped) < keys)
        merged = reduction.pair(emit.gather(partial, axis, clamped), partial)
        return (emit.where(emit.placed(apart, axis, partial.rank), partial, merged),)

    (totals,) = control.doubling(count, (take(emit.widened("arithmetic", values), axis, order),), absorb)
    is_start = runs.starts_a_run(keys)
    starts, following = compacted(is_start, count + 1, count), emit.running_total(is_start)
    first, end = emit.lookup(starts, following - 1), emit.lookup(starts, following)
    return keys, take(totals, axis, end - 1), end - first
