"""The ops that find equal values, and count them."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from onnxscript import ir

from onnx_ops import targets
from onnx_ops.aten import checks
from onnx_ops.aten.checks import SymInt
from onnx_ops.aten.registry import aten_op
from onnx_ops.errors import require
from onnx_ops.graph import emit, guards
from onnx_ops.graph.expression import (
    BOOL,
    INT64,
    Dim,
    Tensor,
    binary,
    cast,
    constant,
    if_less,
    larger,
    product,
)
from onnx_ops.lowering.indexing import counts
from onnx_ops.lowering.indexing.plan import Index, Plan
from onnx_ops.lowering.ordering import runs, search
from onnx_ops.lowering.reducing.combine import Reduction
from onnx_ops.lowering.reducing.reduce import accumulate

Triple = tuple[Tensor, Tensor, Tensor]


@aten_op("_unique2.default", "_unique.default")
def aten_unique(self: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Triple:
    """The distinct values in ascending order, the place of each element among them, and how often each occurs.

    Args:
        self: A tensor of any shape. Each NaN is distinct.
        sorted: Ignored, as the values always are.
        return_inverse, return_counts: Whether to compute the second and the third result, or leave them empty.

    Example:
        >>> onnx_ops.aten_unique(np.array([7, 5, 7]), True, True, True)
        (array([5, 7]), array([1, 0, 1]), array([1, 2]))
    """
    return _of_elements(runs.distinct, self, (return_inverse, return_counts))


@aten_op("unique_dim.default")
def aten_unique_dim(
    self: Tensor, dim: int, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Triple:
    """`aten_unique` of whole slices, which are ordered as words in a dictionary.

    Args:
        self, dim: The tensor and its axis.
        sorted, return_inverse, return_counts: Ignored, as by PyTorch on the CPU. All three results are computed.

    Example:
        >>> onnx_ops.aten_unique_dim(np.array([[2, 0], [1, 3], [2, 0]]), 0)[0].tolist()
        [[1, 3], [2, 0]]
    """
    return _of_slices(runs.distinct, self, dim)


@aten_op("unique_consecutive.default")
def aten_unique_consecutive(
    self: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Triple:
    """As `aten_unique`, but it merges only equal neighbours, and does not sort.

    Args:
        self, return_inverse, return_counts: As for `aten_unique`.
        dim: If given, the axis whose slices are compared.

    Example:
        >>> onnx_ops.aten_unique_consecutive(np.array([7, 7, 5, 7]), True, True)
        (array([7, 5, 7]), array([0, 0, 1, 2]), array([2, 1, 1]))
    """
    if dim is None or (self.rank == 0 and checks.axis_of(dim, self) == 0):
        return _of_elements(runs.consecutive, self, (return_inverse, return_counts))
    return _of_slices(runs.consecutive, self, dim)


@aten_op("unique_dim_consecutive.default")
def aten_unique_dim_consecutive(
    self: Tensor, dim: int, return_inverse: bool = False, return_counts: bool = False
) -> Triple:
    """As `aten_unique_dim`, but it merges only equal neighbours, and does not sort.

    Args:
        self, dim, return_inverse, return_counts: As for `aten_unique_dim`.

    Example:
        >>> onnx_ops.aten_unique_dim_consecutive(np.array([[2, 0], [2, 0], [1, 3]]), 0)[2]
        array([2, 1])
    """
    return _of_slices(runs.consecutive, self, dim)


@aten_op("bincount.default")
def aten_bincount(self: Tensor, weights: Tensor | None = None, minlength: SymInt = 0) -> Tensor:
    """How often each number from 0 to the largest occurs.

    Args:
        self: 1-d integers, none of them negative.
        weights: What each occurrence adds. The sums are float32 if these are, and otherwise float64.
        minlength: The least length of the result.

    Example:
        >>> onnx_ops.aten_bincount(np.array([2, 0, 2]), minlength=4)
        array([1, 0, 2, 0])
    """
    require(self.rank == 1 and self.dtype.is_integer(), "the input must be 1-d integers")
    emit.require_data_sizes()
    least, bins = checks.integer(minlength), cast(self, INT64)
    guards.ensure_at_most(0, least, "minlength must not be negative")
    low, high = counts.extent(bins, counts.counting_type(emit.END))
    guards.ensure(low.equals(0), "the input must not be negative")
    length = larger(if_less(0, self.numel, emit.size_of(high) + 1, 0), least)
    if weights is None:
        return _counted(bins, length, INT64)
    dtype = weights.dtype if weights.dtype == ir.DataType.FLOAT else ir.DataType.DOUBLE
    return _summed(bins, length, cast(checks.shaped(weights, self.shape), dtype))


@aten_op("histc.default")
def aten_histc(self: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """How many elements fall into each of some bins of equal width.

    Args:
        self: A tensor of any shape. The counts have its type.
        bins: The number of bins.
        min, max: The range, outside which elements are ignored. If they are equal, the data's own is taken.

    Example:
        >>> onnx_ops.aten_histc(np.array([1.0, 2.0, 1.0]), 4, 0, 3)
        array([0., 2., 1., 0.])
    """
    require(bins > 0, "bins must be positive")
    require(self.dtype != BOOL, "bool tensors have no histogram")
    require(math.isfinite(min) and math.isfinite(max), "the range is not finite")
    require(min <= max, "max must be larger than min")
    is_float = self.dtype.is_floating_point()
    x = emit.flatten(emit.widened("arithmetic", self) if is_float else cast(self, INT64))

    def rounded(y: Tensor) -> Tensor:  # PyTorch rounds each step to the input's type
        return cast(cast(y, self.dtype), x.dtype) if is_float else y

    low, high = map(rounded, _range_of(x, min) if min == max else (constant([min], x.dtype), constant([max], x.dtype)))
    inside = search.reaches(x, low) & search.reaches(high, x)
    scaled = rounded(rounded(emit.where(inside, x, low) - low) * rounded(constant([bins], x.dtype)))
    place = cast(rounded(scaled / rounded(high - low)), INT64)
    place = emit.where(inside, binary("Max", binary("Min", place, constant([bins - 1])), place * 0), bins)
    return emit.cropped(_counted(place, bins + 1, self.dtype), (bins,))


def _range_of(x: Tensor, default: float) -> tuple[Tensor, Tensor]:
    """The least and the greatest of a vector, moved apart if they are equal."""
    exact = x if x.dtype.is_floating_point() else cast(x, ir.DataType.DOUBLE)
    exact = emit.concat([exact, emit.full((if_less(0, x.numel, 0, 1),), default, exact.dtype)], 0)
    guards.ensure(emit.none_set(emit.unary("IsNaN", exact - exact, BOOL)), "the range of the data is not finite")
    low, high = (cast(emit.reduced(op, exact, 0), x.dtype) for op in ("ReduceMin", "ReduceMax"))
    margin = cast(low.equals(high), x.dtype)
    if x.dtype.is_floating_point():  # where adding 1 changes nothing, this reaches the next number
        epsilon = float(np.finfo(x.dtype.numpy()).eps)
        margin = margin * binary("Max", emit.unary("Abs", low) * (epsilon / 2 * (1 + epsilon)), 1)
    return low - margin, high + margin


def _summed(bins: Tensor, length: Dim, weights: Tensor) -> Tensor:
    plan = Plan(emit.full((length,), 0, weights.dtype), {0: Index(bins, trusted=True)}, 0)
    return accumulate(plan, weights, Reduction("sum", weights.dtype))


def _counted(bins: Tensor, length: Dim, dtype: ir.DataType) -> Tensor:
    ones = constant(1, counts.counting_type(bins.numel) if targets.current().has_reducing_scatter else INT64)
    return cast(_summed(bins, length, ones), dtype)


Grouping = Callable[[Tensor, tuple[bool, bool]], tuple[Tensor, ...]]


def _of_elements(group: Grouping, self: Tensor, wanted: tuple[bool, bool]) -> Triple:
    values, *others = group(emit.flatten(self), wanted)
    inverse = emit.reshape(others[0], self.shape) if wanted[0] else emit.full((0,), 0)
    return values, inverse, others[-1] if wanted[1] else emit.full((0,), 0)


def _of_slices(group: Grouping, self: Tensor, dim: int) -> Triple:
    require(self.rank, "a 0-d tensor has no dim")
    axis = checks.axis_of(dim, self)
    order = [axis, *(other for other in range(self.rank) if other != axis)]
    slices = emit.transpose(self, order)
    guards.ensure_at_most(1, product(slices.shape[1:]), "only the chosen dim may be empty")
    values, inverse, lengths = group(emit.flatten(slices, 1) if self.rank > 1 else slices, (True, True))
    values = emit.reshape(values, (values.shape[0], *slices.shape[1:]))
    return emit.transpose(values, [order.index(other) for other in range(self.rank)]), inverse, lengths
