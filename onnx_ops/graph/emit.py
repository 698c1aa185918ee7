"""ONNX operators that track shapes, skip no-ops, and keep clear of missing kernels and optimizer faults."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnxscript import ir

from onnx_ops import targets
from onnx_ops.errors import require_support
from onnx_ops.graph.expression import (
    BOOL,
    INT64,
    Dim,
    Operand,
    Shape,
    Size,
    Tensor,
    as_tensor,
    at_most,
    binary,
    broadcast,
    cast,
    constant,
    larger,
    measure,
    padded,
    product,
    replaced,
    vector,
)

END = 2**63 - 1

# The exporter's optimizer stores any constant result of up to 262,144 elements in the file.
_LARGEST_STORED = 256
_LARGEST_FOLDED = 262_144


def widened(operator: str, x: Tensor) -> Tensor:
    return cast(x, targets.current().wide(operator, x.dtype))


def has_kernel(operator: str, x: Tensor) -> bool:
    return targets.current().wide(operator, x.dtype) == x.dtype


def unary(op: str, x: Tensor, dtype: ir.DataType | None = None) -> Tensor:
    return Tensor(dtype or x.dtype, x.shape, op, (x,))


def full(shape: Shape, value: float, dtype: ir.DataType = INT64) -> Tensor:
    """A filled tensor. The exporter's optimizer never folds it; runtimes do, on loading."""
    wide = targets.current().wide("ConstantOfShape", dtype)
    fill = np.array([value], dtype=wide.numpy())
    return cast(Tensor(wide, shape, "ConstantOfShape", (vector(shape),), {"value": fill}), dtype)


def opaque(sizes: Tensor) -> Tensor:
    """Sizes that the exporter's optimizer cannot reason about."""
    return sizes + full((1,), 0)


def iota(count: Dim, step: Dim = 1, dtype: ir.DataType = INT64, start: Dim = 0) -> Tensor:
    """start, start + step and so on. The step must be positive."""
    if count == 0:
        return full((0,), 0, dtype)  # OpenVINO reads an empty constant as 0-d
    if isinstance(start, int) and count == 1:
        return constant([start], dtype)
    stop = start + count * step
    # Starting from `full` keeps the sequence, and all that is computed from it, out of the file.
    first = reshape(full((1,), start, dtype), ()) if isinstance(stop, int) and isinstance(start, int) else start
    return Tensor(dtype, (count,), "Range", tuple(as_tensor(x, dtype) for x in (first, stop, step)))


def strided(count: Dim, stride: Dim, dtype: ir.DataType = INT64) -> Tensor:
    """The offsets along an axis. A stride of 0, which Range refuses, means that none will be used."""
    return iota(count, larger(stride, 1), dtype)


def reshape(x: Tensor, shape: Sequence[Dim]) -> Tensor:
    shape = tuple(shape)
    if x.shape == shape:
        return x
    if 0 in shape:
        return full(shape, 0, x.dtype)  # the optimizer turns a Reshape to (n, 0) into an invalid one
    if x.op == "Unsqueeze" and x.inputs[0] is not None:
        return reshape(x.inputs[0], shape)
    if x.op == "Reshape" and x.inputs[0] is not None and x.inputs[0].shape == shape:
        return x.inputs[0]
    if [dim for dim in x.shape if dim != 1] == [dim for dim in shape if dim != 1] and len(shape) > x.rank:
        added = _added_axes(x.shape, shape)
        if added is not None:
            return Tensor(x.dtype, shape, "Unsqueeze", (x, constant(added)))
    return Tensor(x.dtype, shape, "Reshape", (x, vector(shape)), {"allowzero": 1} if _is_dynamic(shape) else {})


def relabeled(x: Tensor, shape: Shape) -> Tensor:
    """`x` under other names for its sizes, which the caller has made sure are equal."""
    if x.shape == shape:
        return x
    small = x.unexpanded
    if small is not None:
        kept = [1 if dim == 1 else new for dim, new in zip(small.shape, shape, strict=True)]
        small = (
            relabeled(small, tuple(kept))
            if all(a in (1, b) for a, b in zip(small.shape, x.shape, strict=True))
            else None
        )
    return dataclasses.replace(x, shape=shape, unexpanded=small)


