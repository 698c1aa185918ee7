"""The ops that look values up."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np
from onnxscript import ir

from onnx_ops.aten import checks
from onnx_ops.aten.checks import Scalar, SymInt
from onnx_ops.aten.registry import aten_op
from onnx_ops.errors import require
from onnx_ops.graph import emit, guards, ranges
from onnx_ops.graph.expression import (
    BOOL,
    INT32,
    Tensor,
    at_most,
    binary,
    cast,
    constant,
    exceeds,
    larger,
    product,
    vector,
)
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.indexing import counts
from onnx_ops.lowering.ordering import search
from onnx_ops.lowering.ordering.sort import argsort
from onnx_ops.targets import Strategy, tuning

_MOST_COMPARED_ONE_BY_ONE = 9


@aten_op("searchsorted.Tensor", "searchsorted.Scalar")
def aten_searchsorted(
    sorted_sequence: Tensor,
    self: Scalar,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each value would go into a sequence, to keep it in order.

    Args:
        sorted_sequence: One ascending sequence, or one for each row of `self`.
        self: The values, or a number.
        out_int32: Whether the result is int32, not int64.
        right, side: True, or "right", places a value after its equals.
        sorter: The order of each sequence, if it is not ascending as it is.

    Example:
        >>> onnx_ops.aten_searchsorted(np.array([1, 3, 3, 5]), np.array([3, 9]), right=True)
        array([3, 4])
    """
    require(side in (None, "left", "right"), "side must be left or right")
    require(not (right and side == "left"), "side and right must not disagree")
    return _search(sorted_sequence, self, out_int32, right or side == "right", sorter)


@aten_op("bucketize.Tensor", "bucketize.Scalar")
def aten_bucketize(self: Scalar, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """`aten_searchsorted` in one sequence.

    Args:
        self, out_int32, right: As for `aten_searchsorted`.
        boundaries: The ascending 1-d sequence.

    Example:
        >>> onnx_ops.aten_bucketize(np.array([0.5, 3.0]), np.array([1, 3, 5]))
        array([0, 1])
    """
    require(boundaries.rank == 1, "the boundaries must be 1-d")
    return _search(boundaries, self, out_int32, right, None)


@aten_op("isin.Tensor_Tensor", "isin.Tensor_Scalar", "isin.Scalar_Tensor")
def aten_isin(elements: Scalar, test_elements: Scalar, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Whether each element occurs among the test elements. NaN never does.

    Args:
        elements, test_elements: Tensors of any shapes, or one of them a number.
        assume_unique: Ignored.
        invert: Whether to tell those that do not occur.

    Example:
        >>> onnx_ops.aten_isin(np.array([1, 2, 3]), np.array([3, 1]))
        array([ True, False,  True])
    """
    values, known = checks.promoted(*_as_compared(elements, test_elements))
    values = emit.reshape(values, elements.shape if isinstance(elements, Tensor) else ())
    known, count = emit.flatten(known), known.numel

    def by_comparing() -> Tensor:
        assert isinstance(count, int)
        matches = [values.equals(emit.gather(known, 0, constant(place))) for place in range(count)]
        return functools.reduce(operator.or_, matches) if matches else emit.full(values.shape, False, BOOL)

    def by_searching() -> Tensor:
        ascending = emit.lookup(known, argsort(known))
        is_float = known.dtype.is_floating_point()  # NaN comes last, but would mislead a probe
        keys = emit.where(emit.is_nan(ascending), math.inf, ascending) if is_float else ascending
        place = search.first_place(keys, values, right=False)
        extended = emit.concat([ascending, constant([0], known.dtype)], 0)
        return emit.lookup(extended, place).equals(values) & (place < count)

    found = cheapest(
        Way(Strategy.MEMBERS_BY_COMPARING, by_comparing, at_most(count, tuning().few_compared)),
        Way(Strategy.MEMBERS_BY_SEARCHING, by_searching),
    )
    return ~found if invert else found


def _as_compared(elements: Scalar, test_elements: Scalar) -> tuple[Scalar, Scalar]:
    """PyTorch compares a single element with few others as an operand. With more, it joins them all in one vector."""
    if not isinstance(test_elements, Tensor) or not exceeds(test_elements.numel, _MOST_COMPARED_ONE_BY_ONE):
        return elements, test_elements
    if isinstance(elements, Tensor):
        return checks.at_least_1d(elements), test_elements
    return constant([elements], ir.DataType.from_numpy(np.array(elements).dtype)), test_elements


@aten_op("nonzero_static.default")
def aten_nonzero_static(self: Tensor, *, size: SymInt, fill_value: int = -1) -> Tensor:
    """`aten_nonzero`, cut or padded to a number of rows that does not depend on the data.

    Args:
        self: A tensor of any type.
        size: The number of rows.
        fill_value: What the rows that are left over hold.

    Example:
        >>> onnx_ops.aten_nonzero_static(np.array([[0, 3], [0, 0]]), size=2).tolist()
        [[0, 1], [-1, -1]]
    """
    rows = checks.integer(size)
    guards.ensure_at_most(0, rows, "size must not be negative")
    if 0 in (self.rank, self.numel, rows):
        return emit.full((rows, self.rank), fill_value)
    places = emit.placed(counts.compacted(emit.flatten(cast(self, BOOL)), rows, -1), 0, 2)
    strides = vector(larger(product(self.shape[axis + 1 :]), 1) for axis in range(self.rank))
    coordinates = binary("Mod", places / strides, vector(larger(length, 1) for length in self.shape))
    return emit.where(places < 0, fill_value, coordinates)


def _search(sequence: Tensor, wanted: Scalar, out_int32: bool, right: bool, sorter: Tensor | None) -> Tensor:
    require(sequence.rank, "the sorted sequence must have an axis")
    sequence, values = checks.promoted(sequence, wanted)
    if sequence.rank > 1:
        cause = "the sorted sequences and the values must agree in all but the last dim"
        guards.ensure_equal(values.shape[:-1], sequence.shape[:-1], cause)
    if sorter is not None:
        checks.long_index(sorter)
        sorter = checks.shaped(ranges.checked(sorter, sequence.shape[-1], wraps=False), sequence.shape)
        sequence = emit.gather_elements(sequence, sequence.rank - 1, sorter)
    places = search.first_place(sequence, values, right)
    return cast(places, INT32) if out_int32 else places
