"""The ops that take one 1-d index for one dim."""

from __future__ import annotations

from onnx_ops.aten import checks
from onnx_ops.aten.checks import Scalar
from onnx_ops.aten.registry import aten_op
from onnx_ops.errors import require
from onnx_ops.graph import emit, guards, ranges
from onnx_ops.graph.expression import Tensor, cast
from onnx_ops.lowering.indexing.indices import axis_plan
from onnx_ops.lowering.indexing.plan import Plan
from onnx_ops.lowering.indexing.read import read
from onnx_ops.lowering.indexing.write import write
from onnx_ops.lowering.reducing.reduce import accumulate


@aten_op("index_select.default")
def aten_index_select(self: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices of `self` at `index` along `dim`.

    Args:
        self, dim: The tensor and its axis.
        index: 0-d or 1-d positions.

    Example:
        >>> onnx_ops.aten_index_select(np.array([5, 6, 7]), 0, np.array([2, 0]))
        array([7, 5])
    """
    plan = _plan(self, dim, index)
    if self.rank == 0:
        guards.ensure_equal(plan.shape, (1,), "a 0-d tensor takes exactly one index")
        return emit.reshape(read(plan), ())
    return read(plan)


@aten_op("index_copy.default")
def aten_index_copy(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`self` with the slices at `index` replaced by those of `source`.

    Args:
        self, dim: The tensor and its axis.
        index: 0-d or 1-d positions.
        source: One slice for each position.

    Example:
        >>> onnx_ops.aten_index_copy(np.array([5, 6, 7]), 0, np.array([2]), np.array([1]))
        array([5, 6, 1])
    """
    checks.long_index(index)
    plan = _plan(self, dim, index)
    return emit.reshape(write(plan, _slices(plan, source)), self.shape)


@aten_op("index_fill.int_Scalar", "index_fill.int_Tensor")
def aten_index_fill(self: Tensor, dim: int, index: Tensor, value: Scalar) -> Tensor:
    """`self` with the slices at `index` set to `value`.

    Args:
        self, dim: The tensor and its axis.
        index: 0-d or 1-d positions.
        value: A number or a 0-d tensor.

    Example:
        >>> onnx_ops.aten_index_fill(np.array([5, 6, 7]), 0, np.array([0, 2]), 1)
        array([1, 6, 1])
    """
    checks.long_index(index)
    plan = _plan(self, dim, index, wraps=True)
    return emit.reshape(write(plan, checks.scalar(value, self.dtype)), self.shape)


@aten_op("index_add.default")
def aten_index_add(self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Scalar = 1) -> Tensor:
    """`self` with `alpha * source` added to the slices at `index`.

    Args:
        self, dim, index, source: As for `aten_index_copy`. Every repeat of a position counts.
        alpha: The factor.

    Example:
        >>> onnx_ops.aten_index_add(np.array([0, 0]), 0, np.array([1, 1]), np.array([1, 2]), alpha=2)
        array([0, 6])
    """
    plan = _plan(self, dim, index)
    values = _slices(plan, source)
    if isinstance(alpha, Tensor) or alpha != 1:
        factor = checks.scalar(alpha, self.dtype)
        values = cast(emit.widened("arithmetic", values) * emit.widened("arithmetic", factor), self.dtype)
    return emit.reshape(accumulate(plan, values, checks.reduction("sum", self)), self.shape)


@aten_op("index_reduce.default")
def aten_index_reduce(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`self` with the slices of `source` reduced into those at `index`.

    Args:
        self, dim, index, source: As for `aten_index_add`.
        reduce: "prod", "mean", "amax" or "amin".
        include_self: Whether the old value of a slice that is reached takes part.

    Example:
        >>> onnx_ops.aten_index_reduce(np.array([2, 2]), 0, np.array([1, 1]), np.array([1, 3]), "amax")
        array([2, 3])
    """
    reduction = checks.reduction(reduce, self, include_self, allowed=("prod", "mean", "amax", "amin"))
    plan = _plan(self, dim, index)
    return emit.reshape(accumulate(plan, _slices(plan, source), reduction), self.shape)


def _plan(self: Tensor, dim: int, index: Tensor, wraps: bool = False) -> Plan:
    require(index.rank <= 1, "the index must be 0-d or 1-d")
    data, axis = checks.at_least_1d(self), checks.axis_of(dim, self)
    return axis_plan(data, axis, checks.at_least_1d(ranges.checked(index, data.shape[axis], wraps=wraps)))


def _slices(plan: Plan, source: Tensor) -> Tensor:
    checks.same_dtype(plan.data, source)
    return checks.shaped(checks.at_least_1d(source), plan.shape)
