"""A plan's indices as the operators take them: linear offsets, or tuples of coordinates."""

from __future__ import annotations

import functools
import operator

from onnx_ops import targets
from onnx_ops.graph import emit
from onnx_ops.graph.expression import (
    INT32,
    INT64,
    Dim,
    Shape,
    Tensor,
    at_most,
    cast,
    constant,
    larger,
    padded,
    product,
    replaced,
    static_part,
)
from onnx_ops.lowering.indexing.plan import Index, Plan
from onnx_ops.targets import tuning


def wrapped(positions: Tensor, length: Dim) -> Tensor:
    """Positions for an operator that counts negative ones from the end, unless the target's cannot."""
    if targets.current().has_negative_indices:
        return positions
    # A position below -length must stay out of range, not be wrapped a second time.
    return emit.where((positions < 0) & (positions > -1 - length), positions + length, positions)


def table_pays(shape: Shape, axis: int) -> bool:
    """Whether a table as long as this axis is certain to be short, or negligible beside the data."""
    return (
        at_most(shape[axis], tuning().longest_table) or static_part(replaced(shape, axis)) >= tuning().negligible_share
    )


def scaled(index: Index, shape: Shape, axis: int, stride: Dim = 1) -> Tensor:
    """`position * stride` as int64, with the position in [0, shape[axis]).

    Plain arithmetic would turn a position that is out of range into a neighbour's offset. Looking it up
    wraps, checks and multiplies in one node.
    """
    length = shape[axis]
    if not index.trusted and (table_pays(shape, axis) or at_most(length, index.positions.numel)):
        return emit.lookup(emit.strided(length, stride), index.positions)
    return checked(index, length) * stride


def checked(index: Index, length: Dim) -> Tensor:
    """The positions as int64 in [0, length), at a cost that does not follow the length."""
    positions = cast(index.positions, INT64)
    if index.trusted:
        return positions
    # The turns that a position makes round the axis must be 0 or -1: the two places in a table of one.
    remainder = emit.modulo(positions, length)
    return remainder + emit.lookup(constant([0]), (positions - remainder) / larger(length, 1))


def spread(positions: Tensor, length: Dim, axis: int, shape: Shape) -> Tensor:
    """1-d positions along `axis`, repeated to one for each element of `shape`."""
    if (
        positions.dtype == INT64
        and at_most(length, 2**31 - 1)
        and at_most(larger(length, tuning().large), product(shape))
    ):
        positions = emit.lookup(emit.iota(length, dtype=INT32), positions)  # halves the bytes written
    return emit.expand(emit.aligned(positions, axis, len(shape)), shape)


def batch_offsets(plan: Plan) -> tuple[Tensor, Dim]:
    """Each batch element's offset among the indexed axes alone, and the number of such offsets."""
    lengths = [plan.data.shape[axis] for axis in plan.indices]
    indices = list(plan.indices.values())
    if len(indices) == 1:
        return indices[0].positions, lengths[0]
    terms = [
        scaled(index, plan.data.shape, axis, product(lengths[i + 1 :]))
        for i, (axis, index) in enumerate(plan.indices.items())
    ]
    return functools.reduce(operator.add, terms), product(lengths)


def linearized(plan: Plan) -> tuple[Tensor, int, Tensor]:
    """A view of the data, an axis and offsets, such that a Gather of them is the plan's result."""
    shape = plan.data.shape
    if plan.adjacent:
        offsets, length = batch_offsets(plan)
        return emit.reshape(plan.data, (*shape[: plan.first], length, *shape[plan.last + 1 :])), plan.first, offsets
    depth = plan.last + 1
    strides = [product(shape[axis + 1 : depth]) for axis in range(depth)]
    kept = [axis for axis in plan.kept if axis < depth]
    terms = {axis: scaled(index, shape, axis, strides[axis]) for axis, index in plan.indices.items()}
    terms |= {axis: emit.strided(shape[axis], strides[axis]) for axis in kept}
    terms = {axis: _aligned(plan, depth, axis, term) for axis, term in terms.items()}
    if kept == [*range(1, len(kept) + 1)] and _one_table_pays(shape, len(kept) + 1):
        # As in `x[i, :, j]`: the first index looks up the kept axes' offsets along with its own.
        lead = shape[: len(kept) + 1]
        table = emit.reshape(emit.strided(product(lead), strides[kept[-1]]), lead)
        terms = {axis: terms[axis] for axis in plan.indices} | {0: emit.gather(table, 0, plan.indices[0].positions)}
    offsets = functools.reduce(operator.add, terms.values())
    view = emit.reshape(plan.data, (product(shape[:depth]), *shape[depth:]))
    return view, 0, emit.reshape(offsets, grid(plan, depth))


def _one_table_pays(shape: Shape, depth: int) -> bool:
    """Whether a table over the first `depth` axes has long rows, and is small beside the data."""
    is_small = static_part(shape[depth:]) >= tuning().negligible_share
    return is_small and not at_most(product(shape[1:depth]), tuning().short_row)


def columns(plan: Plan, depth: int) -> list[Index]:
    """An index for each of the first `depth` axes of the data. They broadcast to the rows of the plan's result."""
    found = []
    for axis in range(depth):
        index = plan.indices.get(axis) or Index(emit.iota(plan.data.shape[axis]), trusted=True)
        found.append(Index(_aligned(plan, depth, axis, cast(index.positions, INT64)), trusted=index.trusted))
    return found


def coordinates(plan: Plan, depth: int) -> Tensor:
    """Those columns as tuples."""
    shape = grid(plan, depth)
    parts = [emit.reshape(index.positions, (*index.positions.shape, 1)) for index in columns(plan, depth)]
    return emit.concat([emit.expand(part, (*shape, 1)) for part in parts], len(shape))


def grid(plan: Plan, depth: int) -> Shape:
    return plan.shape[: len(plan.shape) - (plan.data.rank - depth)]


def _aligned(plan: Plan, depth: int, axis: int, term: Tensor) -> Tensor:
    rank = len(grid(plan, depth))
    if axis in plan.indices:
        return emit.aligned(term, plan.position + len(plan.batch) - term.rank, rank)
    return emit.aligned(term, plan.result_axis(axis), rank)


def varying_axes(positions: Tensor, rank: int) -> list[int]:
    return [axis for axis, dim in enumerate(padded(positions.shape, rank)) if dim != 1]
