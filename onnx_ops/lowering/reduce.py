"""The ways to write with a reduction."""

from __future__ import annotations

from onnx_ops import targets
from onnx_ops.lowering import addressing, emit, segments
from onnx_ops.lowering.combine import Reduction
from onnx_ops.lowering.expression import (
    Tensor,
    at_most,
    constant,
)
from onnx_ops.lowering.plan import Index, Plan
from onnx_ops.lowering.read import read, take
from onnx_ops.lowering.scatter import scatter_reduce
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
