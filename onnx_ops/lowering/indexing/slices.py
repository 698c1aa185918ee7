"""Reads and writes of evenly spaced positions along one axis."""

from __future__ import annotations

from onnx_ops import targets
from onnx_ops.errors import require
from onnx_ops.graph import emit
from onnx_ops.graph.expression import Dim, Size, Tensor, at_most, exceeds, if_less, larger, product, smaller
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.indexing.plan import Index, Plan
from onnx_ops.lowering.indexing.write import write
from onnx_ops.targets import Strategy, tuning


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


def overwrite(data: Tensor, axis: int, first: Dim, step: Dim, values: Tensor) -> Tensor:
    """Replace as many positions as `values` has along `axis`. Running off the end fails at run time."""
    length, count = data.shape[axis], values.shape[axis]
    if count == length:
        return values

    def by_index() -> Tensor:
        positions = emit.iota(count, step, start=first)
        return write(Plan(data, {axis: Index(positions, distinct=True)}, axis), values)

    def by_splicing() -> Tensor:
        end = first + count
        head, tail = emit.sliced(data, axis, 0, first, first), emit.sliced(data, axis, end, emit.END, length - end)
        return emit.concat([head, values, tail], axis)

    # Splicing copies the rest twice, which pays when a scatter would crawl through short rows, as on a CPU.
    target, row = targets.current(), product(data.shape[axis + 1 :])
    large_share = not exceeds(length, tuning().splice_share * count)
    crawls = at_most(row, tuning().short_row) and target.minds_cpu
    fast = at_most(data.numel, tuning().small) or (large_share and crawls and not isinstance(length, Size))
    return cheapest(
        Way(Strategy.SPLICE, by_splicing, step == 1 and at_most(first + count, length), fast),
        Way(Strategy.SLICE_BY_INDEX, by_index),
    )
