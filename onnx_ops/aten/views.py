"""Views of a tensor, and the ops that write a view back."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Hashable, Sequence

from onnx_ops import targets
from onnx_ops.aten import checks
from onnx_ops.aten.checks import SymInt
from onnx_ops.aten.registry import aten_op
from onnx_ops.errors import require, require_support
from onnx_ops.graph import emit, guards, history, ranges
from onnx_ops.graph.expression import (
    Dim,
    Size,
    Tensor,
    as_tensor,
    at_most,
    cast,
    constant,
    exceeds,
    if_less,
    larger,
    product,
    replaced,
    smaller,
)
from onnx_ops.lowering.indexing import slices, views
from onnx_ops.lowering.indexing.addressing import wrapped
from onnx_ops.lowering.indexing.edits import Cut
from onnx_ops.lowering.indexing.indices import plan_of
from onnx_ops.lowering.indexing.plan import Index, Plan
from onnx_ops.lowering.indexing.read import read
from onnx_ops.lowering.indexing.write import fitted, write


@aten_op("select.int")
def aten_select(self: Tensor, dim: int, index: SymInt) -> Tensor:
    """The slice at `index` along `dim`, without that dim.

    Args:
        self, dim: The tensor and its axis.
        index: An integer, or a tensor that holds one.

    Example:
        >>> onnx_ops.aten_select(np.array([[1, 2], [3, 4]]), 1, -1)
        array([2, 4])
    """
    cut = _one_position(self, dim, index)
    position = as_tensor(cut.first) if cut.box else wrapped(as_tensor(cut.first), self.shape[cut.axis])
    return views.viewed(self, cut, lambda x, axis: emit.gather(x, axis, position))


def unbound(self: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """`unbind`, for a target that cannot slice integers. Elsewhere it stays PyTorch's own translation."""
    axis = checks.axis_of(dim, self)
    length = self.shape[axis]
    require_support(isinstance(length, int), f"the size of dim {dim} must be static")
    assert isinstance(length, int)
    return tuple(emit.gather(self, axis, as_tensor(position)) for position in range(length))


@aten_op("slice.Tensor")
def aten_slice(
    self: Tensor, dim: int = 0, start: SymInt | None = None, end: SymInt | None = None, step: SymInt = 1
) -> Tensor:
    """`self[start:end:step]` along `dim`.

    Args:
        self, dim: The tensor and its axis.
        start, end, step: Integers, or tensors that hold one. The step must be positive.

    Example:
        >>> onnx_ops.aten_slice(np.arange(6), 0, 1, None, 2)
        array([1, 3, 5])
    """
    return _slice(self, dim, start, end, step)


def narrowed(self: Tensor, dim: int, start: SymInt, end: SymInt, step: SymInt = 1) -> Tensor:
    """The `slice` into which PyTorch turns `narrow`, whose range must fit."""
    first, stop = checks.integer(start), checks.integer(end)
    _check_range(first, stop, self.shape[_axis(self, dim)])
    return history.guarded(_slice(self, dim, start, end, step))


@aten_op("narrow.default", "narrow.Tensor", "narrow_copy.default")
def aten_narrow(self: Tensor, dim: int, start: SymInt, length: SymInt) -> Tensor:
    """`length` slices along `dim` from `start`, which may be negative or a 0-d tensor.

    Args:
        self, dim: The tensor and its axis.
        start, length: The range, which must fit.

    Example:
        >>> onnx_ops.aten_narrow(np.arange(6), 0, np.array(-3), 2)
        array([3, 4])
    """
    axis = _axis(self, dim)
    require(not isinstance(start, Tensor) or start.rank == 0, "start must be 0-d")
    size, count, given = self.shape[axis], checks.integer(length), checks.integer(start)
    first = slices.from_front(given, size)
    require(not exceeds(0, count), "length must not be negative")
    require(not exceeds(count, size), f"the range does not fit in size {size}")
    if isinstance(given, int) or not exceeds(count, 0):
        _check_range(first, first + count, size)
    if isinstance(given, int):
        return emit.sliced(self, axis, first, first + count, count)
    # A gather leaves the start on the device.
    positions = ranges.checked(emit.iota(count) + if_less(first, 0, size, first), size, wraps=True)
    return read(Plan(self, {axis: Index(positions)}, axis))


