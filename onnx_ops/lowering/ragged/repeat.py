"""Repeating each slice of a tensor a different number of times."""

from __future__ import annotations

from onnx_ops.graph import emit, guards
from onnx_ops.graph.expression import INT64, Dim, Tensor
from onnx_ops.lowering import kernels
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.indexing import counts
from onnx_ops.lowering.indexing.read import take
from onnx_ops.lowering.ragged import edges as group_edges
from onnx_ops.targets import Strategy


def repeated(x: Tensor | None, axis: int, repeats: Tensor, total: Dim | None) -> Tensor:
    """Each slice of `x` as often as its count says, or with no `x` each count's position. `total` is their sum."""

    def laid_out() -> tuple[Tensor, Dim]:
        edges = group_edges.from_counts(repeats)
        found = emit.size_of(emit.sliced(edges, 0, -1, emit.END, 1))
        if total is None:
            emit.require_data_sizes()
            return edges, found
        guards.ensure_equal((found,), (total,), "output_size is not the sum of repeats")
        return edges, total

    def at(owners: Tensor) -> Tensor:
        return take(x, axis, owners) if x else owners

    def by_kernel() -> Tensor:
        if x and not axis and kernels.takes(x.dtype):
            return kernels.repeat_rows(x, *laid_out())
        return at(kernels.repeat_rows(emit.iota(repeats.numel), *laid_out()))

    def by_owners() -> Tensor:
        guards.ensure(~counts.any_set(repeats < 0), "repeats must not be negative")
        edges, length = laid_out()
        return at(group_edges.passed(group_edges.bounds(edges)[1], length))

    return cheapest(
        Way(Strategy.REPEAT_BY_KERNEL, by_kernel, kernels.takes(INT64)), Way(Strategy.REPEAT_BY_OWNERS, by_owners)
    )
