"""The ways to gather."""

from __future__ import annotations

from onnx_ops import targets
from onnx_ops.graph import emit
from onnx_ops.graph.expression import Tensor, at_most, exceeds, product, replaced, static_part
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.indexing import addressing
from onnx_ops.lowering.indexing.edits import narrowed_first
from onnx_ops.lowering.indexing.layers import read_past_writes, tuples_pay
from onnx_ops.lowering.indexing.plan import Index, Plan
from onnx_ops.targets import Strategy, tuning


def read(plan: Plan) -> Tensor:
    if 0 in plan.shape:
        return emit.full(plan.shape, 0, plan.data.dtype)
    if len(plan.indices) > 1 and (early := read_past_writes(plan)) is not None:
        return early
    is_leading = plan.adjacent and plan.first == 0
    # A kept axis between the indices needs a coordinate too. A GPU minds that less than the nodes that check offsets.
    suits_tuples = len(plan.indices) > 1 and (is_leading or (targets.current().is_for_cuda and not plan.adjacent))
    tables_cost = any(
        not (index.trusted or at_most(plan.data.shape[axis], tuning().longest_table))
        for axis, index in plan.indices.items()
    )
    grid = _is_grid(plan)
    tuples_are_fast = tables_cost and tuples_pay(plan.data) and not is_a_neighbourhood(plan)
    return cheapest(
        Way(Strategy.READ_BY_AXES, lambda: _by_axes(plan), grid, grid and _grid_grows(plan)),
        Way(Strategy.READ_BY_TUPLES, lambda: _by_tuples(plan), suits_tuples, tuples_are_fast),
        Way(Strategy.READ_BY_OFFSETS, lambda: take(*addressing.linearized(plan))),
    )


def may_fuse(plan: Plan) -> bool:
    """Whether a program could take in these rows, if a Gather read them."""
    return targets.settings().has_kernels and plan.data.dtype.is_floating_point() and plan.last < plan.data.rank - 1


def is_a_neighbourhood(plan: Plan) -> bool:
    """As `points[batch, table]`, which a program would take in."""
    return may_fuse(plan) and len(plan.batch) > 1 and plan.adjacent and plan.first == 0


def take(data: Tensor, axis: int, positions: Tensor) -> Tensor:
    """One gather along one axis. On the CPU, Gather is slow to copy rows of one element."""
    early = narrowed_first(data, axis, positions.numel, lambda source, own: take(source, own, positions))
    if early is None:
        early = read_past_writes(Plan(data, {axis: Index(positions)}, axis))
    if early is not None:
        return early
    shape = replaced(data.shape, axis, *positions.shape)

    def by_elements() -> Tensor:
        flat = emit.flatten(positions)
        index = addressing.spread(flat, data.shape[axis], axis, replaced(data.shape, axis, *flat.shape))
        return emit.reshape(emit.gather_elements(data, axis, index), shape)

    def transposed() -> Tensor:
        rows = emit.gather(emit.moved(data, axis, 0), 0, positions)
        count = positions.rank
        return emit.transpose(rows, [*range(count, count + axis), *range(count), *range(count + axis, rows.rank)])

    large = not at_most(product(shape), tuning().small)
    crawls = targets.current().minds_cpu and product(data.shape[axis + 1 :]) == 1 and positions.numel != 1 and large
    has_long_columns = not at_most(static_part(data.shape[:axis]), tuning().short_row)
    is_table = at_most(data.numel, tuning().longest_table) and not exceeds(4 * data.shape[axis], positions.numel)
    return cheapest(
        Way(Strategy.TAKE_TRANSPOSED, transposed, axis > 0, crawls and has_long_columns and is_table),
        Way(Strategy.TAKE_ELEMENTS, by_elements, fast=crawls),
        Way(Strategy.TAKE_ROWS, lambda: emit.gather(data, axis, positions)),
    )


def _by_tuples(plan: Plan) -> Tensor:
    return emit.gather_nd(plan.data, addressing.coordinates(plan, plan.last + 1), plan.shape)


def _is_grid(plan: Plan) -> bool:
    """Whether the indices form an outer product, as in `x[rows[:, None], columns]`."""
    rank = len(plan.batch)
    varying = [addressing.varying_axes(index.positions, rank) for index in plan.indices.values()]
    return plan.adjacent and rank > 1 and varying == [[axis] for axis in range(rank)]


def _grid_grows(plan: Plan) -> bool:
    """Whether it is certain that no step of reading by axes is larger than the result."""
    return all(at_most(plan.data.shape[axis], plan.batch[axis - plan.first]) for axis in list(plan.indices)[:-1])


def _by_axes(plan: Plan) -> Tensor:
    result = plan.data
    for axis in reversed(list(plan.indices)):  # the innermost copies the shortest rows, so it goes while small
        result = take(result, axis, emit.flatten(plan.indices[axis].positions))
    return result
