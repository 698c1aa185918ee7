"""The ways to overwrite. Where an index repeats, the last value wins, as in PyTorch on the CPU."""

from __future__ import annotations

from onnx_ops import targets
from onnx_ops.graph import emit, guards
from onnx_ops.graph.expression import INT32, INT64, Dim, Shape, Tensor, at_most, padded, product, replaced
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.indexing import addressing
from onnx_ops.lowering.indexing.plan import Plan
from onnx_ops.targets import Strategy, tuning


def ranked(values: Tensor, rank: int) -> Tensor:
    """The values, not yet expanded, with leading axes of size 1 added or removed."""
    extra, small = max(values.rank - rank, 0), values.compact
    guards.ensure_equal(values.shape[:extra], (1,) * extra, f"values {values} do not broadcast to {rank} axes")
    return emit.reshape(small, padded(small.shape, rank)[extra:])


def fitted(values: Tensor, shape: Shape) -> Tensor:
    """As `ranked`, for values that must broadcast to `shape`."""
    dims = padded(values.shape, len(shape))[max(values.rank - len(shape), 0) :]
    guards.ensure_broadcasts(dims, shape, f"values {values} do not broadcast to the indexed shape {list(shape)}")
    return ranked(values, len(shape))


def write(plan: Plan, values: Tensor, repeats_agree: bool = False) -> Tensor:
    """`plan.data` with the selected elements replaced by `values`, which broadcast."""
    values = fitted(values, plan.shape)
    if 0 in plan.shape:
        return plan.data
    batch_axes = range(plan.position, plan.position + len(plan.batch))
    conflict_free = repeats_agree or plan.distinct or all(values.shape[axis] == 1 for axis in batch_axes)
    return cheapest(
        Way(Strategy.WRITE_ROWS, lambda: _by_rows(plan, values, conflict_free), fast=_rows_pay(plan, conflict_free)),
        Way(Strategy.WRITE_ELEMENTS, lambda: _by_elements(plan, values)),
    )


def _rows_pay(plan: Plan, conflict_free: bool) -> bool:
    target = targets.current()
    long_rows = target.minds_cpu and not at_most(plan.row, tuning().short_row)
    narrow = not target.minds_gpu or at_most(product(plan.data.shape[_depth(plan) :]), tuning().widest_row)
    if len(plan.indices) > 1:
        # Offsets need a Reshape of the result, which is one more copy when that is a graph output.
        return long_rows or (conflict_free and narrow)
    count, length = product(plan.batch), plan.data.shape[plan.first]
    if at_most(product(plan.shape), tuning().few_written) or at_most(tuning().negligible_share * count, length):
        return False
    if count == 1 and plan.first > 0:
        # One slice is few rows, whose width a GPU feels most. An axis of dynamic length is usually long.
        return long_rows and narrow and (isinstance(length, int) or not target.minds_gpu)
    return long_rows


def _depth(plan: Plan) -> int:
    """How many axes the coordinates cover: enough to cut the rows to a length that suits the target."""
    depth, shape = plan.last + 1, plan.data.shape
    while (
        targets.current().minds_gpu
        and depth < len(shape) - 1
        and not at_most(product(shape[depth:]), tuning().widest_row)
    ):
        if at_most(product(shape[depth + 1 :]), tuning().short_row):
            break
        depth += 1
    return depth


def _by_rows(plan: Plan, values: Tensor, conflict_free: bool) -> Tensor:
    values = emit.expand(values, plan.shape)
    if not conflict_free:
        values = _last_values(plan, values)
    return emit.scatter_nd(plan.data, addressing.coordinates(plan, _depth(plan)), values)


def _last_values(plan: Plan, values: Tensor) -> Tensor:
    """Give every repeat of an index the value of the last, so that the order of writes cannot matter."""
    offsets, length = addressing.batch_offsets(plan)
    shape = (*plan.shape[: plan.position], emit.flatten(offsets).numel, *plan.shape[plan.position + offsets.rank :])
    return emit.gather(emit.reshape(values, shape), plan.position, last_writers(offsets, length))


def last_writers(offsets: Tensor, length: Dim) -> Tensor:
    """For each offset, the flat position of its last repeat. On a GPU it is some one repeat, the same for all."""
    flat = emit.flatten(offsets)
    dtype = INT32 if at_most(flat.numel, 2**31 - 1) else INT64
    table = emit.scatter_elements(emit.full((length,), 0, dtype), 0, flat, emit.iota(flat.numel, dtype=dtype))
    return emit.lookup(table, offsets)


def along_one_axis(plan: Plan, values: Tensor) -> tuple[Tensor, int, Tensor, Tensor]:
    """The write as a view of the data, an axis, 1-d positions along it, and values expanded to match."""
    view, axis, offsets = addressing.linearized(plan)
    positions = emit.flatten(offsets)
    shape = replaced(view.shape, axis, positions.numel)
    if values.numel == 1:
        return view, axis, positions, emit.expand(emit.reshape(values, ()), shape)
    return view, axis, positions, emit.reshape(emit.expand(values, plan.shape), shape)


def _by_elements(plan: Plan, values: Tensor) -> Tensor:
    view, axis, positions, values = along_one_axis(plan, values)
    index = addressing.spread(positions, view.shape[axis], axis, values.shape)
    return emit.reshape(emit.scatter_elements(view, axis, index, values), plan.data.shape)
