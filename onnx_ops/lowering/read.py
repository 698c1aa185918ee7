"""The ways to gather."""

from __future__ import annotations

from onnx_ops import targets
from onnx_ops.lowering import addressing, emit
from onnx_ops.lowering.expression import Tensor, at_most, exceeds, product, replaced
from onnx_ops.lowering.plan import Plan
from onnx_ops.lowering.strategy import SMALL, Strategy, cheapest

# Offsets cost a table as long as each indexed axis, which a few reads of a huge tensor cannot repay.
_LONGEST_TABLE = 2**16


def read(plan: Plan) -> Tensor:
    if 0 in plan.shape:
        return emit.full(plan.shape, 0, plan.data.dtype)
    leading = plan.adjacent and plan.first == 0 and len(plan.indices) > 1
    lengths = [plan.data.shape[axis] for axis, index in plan.indices.items() if not index.trusted]
    tables_cost = any(not at_most(n, _LONGEST_TABLE) for n in lengths)
    has_kernel = emit.widened("GatherND", plan.data) is plan.data
    grid = _is_grid(plan)
    return cheapest(
        Strategy("read by axes", lambda: _by_axes(plan), grid, grid and not _grid_shrinks(plan)),
        Strategy("read by tuples", lambda: _by_tuples(plan), leading, has_kernel and tables_cost),
        Strategy("read by offsets", lambda: take(*addressing.linearized(plan))),
    )


def take(data: Tensor, axis: int, positions: Tensor) -> Tensor:
    """One gather along one axis. On the CPU, Gather is slow to copy rows of one element."""
    shape = replaced(data.shape, axis, *positions.shape)

    def by_elements() -> Tensor:
        flat = emit.flatten(positions)
        index = addressing.spread(flat, data.shape[axis], axis, replaced(data.shape, axis, *flat.shape))
        return emit.reshape(emit.gather_elements(data, axis, index), shape)

    large = not at_most(product(shape), SMALL)
    fast = targets.current().minds_cpu and product(data.shape[axis + 1 :]) == 1 and positions.numel != 1 and large
    return cheapest(
        Strategy("take elements", by_elements, fast=fast),
        Strategy("take rows", lambda: emit.gather(data, axis, positions)),
    )


def _by_tuples(plan: Plan) -> Tensor:
    return emit.gather_nd(plan.data, addressing.coordinates(plan, plan.last + 1), plan.shape)


def _is_grid(plan: Plan) -> bool:
    """Whether the indices form an outer product, as in `x[rows[:, None], columns]`."""
    rank = len(plan.batch)
    varying = [addressing.varying_axes(index.positions, rank) for index in plan.indices.values()]
    return plan.adjacent and rank > 1 and varying == [[axis] for axis in range(rank)]


def _grid_shrinks(plan: Plan) -> bool:
    """Whether a step of reading by axes is known to be larger than the result."""
    return any(exceeds(plan.data.shape[axis], plan.batch[axis - plan.first]) for axis in list(plan.indices)[:-1])


def _by_axes(plan: Plan) -> Tensor:
    result = plan.data
    for axis in reversed(list(plan.indices)):  # the innermost copies the shortest rows, so it goes while small
        result = take(result, axis, emit.flatten(plan.indices[axis].positions))
    return result
