"""The ways to write with a reduction."""

from __future__ import annotations

from onnx_ops import targets
from onnx_ops.formats.families import Reduce, can_reduce
from onnx_ops.graph import emit, history
from onnx_ops.graph.expression import (
    INT64,
    Tensor,
    at_most,
    cast,
    constant,
    exceeds,
    is_static,
    product,
    replaced,
    smaller,
    vector,
)
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.indexing import addressing, layers
from onnx_ops.lowering.indexing.edits import Edit
from onnx_ops.lowering.indexing.plan import Index, Plan
from onnx_ops.lowering.indexing.read import read, take
from onnx_ops.lowering.indexing.repeats import last_writers
from onnx_ops.lowering.indexing.write import along_one_axis, fitted, write
from onnx_ops.lowering.reducing import few, segments
from onnx_ops.lowering.reducing.combine import Reduction
from onnx_ops.lowering.reducing.scatter import scatter_reduce
from onnx_ops.targets import Strategy, tuning


def accumulate(plan: Plan, values: Tensor, reduction: Reduction, may_be_small: bool = True) -> Tensor:
    """`plan.data` with `values`, which broadcast, reduced into the selected elements."""
    values = fitted(values, plan.shape)
    if 0 in plan.shape:
        return plan.data
    target = targets.current()
    view, axis, positions, rows = along_one_axis(plan, values)
    keys = addressing.scaled(Index(positions, trusted=len(plan.indices) > 1), view.shape, axis)

    def in_place() -> Tensor:
        total = emit.widened("arithmetic", emit.expand(values, plan.shape))
        return write(plan, reduction.finish(read(plan), total, constant(1)))

    def by_kernel() -> Tensor:
        start = emit.widened("arithmetic", emit.moved(view, axis, 0))
        kernel = Reduce(start.dtype, reduction.name, "onto" if reduction.include_self else "over")
        return emit.moved(
            cast(kernel.node(data=start, keys=positions, rows=emit.moved(rows, axis, 0)), view.dtype), 0, axis
        )

    def unless_small(general: Tensor, is_slow_if_small: bool) -> Tensor:
        """Sizes that are unknown may turn out those of a molecule."""
        pays = may_be_small and is_slow_if_small and target.minds_cpu and not targets.settings().spares_scatters
        return cheapest(
            Way(
                Strategy.SMALL_AFTER_A_LOOK,
                lambda: few.if_small(view, axis, positions, rows, reduction, general),
                target.has_reducing_scatter and not is_static(rows),
                pays,
            ),
            Way(Strategy.ANY_SIZE_ALIKE, lambda: general),
        )

    def by_buckets() -> Tensor:
        return unless_small(_by_buckets(view, axis, keys, rows, reduction), True)

    def in_an_excerpt() -> Tensor:
        return unless_small(_in_an_excerpt(view, axis, keys, rows, reduction), True)

    def by_scatter() -> Tensor:
        general = scatter_reduce(view, axis, emit.placed(positions, axis, view.rank), rows, reduction)
        return unless_small(general, wide_rows and few.suits_scatter_nd(view, reduction))

    # The kernel takes its data widened, and with the axis first.
    is_converted = product(view.shape[:axis]) != 1 or not emit.has_kernel("arithmetic", view)
    kernel_pays = not (is_converted and exceeds(view.numel, tuning().sparse_share * rows.numel))
    wide_rows = not at_most(plan.row, tuning().short_row)
    # The Reduce operators are inexact for large integers.
    has_buckets = target.has_buckets and reduction.dtype.is_floating_point()
    buckets_pay = not target.minds_gpu and wide_rows and not _scatter_is_cheap(view, rows, reduction)
    buckets_pay &= not targets.settings().spares_scatters
    result = cheapest(
        Way(Strategy.REDUCE_DISTINCT, in_place, plan.distinct),
        Way(Strategy.REDUCE_BY_KERNEL, by_kernel, can_reduce(view.dtype, reduction.name), kernel_pays),
        Way(Strategy.REDUCE_BY_BUCKETS, by_buckets, has_buckets, buckets_pay),
        Way(
            Strategy.REDUCE_IN_AN_EXCERPT, in_an_excerpt, target.has_reducing_scatter, may_be_few(view, rows, reduction)
        ),
        Way(Strategy.REDUCE_BY_SCATTER, by_scatter, target.has_reducing_scatter),
        Way(Strategy.REDUCE_BY_SCAN, lambda: _by_scan(view, axis, keys, rows, reduction)),
    )
    result = emit.reshape(result, plan.data.shape)
    is_to_a_cache = not plan.distinct and layers.may_be_few(plan) and layers.is_layer(plan.data)
    return history.noted(result, _as_a_write(plan, values, reduction)) if is_to_a_cache else result


