"""The ops that take an index for every element: gather, the scatters, take and put."""

from __future__ import annotations

import dataclasses

from onnx_ops import targets
from onnx_ops.aten import checks
from onnx_ops.aten.checks import Scalar
from onnx_ops.aten.registry import aten_op
from onnx_ops.errors import require
from onnx_ops.formats.families import can_reduce
from onnx_ops.graph import control, emit, guards, history, ranges
from onnx_ops.graph.expression import (
    INT64,
    Tensor,
    at_most,
    broadcast,
    cast,
    constant,
    exceeds,
    if_less,
    product,
    replaced,
    vector,
)
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.indexing.addressing import wrapped
from onnx_ops.lowering.indexing.edits import Edit
from onnx_ops.lowering.indexing.indices import axis_plan, counting, element_plan, moves_whole_rows, plan_of
from onnx_ops.lowering.indexing.layers import tuples_pay
from onnx_ops.lowering.indexing.plan import Index, Plan
from onnx_ops.lowering.indexing.read import may_fuse, read
from onnx_ops.lowering.indexing.write import write
from onnx_ops.lowering.reducing import reduce
from onnx_ops.lowering.reducing.combine import Reduction
from onnx_ops.lowering.reducing.scatter import scatter_reduce
from onnx_ops.targets import Strategy


