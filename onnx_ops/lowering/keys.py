"""`x[key]` and `x[key] = values`, for a key of indices, masks and None."""

from __future__ import annotations

import functools

from onnx_ops import targets
from onnx_ops.errors import require
from onnx_ops.graph import emit, guards
from onnx_ops.graph.expression import (
    BOOL,
    INT64,
    Dim,
    Shape,
    Tensor,
    as_tensor,
    binary,
    cast,
    if_less,
    is_static,
    larger,
    padded,
    product,
    replaced,
)
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.indexing import indices, masks
from onnx_ops.lowering.indexing.counts import compacted
from onnx_ops.lowering.indexing.indices import Key, is_mask, key_plan, matched, merge_masked_axes, row_mask
from onnx_ops.lowering.indexing.plan import Index, Plan
from onnx_ops.lowering.indexing.read import read, take
from onnx_ops.lowering.indexing.write import fitted, ranked, write
from onnx_ops.lowering.reducing import reduce
from onnx_ops.lowering.reducing.combine import Reduction
from onnx_ops.lowering.reducing.reduce import accumulate
from onnx_ops.targets import Strategy


def select(self: Tensor, key: Key) -> Tensor:
    plan, shape = _plan(self, key)
    return emit.reshape(read(plan), shape) if len(shape) != 1 else emit.flatten(read(plan))


def _lone_mask(key: Key) -> tuple[int, Tensor] | None:
    """The first axis and the mask, if the key holds one mask and otherwise only None."""
    given = [(axis, entry) for axis, entry in enumerate(key) if entry is not None]
    return given[0] if len(given) == 1 and is_mask(given[0][1]) else None


def _plan(self: Tensor, key: Key) -> tuple[Plan, Shape]:
    """A plan and the shape of `self[key]`. They differ when an expanded mask is read as whole rows."""
    lone = _lone_mask(key)
    if not lone:
        return (plan := key_plan(self, key)), plan.shape
    merge_masked_axes(self, key)  # checks the whole mask, of which only the rows are used
    axis, mask = lone
    rows = row_mask(mask)
    plan = key_plan(self, [*key[:axis], rows])
    end = axis + 1 + mask.rank - rows.rank
    return plan, (*plan.shape[:axis], product(plan.shape[axis:end]), *plan.shape[end:])


def put(self: Tensor, key: Key, values: Tensor, reduction: Reduction | None) -> Tensor:
    lone = None if reduction else _lone_mask(key)
    if lone is not None and values.numel == 1:
        values = cast(values, self.dtype)  # PyTorch makes a masked_fill of this, which converts
    require(self.dtype == values.dtype, f"{values} must have the dtype of {self}")
    view, entries = merge_masked_axes(self, key)

    def by_plan() -> Tensor:
        plan, shape = _plan(self, key)
        rows = values if shape == plan.shape else emit.reshape(emit.expand(fitted(values, shape), shape), plan.shape)
        return emit.reshape(reduce.accumulate(plan, rows, reduction) if reduction else write(plan, rows), self.shape)

    def by_fill() -> Tensor:
        assert lone is not None
        axis, mask = lone
        value = fitted(values, replaced(view.shape, axis, padded(values.shape, view.rank)[axis - view.rank]))
        value = emit.reshape(value, replaced(value.shape, axis, *(1,) * mask.rank))
        mask = cast(matched(mask, self.shape[axis : axis + mask.rank]).compact, BOOL)
        return masks.fill(self, emit.placed(mask, axis, self.rank), value)

    def by_counting() -> Tensor:
        assert lone is not None
        axis, mask = lone[0], entries[lone[0]]
        rows = fitted(values, replaced(view.shape, axis, emit.total(mask)))
        given = rows.shape[axis]
        sources = (emit.running_total(mask) - 1) * if_less(1, given, 1, 0)
        both = emit.concat([view, emit.expand(rows, replaced(view.shape, axis, given))], axis)
        return emit.reshape(take(both, axis, masks.origins(mask, sources)), self.shape)

    target, masked = targets.current(), any(map(is_mask, key))
    counts = not target.has_nonzero or (target.is_captured and is_static(self, values, *entries.values()))
    return cheapest(
        Way(Strategy.PUT_BY_FILL, by_fill, bool(lone is not None and ranked(values, view.rank).shape[lone[0]] == 1)),
        Way(Strategy.PUT_BY_COUNTING, by_counting, bool(lone is not None) and view.numel != 0, counts),
        Way(Strategy.PUT_BY_PADDING, lambda: _put_by_padding(self, key, values, reduction), masked, counts),
        Way(Strategy.PUT_BY_PLAN, by_plan, target.has_nonzero or not masked),
    )


def _put_by_padding(data: Tensor, key: indices.Key, values: Tensor, reduction: Reduction | None) -> Tensor:
    """`index_put` with each mask turned into as many positions as it could select.

    The surplus repeats the last real write, or adds zero.
    """
    view, entries = indices.merge_masked_axes(data, key)
    flags = {axis: entry for axis, entry in entries.items() if indices.is_mask(entry)}
    others = {axis: entry for axis, entry in entries.items() if axis not in flags}
    counts = {axis: emit.total(mask) for axis, mask in flags.items()}
    # A plan of the true shapes, which checks the arguments and is never emitted.
    true = indices.plan_of(
        view,
        {
            axis: Index(Tensor(INT64, (counts[axis],)))
            if axis in flags
            else indices.integer_index(entry, view.shape[axis])
            for axis, entry in entries.items()
        },
    )
    values = fitted(values, true.shape)
    cause = "the masks and indices do not broadcast"
    for length in (*counts.values(), *(padded(entry.shape, 1)[-1] for entry in others.values())):
        guards.ensure_broadcasts((length,), true.batch[-1:], cause)
    if 0 in true.shape or view.numel == 0 or values.numel == 0:
        return data
    count, count_axis = true.batch[-1], true.position + len(true.batch) - 1
    lengths = [mask.numel for mask in flags.values()] + [padded(entry.shape, 1)[-1] for entry in others.values()]
    capacity = count if isinstance(count, int) else functools.reduce(larger, lengths)
    if not isinstance(view.numel, int):
        capacity = if_less(0, view.numel, capacity, 0)  # the surplus needs an element to land on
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
            axis: Index(stretched(compacted(flags[axis], flags[axis].numel), 0, counts[axis]), trusted=True)
            if axis in flags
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
