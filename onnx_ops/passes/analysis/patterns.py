"""Recognising what exporters build indices from: broadcasts, columns of coordinates, ranges and masks."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnxscript import ir

from onnx_ops.graph import emit, history, nodes
from onnx_ops.graph.expression import INT32, INT64, Shape, Tensor, cast, constant
from onnx_ops.graph.nodes import RESHAPING, attribute, inputs, is_typed, made_by, stored, through
from onnx_ops.passes.analysis.inference import Knowledge, Length, dims

Tensors = Mapping[ir.Value, Tensor]
_DEEPEST = 16  # of the nodes that spread a tensor


class Span(NamedTuple):
    """A Python slice that goes forward."""

    start: int | ir.Value
    stop: int | ir.Value | None
    step: int


WHOLE = Span(0, None, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Spread:
    """A tensor as a broadcast of `source`, whose axes other than unit ones are those of `dims`, in order."""

    source: ir.Value | NDArray[Any]
    dims: tuple[Length, ...]
    is_exact: bool = True  # no dynamic size of the source may be 1 and broadcast
    column: int | None = None  # which entry of the source's last axis is meant

    @property
    def axes(self) -> list[int]:
        """Those along which it varies."""
        return [axis for axis, dim in enumerate(self.dims) if dim != 1]

    @property
    def values(self) -> list[ir.Value]:
        return [self.source] if isinstance(self.source, ir.Value) else []

    def aligned(self, tensors: Tensors) -> Tensor:
        """The source, with an axis for each of `dims`."""
        x = self._source(tensors)
        own = iter(dim for dim in x.shape if dim != 1)
        return emit.reshape(x, [dim if dim == 1 else next(own) for dim in self.dims])

    def compact(self, tensors: Tensors, shape: Shape) -> Tensor:
        """The source, with the sizes of `shape` or 1."""
        x = self.aligned(tensors)
        wanted = tuple(1 if dim == 1 else full for dim, full in zip(self.dims, shape, strict=True))
        if self.is_exact:
            return emit.relabeled(x, wanted)
        return dataclasses.replace(emit.expand(x, wanted), unexpanded=None)

    def expanded(self, tensors: Tensors, whole: ir.Value) -> Tensor:
        like = tensors[whole]
        return emit.expand(cast(self.compact(tensors, like.shape), like.dtype), like.shape)

    def _source(self, tensors: Tensors) -> Tensor:
        if isinstance(self.source, ir.Value):
            x = dataclasses.replace(tensors[self.source], unexpanded=None)
        else:
            x = constant(self.source, ir.DataType.from_numpy(self.source.dtype))
        return x if self.column is None else emit.gather(x, x.rank - 1, constant(self.column))


def plain(value: ir.Value) -> ir.Value:
    """The value, before any nodes that leave it as it is."""
    return nodes.through(value, "Identity", "Cast", "Expand", "Reshape", "Max", unless=_changes_something)[-1]


def _changes_something(node: ir.Node) -> bool:
    before, after = inputs(node)[0], node.outputs[0]
    if not is_typed(before, after) or (node.op_type == "Max" and len(node.inputs) > 1):
        return True
    return (before.dtype, dims(before)) != (after.dtype, dims(after))


def untransposed(value: ir.Value) -> tuple[ir.Value, list[int]]:
    """The value before its Transposes, and for each of its axes where that comes from."""
    order, value = list(range(len(dims(value)))), _plain_with_its_history(value)
    while (node := made_by(plain(value), "Transpose")) and is_typed(node.inputs[0]):
        permutation = nodes.permutation(node, len(order))
        value, order = _plain_with_its_history(inputs(node)[0]), [permutation[axis] for axis in order]
    return value, order


def _plain_with_its_history(value: ir.Value) -> ir.Value:
    """An Identity may be all that a view leaves in the graph."""
    return value if history.load(value) not in (None, history.load(plain(value))) else plain(value)


def spread(value: ir.Value, depth: int = _DEEPEST) -> Spread:
    """A typed value as a broadcast of the smallest tensor that can be found, which may be the value itself."""
    value = plain(value)
    if value.dtype in (INT64, INT32) and (array := stored(value)) is not None:
        return _of_array(array)
    node = made_by(value, *_SPREADING)
    found = None
    if depth and node and is_typed(node.inputs[0]):
        found = _SPREADING[node.op_type](node, spread(inputs(node)[0], depth - 1))
    return found or Spread(value, dims(value))


def _after_a_cast(node: ir.Node, inner: Spread) -> Spread | None:
    return inner if (inputs(node)[0].dtype, node.outputs[0].dtype) == (INT32, INT64) else None


def _after_repeating(node: ir.Node, inner: Spread) -> Spread | None:
    before, after = dims(inputs(node)[0]), dims(node.outputs[0])
    padding = (1,) * (len(after) - len(before))
    is_exact = all(small in (1, whole) for small, whole in zip(padding + before, after, strict=True))
    if node.op_type == "Tile" and not is_exact:
        return None
    return dataclasses.replace(inner, dims=padding + inner.dims, is_exact=inner.is_exact and is_exact)


def _after_a_transpose(node: ir.Node, inner: Spread) -> Spread | None:
    order = nodes.permutation(node, len(inner.dims))
    keeps_their_order = [axis for axis in order if axis in inner.axes] == inner.axes
    return dataclasses.replace(inner, dims=tuple(inner.dims[axis] for axis in order)) if keeps_their_order else None


def _after_reshaping(node: ir.Node, inner: Spread) -> Spread | None:
    before, after = dims(inputs(node)[0]), dims(node.outputs[0])
    if not inner.axes:
        return dataclasses.replace(inner, dims=(1,) * len(after))
    if [dim for dim in before if dim != 1] != [dim for dim in after if dim != 1]:
        return None
    own = iter(small for small, dim in zip(inner.dims, before, strict=True) if dim != 1)
    return dataclasses.replace(inner, dims=tuple(1 if dim == 1 else next(own) for dim in after))


_SPREADING = {
    "Cast": _after_a_cast,
    "Expand": _after_repeating,
    "Tile": _after_repeating,
    "Transpose": _after_a_transpose,
    **dict.fromkeys(RESHAPING, _after_reshaping),
}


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
    if (array := stored(coordinates)) is not None:
        return [_of_array(array[..., column]) for column in range(depth)]
    node = made_by(coordinates, "Concat")
    parts = inputs(node) if node and attribute(node, "axis") in (-1, len(grid)) else [coordinates]
    if all(is_typed(part) and dims(part)[-1] == 1 for part in parts):
        return [dataclasses.replace(found, dims=found.dims[:-1]) for found in map(spread, parts)]
    return [Spread(coordinates, tuple(grid), column=column) for column in range(depth)]


def span(index: Spread, length: Length, knowledge: Knowledge) -> Span | None:
    """The slice of an axis of this length that an index equals, if it does."""
    if len(index.axes) > 1 or not index.is_exact or index.column is not None:
        return None
    if not isinstance(index.source, ir.Value):
        return _of_positions(index.source.ravel().tolist(), length)
    if node := made_by(index.source, "Range"):
        return _of_range(node, length, knowledge)
    if node := made_by(index.source, "Slice"):
        return _of_sliced_range(node, length, knowledge)
    return _of_positions(knowledge.integers(index.source), length)


def _of_range(node: ir.Node, length: Length, knowledge: Knowledge) -> Span | None:
    start, stop, step = (None if x is None else x.item() for x in map(knowledge.contents, node.inputs))
    if (start, stop, step) == (0, length, 1):
        return WHOLE
    if not (isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and isinstance(length, int)):
        return None
    return Span(start, stop, step) if step > 0 and 0 <= start < stop <= length else None


def _of_sliced_range(node: ir.Node, length: Length, knowledge: Knowledge) -> Span | None:
    positions = inputs(node)[0]
    if not is_typed(*inputs(node)) or dims(positions) != (length,):
        return None
    found = slice_of(node, knowledge)
    return found[1] if found and span(spread(positions), length, knowledge) == WHOLE else None


def _of_positions(positions: list[int] | None, length: Length) -> Span | None:
    if not positions or not isinstance(length, int):
        return None
    step, *other_steps = set(np.diff(positions).tolist()) or {1}
    if other_steps or step < 1 or positions[0] < 0 or positions[-1] >= length:
        return None
    return WHOLE if len(positions) == length else Span(positions[0], positions[-1] + 1, step)


def slice_of(node: ir.Node, knowledge: Knowledge) -> tuple[int, Span] | None:
    """The axis and the span of a Slice that goes forward along one axis."""
    _, start, stop, axes, steps = (*node.inputs, None, None)[:5]
    axis = knowledge.integers(axes) if axes else [0]
    step = knowledge.integers(steps) if steps else [1]
    if not (axis and step and start and stop) or dims(start) != (1,) or step[0] <= 0:
        return None
    return axis[0], Span(number_if_known(start, knowledge), number_if_known(stop, knowledge), step[0])


def row_of_a_matrix(value: ir.Value, knowledge: Knowledge) -> tuple[ir.Value, int] | None:
    """The matrix of which this 1-d value is a row, and that row's number from the front."""
    part = nodes.through(value, "Squeeze")[-1]
    node = made_by(part, "Gather", "Slice")
    if not (node and is_typed(*inputs(node), value) and len(dims(inputs(node)[0])) == 2 and len(dims(value)) == 1):
        return None
    matrix = inputs(node)[0]
    if node.op_type == "Gather":
        axis, row = attribute(node, "axis", 0), number_if_known(inputs(node)[1], knowledge)
        is_one_row = not dims(inputs(node)[1])
    else:
        axis, (row, _, _) = slice_of(node, knowledge) or (None, WHOLE)
        is_one_row = is_typed(part) and dims(part)[1:] == dims(value)
    return (matrix, row) if is_one_row and axis == 0 and isinstance(row, int) and row >= 0 else None


