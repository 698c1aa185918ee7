"""Seeing a tensor as rows of a table, past the views that were taken of a Gather."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from onnxscript import ir

from onnx_ops.graph import emit, nodes
from onnx_ops.graph.expression import INT64, Shape, Size, Tensor, binary, cast, padded, product, replaced
from onnx_ops.graph.nodes import RESHAPING, attribute, inputs, is_op, is_typed, made_by
from onnx_ops.passes.analysis.inference import Knowledge, dims, leaf

_SCALING = ("Mul", "Div")
_PASSED = ("Identity", "Cast", "Transpose", "Expand", "Slice", *RESHAPING, *_SCALING)


@dataclasses.dataclass(frozen=True)
class Lookup:
    """Each line along `axis` is a row of `table`, after `convert`."""

    table: Tensor  # a matrix
    places: Tensor  # which has size 1 along that axis
    axis: int
    convert: Callable[[Tensor], Tensor] = lambda rows: rows

    @property
    def width(self) -> int:
        assert isinstance(self.table.shape[1], int)
        return self.table.shape[1]

    def then(self, step: Callable[[Tensor], Tensor]) -> Lookup:
        return dataclasses.replace(self, convert=lambda rows: step(self.convert(rows)))


def way_from_a_gather(value: ir.Value) -> list[ir.Value]:
    """The result of a Gather along the first axis, and the views from there to this value. Otherwise nothing."""
    way = nodes.through(value, *_PASSED)[::-1]
    gather = made_by(way[0], "Gather")
    return way if gather and not attribute(gather, "axis", 0) else []


def along(way: list[ir.Value], knowledge: Knowledge) -> Lookup | None:
    """None if a view cuts or mixes the rows."""
    steps = [node for value in way if (node := value.producer())]
    if not is_typed(*way, *(x for node in steps for x in inputs(node))):
        return None
    found = _of_a_gather(*map(leaf, inputs(steps[0])))
    for node in steps[1:]:
        found = found and _after(found, node, knowledge)
    return found


def _of_a_gather(table: Tensor, index: Tensor) -> Lookup | None:
    count, *inner, width = table.shape if table.rank > 1 else (0, 0)
    if not (isinstance(width, int) and width > 1):
        return None
    # Looking the first rows up wraps a negative index, and fails on a bad one, as the Gather did.
    firsts = emit.lookup(emit.strided(count, product(inner)), index) if product(inner) != 1 else cast(index, INT64)
    within = emit.reshape(emit.iota(product(inner)), (*inner, 1))
    places = emit.placed(firsts, 0, index.rank + table.rank - 1)
    return Lookup(emit.lines(table), places + within if product(inner) != 1 else places, places.rank - 1)


def _after(lookup: Lookup, node: ir.Node, knowledge: Knowledge) -> Lookup | None:
    result, places = leaf(node.outputs[0]), lookup.places
    if is_op(node, "Identity", "Cast"):
        return lookup.then(lambda rows: cast(rows, result.dtype))
    if is_op(node, *_SCALING):
        factor = leaf(inputs(node)[1])
        is_one_number = factor.numel == 1 and result.rank == places.rank
        return (
            lookup.then(lambda rows: binary(node.op_type, rows, emit.reshape(factor, (1,)))) if is_one_number else None
        )
    if is_op(node, "Transpose"):
        order = nodes.permutation(node, places.rank)
        return dataclasses.replace(lookup, places=emit.permuted(places, order), axis=order.index(lookup.axis))
    if is_op(node, "Expand"):
        axis = lookup.axis + result.rank - places.rank
        spread = emit.expand(emit.reshape(places, padded(places.shape, result.rank)), replaced(result.shape, axis, 1))
        return dataclasses.replace(lookup, places=spread, axis=axis)
    return _sliced(lookup, node) if is_op(node, "Slice") else _reshaped(lookup, _as_asked(node, knowledge))


def _sliced(lookup: Lookup, node: ir.Node) -> Lookup | None:
    axes, rank = nodes.stored(node.inputs[3]) if len(node.inputs) > 3 else None, len(dims(node.outputs[0]))
    if axes is None or lookup.axis in axes % rank:
        return None
    cut = Tensor(INT64, (), "Slice", (lookup.places, *map(leaf, inputs(node)[1:])))
    shape = replaced(leaf(node.outputs[0]).shape, lookup.axis, 1)
    return dataclasses.replace(lookup, places=dataclasses.replace(cut, shape=shape))


def _as_asked(node: ir.Node, knowledge: Knowledge) -> Shape:
    """The result's shape, under the names that a Reshape was given. Those hold unless the tensor is empty."""
    shape = leaf(node.outputs[0]).shape
    asked = knowledge.contents(node.inputs[1]) if is_op(node, "Reshape") else None
    return tuple(
        Size(name, dim.vector) if isinstance(dim, Size) and isinstance(name, str) else dim
        for dim, name in zip(shape, shape if asked is None else asked.flat, strict=True)
    )


def _reshaped(lookup: Lookup, shape: Shape) -> Lookup | None:
    """It may split the rows, as into heads."""
    behind = product(lookup.places.shape[lookup.axis :])
    axes = [axis for axis, dim in enumerate(shape) if dim != 1 and product(shape[axis + 1 :]) == behind]
    width = shape[axes[-1]] if axes else None
    if not (isinstance(width, int) and width and lookup.width % width == 0):
        return None
    parts = lookup.width // width
    table = emit.reshape(lookup.table, (lookup.table.shape[0] * parts, width))
    places = lookup.places
    if parts > 1:
        firsts = emit.lookup(emit.iota(lookup.table.shape[0], parts), places)
        places = firsts + emit.aligned(emit.iota(parts), lookup.axis, places.rank)
    return Lookup(table, emit.reshape(places, replaced(shape, axes[-1], 1)), axes[-1], lookup.convert)
