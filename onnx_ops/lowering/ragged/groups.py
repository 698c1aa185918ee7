"""Reducing each group of neighbouring rows."""

from __future__ import annotations

from collections.abc import Callable

from onnx_ops import targets
from onnx_ops.formats.families import Reduce, can_reduce
from onnx_ops.graph import emit
from onnx_ops.graph.expression import Dim, Tensor, at_most, binary, product
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.indexing.plan import Index, Plan
from onnx_ops.lowering.indexing.write import write
from onnx_ops.lowering.ragged import bounds as group_bounds
from onnx_ops.lowering.reducing import segments
from onnx_ops.lowering.reducing.combine import Reduction
from onnx_ops.lowering.reducing.reduce import accumulate
from onnx_ops.targets import Strategy, tuning

# Rows that need never exist all at once: given places it computes those rows, and given None all of them.
Rows = Callable[[Tensor | None], Tensor]


def checked(bounds: Tensor, count: Dim, reduction: Reduction, cause: str) -> Tensor:
    """The bounds for `totals`, with a check unless its kernel has one, as it does on the CPU."""
    target = targets.current()
    has_kernel = targets.settings().has_kernels and can_reduce(reduction.dtype, reduction.name)
    return bounds if has_kernel and not target.minds_gpu else group_bounds.checked(bounds, count, cause)


def means(rows: Rows, bounds: Tensor, reduction: Reduction) -> Tensor:
    """Like `totals`, for the mean of floats. That of no rows is 0."""
    whole = emit.widened("arithmetic", rows(None))

    def by_kernel() -> Tensor:
        return Reduce(whole.dtype, "mean", None).node((bounds.numel - 1, *whole.shape[1:]), keys=bounds, rows=whole)

    def by_dividing() -> Tensor:
        starts, ends = group_bounds.starts_and_ends(bounds)
        sizes = binary("Max", emit.placed(ends - starts, 0, whole.rank), 1)
        return reduction.averaged(totals(rows, bounds, reduction), sizes)

    return by_kernel() if targets.settings().has_kernels and can_reduce(reduction.dtype, "mean") else by_dividing()


def totals(rows: Rows, bounds: Tensor, reduction: Reduction) -> Tensor:
    """Each group's reduction, in the arithmetic type. That of no rows is the identity. A mean is not yet divided."""
    whole, groups = emit.widened("arithmetic", rows(None)), bounds.numel - 1
    count, *row_shape = whole.shape
    has_kernel = can_reduce(reduction.dtype, reduction.name)
    reduction = Reduction("sum" if reduction.name == "mean" else reduction.name, whole.dtype)

    def blank(length: Dim) -> Tensor:
        return emit.full((length, *row_shape), reduction.identity, whole.dtype)

    def in_buckets() -> Tensor:
        starts, ends = group_bounds.starts_and_ends(bounds)
        filled = emit.true_positions(ends > starts)
        starts, lengths = emit.lookup(starts, filled), emit.lookup(ends - starts, filled)
        order, found = segments.in_buckets(starts, lengths, rows, whole, 0, reduction)
        return write(Plan(blank(groups), {0: Index(emit.lookup(filled, order), True, True)}, 0), found)

    def by_owners() -> Tensor:
        # The rows before the first bound and after the last have a group each, which is then dropped.
        owners = Index(group_bounds.passed(bounds, count), trusted=True)
        return emit.sliced(accumulate(Plan(blank(groups + 2), {0: owners}, 0), whole, reduction), 0, 1, -1, groups)

    def by_kernel() -> Tensor:
        return Reduce(whole.dtype, reduction.name, None).node((groups, *row_shape), keys=bounds, rows=whole)

    target = targets.current()
    large = not at_most(product(row_shape), tuning().short_row) and not at_most(whole.numel, tuning().few_reduced)
    return cheapest(
        Way(Strategy.GROUPS_BY_KERNEL, by_kernel, has_kernel),
        Way(
            Strategy.GROUPS_IN_BUCKETS,
            in_buckets,
            target.has_buckets and whole.numel != 0,
            large and not target.minds_gpu,
        ),
        Way(Strategy.GROUPS_BY_OWNERS, by_owners),
    )