def number_if_known(value: ir.Value, knowledge: Knowledge) -> int | ir.Value:
    known = knowledge.integers(value)
    return known[0] if known else value


def mask(coordinates: ir.Value) -> ir.Value | None:
    """The tensor whose non-zero elements these are the coordinates of."""
    found, shape = spread(coordinates), dims(coordinates)
    if len(shape) != 2 or not isinstance(found.source, ir.Value) or not found.is_exact or found.dims != shape:
        return None
    # NonZero has a row for each axis. With only one, `spread` has seen through the Transpose already.
    source, order = (found.source, [1, 0]) if shape[1] == 1 else untransposed(found.source)
    node = made_by(source, "NonZero")
    if order != [1, 0] or not node or not is_typed(node.inputs[0]):
        return None
    return inputs(node)[0] if len(dims(inputs(node)[0])) == shape[1] else None


def are_equal(one: ir.Value, other: ir.Value, depth: int = _DEEPEST // 2) -> bool:
    """Whether both are computed alike, as is a mask that is spelt twice."""
    one, other = plain(one), plain(other)
    if one is other:
        return True
    if (ours := stored(one)) is not None and (theirs := stored(other)) is not None:
        return (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())
    left, right = (made_by(x, *nodes.ELEMENTWISE, *RESHAPING, "CastLike", "Gather", "Slice") for x in (one, other))
    if not (depth and left and right) or _signature(left) != _signature(right):
        return False
    return all(are_equal(a, b, depth - 1) for a, b in zip(inputs(left), inputs(right), strict=True))


def _signature(node: ir.Node) -> tuple[object, ...]:
    return node.op_type, [x is None for x in node.inputs], nodes.settings(node)


def is_zero(value: ir.Value) -> bool:
    """Whether every bit of it is certain to be 0."""
    value = nodes.through(value, "Identity", "Cast", "CastLike", "Expand", "Transpose", *RESHAPING)[-1]
    array = filling(value)
    return array is not None and not any(array.tobytes())


def filling(value: ir.Value) -> NDArray[Any] | None:
    """The contents of a constant, or what a ConstantOfShape is filled with."""
    if node := made_by(value, "ConstantOfShape"):
        return attribute(node, "value").numpy() if "value" in node.attributes else np.zeros(1)
    return stored(value)


def reduced_axes(reduction: ir.Node, knowledge: Knowledge) -> list[int]:
    """In order, and counted from the front. It is empty unless the node lists them."""
    asked = knowledge.integers(reduction.inputs[1]) if len(reduction.inputs) > 1 else attribute(reduction, "axes")
    return sorted({axis % len(dims(inputs(reduction)[0])) for axis in asked or ()})


def extreme_that_keeps_nan(node: ir.Node, knowledge: Knowledge) -> ir.Value | None:
    """The ReduceMax or ReduceMin in `where(isnan(sum(abs(x))), nan, extreme(x))`, which is how `export` writes one."""
    if node.op_type != "Where":
        return None
    test, filler, extreme = (
        made_by(node.inputs[0], "IsNaN"),
        stored(node.inputs[1]),
        made_by(node.inputs[2], "ReduceMax", "ReduceMin"),
    )
    total = made_by(test.inputs[0], "ReduceSum") if test else None
    sizes = made_by(total.inputs[0], "Abs") if total else None
    if not (extreme and total and sizes) or filler is None or filler.ndim or not math.isnan(filler):
        return None
    if sizes.inputs[0] is not extreme.inputs[0] or not is_typed(*sizes.inputs, *sizes.outputs):
        return None
    ours, theirs = ((reduced_axes(x, knowledge), attribute(x, "keepdims", 1)) for x in (total, extreme))
    return extreme.outputs[0] if ours == theirs and ours[0] else None


def position_that_prefers_nan(node: ir.Node) -> ir.Value | None:
    """The ArgMax or ArgMin in `where(sum(isnan(x)) > 0, argmax(isnan(x)), position(x))`, as `export` writes one."""
    test, first_nan = made_by(node.inputs[0], "Greater"), made_by(node.inputs[1], "ArgMax", "ArgMin")
    if not (test and first_nan and (position := made_by(node.inputs[2], "ArgMax", "ArgMin"))):
        return None
    total, least = made_by(through(inputs(test)[0], "Squeeze")[-1], "ReduceSum"), stored(test.inputs[1])
    flags = made_by(through(inputs(first_nan)[0], "Neg")[-1], "Cast")
    if not (total and flags and total.inputs[0] is flags.outputs[0]) or least is None or least.ndim or least:
        return None
    is_nan = made_by(flags.inputs[0], "IsNaN")
    return position.outputs[0] if is_nan and is_nan.inputs[0] is position.inputs[0] else None