@aten_op("gather.default")
def aten_gather(self: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """`out[i][j] = self[index[i][j]][j]` for dim 0, and likewise for the others.

    Args:
        self, dim: The tensor and its axis.
        index: A position along `dim` for each element of the result.
        sparse_grad: Ignored.

    Example:
        >>> onnx_ops.aten_gather(np.array([[1, 2], [3, 4]]), 1, np.array([[1], [0]])).tolist()
        [[2], [3]]
    """
    return _gather(self, dim, _in_range(self, dim, index))


@aten_op("take_along_dim.default", broadcasts=True)
def aten_take_along_dim(self: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather` after broadcasting the other dims, or of the flattened tensors when `dim` is None.

    Args:
        self, dim: The tensor and its axis.
        indices: int64 positions. With a `dim`, those past an end wrap round.

    Example:
        >>> onnx_ops.aten_take_along_dim(np.array([[1, 2], [3, 4]]), np.array([[1]]), 1).tolist()
        [[2], [4]]
    """
    checks.long_index(indices)
    if dim is None:
        return _gather(emit.flatten(self), 0, emit.flatten(ranges.checked(indices, self.numel, wraps=False)))
    require(self.rank == indices.rank, "self and indices must have the same rank")
    require(self.rank, "a 0-d tensor has no dim")
    axis = checks.axis_of(dim, self)
    common = broadcast(replaced(self.shape, axis, 1), replaced(indices.shape, axis, 1))
    wrapped_round = emit.expand(emit.modulo(indices.compact, self.shape[axis]), indices.shape)
    if replaced(self.shape, axis, 1) == common:
        return _gather(self, axis, emit.expand(wrapped_round, replaced(common, axis, indices.shape[axis])))
    # Expanding `self` could cost far more than the result.
    others = {other: counting(length, other, self.rank) for other, length in enumerate(self.shape)}
    return read(plan_of(self, others | {axis: Index(wrapped_round, trusted=True)}))


@aten_op("scatter.src", "scatter.reduce")
def aten_scatter(self: Tensor, dim: int, index: Tensor, src: Tensor, *, reduce: str | None = None) -> Tensor:
    """`out[index[i][j]][j] = src[i][j]` for dim 0. `reduce` may be "add" or "multiply".

    Args:
        self, dim: The tensor and its axis.
        index: A position along `dim` for each element that is written.
        src: The values. It may be larger than `index`.
        reduce: None overwrites.

    Example:
        >>> onnx_ops.aten_scatter(np.array([0, 0, 0]), 0, np.array([2, 0]), np.array([5, 6]))
        array([6, 0, 5])
    """
    return _scatter(self, dim, _in_range(self, dim, index), src, _legacy_reduction(reduce, self))


@aten_op("scatter.value", "scatter.value_reduce")
def aten_scatter_value(self: Tensor, dim: int, index: Tensor, value: Scalar, *, reduce: str | None = None) -> Tensor:
    """`aten_scatter` with one value for every index.

    Args:
        self, dim, index, reduce: As for `aten_scatter`.
        value: A number.

    Example:
        >>> onnx_ops.aten_scatter_value(np.array([0, 0, 0]), 0, np.array([2, 0]), 7)
        array([7, 0, 7])
    """
    src = emit.expand(checks.scalar(value, self.dtype), index.shape)
    return _scatter(self, dim, _in_range(self, dim, index), src, _legacy_reduction(reduce, self))


@aten_op("scatter_add.default")
def aten_scatter_add(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`out[index[i][j]][j] += src[i][j]` for dim 0.

    Args:
        self, dim, index, src: As for `aten_scatter`.

    Example:
        >>> onnx_ops.aten_scatter_add(np.array([0, 0]), 0, np.array([1, 1]), np.array([2, 3]))
        array([0, 5])
    """
    return _scatter(self, dim, _in_range(self, dim, index), src, checks.reduction("sum", self))


@aten_op("scatter_reduce.two")
def aten_scatter_reduce(
    self: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """A scatter that takes the "sum", "prod", "mean", "amax" or "amin" of what reaches each element.

    Args:
        self, dim, index, src: As for `aten_scatter`.
        reduce: The name of the reduction.
        include_self: Whether the old value of an element that is reached takes part.

    Example:
        >>> onnx_ops.aten_scatter_reduce(np.array([2, 2]), 0, np.array([1, 1]), np.array([1, 3]), "prod")
        array([2, 6])
    """
    return _scatter(self, dim, _in_range(self, dim, index), src, checks.reduction(reduce, self, include_self))


@aten_op("take.default")
def aten_take(self: Tensor, index: Tensor) -> Tensor:
    """The elements at `index` of the flattened tensor.

    Args:
        self: The tensor to read.
        index: int64 positions, in the shape of the result.

    Example:
        >>> onnx_ops.aten_take(np.array([[1, 2], [3, 4]]), np.array([3, 0]))
        array([4, 1])
    """
    checks.long_index(index)
    return read(axis_plan(emit.flatten(self), 0, ranges.checked(index, self.numel, wraps=True)))


@aten_op("put.default")
def aten_put(self: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """`self` with `source` written, or added, at `index` of the flattened tensor.

    Args:
        self, index: As for `aten_take`.
        source: One value for each position.
        accumulate: Whether to add instead of overwriting.

    Example:
        >>> onnx_ops.aten_put(np.array([[1, 2], [3, 4]]), np.array([3]), np.array([9])).tolist()
        [[1, 2], [3, 9]]
    """
    checks.long_index(index)
    checks.same_dtype(self, source)
    plan = axis_plan(emit.flatten(self), 0, emit.flatten(ranges.checked(index, self.numel, wraps=True)))
    values = checks.shaped(emit.flatten(source), plan.shape)
    result = reduce.accumulate(plan, values, checks.reduction("sum", self)) if accumulate else write(plan, values)
    return emit.reshape(result, self.shape)


def _legacy_reduction(name: str | None, self: Tensor) -> Reduction | None:
    require(name in (None, "add", "multiply"), "reduce must be add or multiply")
    return None if name is None else Reduction("sum" if name == "add" else "prod", self.dtype)


def _in_range(self: Tensor, dim: int, index: Tensor) -> Tensor:
    return ranges.checked(index, checks.at_least_1d(self).shape[checks.axis_of(dim, self)], wraps=False)


def _check_within(index: Tensor, other: Tensor, free_axis: int | None) -> None:
    require(index.rank == other.rank, f"the index must have the rank of {other}")
    for axis, (dim, limit) in enumerate(zip(index.shape, other.shape, strict=True)):
        if axis != free_axis and not at_most(dim, limit):  # PyTorch lets an empty index have any shape
            used = if_less(0, index.numel, dim, 0)
            guards.ensure_at_most(used, limit, f"the index is larger than {other} in dim {axis}")


def _is_short(index: Tensor, data: Tensor, axis: int) -> bool:
    """Whether the index is certain to be smaller than the data off its axis, and the target cannot take that."""
    smaller = any(map(exceeds, replaced(data.shape, axis), replaced(index.shape, axis)))
    return smaller and not targets.current().has_short_index


def _gather(self: Tensor, dim: int, index: Tensor) -> Tensor:
    axis, shape = checks.axis_of(dim, self), index.shape
    if index.numel == 0:
        return emit.full(shape, 0, self.dtype)
    data, index = checks.at_least_1d(self), checks.at_least_1d(index)
    _check_within(index, data, axis)
    plan = element_plan(data, axis, index)
    if (from_compact := _past_an_expansion(plan, axis)) is not None:
        return emit.reshape(from_compact, shape)
    rows_pay = moves_whole_rows(plan) and (targets.current().minds_cpu or may_fuse(plan))
    batched = axis > 0 and list(plan.indices) == [*range(axis + 1)] and index.shape[:axis] == data.shape[:axis]

    def in_batches() -> Tensor:
        positions = emit.expand(cast(plan.indices[axis].positions, INT64), plan.batch)
        return emit.gather_nd(data, emit.placed(positions, 0, axis + 2), plan.shape, batch_axes=axis)

    def directly() -> Tensor:
        result = emit.gather_elements(data, axis, wrapped(index, data.shape[axis]))
        covered, whole = product(replaced(index.shape, axis)), product(replaced(data.shape, axis))
        if targets.current().has_short_index or covered == whole:
            return result
        return control.branch(vector([covered]).equals(whole), result, emit.reshape(read(plan), index.shape), (index,))

    result = cheapest(
        Way(Strategy.ELEMENTS_IN_BATCHES, in_batches, batched, rows_pay and tuples_pay(data) and not may_fuse(plan)),
        Way(Strategy.ELEMENTS_BY_PLAN, lambda: read(plan), fast=rows_pay),
        Way(Strategy.ELEMENTS_DIRECTLY, directly, not _is_short(index, data, axis)),
    )
    return emit.reshape(result, shape)


def _past_an_expansion(plan: Plan, axis: int) -> Tensor | None:
    """As in `table[:, None].expand(...).gather(2, neighbours)`, where the expanded table dwarfs the result."""
    table = plan.data.compact
    repeated = [other for other in range(table.rank) if table.shape[other] != plan.data.shape[other]]
    if not repeated or axis in repeated or any(other not in plan.indices for other in repeated):
        return None
    first = Index(emit.placed(constant([0]), 0, len(plan.batch)), trusted=True)
    return emit.expand(read(plan_of(table, {**plan.indices, **dict.fromkeys(repeated, first)})), plan.shape)


def _scatter(self: Tensor, dim: int, index: Tensor, src: Tensor, reduction: Reduction | None) -> Tensor:
    axis = checks.axis_of(dim, self)
    checks.same_dtype(self, src)
    if index.numel == 0:
        return self
    data, index, src = map(checks.at_least_1d, (self, index, src))
    _check_within(index, data, axis)
    _check_within(index, src, None)
    values = emit.cropped(src, index.shape)
    plan = element_plan(data, axis, index)

    def by_plan() -> Tensor:
        return reduce.accumulate(plan, values, reduction) if reduction else write(plan, values)

    # An expanded index that covers only part of each row, or may, still moves rows within that part.
    partial = [
        other
        for other in range(axis + 1, data.rank)
        if index.compact.shape[other] == 1 and index.shape[other] not in (1, data.shape[other])
    ]

    def in_a_part() -> Tensor:
        other = partial[0]
        used, length = index.shape[other], data.shape[other]
        part = _scatter(emit.sliced(data, other, 0, used, used), axis, index, values, reduction)
        whole = emit.concat([part, emit.sliced(data, other, used, emit.END, length - used)], other)
        return dataclasses.replace(whole, shape=data.shape)

    def directly() -> Tensor:
        positions = wrapped(index, data.shape[axis])
        if reduction:
            return scatter_reduce(data, axis, positions, values, reduction)
        result = emit.scatter_elements(data, axis, positions, values)
        return history.noted(result, Edit(plan, values))

    target = targets.current()
    few = reduction is not None and reduce.may_be_few(data, values, reduction)
    has_kernel = targets.settings().has_kernels and reduction is not None and can_reduce(data.dtype, reduction.name)
    can_scatter = (target.has_reducing_scatter or not reduction) and not _is_short(index, data, axis)
    rows_pay = reduction is not None and (target.minds_cpu or reduction.name != "sum")
    result = cheapest(
        Way(Strategy.ELEMENTS_IN_A_PART, in_a_part, bool(partial), rows_pay),
        Way(Strategy.ELEMENTS_BY_PLAN, by_plan, fast=moves_whole_rows(plan) or few or has_kernel),
        Way(Strategy.ELEMENTS_DIRECTLY, directly, can_scatter),
    )
    return emit.reshape(result, self.shape)
