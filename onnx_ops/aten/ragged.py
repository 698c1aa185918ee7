"""The ops on groups of neighbouring rows, which differ in length."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from onnxscript import ir

from onnx_ops.aten import checks
from onnx_ops.aten.checks import Scalar, SymInt
from onnx_ops.aten.registry import aten_op
from onnx_ops.errors import require
from onnx_ops.graph import emit, guards
from onnx_ops.graph.expression import (
    INT64,
    Tensor,
    binary,
    cast,
    constant,
    larger,
    product,
    replaced,
    vector,
)
from onnx_ops.lowering.indexing.read import take
from onnx_ops.lowering.indexing.write import fitted
from onnx_ops.lowering.ragged import bounds as group_bounds
from onnx_ops.lowering.ragged import groups, products, repeat


@aten_op("segment_reduce.default")
def aten_segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Scalar | None = None,
) -> Tensor:
    """The reduction of each group of neighbours along an axis.

    Args:
        data, axis: A floating-point tensor and its axis.
        reduce: "sum", "mean", "prod", "max" or "min".
        lengths, offsets: Each group's length, or its start and then the last one's end. Their last axis is `axis`.
        indices: PyTorch does not implement it.
        unsafe: Whether the lengths may add up to less than the axis.
        initial: A value that each reduction starts from. A mean does not count it.

    Example:
        >>> onnx_ops.aten_segment_reduce(np.array([1.0, 2.0, 4.0]), "sum", lengths=np.array([2, 0, 1]))
        array([3., 0., 4.])
    """
    given = lengths if offsets is None else offsets
    require(indices is None, "reducing by indices is not supported: use lengths or offsets")
    require(given is not None, "lengths or offsets must be given")
    assert given is not None
    require(data.dtype.is_floating_point(), "the data must be floating-point")
    checks.integer_index(given)
    reduction, axis = checks.reduction(reduce, data), checks.axis_of(axis, data)
    require(axis == given.rank - 1 < data.rank, "axis must be the last dim of the lengths or offsets")
    given = checks.shaped(given, (*data.shape[:axis], given.shape[-1]))
    bounds = cast(given, INT64) if offsets is not None else group_bounds.from_counts(given)
    length, lines, row_shape = data.shape[axis], product(data.shape[:axis]), data.shape[axis + 1 :]
    starts, ends = group_bounds.starts_and_ends(bounds)
    if offsets is None and not unsafe:
        last = emit.sliced(bounds, axis, -1, emit.END, 1)
        guards.ensure(emit.none_set(~last.equals(length)), "the lengths must add up to the size of the axis")
    if axis:  # the lines are joined into one, with a group for what lies between two
        # Constant bounds must fold whole: TVM takes a Concat of constants for a shape, and cannot compare that.
        numbers = constant(range(lines)) if given.literal and isinstance(lines, int) else emit.iota(lines)
        shifted = emit.reshape(bounds, (lines, bounds.shape[-1])) + emit.placed(numbers * length, 0, 2)
        bounds = emit.concat([emit.flatten(shifted), vector([lines * length])], 0)
    cause = "a length is negative, or the groups do not fit in the data"
    bounds = groups.checked(bounds, lines * length, reduction, cause)
    rows = emit.reshape(data, (lines * length, *row_shape))
    totals = groups.totals(
        lambda places: emit.gather(rows, 0, places) if places is not None else rows, bounds, reduction
    )
    if axis:
        totals = emit.reshape(totals, (*starts.shape[:-1], starts.shape[-1] + 1, *row_shape))
        totals = emit.sliced(totals, axis, 0, -1, starts.shape[-1])
    sizes = emit.placed(ends - starts, 0, data.rank)
    if reduction.operator in ("Max", "Min"):  # TVM's stop short of infinity
        totals = emit.where(sizes.equals(0), reduction.identity, totals)
    if initial is not None:
        totals = reduction.pair(emit.widened("arithmetic", checks.scalar(initial, data.dtype)), totals)
        sizes = binary("Max", sizes, 1)
    return cast(reduction.averaged(totals, sizes), data.dtype)


@aten_op("repeat_interleave.self_Tensor", "repeat_interleave.self_int", broadcasts=True)
def aten_repeat_interleave(
    self: Tensor, repeats: SymInt, dim: int | None = None, *, output_size: SymInt | None = None
) -> Tensor:
    """Each slice along `dim`, repeated in its place.

    Args:
        self, dim: The tensor and its axis. None flattens it.
        repeats: One count for each slice, or one for all.
        output_size: The sum of the counts, if it is known. The size of the result then does not depend on the data.

    Example:
        >>> onnx_ops.aten_repeat_interleave(np.array([5, 6, 7]), np.array([2, 0, 1]))
        array([5, 5, 7])
    """
    require(dim is None or self.rank, "a 0-d tensor has no dim")
    x = emit.flatten(self) if dim is None else self
    axis = checks.axis_of(dim or 0, x)
    length = x.shape[axis]
    if isinstance(repeats, Tensor) and repeats.numel != 1:
        require(repeats.rank == 1, "repeats must be 0-d or 1-d")
        guards.ensure_broadcasts(repeats.shape, (length,), "repeats must have one count, or one for each slice")
        return _repeated(x, axis, emit.expand(repeats, (length,)), output_size)
    count = checks.integer(repeats)
    guards.ensure_at_most(0, count, "repeats must not be negative")
    total = length * count if output_size is None else checks.integer(output_size)
    guards.ensure_equal((total,), (length * count,), "output_size is not the sum of the repeats")
    if not isinstance(count, int):  # the runtime removes an Expand to a size that folds to 0
        return take(x, axis, emit.iota(total) / larger(count, 1))
    copies = emit.expand(emit.reshape(x, replaced(x.shape, axis, length, 1)), replaced(x.shape, axis, length, count))
    return emit.reshape(copies, replaced(x.shape, axis, total))


@aten_op("repeat_interleave.Tensor")
def aten_repeat_interleave_positions(repeats: Tensor, *, output_size: SymInt | None = None) -> Tensor:
    """0, 1, 2 and so on, each as often as its count says.

    Args:
        repeats: 1-d counts. The result has their type.
        output_size: As for `aten_repeat_interleave`.

    Example:
        >>> onnx_ops.aten_repeat_interleave_positions(np.array([2, 0, 1]))
        array([0, 0, 2])
    """
    require(repeats.rank == 1, "repeats must be 1-d")
    return cast(_repeated(None, 0, repeats, output_size), repeats.dtype)


@aten_op("pad_sequence.default")
def aten_pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Sequences of different lengths, padded to the longest and stacked.

    Args:
        sequences: Tensors that agree in all but their first axis.
        batch_first: Whether they are stacked along axis 0, not axis 1.
        padding_value: What fills the gaps.
        padding_side: "right" or "left".

    Example:
        >>> onnx_ops.aten_pad_sequence([np.array([1, 2]), np.array([3])], True).tolist()
        [[1, 2], [3, 0]]
    """
    require(sequences and all(x.rank for x in sequences), "it needs sequences, each with an axis")
    require(padding_side in ("left", "right"), "padding_side must be left or right")
    dtype, row_shape = sequences[0].dtype, sequences[0].shape[1:]
    longest, fill = functools.reduce(larger, (x.shape[0] for x in sequences)), checks.scalar(padding_value, dtype)

    def padded(x: Tensor) -> Tensor:
        require(x.rank == len(row_shape) + 1, "the sequences must have one rank")
        shape = (x.shape[0], *row_shape)
        parts = [emit.expand(cast(fitted(x, shape), dtype), shape), emit.expand(fill, (longest - shape[0], *row_shape))]
        whole = emit.concat(parts if padding_side == "right" else parts[::-1], 0)
        whole = dataclasses.replace(whole, shape=(longest, *row_shape), unexpanded=None)
        return emit.reshape(whole, (1, longest, *row_shape) if batch_first else (longest, 1, *row_shape))

    return emit.concat(list(map(padded, sequences)), int(not batch_first))


