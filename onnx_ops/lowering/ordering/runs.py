"""Runs of equal neighbours, and the distinct values that they reveal."""

from __future__ import annotations

from onnx_ops import targets
from onnx_ops.graph import control, emit
from onnx_ops.graph.expression import BOOL, INT64, Dim, Tensor, at_most, cast, vector
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.indexing import counts
from onnx_ops.lowering.indexing.read import take
from onnx_ops.lowering.ordering import sort
from onnx_ops.targets import Strategy, tuning


def starts_a_run(x: Tensor) -> Tensor:
    """Whether each element of a vector, or each row of a matrix, differs from the one before. NaN always does."""
    keys = emit.widened("arithmetic", x)
    differs = ~keys.equals(counts.previous(keys))
    differs = counts.count_set(differs, 1) > 0 if x.rank > 1 else differs
    return differs | emit.iota(x.shape[0]).equals(0)


def ends(starts: Tensor, total: Dim) -> Tensor:
    """Each run ends where the next starts."""
    return emit.sliced(emit.concat([starts, vector([total])], 0), 0, 1, emit.END, starts.numel)


def consecutive(x: Tensor, wanted: tuple[bool, bool]) -> tuple[Tensor, ...]:
    """The first row of each run and, as `wanted`, the run of each row and the length of each run."""
    is_start = starts_a_run(x)
    starts = emit.true_positions(is_start)
    return _kept(wanted, take(x, 0, starts), emit.running_total(is_start) - 1, ends(starts, x.shape[0]) - starts)


def distinct(x: Tensor, wanted: tuple[bool, bool]) -> tuple[Tensor, ...]:
    """As `consecutive` of the sorted rows, but with the runs of the rows in their first order."""
    emit.require_data_sizes()

    def by_sorting() -> tuple[Tensor, ...]:
        order = sort.row_order(x) if x.rank > 1 else sort.argsort(x, may_be_dense=False)
        values, run, lengths = consecutive(take(x, 0, order), (True, True))
        return _kept(wanted, values, emit.scatter_elements(run, 0, order, run), lengths)

    def by_table_if_dense() -> tuple[Tensor, ...]:
        keys = cast(x, INT64)
        low, span, is_dense = sort.dense_range(keys, tuning().table_share * x.numel)
        slots = keys - low
        tally = counts.tally((emit.size_of(span),), 0, slots)
        present = emit.true_positions(tally > 0)
        run = emit.lookup(emit.running_total(tally > 0) - 1, slots)
        by_table = _kept(wanted, cast(present + low, x.dtype), run, cast(emit.lookup(tally, present), INT64))
        return control.branches(is_dense, by_table, by_sorting(), (x, keys))

    return cheapest(
        Way(
            Strategy.DISTINCT_BY_TABLE,
            by_table_if_dense,
            x.rank == 1 and (x.dtype.is_integer() or x.dtype == BOOL),
            targets.current().minds_cpu and not at_most(x.numel, tuning().few_sorted),
        ),
        Way(Strategy.DISTINCT_BY_SORTING, by_sorting),
    )


def _kept(wanted: tuple[bool, bool], values: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    return values, *(x for x, is_wanted in zip(others, wanted, strict=True) if is_wanted)
