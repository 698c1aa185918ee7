"""Running extremes."""

from __future__ import annotations

from onnx_ops.graph import control, emit
from onnx_ops.graph.expression import INT32, INT64, Tensor, at_most, binary, cast
from onnx_ops.lowering.indexing.read import take


def running_extreme_places(x: Tensor, axis: int, smallest: bool) -> Tensor:
    """Where the extreme so far lies along an axis: the last of equals, or the last NaN."""
    length, keys = x.shape[axis], emit.widened("arithmetic", x)

    def scanned(values: Tensor, smallest: bool) -> Tensor:
        def absorb(distance: Tensor, partial: Tensor) -> tuple[Tensor]:
            earlier = take(partial, axis, binary("Max", emit.iota(length) - distance, 0))
            return (emit.extreme(earlier, partial, smallest),)

        return control.doubling(length, (values,), absorb)[0]

    dtype = INT32 if at_most(length, 2**30) else INT64
    places = emit.aligned(emit.iota(length, dtype=dtype), axis, x.rank)
    records = cast(keys.equals(scanned(keys, smallest)), dtype) * places
    if not x.dtype.is_floating_point():
        return cast(scanned(records, False), INT64)
    # A NaN's place outranks all others, so what the first scan made of it does not matter.
    records = records + cast(emit.is_nan(keys), dtype) * (places + length)
    found = scanned(records, False)
    return cast(found - cast(~(found < length), dtype) * length, INT64)
