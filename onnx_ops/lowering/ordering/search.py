"""The one binary search."""

from __future__ import annotations

from collections.abc import Callable

from onnx_ops.graph import control, emit
from onnx_ops.graph.expression import BOOL, INT32, INT64, Tensor, as_tensor, at_most, binary, cast

Comparison = Callable[[Tensor, Tensor], Tensor]


def reaches(entry: Tensor, value: Tensor) -> Tensor:
    return binary("GreaterOrEqual", entry, value, BOOL)


def passes(entry: Tensor, value: Tensor) -> Tensor:
    return entry > value


def first_place(ascending: Tensor, values: Tensor, holds: Comparison) -> Tensor:
    """For each value, the first place along the last axis where `holds(entry, value)`, or that axis's length.

    The tensors agree in their other axes, unless `ascending` is 1-d. The probes are those that PyTorch makes, so
    the answers agree even where a NaN breaks the order.
    """
    length = ascending.shape[-1]
    if length == 0 or values.numel == 0:
        return emit.full(values.shape, 0)
    wanted = emit.flatten(values) if ascending.rank == 1 else values
    dtype = INT32 if at_most(length, 2**28) else INT64

    # `high` is the last place that may be the answer. There are `scaled // power` such places.
    def halve(power: Tensor, high: Tensor, scaled: Tensor) -> tuple[Tensor, Tensor]:
        power = cast(power, dtype)
        half = scaled / (power + power)
        probe = emit.expand(binary("Min", high - half, length - 1), wanted.shape)
        found = cast(holds(emit.gather_elements(ascending, ascending.rank - 1, probe), wanted), dtype)
        return high - found * half, scaled + found * power

    start = tuple(emit.expand(as_tensor(size, dtype), wanted.shape) for size in (length, length + 1))
    return emit.reshape(cast(control.doubling(length + 1, start, halve)[0], INT64), values.shape)
