"""The ways to overwrite. Where an index repeats, the last value wins, as in PyTorch on the CPU."""

from __future__ import annotations

from collections.abc import Sequence

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import emit, guards, history, nodes
from onnx_ops.graph.expression import (
    INT32,
    INT64,
    Shape,
    Tensor,
    at_most,
    cast,
    exceeds,
    padded,
    product,
    replaced,
    vector,
)
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.indexing import addressing
from onnx_ops.lowering.indexing.edits import Edit
from onnx_ops.lowering.indexing.plan import Plan
from onnx_ops.lowering.indexing.read import take
from onnx_ops.lowering.indexing.repeats import agreeing
from onnx_ops.targets import Strategy, tuning

_BUNDLE = 16  # writes
_PADDED = (ir.DataType.FLOAT, ir.DataType.DOUBLE)  # the types that Pad has on both providers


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
    edit, target, index = Edit(plan, values, conflict_free), targets.current(), plan.indices[plan.first]
    is_run = len(plan.indices) == 1 and plan.adjacent and (index.run_start is not None or index.positions.numel == 1)
    has_runs = target.has_tensor_scatter and targets.settings().opset >= 24 and plan.first > 0
    origins_pay = _origins_pay(plan) or (targets.settings().spares_scatters and not conflict_free and _is_dense(plan))
    result = cheapest(
        # On CUDA, TensorScatter takes longer than the other two.
        Way(Strategy.WRITE_A_RUN, lambda: _as_a_run(plan, values), is_run and has_runs, target.minds_cpu),
        Way(Strategy.WRITE_BY_ORIGINS, lambda: _by_origins(plan, values), fast=origins_pay),
        Way(Strategy.WRITE_ROWS, lambda: _by_rows(edit), fast=_rows_pay(plan, conflict_free)),
        Way(Strategy.WRITE_ELEMENTS, lambda: _by_elements(plan, values)),
    )
    return history.noted(result, edit)


def _as_a_run(plan: Plan, values: Tensor) -> Tensor:
    data, axis, index = plan.data, plan.first, plan.indices[plan.first]
    if index.run_start is None:
        start = emit.reshape(cast(index.positions, INT64), (1,))
        start = emit.where(start < 0, start + data.shape[axis], start)
    else:
        start = vector([index.run_start])
    block = emit.reshape(emit.expand(values, plan.shape), replaced(data.shape, axis, index.positions.numel))
    inputs = data, block, emit.expand(start, data.shape[:1])
    return Tensor(data.dtype, data.shape, "TensorScatter", inputs, {"axis": axis})


def _rows_pay(plan: Plan, conflict_free: bool) -> bool:
    target = targets.current()
    long_rows = target.minds_cpu and not at_most(plan.row, tuning().short_row)
    narrow = not target.minds_gpu or at_most(product(plan.data.shape[_depth(plan) :]), tuning().widest_row)
    if len(plan.indices) > 1:
        # Offsets need a Reshape of the result, which is one more copy when that is a graph output.
        is_small = at_most(tuning().negligible_share * product(plan.shape), plan.data.numel)
        return long_rows or (narrow and (conflict_free or is_small))
    count, length = product(plan.batch), plan.data.shape[plan.first]
    if at_most(product(plan.shape), tuning().few_written):
        return False
    if at_most(tuning().negligible_share * count, length):
        # Only ScatterElements reuses an intermediate's buffer. With an input's shared, its crawl is all the cost.
        is_input = plan.data.value is not None and nodes.unwrapped(plan.data.value).producer() is None
        return is_input and long_rows and narrow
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


def _by_rows(edit: Edit) -> Tensor:
    return emit.scatter_nd(edit.plan.data, addressing.coordinates(edit.plan, _depth(edit.plan)), agreeing(edit))


def _tuple_depth(plan: Plan) -> int:
    depth = _depth(plan)
    is_too_wide = exceeds(product(plan.data.shape[depth:]), tuning().widest_row) and targets.current().minds_gpu
    return plan.data.rank if is_too_wide else depth


