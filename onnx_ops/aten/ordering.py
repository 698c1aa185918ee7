"""The ops that order the elements along a dim. Ties keep their first order, whether or not PyTorch promises it."""

from __future__ import annotations

import math

import numpy as np

from onnx_ops.aten import checks
from onnx_ops.aten.checks import SymInt
from onnx_ops.aten.registry import aten_op
from onnx_ops.graph import emit, guards
from onnx_ops.graph.expression import INT64, Dim, Shape, Tensor, as_tensor, cast, if_less, replaced, vector
from onnx_ops.lowering.indexing import counts
from onnx_ops.lowering.ordering.scan import running_extreme_places
from onnx_ops.lowering.ordering.sort import argsort, is_too_long

Pair = tuple[Tensor, Tensor]


@aten_op("sort.default", "sort.stable")
def aten_sort(self: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Pair:
    """The elements in order along `dim`, and where each came from. NaN is the largest.

    Args:
        self, dim: The tensor and its axis.
        descending: Whether the largest comes first.
        stable: Ignored, as the sort always is.

    Example:
        >>> onnx_ops.aten_sort(np.array([7, 5, 7]), descending=True)
        (array([7, 7, 5]), array([0, 2, 1]))
    """
    axis = checks.axis_of(dim, self)
    return _with_values(self, axis, _order(self, axis, descending), self.shape)


@aten_op("argsort.default", "argsort.stable")
def aten_argsort(self: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Tensor:
    """The second result of `aten_sort`.

    Args:
        self, dim, descending, stable: As for `aten_sort`.

    Example:
        >>> onnx_ops.aten_argsort(np.array([7, 5, 7]))
        array([1, 0, 2])
    """
    return emit.reshape(_order(self, checks.axis_of(dim, self), descending), self.shape)


def top(self: Tensor, k: SymInt, dim: int = -1, largest: bool = True, sorted: bool = True) -> Pair:
    """`topk`, for a target whose TopK has a limit. Elsewhere it stays PyTorch's own translation."""
    axis, count, x = checks.axis_of(dim, self), checks.integer(k), checks.at_least_1d(self)
    shape = replaced(x.shape, axis, count)
    if is_too_long(count, x.shape[axis]):
        return top_by_sorting(x, count, axis, largest)
    node = Tensor(x.dtype, (), "TopK", (x, vector([count])), {"axis": axis, "largest": int(largest)})
    values, places = emit.outputs(node, [Tensor(x.dtype, shape), Tensor(INT64, shape)])
    return emit.reshape(values, shape[: self.rank]), emit.reshape(places, shape[: self.rank])


def top_by_sorting(x: Tensor, count: Dim, axis: int, largest: bool) -> Pair:
    guards.ensure_at_most(count, x.shape[axis], f"k is out of range for dim {axis}")
    places = emit.sliced(_order(x, axis, largest), axis, 0, count, count)
    return _with_values(x, axis, places, places.shape)


@aten_op("kthvalue.default")
def aten_kthvalue(self: Tensor, k: SymInt, dim: int = -1, keepdim: bool = False) -> Pair:
    """The `k`th smallest element along `dim`, and its position.

    Args:
        self, dim: The tensor and its axis.
        k: It counts from 1.
        keepdim: Whether the axis stays, with size 1.

    Example:
        >>> onnx_ops.aten_kthvalue(np.array([[7, 5, 6]]), 2)
        (array([6]), array([2]))
    """
    axis, rank = checks.axis_of(dim, self), checks.integer(k)
    for low, high in ((1, rank), (rank, checks.at_least_1d(self).shape[axis])):
        guards.ensure_at_most(low, high, f"k is out of range for dim {dim}")
    place = emit.sliced(_order(self, axis), axis, rank - 1, rank, 1)
    return _with_values(self, axis, place, _reduced_shape(self, axis, keepdim))


@aten_op("median.default", "median.dim")
def aten_median(self: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor | Pair:
    """The lower median, or NaN if there is one. With a `dim`, its position too.

    Args:
        self, dim: The tensor and its axis. None takes all the elements.
        keepdim: Whether the axis stays, with size 1.

    Example:
        >>> onnx_ops.aten_median(np.array([7, 5, 6, 9]))
        array(6)
    """
    if dim is not None:
        axis = checks.axis_of(dim, self)
        guards.ensure_at_most(1, checks.at_least_1d(self).shape[axis], f"dim {dim} is empty")
        return _with_values(self, axis, _median_place(self, axis), _reduced_shape(self, axis, keepdim))
    # The median of nothing is NaN, as the processor converts it.
    is_wide_integer = self.dtype.is_integer() and self.dtype.itemsize >= 4
    nothing = math.nan if self.dtype.is_floating_point() else np.iinfo(self.dtype.numpy()).min if is_wide_integer else 0
    flat = emit.concat([emit.flatten(self), emit.full((if_less(0, self.numel, 0, 1),), nothing, self.dtype)], 0)
    return _with_values(flat, 0, _median_place(flat, 0), ())[0]


@aten_op("cummax.default")
def aten_cummax(self: Tensor, dim: int) -> Pair:
    """The largest element so far along `dim`, and the last position that held it.

    Args:
        self, dim: The tensor and its axis.

    Example:
        >>> onnx_ops.aten_cummax(np.array([5, 4, 5, 7]), 0)
        (array([5, 5, 5, 7]), array([0, 0, 2, 3]))
    """
    return _running(self, dim, smallest=False)


@aten_op("cummin.default")
def aten_cummin(self: Tensor, dim: int) -> Pair:
    """The smallest element so far along `dim`, and the last position that held it.

    Args:
        self, dim: The tensor and its axis.

    Example:
        >>> onnx_ops.aten_cummin(np.array([5, 4, 5, 7]), 0)
        (array([5, 4, 4, 4]), array([0, 1, 1, 1]))
    """
    return _running(self, dim, smallest=True)


def _order(self: Tensor, axis: int, descending: bool = False) -> Tensor:
    x = checks.at_least_1d(self)
    return emit.swapped(argsort(emit.swapped(x, axis, x.rank - 1), descending), axis, x.rank - 1)


def _with_values(self: Tensor, axis: int, places: Tensor, shape: Shape) -> Pair:
    if 0 in shape:
        return emit.full(shape, 0, self.dtype), emit.full(shape, 0)
    values = emit.gather_elements(checks.at_least_1d(self), axis, places)
    return emit.reshape(values, shape), emit.reshape(places, shape)


def _reduced_shape(self: Tensor, axis: int, keepdim: bool) -> Shape:
    return replaced(self.shape, axis, *[1] * (keepdim and self.rank > 0))


def _median_place(self: Tensor, axis: int) -> Tensor:
    x, order = checks.at_least_1d(self), _order(self, axis)
    length, shape = x.shape[axis], replaced(x.shape, axis, 1)
    rank = as_tensor((length - 1) // 2)
    if x.dtype.is_floating_point():  # the first NaN follows all the numbers
        nans = cast(counts.count_set(emit.is_nan(emit.widened("arithmetic", x)), axis), INT64)
        rank = emit.reshape(emit.where(nans > 0, as_tensor(length) - nans, rank), shape)
    return emit.gather_elements(order, axis, emit.expand(rank, shape))


def _running(self: Tensor, dim: int, smallest: bool) -> Pair:
    axis = checks.axis_of(dim, self)
    return _with_values(self, axis, running_extreme_places(checks.at_least_1d(self), axis, smallest), self.shape)