def _is_dynamic(shape: Shape) -> bool:
    return any(isinstance(dim, Size) for dim in shape)


def _added_axes(before: Shape, after: Shape) -> list[int] | None:
    remaining, added = list(before), []
    for axis, dim in enumerate(after):
        if remaining and remaining[0] == dim:
            remaining.pop(0)
        else:
            added.append(axis)
    return None if remaining else added


def flatten(x: Tensor, start: int = 0) -> Tensor:
    """`x` with the axes from `start` on merged into one."""
    if start or isinstance(x.numel, int) or x.rank == 1:
        return reshape(x, (*x.shape[:start], product(x.shape[start:])))
    return measured(Tensor(x.dtype, (x.numel,), "Reshape", (x, constant([-1]))))


def measured(x: Tensor) -> Tensor:
    """A 1-d tensor whose length is read off it, where it would be computed. TVM has no arithmetic on shapes."""
    (length,) = x.shape
    return dataclasses.replace(x, shape=(Size(length.name, measure(x, 0)),)) if isinstance(length, Size) else x


def placed(x: Tensor, axis: int, rank: int) -> Tensor:
    """`x` with unit axes around it, so that it has `rank` axes and its own start at `axis`."""
    return reshape(x, (1,) * axis + x.shape + (1,) * (rank - axis - x.rank))


def aligned(x: Tensor, axis: int, rank: int) -> Tensor:
    """As `placed`, for an operator that broadcasts and so needs no leading unit axes."""
    return placed(x, 0, rank - axis)


def expand(x: Tensor, shape: Shape) -> Tensor:
    if x.shape == shape:
        return x
    if 0 in shape:
        return full(shape, 0, x.dtype)
    small = reshape(x.compact, padded(x.compact.shape, len(shape)))
    if small.shape == shape:
        return small
    wide, dims = widened("Expand", x.compact), vector(shape)
    if at_most(product(shape), _LARGEST_FOLDED) and not at_most(product(shape), _LARGEST_STORED):
        dims = opaque(dims)
    result = cast(Tensor(wide.dtype, shape, "Expand", (wide, dims)), x.dtype)
    return dataclasses.replace(result, unexpanded=small)


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    if list(order) == sorted(order):
        return x
    return Tensor(x.dtype, tuple(x.shape[axis] for axis in order), "Transpose", (x,), {"perm": tuple(order)})


def swapped(x: Tensor, one: int, other: int) -> Tensor:
    return transpose(x, [{one: other, other: one}.get(axis, axis) for axis in range(x.rank)])


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    """`x` with one axis in another place. Passing only unit axes copies nothing."""
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(destination, source)
    return permuted(x, order)


def permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    """A transpose, or a reshape if only unit axes move."""
    long = [axis for axis in order if x.shape[axis] != 1]
    return reshape(x, [x.shape[axis] for axis in order]) if long == sorted(long) else transpose(x, order)