@aten_op("copy.default", broadcasts=True)
def aten_copy(self: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    """`src` in the dtype and shape of `self`, as `self[...] = src` leaves it.

    Args:
        self: Only its type and shape count.
        src: It broadcasts to that shape.
        non_blocking: Ignored.

    Example:
        >>> onnx_ops.aten_copy(np.zeros(2), np.array([7]))
        array([7., 7.])
    """
    return emit.expand(cast(fitted(src, self.shape), self.dtype), self.shape)


@aten_op("select_scatter.default")
def aten_select_scatter(self: Tensor, src: Tensor, dim: int, index: SymInt) -> Tensor:
    """`self` with the slice at `index` along `dim` replaced by `src`.

    Args:
        self, dim, index: As for `aten_select`.
        src: A tensor in the shape of that slice.

    Example:
        >>> onnx_ops.aten_select_scatter(np.array([[1, 2], [3, 4]]), np.array([0, 0]), 1, 0).tolist()
        [[0, 2], [0, 4]]
    """
    cut = _one_position(self, dim, index)
    return views.written_back(self, cut, _copied(src, self, replaced(self.shape, cut.axis)))


@aten_op("slice_scatter.default")
def aten_slice_scatter(
    self: Tensor, src: Tensor, dim: int = 0, start: SymInt | None = None, end: SymInt | None = None, step: SymInt = 1
) -> Tensor:
    """`self` with `self[start:end:step]` along `dim` replaced by `src`.

    Args:
        self, dim, start, end, step: As for `aten_slice`.
        src: A tensor in the shape of that slice.

    Example:
        >>> onnx_ops.aten_slice_scatter(np.arange(4), np.array([9, 9]), 0, 0, None, 2)
        array([9, 1, 9, 3])
    """
    cut = _range(self, dim, start, end, step)
    axis, count = cut.axis, cut.count
    if isinstance(count, Size) and src.rank == self.rank and isinstance(src.shape[axis], int):
        guards.ensure_equal((src.shape[axis],), (count,), f"{src} must be as long as the slice")
        cut = dataclasses.replace(cut, count=src.shape[axis])
    return views.written_back(self, cut, _copied(src, self, replaced(self.shape, axis, cut.count)))


@aten_op("diagonal_scatter.default")
def aten_diagonal_scatter(self: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """`self` with a diagonal replaced by `src`.

    Args:
        self, dim1, dim2: The tensor, and the axes of its rows and columns.
        src: The new diagonal, along its last axis.
        offset: How far the diagonal lies above the main one.

    Example:
        >>> onnx_ops.aten_diagonal_scatter(np.array([[1, 2], [3, 4]]), np.array([0, 0])).tolist()
        [[0, 2], [3, 0]]
    """
    rows, columns = _axis(self, dim1), _axis(self, dim2)
    require(rows != columns, "dim1 and dim2 must differ")
    starts = {rows: max(-offset, 0), columns: max(offset, 0)}
    count = larger(smaller(self.shape[rows] - starts[rows], self.shape[columns] - starts[columns]), 0)
    plan = plan_of(self, {axis: Index(emit.iota(count, start=starts[axis]), True, True) for axis in sorted(starts)})
    values = _copied(src, self, (*(self.shape[axis] for axis in plan.kept), count))
    order = list(range(values.rank - 1))
    order.insert(plan.position, values.rank - 1)
    return write(plan, emit.transpose(values, order))


@aten_op("as_strided.default")
def aten_as_strided(
    self: Tensor, size: Sequence[SymInt], stride: Sequence[SymInt], storage_offset: SymInt | None = None
) -> Tensor:
    """A strided view of the elements of `self` in row-major order.

    Args:
        self: The tensor to read.
        size, stride: For each axis of the view, its length and its step in elements.
        storage_offset: The first element.

    Example:
        >>> onnx_ops.aten_as_strided(np.arange(4), [2, 2], [1, 1], 1).tolist()
        [[1, 2], [2, 3]]
    """
    return read(_strided_plan(self, size, stride, storage_offset))


@aten_op("as_strided_scatter.default")
def aten_as_strided_scatter(
    self: Tensor, src: Tensor, size: Sequence[SymInt], stride: Sequence[SymInt], storage_offset: SymInt | None = None
) -> Tensor:
    """`self` with a strided view of its elements in row-major order replaced by `src`.

    Args:
        self, size, stride, storage_offset: As for `aten_as_strided`.
        src: A tensor of that size.

    Example:
        >>> onnx_ops.aten_as_strided_scatter(np.arange(4), np.array([9, 9]), [2], [3])
        array([9, 1, 2, 9])
    """
    plan = _strided_plan(self, size, stride, storage_offset)
    return emit.reshape(write(plan, _copied(src, self, plan.shape)), self.shape)


def _axis(self: Tensor, dim: int) -> int:
    require(self.rank, "a 0-d tensor has no dim")
    return checks.axis_of(dim, self)


def _slice(self: Tensor, dim: int, start: SymInt | None, end: SymInt | None, step: SymInt) -> Tensor:
    cut, first, stop = _range(self, dim, start, end, step), checks.optional_integer(start), checks.optional_integer(end)
    bounds = first or 0, emit.END if stop is None else stop
    are_fixed = isinstance(cut.count, Size) and at_most(0, bounds[0]) and at_most(*bounds)
    most = bounds[1] - bounds[0] if are_fixed else cut.count
    return views.viewed(self, cut, lambda x, axis: emit.sliced(x, axis, *bounds, cut.count, cut.step), most)


def _range(self: Tensor, dim: int, start: SymInt | None, end: SymInt | None, step: SymInt) -> Cut:
    axis, stride = _axis(self, dim), checks.integer(step)
    first, count = slices.bounds(self.shape[axis], checks.optional_integer(start), checks.optional_integer(end), stride)
    return Cut(axis, first, count, stride, as_written=_as_written(start, end, step))


def _one_position(self: Tensor, dim: int, index: SymInt) -> Cut:
    axis, position = _axis(self, dim), checks.integer(index)
    length = self.shape[axis]
    require(not at_most(length, position) and not exceeds(0, position + length), f"out of range for size {length}")
    if isinstance(position, int) and isinstance(length, int):
        position %= length
    elif isinstance(index, Tensor):
        position = checks.integer(ranges.checked(index, length, wraps=True))
    else:
        ranges.checked(constant(index), length, wraps=True)
    return Cut(axis, position, drops_axis=True, as_written=_as_written(index))


def _as_written(*bounds: SymInt | None) -> Hashable:
    return tuple(x.value or x if isinstance(x, Tensor) else x for x in bounds)


def _check_range(first: Dim, stop: Dim, size: Dim) -> None:
    """A Slice would quietly clamp a range that does not fit."""
    for low, high in ((0, first), (first, stop), (stop, size)):
        guards.ensure_at_most(low, high, f"the range does not fit in size {size}")


def _copied(src: Tensor, self: Tensor, shape: tuple[Dim, ...]) -> Tensor:
    return cast(checks.shaped(src, shape), self.dtype)


def _strided_plan(self: Tensor, size: Sequence[SymInt], stride: Sequence[SymInt], offset: SymInt | None) -> Plan:
    require(len(size) == len(stride), "size and stride must have the same length")
    counts, steps = [checks.integer(x) for x in size], [checks.integer(x) for x in stride]
    first = checks.optional_integer(offset) or 0
    require(not any(exceeds(0, x) for x in (*counts, *steps, first)), "no size, stride or offset may be negative")
    last = first + sum((count - 1) * step for count, step in zip(counts, steps, strict=True))
    require(0 in counts or not at_most(self.numel, last), "the view reaches past the end of the tensor")
    if targets.current().minds_gpu:
        reach = if_less(0, product(counts), last + 1, 0)
        guards.ensure_at_most(reach, self.numel, "the view reaches past the end of the tensor")
    terms = [
        emit.placed(emit.iota(count) * step, axis, len(counts))
        for axis, (count, step) in enumerate(zip(counts, steps, strict=True))
    ]
    positions = functools.reduce(operator.add, terms[1:], terms[0] + first) if terms else as_tensor(first)
    return Plan(emit.flatten(self), {0: Index(positions)}, 0)
