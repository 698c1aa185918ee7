"""The ways to write with a reduction."""

from __future__ import annotations

from onnx_ops import targets
from onnx_ops.lowering import addressing, emit, segments
from onnx_ops.lowering.combine import Reduction
from onnx_ops.lowering.expression import Tensor, at_most, constant, exceeds, larger
from onnx_ops.lowering.plan import Index, Plan
from onnx_ops.lowering.read import read, take
from onnx_ops.lowering.scatter import scatter_reduce
from onnx_ops.lowering.strategy import SHORT_ROW, Strategy, cheapest
from onnx_ops.lowering.write import along_one_axis, fitted, last_writers, write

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

    keys = addressing.scaled(Index(positions, trusted=len(plan.indices) > 1), view.shape[axis])

    def combined_first(combine: segments.Combine, distinct: bool) -> Tensor:
        hit, totals, counts = combine(keys, view.shape[axis], rows, axis, reduction)
        new = reduction.finish(take(view, axis, hit), totals, emit.placed(counts, axis, view.rank))
        return write(Plan(view, {axis: Index(hit, distinct, trusted=True)}, axis), new)

    def in_an_excerpt() -> Tensor:
        leaders = last_writers(keys, view.shape[axis])
        excerpt = scatter_reduce(take(view, axis, keys), axis, emit.placed(leaders, axis, view.rank), rows, reduction)
        return write(Plan(view, {axis: Index(keys, trusted=True)}, axis), take(excerpt, axis, leaders))

    def by_scatter() -> Tensor:
        return scatter_reduce(view, axis, emit.placed(positions, axis, view.rank), rows, reduction)

    wide_rows = not at_most(plan.row, SHORT_ROW)
    few = exceeds(view.numel, 16 * larger(rows.numel, _FEW_ELEMENTS))
    result = cheapest(
        Strategy("reduce distinct", in_place, plan.distinct),
        Strategy(
            "reduce by buckets",
            lambda: combined_first(segments.by_buckets, distinct=True),
            # The Reduce operators are inexact for large integers.
            target.has_nonzero and reduction.dtype.is_floating_point(),
            not target.minds_gpu and wide_rows and not _scatter_is_cheap(view, rows, reduction),
        ),
        Strategy(
            "reduce in an excerpt",
            in_an_excerpt,
            target.has_reducing_scatter,
            wide_rows and few and not _is_one_pass(view, reduction),
        ),
        Strategy("reduce by scatter", by_scatter, target.has_reducing_scatter),
        Strategy("reduce by scan", lambda: combined_first(segments.by_scan, distinct=False)),
    )
    return emit.reshape(result, plan.data.shape)


def _is_one_pass(data: Tensor, reduction: Reduction) -> bool:
    """For all but a plain sum, the scatter comes with several passes over the data."""
    return reduction.name == "sum" and reduction.include_self and emit.widened("arithmetic", data) is data


def _scatter_is_cheap(data: Tensor, values: Tensor, reduction: Reduction) -> bool:
    small_data = at_most(data.numel, 8 * _FEW_ELEMENTS)
    return at_most(values.numel, _FEW_ELEMENTS) and (small_data or _is_one_pass(data, reduction))