def lines(x: Tensor) -> Tensor:
    """`x` as a matrix, with its last axis kept."""
    return reshape(x, (product(x.shape[:-1]), x.shape[-1]))


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    shape = replaced(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return Tensor(parts[0].dtype, shape, "Concat", tuple(parts), {"axis": axis})


def sliced(x: Tensor, axis: int, start: Dim, stop: Dim, length: Dim, step: Dim = 1) -> Tensor:
    """`x[start:stop:step]` along `axis`, which the caller knows to have `length` elements."""
    if start == 0 and step == 1 and length == x.shape[axis]:
        return x
    # Without `steps` the optimizer may merge two Slices into a Split that cuts in the wrong place.
    bounds = (vector([start]), vector([stop]), constant([axis]), vector([step]))
    return Tensor(x.dtype, replaced(x.shape, axis, length), "Slice", (x, *bounds))


def split(x: Tensor, axis: int, lengths: Tensor) -> list[Tensor]:
    assert isinstance(lengths.numel, int)
    parts = outputs(Tensor(x.dtype, (), "Split", (x, lengths), {"axis": axis}), [x] * lengths.numel)
    known = lengths.attributes["value"].tolist() if lengths.op == "Constant" else None
    sizes = known or [Size.fresh(measure(part, axis)) for part in parts]
    return [dataclasses.replace(p, shape=replaced(x.shape, axis, size)) for p, size in zip(parts, sizes, strict=True)]


def cropped(x: Tensor, shape: Shape) -> Tensor:
    """The leading corner of `x`."""
    for axis, dim in enumerate(shape):
        x = sliced(x, axis, 0, dim, dim)
    return x


def where(condition: Tensor, then: Operand, otherwise: Operand) -> Tensor:
    """ONNX Runtime's CPU kernel turns -0.0 in `then` into 0.0, so data belongs in `otherwise`."""
    dtype = next((x.dtype for x in (then, otherwise) if isinstance(x, Tensor)), INT64)
    if condition.negated and dtype.is_floating_point():
        condition = condition & condition  # or the runtime would drop the Not and swap the branches
    a, b = (widened("Where", as_tensor(x, dtype)) for x in (then, otherwise))
    return cast(Tensor(a.dtype, broadcast(condition.shape, a.shape, b.shape), "Where", (condition, a, b)), dtype)


def is_nan(x: Tensor) -> Tensor:
    """For a tensor that other nodes read too."""
    return unary("IsNaN", x if targets.current().has_safe_is_nan else unary("Neg", x), BOOL)


def gather(x: Tensor, axis: int, index: Tensor) -> Tensor:
    return Tensor(x.dtype, replaced(x.shape, axis, *index.shape), "Gather", (x, index), {"axis": axis})


def gather_elements(x: Tensor, axis: int, index: Tensor) -> Tensor:
    if 0 in index.shape:
        return full(index.shape, 0, x.dtype)
    return Tensor(x.dtype, index.shape, "GatherElements", (x, index), {"axis": axis})


def lookup(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]` for a 1-d table. On the CPU GatherElements is several times quicker at it than Gather."""
    return reshape(gather_elements(table, 0, flatten(index)), index.shape)


def gather_nd(x: Tensor, coordinates: Tensor, shape: Shape, batch_axes: int = 0) -> Tensor:
    wide, attributes = widened("GatherND", x), {"batch_dims": batch_axes} if batch_axes else {}
    return cast(Tensor(wide.dtype, shape, "GatherND", (wide, coordinates), attributes), x.dtype)


def scatter_elements(x: Tensor, axis: int, index: Tensor, values: Tensor, reduction: str | None = None) -> Tensor:
    """Safe with duplicates: on the CPU one thread handles each line along `axis`, in order."""
    length, count = x.shape[axis], index.shape[axis]
    wide, values = widened("ScatterElements", x), widened("ScatterElements", values)
    if not targets.current().has_long_scatter and not at_most(count, length):
        index = where(index < 0, index + length, index)
        index = where((index < 0) | ~(index < length), length + count, index)  # the padding must not hide these
        wide = concat([wide, full(replaced(x.shape, axis, count), 0, wide.dtype)], axis)
    attributes: dict[str, Any] = {"axis": axis, "reduction": reduction} if reduction else {"axis": axis}
    result = Tensor(wide.dtype, wide.shape, "ScatterElements", (wide, index, values), attributes)
    return cast(sliced(result, axis, 0, length, length), x.dtype)


def scatter_nd(x: Tensor, coordinates: Tensor, values: Tensor) -> Tensor:
    """Its CPU threads race, so it takes no reduction, and equal coordinates must carry equal values."""
    wide = widened("ScatterND", x)
    return cast(Tensor(wide.dtype, x.shape, "ScatterND", (wide, coordinates, widened("ScatterND", values))), x.dtype)


def running_total(x: Tensor) -> Tensor:
    """The inclusive prefix sums along the last axis."""
    x, width = cast(x, INT64), targets.tuning().count_width
    if x.rank > 1 or not width or at_most(x.numel, targets.tuning().longest_count):
        return _cumulative(x)
    rows = x.numel // width + 1
    sums = _cumulative(reshape(concat([x, full((rows * width - x.numel,), 0)], 0), (rows, width)))
    ends = gather(sums, 1, constant(width - 1))
    return cropped(flatten(sums + placed(_cumulative(ends) - ends, 0, 2)), x.shape)


def _cumulative(x: Tensor) -> Tensor:
    return Tensor(INT64, x.shape, "CumSum", (x, constant(x.rank - 1)))


def total(x: Tensor) -> Size:
    """The sum of a 1-d tensor. On CUDA, ReduceSum rounds integers and refuses an empty axis."""
    sums = running_total(concat([cast(x, INT64), constant([0])], 0))
    return Size.fresh(sliced(sums, 0, -1, END, 1))


def reduced(op: str, x: Tensor, axis: int) -> Tensor:
    return Tensor(x.dtype, replaced(x.shape, axis), op, (x, constant([axis])), {"keepdims": 0})


def grand_total(x: Tensor) -> Tensor:
    """The sum of all elements of a floating-point tensor. On CUDA, an empty one needs `keepdims`."""
    return Tensor(x.dtype, (1,) * x.rank, "ReduceSum", (x,), {"keepdims": 1})


def any_set(mask: Tensor) -> Tensor:
    return _count(mask) > 0


def none_set(mask: Tensor) -> Tensor:
    return _count(mask).equals(0)


def _count(mask: Tensor) -> Tensor:
    count = grand_total(cast(mask, ir.DataType.FLOAT))
    return count if count.rank == 1 else Tensor(count.dtype, (1,), "Reshape", (count, constant([1])))


def size_of(x: Tensor) -> Size:
    """A tensor's only element, as a size."""
    return Size.fresh(reshape(cast(x, INT64), [1]))


def require_data_sizes() -> None:
    target = targets.current()
    require_support(
        target.has_nonzero, f"the size of the result depends on the data, which target {target.name!r} lacks"
    )


def nonzero(x: Tensor) -> Tensor:
    """The coordinates of the non-zero elements, as int64[rank, count]."""
    require_data_sizes()
    found = Tensor(INT64, (), "NonZero", (cast(x, BOOL),))
    return dataclasses.replace(found, shape=(x.rank, Size.fresh(measure(found, 1))))


def true_positions(mask: Tensor) -> Tensor:
    """Where a 1-d mask is set."""
    target = targets.current()
    if target.minds_cpu and (
        targets.settings().has_kernels or not target.minds_gpu
    ):  # there NonZero takes up to 4 times as long
        flags = Tensor(BOOL, (), "Pad", (cast(mask, BOOL), constant([0, 1])))  # on CUDA, Compress fails if it is empty
        kept = Tensor(INT64, (), "Compress", (iota(mask.numel + 1), flags), {"axis": 0})
        return dataclasses.replace(kept, shape=(Size.fresh(measure(kept, 0)),))
    found = nonzero(mask)
    return Tensor(INT64, found.shape[1:], "Squeeze", (found, constant([0])))


def modulo(x: Tensor, length: Dim) -> Tensor:
    """Integers brought into [0, length). A divisor of 0 is an error even where `x` is empty."""
    return binary("Mod", x, larger(length, 1))


def extreme(left: Tensor, right: Tensor, smallest: bool) -> Tensor:
    if left.dtype == INT64:  # older runtimes get Max and Min wrong from 2**31
        return where(left < right if smallest else left > right, left, right)
    return binary("Min" if smallest else "Max", left, right)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return Tensor(left.dtype, (*left.shape[:-1], right.shape[-1]), "MatMul", (left, right))


def outputs(node: Tensor, likes: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """All the outputs of one node, with the types and shapes of these tensors."""
    return tuple(
        dataclasses.replace(node, dtype=like.dtype, shape=like.shape, output=position, output_count=len(likes))
        for position, like in enumerate(likes)
    )
