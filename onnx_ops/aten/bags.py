"""Embeddings, and bags of them."""

from __future__ import annotations

import math

from onnx_ops.aten import checks
from onnx_ops.aten.registry import aten_op
from onnx_ops.errors import require
from onnx_ops.graph import emit, guards, ranges
from onnx_ops.graph.expression import INT64, Tensor, binary, cast, constant, if_less, vector
from onnx_ops.lowering.indexing import counts, slices
from onnx_ops.lowering.indexing.indices import axis_plan
from onnx_ops.lowering.indexing.read import read
from onnx_ops.lowering.indexing.write import write
from onnx_ops.lowering.ragged import bounds as group_bounds
from onnx_ops.lowering.ragged import groups
from onnx_ops.lowering.reducing.combine import Reduction

_MODES = ("sum", "mean", "amax")


@aten_op("embedding.default")
def aten_embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    """The rows of a table.

    Args:
        weight, indices: The table, and positions of any shape. None may be negative.
        padding_idx, scale_grad_by_freq, sparse: Ignored, as they serve training.

    Example:
        >>> onnx_ops.aten_embedding(np.array([[1.0], [4.0]]), np.array([1, 1, 0])).tolist()
        [[4.0], [4.0], [1.0]]
    """
    require(weight.rank == 2, "the weight must be a matrix")
    checks.integer_index(indices)
    return emit.gather(weight, 0, ranges.checked(indices, weight.shape[0], wraps=False))


@aten_op("embedding_bag.default", "embedding_bag.padding_idx")
def aten_embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The reduction of each bag of rows, or zeros for an empty one. aten's other results serve only training.

    Args:
        weight, indices: The table, and the rows of all the bags.
        offsets: Where each bag starts among the indices.
        scale_grad_by_freq, sparse: Ignored.
        mode: 0 sums, 1 averages and 2 takes the maximum.
        per_sample_weights: For a sum, a factor for each index.
        include_last_offset: Whether a further offset ends the last bag.
        padding_idx: A row that is left out of every bag.

    Example:
        >>> onnx_ops.aten_embedding_bag(np.array([[1.0], [4.0]]), np.array([0, 1, 1]), np.array([0, 2])).tolist()
        [[5.0], [4.0]]
    """
    return _bags(weight, indices, offsets, mode, per_sample_weights, include_last_offset, padding_idx)


@aten_op("_embedding_bag.default", "_embedding_bag_forward_only.default")
def decomposed_embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Tensor:
    """What `embedding_bag` decomposes into. Here a negative `padding_idx` means none."""
    padding = padding_idx if padding_idx >= 0 else None
    return _bags(weight, indices, offsets, mode, per_sample_weights, include_last_offset, padding)


def _bags(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    factors: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Tensor:
    require(weight.rank == 2 and weight.dtype.is_floating_point(), "the weight must be a floating-point matrix")
    require(indices.rank in (1, 2) and offsets.rank == 1, "the indices must be 1-d or 2-d, and the offsets 1-d")
    require(mode in range(3), "mode must be 0, 1 or 2")
    for index in (indices, offsets):
        checks.integer_index(index)
    reduction = Reduction(_MODES[mode], weight.dtype)
    picks = emit.flatten(ranges.checked(indices, weight.shape[0], wraps=False))
    bounds = emit.concat([cast(offsets, INT64), *([] if include_last_offset else [vector([picks.numel])])], 0)
    guards.ensure_at_most(1, bounds.numel, "include_last_offset needs at least one offset")
    first_offset = emit.sliced(bounds, 0, 0, 1, 1)
    guards.ensure(first_offset.equals(if_less(0, offsets.numel, 0, picks.numel)), "the first offset must be 0")
    cause = "the offsets must ascend, and stay within the indices"
    if padding_idx is None and mode != 2:
        bounds = groups.checked(bounds, picks.numel, reduction, cause)
    else:  # the bounds also serve as indices
        bounds = group_bounds.checked(bounds, picks.numel, cause)
    if factors is not None:
        require(mode == 0, "per_sample_weights needs mode 0, the sum")
        checks.same_dtype(weight, factors)
        factors = emit.widened("arithmetic", checks.shaped(emit.flatten(factors), picks.shape))
    if padding_idx is not None:
        guards.ensure_at_most(max(padding_idx + 1, -padding_idx), weight.shape[0], "padding_idx is outside the table")
        # The other entries move up. What is left at the end lies in no bag.
        is_kept = ~picks.equals(slices.from_front(padding_idx, weight.shape[0]))
        kept, bounds = counts.compacted(is_kept, picks.numel), emit.lookup(group_bounds.from_counts(is_kept), bounds)
        picks, factors = emit.lookup(picks, kept), None if factors is None else emit.lookup(factors, kept)

    def rows(places: Tensor | None) -> Tensor:
        found = emit.widened(
            "arithmetic", read(axis_plan(weight, 0, emit.lookup(picks, places) if places is not None else picks))
        )
        if factors is not None:
            return found * emit.placed(emit.lookup(factors, places) if places is not None else factors, 0, found.rank)
        # PyTorch's maximum skips NaN, unless it comes first in its bag.
        return emit.where(emit.is_nan(found), -math.inf, found) if mode == 2 else found

    totals = (groups.means if mode == 1 else groups.totals)(rows, bounds, reduction)
    starts, ends = group_bounds.starts_and_ends(bounds)
    if mode == 2 and picks.numel != 0:
        spare = emit.concat([picks, constant([0], picks.dtype)], 0)
        first = emit.widened("arithmetic", emit.gather(weight, 0, emit.lookup(spare, starts)))
        totals = reduction.pair(first, totals)
    if mode == 2:
        totals = emit.where(emit.placed(ends.equals(starts), 0, 2), 0, totals)
    return cast(totals, weight.dtype)


@aten_op("embedding_renorm.default")
def aten_embedding_renorm(self: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """A table whose rows at `indices` are scaled down to a norm, as the `max_norm` of an embedding asks.

    Args:
        self, indices: The table and the rows.
        max_norm: Rows of a smaller norm stay as they are.
        norm_type: The power of the norm.

    Example:
        >>> onnx_ops.aten_embedding_renorm(np.array([[3.0, 4.0]]), np.array([0]), 1.0, 2.0).round(3).tolist()
        [[0.6, 0.8]]
    """
    require(self.rank == 2 and self.dtype.is_floating_point(), "the table must be a floating-point matrix")
    plan = axis_plan(self, 0, emit.flatten(ranges.checked(indices, self.shape[0], wraps=True)))
    if 0 in plan.shape:
        return self
    rows = emit.widened("arithmetic", read(plan))
    sizes = emit.unary("Abs", rows)
    if math.isinf(norm_type):
        norms = Reduction("amax" if norm_type > 0 else "amin", rows.dtype).along(sizes, 1)
    elif norm_type == 0:
        norms = cast(counts.count_set(~sizes.equals(0), 1), rows.dtype)
    else:
        norms = binary("Pow", emit.reduced("ReduceSum", binary("Pow", sizes, norm_type), 1), 1 / norm_type)
    norms = emit.placed(cast(cast(norms, self.dtype), rows.dtype), 0, 2)
    scaled = rows * emit.where(norms > max_norm, constant(max_norm, rows.dtype) / (norms + 1e-7), 1)
    return write(plan, cast(scaled, self.dtype), repeats_agree=True)