def suits_tuples(plan: Plan) -> bool:
    """Whether writing by tuples of coordinates costs less than a copy of the data."""
    depth, cost = _tuple_depth(plan), tuning().tuple_cost
    count = product(addressing.grid(plan, depth))
    has_long_rows = not at_most(product(plan.data.shape[depth:]), cost // 8)
    return has_long_rows or at_most(count, tuning().few_written) or at_most(cost * count, plan.data.numel)


def write_together(edits: Sequence[Edit]) -> Tensor:
    """The data of the first of these writes after all of them, which must not overlap, by one scatter."""
    depth = max(map(_depth_of, edits))
    # Every write of a chain emits the scatter so far. Joining finished bundles once keeps that small.
    finished = (len(edits) - 1) // _BUNDLE * _BUNDLE
    parts = [edits[start : start + _BUNDLE] for start in range(0, finished, _BUNDLE)]
    parts += [[edit] for edit in edits[finished:]]
    return emit.scatter_nd(edits[0].plan.data, *_joined([_tuples(part, depth) for part in parts]))


def _depth_of(edit: Edit) -> int:
    """The depth at which it was last written, as working it out for each write of a chain would take long."""
    return next((depth for _, depth in reversed(edit.tuples)), 0) or _tuple_depth(edit.plan)


def _tuples(edits: Sequence[Edit], depth: int) -> tuple[Tensor, Tensor]:
    """Their coordinates and their rows."""
    last, key = edits[-1], (tuple(edits), depth)
    if key in last.tuples:
        return last.tuples[key]
    if len(edits) == 1:
        count, row = product(addressing.grid(last.plan, depth)), last.plan.data.shape[depth:]
        coordinates = emit.reshape(addressing.coordinates(last.plan, depth), (count, depth))
        found = coordinates, emit.reshape(agreeing(last), (count, *row))
    else:
        found = _joined([_tuples([edit], depth) for edit in edits])
    return last.tuples.setdefault(key, found)


def _joined(parts: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    coordinates, rows = zip(*parts, strict=True)
    return emit.concat(coordinates, 0), emit.concat(rows, 0)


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


def _origins_pay(plan: Plan) -> bool:
    """A CPU reads single elements several times as fast as it scatters them. All the lines share their origins."""
    target, data = targets.current(), plan.data
    has_lines = plan.adjacent and plan.row == 1 and exceeds(product(data.shape[: plan.first]), 1)
    is_dense = at_most(data.numel, tuning().origins_share * product(plan.shape)) and exceeds(data.numel, tuning().small)
    return target.minds_cpu and has_lines and is_dense and (not target.minds_gpu or data.dtype in _PADDED)


def _is_dense(plan: Plan) -> bool:
    """Whether a further copy of the data costs a CPU less than writing the rows element by element."""
    has_rows = targets.current().minds_cpu and not at_most(plan.row, tuning().short_row)
    return has_rows and at_most(plan.data.numel, tuning().sparse_share * product(plan.shape))


def _by_origins(plan: Plan, values: Tensor) -> Tensor:
    """Append the values to the data, and read each element of the result from where it then lies."""
    view, axis, positions, values = along_one_axis(plan, values)
    length, count = view.shape[axis], positions.numel
    dtype = INT32 if at_most(length + count, 2**31 - 1) else INT64
    origins = emit.scatter_elements(emit.iota(length, dtype=dtype), 0, positions, emit.iota(count, 1, dtype, length))
    if targets.current().minds_gpu and values.dtype in _PADDED and exceeds(length, count):
        # On CUDA, a Concat of unequal parts takes longer than all the rest.
        pads = vector((0,) * view.rank + replaced((0,) * view.rank, axis, length - count))
        values = Tensor(values.dtype, view.shape, "Pad", (values, pads))
    return emit.reshape(take(emit.concat([view, values], axis), axis, origins), plan.data.shape)