def _as_a_write(plan: Plan, values: Tensor, reduction: Reduction) -> Edit:
    """The rows as they end up. Putting the layer back then writes just those, and the layer is never made."""
    shape = (*plan.shape[: plan.position], product(plan.batch), *plan.shape[plan.position + len(plan.batch) :])
    old, terms = (emit.reshape(x, shape) for x in (read(plan), emit.expand(values, plan.shape)))
    offsets, length = addressing.batch_offsets(plan)
    slots = emit.reshape(emit.expand(last_writers(offsets, length), plan.batch), shape[plan.position :][:1])
    excerpt = Plan(old, {plan.position: Index(slots, trusted=True)}, plan.position)
    totals = accumulate(excerpt, terms, reduction, may_be_small=False)
    return Edit(plan, emit.reshape(emit.gather(totals, plan.position, slots), plan.shape), repeats_agree=True)


def _by_buckets(data: Tensor, axis: int, keys: Tensor, rows: Tensor, reduction: Reduction) -> Tensor:
    length = data.shape[axis]
    hit, totals, counts = segments.by_buckets(keys, length, rows, axis, reduction)
    if not _is_one_pass(data, reduction) or exceeds(length, 2 * keys.numel):
        return _written(data, axis, (hit, totals, counts), reduction, True)
    # Adding a row to each of the data's spares reading and writing those that were hit. -0.0 changes no number.
    slots = emit.scatter_elements(emit.full((length,), -1), 0, hit, emit.iota(hit.numel))
    padded_totals = emit.concat([totals, emit.full(replaced(data.shape, axis, 1), -0.0, data.dtype)], axis)
    return data + take(padded_totals, axis, slots)


def _by_scan(data: Tensor, axis: int, keys: Tensor, rows: Tensor, reduction: Reduction) -> Tensor:
    return _written(data, axis, segments.by_scan(keys, data.shape[axis], rows, axis, reduction), reduction, False)


def _written(data: Tensor, axis: int, combined: segments.Combined, reduction: Reduction, distinct: bool) -> Tensor:
    hit, totals, counts = combined
    new = reduction.finish(take(data, axis, hit), totals, emit.placed(counts, axis, data.rank))
    return write(Plan(data, {axis: Index(hit, distinct, trusted=True)}, axis), new)


def may_be_few(data: Tensor, values: Tensor, reduction: Reduction) -> bool:
    """Whether a scatter's passes over the data could cost far more than the values do."""
    limits = (values.numel, tuning().sparse_share * values.numel, tuning().sparse_share * tuning().few_reduced)
    return not _is_one_pass(data, reduction) and not any(at_most(data.numel, limit) for limit in limits)


def _in_an_excerpt(data: Tensor, axis: int, keys: Tensor, rows: Tensor, reduction: Reduction) -> Tensor:
    """Copy out one row for each key (the excerpt), reduce into that of each key's last repeat, and write them back.

    Where there turn out to be more keys than rows in the data, the excerpt is the data itself.
    """
    count, length = keys.numel, data.shape[axis]
    slots = back = cast(last_writers(keys, length), INT64)
    if at_most(count, length):
        picks = keys
    else:
        size, few = smaller(count, length), vector([count]) < length
        picks, back = (emit.where(few, emit.cropped(x, (size,)), emit.iota(size)) for x in (keys, slots))
        slots = emit.where(few, slots, keys)
    excerpt = scatter_reduce(take(data, axis, picks), axis, emit.placed(slots, axis, data.rank), rows, reduction)
    return write(Plan(data, {axis: Index(picks, trusted=True)}, axis), take(excerpt, axis, back), repeats_agree=True)


def _is_one_pass(data: Tensor, reduction: Reduction) -> bool:
    """For all but a plain sum, the scatter comes with several passes over the data."""
    return reduction.name == "sum" and reduction.include_self and emit.has_kernel("arithmetic", data)


def _scatter_is_cheap(data: Tensor, values: Tensor, reduction: Reduction) -> bool:
    small_data = at_most(data.numel, 8 * tuning().few_reduced)
    return at_most(values.numel, tuning().few_reduced) and (small_data or _is_one_pass(data, reduction))
