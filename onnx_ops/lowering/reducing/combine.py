"""The arithmetic of each reduction, as PyTorch does it."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
from onnxscript import ir

from onnx_ops.graph import control, emit
from onnx_ops.graph.expression import BOOL, INT64, Tensor, binary, cast, constant

# By aten's name: the elementwise operator, the reducing operator, and ScatterElements' attribute.
_OPERATORS = {
    "sum": ("Add", "ReduceSum", "add"),
    "mean": ("Add", "ReduceSum", "add"),
    "prod": ("Mul", "ReduceProd", "mul"),
    "amax": ("Max", "ReduceMax", "max"),
    "amin": ("Min", "ReduceMin", "min"),
}
REDUCTIONS = tuple(_OPERATORS)


@dataclasses.dataclass(frozen=True)
class Reduction:
    """A reduction of tensors of `dtype`. Its methods work on values in the wider arithmetic type."""

    name: str
    dtype: ir.DataType
    include_self: bool = True

    @property
    def operator(self) -> str:
        return _OPERATORS[self.name][0]

    @property
    def scatter_attribute(self) -> str:
        return _OPERATORS[self.name][2]

    @property
    def identity(self) -> float:
        if self.operator in ("Add", "Mul"):
            return int(self.operator == "Mul")
        if self.dtype.is_floating_point():
            return -math.inf if self.name == "amax" else math.inf
        if self.dtype == BOOL:
            return int(self.name == "amin")
        limits = np.iinfo(self.dtype.numpy())
        return limits.min if self.name == "amax" else limits.max

    def pair(self, left: Tensor, right: Tensor) -> Tensor:
        if self.operator in ("Max", "Min"):
            return emit.extreme(left, right, self.name == "amin")
        return binary(self.operator, left, right)

    def along(self, x: Tensor, axis: int) -> Tensor:
        """Reduce one axis of a floating-point tensor."""
        result = emit.reduced(_OPERATORS[self.name][1], x, axis)
        if self.operator not in ("Max", "Min"):
            return result
        # These may drop a NaN, and on CUDA they stop short of infinity. The sum of 1024 / |x|
        # is NaN only if an element is, and zero only if all are infinite.
        probe = emit.reduced("ReduceSum", emit.unary("Abs", constant(1024, x.dtype) / x), axis)
        corrected = result * emit.where(probe > 0, 1, emit.unary("Reciprocal", probe))
        total = emit.grand_total(x)  # finite only if every element is
        return control.branch(emit.unary("IsNaN", total - total, BOOL), corrected, result, (x,))

    def finish(self, old: Tensor, total: Tensor, count: Tensor) -> Tensor:
        """The new value of elements that held `old` and received `count` values, reduced to `total`."""
        if self.include_self:
            total, count = self.pair(emit.widened("arithmetic", old), total), count + 1
        return cast(self.averaged(total, count), self.dtype)

    def averaged(self, total: Tensor, count: Tensor) -> Tensor:
        """`total / count` for a mean, and otherwise `total`."""
        if self.name != "mean":
            return total
        if self.dtype.is_floating_point():
            return total / cast(count, total.dtype)
        # PyTorch both sums and counts in the tensor's own type, overflow included, and then floors.
        total, count = (cast(cast(x, self.dtype), INT64) for x in (total, count))
        count = emit.where(count.equals(0), 1, count)
        quotient = total / count
        return quotient - cast((total - quotient * count) * count < 0, INT64)
