"""Repeating each slice of a tensor a different number of times."""

from __future__ import annotations

from onnx_ops import targets
from onnx_ops.formats.families import Repeat
from onnx_ops.graph import emit, guards
from onnx_ops.graph.expression import INT64, Dim, Tensor
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.indexing.read import take
from onnx_ops.lowering.ragged import bounds as group_bounds
from onnx_ops.targets import Strategy


def repeated(x: Tensor | None, axis: int, repeats: Tensor, total: Dim | None) -> Tensor:
    """Each slice of `x` as often as its count says, or with no `x` each count's position. `total` is their sum."""

    def laid_out() -> tuple[Tensor, Dim]:
        bounds = group_bounds.from_counts(repeats)
        found = emit.size_of(emit.sliced(bounds, 0, -1, emit.END, 1))
        if total is None:
            emit.require_data_sizes()
            return bounds, found
        guards.ensure_equal((found,), (total,), "output_size is not the sum of repeats")
        return bounds, total

    def at(owners: Tensor) -> Tensor:
        return take(x, axis, owners) if x is not None else owners

    def ensure_no_negative() -> None:
        guards.ensure(emit.none_set(repeats < 0), "repeats must not be negative")

    def by_kernel() -> Tensor:
        if targets.current().minds_gpu:  # the CPU's kernel checks that itself
            ensure_no_negative()
        bounds, length = laid_out()
        if x is not None and not axis and x.dtype in Repeat.types:
            return Repeat(x.dtype).node((length,), bounds=bounds, rows=x)
        return at(Repeat(INT64).node((length,), bounds=bounds, rows=emit.iota(repeats.numel)))

    def by_owners() -> Tensor:
        ensure_no_negative()
        bounds, length = laid_out()
        return at(group_bounds.passed(group_bounds.starts_and_ends(bounds)[1], length))

    return cheapest(Way(Strategy.REPEAT_BY_KERNEL, by_kernel), Way(Strategy.REPEAT_BY_OWNERS, by_owners))
