"""Recognising what exporters build indices from: broadcasts, columns of coordinates, ranges and masks."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnxscript import ir

from onnx_ops.graph import emit
from onnx_ops.graph.expression import INT32, INT64, Shape, Tensor, cast, constant
from onnx_ops.passes import editing
from onnx_ops.passes.editing import RESHAPING, attribute, inputs, is_op, is_typed, made_by, stored
from onnx_ops.passes.inference import Knowledge, Length, dims

Tensors = Mapping[ir.Value, Tensor]
Bounds = tuple[int | ir.Value, int | ir.Value | None, int]
WHOLE: Bounds = (0, None, 1)
_DEEPEST = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Spread:
    """A tensor as a broadcast of `source`, whose axes other than unit ones are those of `dims`, in order."""

    source: ir.Value | NDArray[Any]
    dims: tuple[Length, ...]
    is_exact: bool = True  # no dynamic size of the source may be 1 and broadcast
    column: int | None = None  # which entry of the source's last axis is meant

    @property
    def axes(self) -> list[int]:
        return [axis for axis, dim in enumerate(self.dims) if dim != 1]

    @property
    def values(self) -> list[ir.Value]:
        return [self.source] if isinstance(self.source, ir.Value) else []

    def compact(self, tensors: Tensors, shape: Shape) -> Tensor:
        """The source, with the sizes of `shape` or 1."""
        if isinstance(self.source, ir.Value):
            x = dataclasses.replace(tensors[self.source], unexpanded=None)
        else:
            x = constant(self.source, ir.DataType.from_numpy(self.source.dtype))
        if self.column is not None:
            x = emit.gather(x, x.rank - 1, constant(self.column))
        own = iter(dim for dim in x.shape if dim != 1)
        x = emit.reshape(x, [dim if dim == 1 else next(own) for dim in self.dims])
        wanted = tuple(1 if dim == 1 else full for dim, full in zip(self.dims, shape, strict=True))
        return (
            emit.relabeled(x, wanted) if self.is_exact else dataclasses.replace(emit.expand(x, wanted), unexpanded=None)
        )

    def expanded(self, tensors: Tensors, whole: ir.Value) -> Tensor:
        like = tensors[whole]
        return emit.expand(cast(self.compact(tensors, like.shape), like.dtype), like.shape)


def plain(value: ir.Value) -> ir.Value:
    """The value, before any nodes that leave it as it is."""
    for _ in range(_DEEPEST):
        node = made_by(value, "Identity", "Cast", "Expand", "Reshape", "Max")
        before = node and node.inputs[0]
        if not (node and before and is_typed(before, value)) or (node.op_type == "Max" and len(node.inputs) > 1):
            break
        if (before.dtype, dims(before)) != (value.dtype, dims(value)):
            break
        value = before
    return value


def spread(value: ir.Value, depth: int = _DEEPEST) -> Spread:
    value = plain(value)
    shape, node = dims(value), value.producer()
    if value.dtype in (INT64, INT32) and (array := stored(value)) is not None:
        return _of_array(array)
    if not (
        depth and node and is_op(node, "Expand", "Tile", "Cast", "Transpose", *RESHAPING) and is_typed(node.inputs[0])
    ):
        return Spread(value, shape)
    before, inner = dims(inputs(node)[0]), spread(inputs(node)[0], depth - 1)
    padding = (1,) * (len(shape) - len(before))
    if node.op_type == "Cast":
        return inner if (inputs(node)[0].dtype, value.dtype) == (INT32, INT64) else Spread(value, shape)
    if node.op_type in ("Expand", "Tile"):
        is_exact = all(a in (1, b) for a, b in zip(padding + before, shape, strict=True))
        if is_exact or node.op_type == "Expand":
            return dataclasses.replace(inner, dims=padding + inner.dims, is_exact=inner.is_exact and is_exact)
    elif not inner.axes:
        return dataclasses.replace(inner, dims=(1,) * len(shape))
    elif node.op_type == "Transpose":
        order = editing.permutation(node, len(shape))
        if [axis for axis in order if axis in inner.axes] == inner.axes:
            return dataclasses.replace(inner, dims=tuple(inner.dims[axis] for axis in order))
    elif [dim for dim in before if dim != 1] == [dim for dim in shape if dim != 1]:
        own = iter(small for small, dim in zip(inner.dims, before, strict=True) if dim != 1)
        return dataclasses.replace(inner, dims=tuple(1 if dim == 1 else next(own) for dim in shape))
    return Spread(value, shape)


def _of_array(array: NDArray[Any]) -> Spread:
    for axis in range(array.ndim) if array.size else ():
        first = array.take([0], axis)
        array = first if (array == first).all() else array
    return Spread(array, array.shape)


def columns(coordinates: ir.Value) -> list[Spread]:
    """What ScatterND or GatherND takes, as one index for each axis."""
    coordinates = plain(coordinates)
    *grid, depth = dims(coordinates)
    assert isinstance(depth, int)
    node, array = made_by(coordinates, "Concat"), stored(coordinates)
    if array is not None:
        return [_of_array(array[..., column]) for column in range(depth)]
    parts = inputs(node) if node and attribute(node, "axis") in (-1, len(grid)) else [coordinates]
    if all(is_typed(part) and dims(part)[-1] == 1 for part in parts):
        return [dataclasses.replace(found, dims=found.dims[:-1]) for found in map(spread, parts)]
    return [Spread(coordinates, tuple(grid), column=column) for column in range(depth)]


def bounds(index: Spread, length: Length, knowledge: Knowledge) -> Bounds | None:
    """The slice of an axis of this length that an index equals, if it does."""
    if len(index.axes) > 1 or not index.is_exact or index.column is not None:
        return None
    source = index.source
    if not isinstance(source, ir.Value):
        return _of_positions(source.ravel(), length)
    if node := made_by(source, "Range"):
        numbers = [None if x is None else x.item() for x in map(knowledge.contents, node.inputs)]
        if numbers == [0, length, 1]:
            return WHOLE
        known = [x for x in (*numbers, length) if isinstance(x, int)]
        fits = len(known) == 4 and known[2] > 0 and 0 <= known[0] < known[1] <= known[3]
        return (known[0], known[1], known[2]) if fits else None
    if (node := made_by(source, "Slice")) and len(dims(source)) == 1 and is_typed(*inputs(node)):
        found = slice_bounds(node, knowledge)
        return found[1] if found and bounds(spread(inputs(node)[0]), length, knowledge) == WHOLE else None
    positions = knowledge.integers(source)
    return None if positions is None else _of_positions(np.array(positions), length)


def _of_positions(positions: NDArray[Any], length: Length) -> Bounds | None:
    if not positions.size or not isinstance(length, int):
        return None
    first, last, steps = int(positions[0]), int(positions[-1]), set(np.diff(positions).tolist()) or {1}
    if len(steps) > 1 or min(steps) < 1 or first < 0 or last >= length:
        return None
    return WHOLE if positions.size == length else (first, last + 1, min(steps))


def slice_bounds(node: ir.Node, knowledge: Knowledge) -> tuple[int, Bounds] | None:
    """The axis and the bounds of a Slice that goes forward along one axis."""
    _, start, stop, axes, steps = (*node.inputs, None, None)[:5]
    axis, step = knowledge.integers(axes) if axes else [0], knowledge.integers(steps) if steps else [1]
    if not (axis and step and start and stop and dims(start) == (1,) and step[0] > 0):
        return None
    return axis[0], (number_if_known(start, knowledge), number_if_known(stop, knowledge), step[0])


def number_if_known(value: ir.Value, knowledge: Knowledge) -> int | ir.Value:
    known = knowledge.integers(value)
    return known[0] if known else value


def mask(coordinates: ir.Value) -> ir.Value | None:
    """The tensor whose non-zero elements these are the coordinates of."""
    found = spread(coordinates)
    source, (count, *rest) = found.source, dims(coordinates)
    if not (isinstance(source, ir.Value) and found.is_exact and len(rest) == 1 and found.dims == (count, *rest)):
        return None
    if rest != [1]:
        flip = made_by(source, "Transpose")
        source = plain(inputs(flip)[0]) if flip and editing.permutation(flip, 2) == [1, 0] else coordinates
        if source is coordinates:
            return None
    node = made_by(source, "NonZero")
    is_mask = node and is_typed(node.inputs[0]) and [len(dims(inputs(node)[0]))] == rest
    return node.inputs[0] if node and is_mask else None


def untransposed(value: ir.Value) -> tuple[ir.Value, list[int]]:
    """The value before its Transposes, and for each of its axes where that comes from."""
    order = list(range(len(dims(value))))
    for _ in range(_DEEPEST):
        node = made_by(value := plain(value), "Transpose")
        if not (node and is_typed(node.inputs[0])):
            break
        value, order = inputs(node)[0], [editing.permutation(node, len(order))[axis] for axis in order]
    return value, order