@aten_op("_grouped_mm.default")
def aten_grouped_mm(
    self: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: ir.DataType | None = None,
) -> Tensor:
    """A matrix product for each group, such as each expert's tokens times its weights.

    Args:
        self, mat2: Each is a stack of one matrix for each group, or one matrix that `offs` cuts. Beside a stack,
            the rows of `self` or the columns of `mat2` are cut. Between two matrices, their shared axis is.
        offs: Where each group ends. What lies past the last gives zeros.
        bias: PyTorch does not implement it.
        out_dtype: None, or the type of `self`.

    Example:
        >>> onnx_ops.aten_grouped_mm(np.ones((3, 1)), np.array([[[2.0]], [[5.0]]]), np.int32([1, 3])).tolist()
        [[2.0], [5.0], [5.0]]
    """
    require({self.rank, mat2.rank} <= {2, 3}, "both operands must be 2-d or 3-d")
    require(self.dtype.is_floating_point(), "the operands must be floating-point")
    checks.same_dtype(self, mat2)
    require(bias is None, "a bias is not supported")
    require(out_dtype in (None, self.dtype), "out_dtype must be that of the operands")
    require((offs is None) == (self.rank == mat2.rank == 3), "offs is needed just when an operand is 2-d")
    if 3 in (self.rank, mat2.rank):
        guards.ensure_equal(self.shape[-1:], mat2.shape[-2:-1], "the operands' shared sizes must match")
    if offs is None:
        guards.ensure_equal(self.shape[:1], mat2.shape[:1], "the operands must have equally many groups")
        return cast(emit.matmul(emit.widened("MatMul", self), emit.widened("MatMul", mat2)), self.dtype)
    require(offs.rank == 1, "offs must be 1-d")
    checks.integer_index(offs)
    for stack in (x for x in (self, mat2) if x.rank == 3):
        offs = checks.shaped(offs, stack.shape[:1])
    bounds = emit.concat([constant([0]), cast(offs, INT64)], 0)
    length = mat2.shape[1] if self.rank == 3 else self.shape[3 - mat2.rank]
    bounds = group_bounds.checked(bounds, length, "offs must ascend, and stay within the operand that it cuts")
    return products.grouped(self, mat2, bounds)


def _repeated(x: Tensor | None, axis: int, repeats: Tensor, output_size: SymInt | None) -> Tensor:
    checks.integer_index(repeats)
    return repeat.repeated(x, axis, repeats, None if output_size is None else checks.integer(output_size))
