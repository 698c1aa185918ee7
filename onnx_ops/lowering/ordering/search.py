"""The one binary search."""

from __future__ import annotations

import operator
from collections.abc import Callable

from onnx_ops import targets
from onnx_ops.formats.families import Search
from onnx_ops.graph import control, emit
from onnx_ops.graph.expression import BOOL, INT32, INT64, Tensor, as_tensor, at_most, binary, cast
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.targets import Strategy


def reaches(entry: Tensor, value: Tensor) -> Tensor:
    return binary("GreaterOrEqual", entry, value, BOOL)


def first_place(ascending: Tensor, values: Tensor, right: bool) -> Tensor:
    """For each value, the first place along the last axis that reaches it, or passes it if `right`, or the length.

    The tensors agree in their other axes, unless `ascending` is 1-d. The probes are those that PyTorch makes, so
    the answers agree even where a NaN breaks the order.
    """
    length = ascending.shape[-1]
    if length == 0 or values.numel == 0:
        return emit.full(values.shape, 0)
    return cheapest(
        Way(Strategy.SEARCH_BY_KERNEL, lambda: _by_kernel(ascending, values, right), values.dtype in Search.types),
        Way(Strategy.SEARCH_BY_HALVING, lambda: _by_halving(ascending, values, operator.gt if right else reaches)),
    )


def _by_halving(ascending: Tensor, values: Tensor, holds: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    length = ascending.shape[-1]
    wanted = emit.flatten(values) if ascending.rank == 1 else values
    dtype = INT32 if at_most(length, 2**28) else INT64
    if not targets.current().has_loop and not isinstance(length, int):  # its steps are taken even if the length is 0
        spare = emit.full((*ascending.shape[:-1], 1), 0, ascending.dtype)
        ascending = emit.concat([ascending, spare], ascending.rank - 1)

    # `high` is the last place that may be the answer. There are `scaled // power` such places.
    def halve(power: Tensor, high: Tensor, scaled: Tensor) -> tuple[Tensor, Tensor]:
        power = cast(power, dtype)
        half = scaled / (power + power)
        probe = emit.expand(binary("Min", high - half, length - 1), wanted.shape)
        found = cast(holds(emit.gather_elements(ascending, ascending.rank - 1, probe), wanted), dtype)
        return high - found * half, scaled + found * power

    start = tuple(emit.expand(as_tensor(size, dtype), wanted.shape) for size in (length, length + 1))
    return emit.reshape(cast(control.doubling(length + 1, start, halve)[0], INT64), values.shape)


def _by_kernel(ascending: Tensor, values: Tensor, right: bool) -> Tensor:
    lines = emit.lines(emit.flatten(values) if ascending.rank == 1 else values)
    return emit.reshape(Search(values.dtype, right).node(keys=emit.lines(ascending), values=lines), values.shape)
