"""The bounds of Python's slices."""

from __future__ import annotations

from onnx_ops.errors import require
from onnx_ops.graph import emit
from onnx_ops.graph.expression import Dim, at_most, if_less, larger, smaller


def from_front(position: Dim, length: Dim) -> Dim:
    """A position that may count from the end, counted from the front."""
    return if_less(position, 0, position + length, position)


def bounds(length: Dim, start: Dim | None, stop: Dim | None, step: Dim) -> tuple[Dim, Dim]:
    """The first position and the number of positions of a Python slice."""
    require(not at_most(step, 0), f"the step must be positive, not {step}")

    def clamped(bound: Dim) -> Dim:
        if bound == 0 or bound == length:
            return bound
        if at_most(emit.END, bound):
            return length
        return if_less(bound, 0, larger(bound + length, 0), smaller(bound, length))

    first, end = clamped(0 if start is None else start), clamped(length if stop is None else stop)
    span = end if first == 0 else larger(end - first, 0)
    return first, span if step == 1 else if_less(0, span, (span - 1) // step + 1, 0)
