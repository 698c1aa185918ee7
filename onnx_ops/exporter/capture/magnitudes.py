"""Which of Python's operations on integers may outgrow the int64 in which a file computes them.

Ordinary arithmetic on shapes should need no check. So only one size at a time is taken to be large.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Container
from typing import Any

import numpy as np

from onnx_ops.exporter import formulas
from onnx_ops.exporter.capture import sources
from onnx_ops.exporter.torch_private import graphs, symbols

LIMIT = 2**62  # half of int64's range, so that a counter near it cannot wrap around
_LARGE_SIZE = 2.0**30
_LARGE_NUMBER = LIMIT - 4 * _LARGE_SIZE  # to add a size to it needs no check

# From the magnitudes of an operation's operands to that of its result. Most keep that of the largest.
_OPERATIONS: dict[str, Callable[..., Any]] = collections.defaultdict(
    lambda: lambda first, second=0.0: np.maximum(first, second),
    Add=np.add,
    Mul=np.multiply,
    Pow=np.power,
    FloorDiv=lambda dividend, _: dividend,
    Mod=lambda _, divisor: divisor,
)


def may_overflow(operation: str, left: Any, right: Any, indices: Container[Any]) -> bool:
    """For an operation of formulas.py on two terms, which themselves fit. `indices` are the symbols of loops' steps."""
    found = list(left.free_symbols | right.free_symbols)
    largest = {x: _largest_number(x) for x in found if symbols.is_from_data(x) and x not in indices}
    one_large_size = 1 + (_LARGE_SIZE - 1) * np.eye(len(found))
    magnitudes = {x: largest.get(x) or row for x, row in zip(found, one_large_size, strict=True)}
    with np.errstate(all="ignore"):
        operands = [
            formulas.folded(x, magnitudes, _OPERATIONS, lambda number: abs(float(number))) for x in (left, right)
        ]
        return bool(np.any(_OPERATIONS[operation](*(np.minimum(x, _LARGE_NUMBER) for x in operands)) > LIMIT))


def _largest_number(symbol: Any) -> float | None:
    """For one from data. None if it is a size."""
    graph = graphs.graph_in_hand()
    source = sources.sources_in(graph).get(str(symbol)) if graph else None
    if source is None:
        return _LARGE_NUMBER
    if source.axis != sources.CONTENTS:
        return None
    dtype = source.tensor.meta["val"].dtype
    return _LARGE_NUMBER if dtype.is_floating_point else min(_LARGE_NUMBER, 2.0 ** (8 * dtype.itemsize))
