"""The one step from counts to positions.

Bounds are ascending positions: group `i` holds the rows from `bounds[i]` up to `bounds[i + 1]`.
"""

from __future__ import annotations

from onnx_ops import targets
from onnx_ops.formats.families import Within
from onnx_ops.graph import emit, guards
from onnx_ops.graph.expression import INT64, Dim, Tensor, at_most, cast, constant, replaced, vector
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.indexing import counts
from onnx_ops.lowering.ordering import search
from onnx_ops.targets import Strategy


def from_counts(lengths: Tensor) -> Tensor:
    """The bounds of groups of these lengths, along the last axis."""
    axis = lengths.rank - 1
    zeros = emit.full(replaced(lengths.shape, axis, 1), 0) if axis else constant([0])  # which folds with constants
    return emit.running_total(emit.concat([zeros, cast(lengths, INT64)], axis))


def starts_and_ends(bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Where each group starts and ends, along the last axis."""
    axis, groups = bounds.rank - 1, bounds.shape[-1] - 1
    return emit.sliced(bounds, axis, 0, -1, groups), emit.sliced(bounds, axis, 1, emit.END, groups)


def checked(bounds: Tensor, total: Dim, cause: str) -> Tensor:
    """These 1-d bounds. The run fails unless they ascend from 0 or more to `total` or less."""
    if targets.settings().has_kernels and not at_most(bounds.numel, Within.FEWEST_NUMBERS):
        holds = Within(bounds.dtype, must_ascend=True).node(limits=vector([0, total]), numbers=bounds)
        return guards.checked(bounds, holds, cause)
    disordered = (bounds < counts.previous(bounds)) | (bounds < 0) | (bounds > total)
    return guards.checked(bounds, emit.none_set(disordered), cause)


def passed(bounds: Tensor, total: Dim) -> Tensor:
    """For each position below `total`, how many of the 1-d bounds are at or before it. None may be past `total`."""

    def by_tally() -> Tensor:
        return emit.cropped(emit.running_total(counts.tally((total + 1,), 0, bounds)), (total,))

    return cheapest(
        Way(Strategy.OWNERS_BY_TALLY, by_tally, targets.current().has_reducing_scatter),
        Way(Strategy.OWNERS_BY_SEARCH, lambda: search.first_place(bounds, emit.iota(total), right=True)),
    )
