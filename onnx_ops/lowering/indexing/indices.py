"""From PyTorch's kinds of index to a plan."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from onnxscript import ir

from onnx_ops.errors import require
from onnx_ops.graph import emit, guards
from onnx_ops.graph.expression import (
    BOOL,
    INT32,
    INT64,
    Dim,
    Tensor,
    cast,
    constant,
    exceeds,
    is_static,
    product,
    replaced,
)
from onnx_ops.lowering.indexing.addressing import wrapped
from onnx_ops.lowering.indexing.plan import Index, Plan

Key = Sequence[Tensor | None]


def is_mask(entry: Tensor | None) -> bool:
    return entry is not None and entry.dtype in (BOOL, ir.DataType.UINT8)


def integer_index(positions: Tensor, length: Dim) -> Index:
    require(positions.dtype in (INT32, INT64), f"an index must be int64 or int32, not {positions}")
    return Index(wrapped(positions, length))


def counting(count: Dim, axis: int = 0, rank: int = 1) -> Index:
    """The index 0, 1, 2 and so on, along one axis of the batch."""
    return Index(emit.placed(emit.iota(count), axis, rank), distinct=True, trusted=True)


def plan_of(data: Tensor, indices: dict[int, Index]) -> Plan:
    """As in NumPy, the batch replaces neighbouring indexed axes, and otherwise goes first."""
    first = min(indices)
    plan = Plan(data, indices, first if max(indices) - first + 1 == len(indices) else 0)
    if 0 in (data.shape[axis] for axis in indices):
        require(not exceeds(product(plan.batch), 0), "an index is out of range for an axis of size 0")
    return plan


def axis_plan(data: Tensor, axis: int, positions: Tensor) -> Plan:
    return plan_of(data, {axis: integer_index(positions, data.shape[axis])})


def matched(mask: Tensor, covered: tuple[Dim, ...]) -> Tensor:
    """A mask in a key, which does not broadcast."""
    guards.ensure_equal(mask.shape, covered, f"mask {mask} does not match the axes {list(covered)}")
    return emit.relabeled(mask, covered)


def merge_masked_axes(data: Tensor, key: Key) -> tuple[Tensor, dict[int, Tensor]]:
    """A view in which every entry of the key has one axis, and the entries by axis, with masks flattened.

    A 0-d mask covers no axis, so it gets a new one of size 1.
    """
    require(any(entry is not None for entry in key), "at least one index must be given")
    spans = [entry.rank if entry is not None and is_mask(entry) else 1 for entry in key]
    require(sum(spans) <= data.rank, f"too many indices for a tensor of rank {data.rank}")
    shape: list[Dim] = []
    entries, start = {}, 0
    for axis, (entry, span) in enumerate(zip(key, spans, strict=True)):
        covered = data.shape[start : start + span]
        shape.append(product(covered))
        start += span
        if entry is not None and is_mask(entry):
            entries[axis] = emit.reshape(cast(matched(entry, covered), BOOL), shape[-1:])
        elif entry is not None:
            entries[axis] = entry
    return emit.reshape(data, (*shape, *data.shape[start:])), entries


def key_plan(data: Tensor, key: Key) -> Plan:
    view, entries = merge_masked_axes(data, key)
    indices = {
        axis: Index(emit.true_positions(entry), distinct=True, trusted=True)
        if is_mask(entry)
        else integer_index(entry, view.shape[axis])
        for axis, entry in entries.items()
    }
    plan = plan_of(view, indices)
    masked = [axis for axis, entry in entries.items() if is_mask(entry)]
    if not is_static(data, *entries.values()) or all(
        indices[axis].positions.numel == plan.batch[-1] for axis in masked
    ):
        return plan
    return plan_of(view, indices | _broadcast_masks(plan, masked))


def _broadcast_masks(plan: Plan, masked: list[int]) -> dict[int, Index]:
    """The masks' positions at the length of the batch, which is often static.

    TVM cannot broadcast a length that depends on the data. Any integer indices must have static shapes.
    """
    lengths = {axis: Tensor(INT64, (), "Size", (plan.indices[axis].positions,)) for axis in masked}
    count = plan.batch[-1]
    if isinstance(count, int):
        common, steps = constant(count), emit.iota(count)
    else:
        common = functools.reduce(lambda a, b: emit.where(a.equals(1), b, a), lengths.values())
        steps = emit.measured(emit.iota(emit.size_of(common)))

    def stretched(axis: int) -> Index:
        guards.ensure(lengths[axis].equals(common) | lengths[axis].equals(1), "the masks and indices do not broadcast")
        picks = emit.where(lengths[axis].equals(common), steps, (lengths[axis] - 1) * 2)
        return Index(emit.lookup(plan.indices[axis].positions, picks), trusted=True)

    return {axis: stretched(axis) for axis in masked}


def row_mask(mask: Tensor) -> Tensor:
    """The mask without the trailing axes along which it was merely expanded."""
    small = mask.compact
    rank = max((axis + 1 for axis, dim in enumerate(small.shape) if dim != 1), default=0)
    if rank == mask.rank:
        return mask
    return emit.expand(emit.reshape(small, small.shape[:rank]), mask.shape[:rank])


def element_plan(data: Tensor, axis: int, index: Tensor) -> Plan:
    """The plan of `gather` or `scatter`: its result holds the elements of `index.shape`, in order.

    Axes along which the index was merely expanded are kept whole, so that they move as rows.
    """
    small = index.compact

    def whole(other: int) -> bool:
        return other != axis and small.shape[other] == 1 and index.shape[other] == data.shape[other]

    start = next(other for other in range(data.rank) if not whole(other))
    stop = next(other for other in reversed(range(data.rank)) if not whole(other)) + 1
    positions = emit.reshape(small, small.shape[start:stop])
    positions = emit.expand(positions, replaced(positions.shape, axis - start, index.shape[axis]))
    indices = {other: counting(index.shape[other], other - start, stop - start) for other in range(start, stop)}
    return plan_of(data, indices | {axis: integer_index(positions, data.shape[axis])})


def moves_whole_rows(plan: Plan) -> bool:
    """Whether an element plan found anything to keep whole."""
    return any(plan.data.shape[axis] != 1 for axis in plan.kept)
