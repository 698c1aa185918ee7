"""Reading aten's arguments, and rejecting the ones that PyTorch rejects."""

from __future__ import annotations

import math
from typing import TypeAlias

import ml_dtypes
import numpy as np
from onnxscript import ir

from onnx_ops.errors import require
from onnx_ops.graph import emit, guards
from onnx_ops.graph.expression import BOOL, INT32, INT64, Dim, Shape, Tensor, cast, constant
from onnx_ops.lowering.reducing.combine import REDUCTIONS, Reduction

Scalar: TypeAlias = Tensor | float
SymInt: TypeAlias = Tensor | int


def axis_of(dim: int, x: Tensor) -> int:
    """`dim` counted from the front. A 0-d tensor counts as having one axis."""
    rank = max(x.rank, 1)
    require(isinstance(dim, int) and -rank <= dim < rank, f"dim must be in [{-rank}, {rank - 1}]")
    return dim % rank


def at_least_1d(x: Tensor) -> Tensor:
    return x if x.rank else emit.reshape(x, [1])


def integer(x: SymInt) -> Dim:
    if not isinstance(x, Tensor):
        require(isinstance(x, int), f"{x!r} is not an integer")
        return x
    require(x.dtype.is_integer() and x.numel == 1, f"{x} is not a single integer")
    return emit.size_of(x)


def optional_integer(x: SymInt | None) -> Dim | None:
    return None if x is None else integer(x)


def scalar(value: Scalar, dtype: ir.DataType) -> Tensor:
    """A number or a 0-d tensor, converted to `dtype` as PyTorch converts it."""
    if isinstance(value, Tensor):
        require(value.rank == 0, f"the value must be 0-d, not {value}")
        return cast(value, dtype)
    require(isinstance(value, int | float), f"{value!r} is not a real number")
    if dtype == BOOL:
        return constant(bool(value), dtype)
    overflow = f"{value!r} cannot be converted to {dtype.numpy().name} without overflow"
    if dtype.is_floating_point():
        require(not math.isfinite(value) or abs(value) <= float(ml_dtypes.finfo(dtype.numpy()).max), overflow)
        return constant(value if dtype == ir.DataType.DOUBLE else np.float32(value), dtype)
    limits = np.iinfo(dtype.numpy())
    wraps = limits.min == 0 and isinstance(value, int)
    require((-limits.max if wraps else limits.min) <= value <= limits.max, overflow)
    return constant(int(value) % (limits.max + 1) if wraps else int(value), dtype)


def promoted(left: Scalar, right: Scalar) -> tuple[Tensor, Tensor]:
    """Both in the type in which PyTorch compares them, widened for arithmetic."""
    # Within a kind, a tensor with axes outranks a 0-d one, and that a number.
    ranked = [(_kind(x), min(x.rank, 1) if isinstance(x, Tensor) else -1) for x in (left, right)]
    defaults = (BOOL, INT64, ir.DataType.FLOAT)
    types = [x.dtype if isinstance(x, Tensor) else defaults[_kind(x)] for x in (left, right)]
    dtype, *others = {dtype for dtype, rank in zip(types, ranked, strict=True) if rank == max(ranked)}
    for other in others:
        are_halves = dtype.is_floating_point() and dtype.itemsize == other.itemsize
        wider = np.dtype("float32") if are_halves else np.promote_types(dtype.numpy(), other.numpy())
        dtype = ir.DataType.from_numpy(wider)

    def converted(x: Scalar) -> Tensor:
        exact = x if isinstance(x, Tensor) else constant(np.array(x).astype(dtype.numpy()), dtype)
        return emit.widened("arithmetic", cast(exact, dtype))

    return converted(left), converted(right)


def _kind(x: Scalar) -> int:
    """0 for bool, 1 for integers and 2 for floats."""
    if isinstance(x, Tensor):
        return 2 if x.dtype.is_floating_point() else int(x.dtype != BOOL)
    require(isinstance(x, int | float), f"{x!r} is not a real number")
    return 2 if isinstance(x, float) else int(not isinstance(x, bool))


def same_dtype(self: Tensor, source: Tensor) -> None:
    require(self.dtype == source.dtype, f"{source} must have the dtype of {self}")


def shaped(source: Tensor, shape: Shape) -> Tensor:
    """`source`, which must have exactly this shape."""
    guards.ensure_equal(source.shape, shape, f"{source} must have the shape {list(shape)}")
    return emit.relabeled(source, shape)


def bool_mask(mask: Tensor) -> None:
    require(mask.dtype == BOOL, f"the mask must be bool, not {mask}")


def integer_index(index: Tensor) -> None:
    require(index.dtype in (INT32, INT64), f"the index must be int64 or int32, not {index}")


def long_index(index: Tensor) -> None:
    require(index.dtype == INT64, f"the index must be int64, not {index}")


def reduction(name: str, self: Tensor, include_self: bool = True, allowed: tuple[str, ...] = REDUCTIONS) -> Reduction:
    name = {"max": "amax", "min": "amin"}.get(name, name)
    require(name in allowed, f"reduce must be one of {', '.join(allowed)}")
    require(not (name == "mean" and self.dtype == BOOL), "bool tensors have no mean")
    return Reduction(name, self.dtype, include_self)
