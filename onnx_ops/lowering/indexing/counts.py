"""Counting: how often each position occurs, where a mask is set, and what range some values span."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import emit
from onnx_ops.graph.expression import Dim, Shape, Tensor, at_most, binary, cast, smaller, vector


def counting_type(limit: Dim) -> ir.DataType:
    """A type that holds every count up to `limit`. CUDA adds floats natively, but integers in a retry loop."""
    if at_most(limit, 2**24 - 1):
        return ir.DataType.FLOAT
    return ir.DataType.DOUBLE if targets.current().has_64_bits else ir.DataType.INT32


def tally(shape: Shape, axis: int, index: Tensor) -> Tensor:
    """How many of a scatter's indices reach each element of a target of this shape, in the counting type."""
    dtype = counting_type(index.shape[axis])
    return emit.scatter_elements(emit.full(shape, 0, dtype), axis, index, emit.full(index.shape, 1, dtype), "add")


def count_set(mask: Tensor, axis: int) -> Tensor:
    """How many elements are set along an axis that is not empty, in the counting type."""
    return emit.reduced("ReduceSum", cast(mask, counting_type(mask.shape[axis])), axis)


def extent(x: Tensor, dtype: ir.DataType = ir.DataType.DOUBLE) -> tuple[Tensor, Tensor]:
    """The least and the greatest of 0 and these 1-d integers, in another type: CUDA reduces integers in float32."""
    values = cast(emit.concat([x, emit.full((1,), 0, x.dtype)], 0), dtype)
    return emit.reduced("ReduceMin", values, 0), emit.reduced("ReduceMax", values, 0)


def compacted(mask: Tensor, capacity: Dim, fill: Dim = 0) -> Tensor:
    """The first `capacity` positions where a 1-d mask is set, followed by `fill` if there are fewer."""
    slot = emit.where(mask, emit.running_total(mask) - 1, capacity)
    slot = slot if at_most(mask.numel, capacity) else binary("Min", slot, capacity)
    table = emit.full((capacity + 1,), fill) if isinstance(fill, int) else emit.expand(vector([fill]), (capacity + 1,))
    return emit.cropped(emit.scatter_elements(table, 0, slot, emit.iota(mask.numel)), (capacity,))


def previous(x: Tensor) -> Tensor:
    """Each row's predecessor. The first is its own."""
    length = x.shape[0]
    first = emit.sliced(x, 0, 0, 1, smaller(length, 1))
    return emit.sliced(emit.concat([first, x], 0), 0, 0, -1, length)
