"""`x[mask] = f(x[mask])` for an elementwise `f`, with no size that depends on the data.

The nodes of `f` are made again for all the rows, and the mask then chooses between their result and `x`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnxscript import ir

from onnx_ops.graph import emit, nodes
from onnx_ops.graph.expression import BOOL, Shape, Tensor, broadcast, cast, constant, padded, product
from onnx_ops.graph.nodes import inputs, is_op, is_typed, made_by, stored
from onnx_ops.lowering.indexing import masks
from onnx_ops.passes.analysis import patterns
from onnx_ops.passes.analysis.inference import dims, leaf
from onnx_ops.passes.rules.rule import decline, decline_unless

_DEEPEST = 200  # of the nodes of `f`, one after another


@dataclasses.dataclass(frozen=True)
class Selection:
    """`data[mask]`, where the mask covers the axes from `axis` on."""

    data: ir.Value
    mask: ir.Value
    axis: int = 0
    fits: bool = False  # the mask is known to have the sizes of those axes


Finder = Callable[[ir.Value], Selection | None]  # which selection a value is, if any
Fitter = Callable[[Tensor, Shape], Tensor]  # a tensor in a shape that it is not known to have


class _Rows(NamedTuple):
    """What a tensor would be if the mask selected everything."""

    tensor: Tensor
    back: int  # the place of the selected rows' axis, counted from the end


def first_selection(value: ir.Value, find: Finder) -> Selection:
    """One that the value is computed from."""
    pending, seen = [value], {value}
    while pending:
        if found := find(value := pending.pop()):
            return found
        if node := made_by(value, *nodes.ELEMENTWISE, *nodes.RESHAPING, "CastLike", "Expand"):
            pending += [x for x in inputs(node) if x not in seen]
            seen.update(pending)
    decline("its updates are computed from no selection")


def updated(written: Selection, values: ir.Value, find: Finder, fit: Fitter) -> Tensor:
    """`written.data`, with `values` in place of that selection."""
    decline_unless(is_typed(written.data, written.mask, values), "a type or a rank is unknown")
    replay = _OnAllRows(written, find, fit)
    view, new = replay.all_rows(written), replay.of(values, _DEEPEST)
    if new is None or new.back != view.back or new.tensor.rank > view.tensor.rank:
        decline("its updates are no elementwise function of what its mask selects")
    result = masks.merged(view.tensor, written.axis, replay.flags, new.tensor)
    return emit.reshape(result, leaf(written.data).shape)


class _OnAllRows:
    def __init__(self, written: Selection, find: Finder, fit: Fitter) -> None:
        self._written, self._find, self._fit = written, find, fit
        self._covered = leaf(written.data).shape[written.axis :][: len(dims(written.mask))]
        self._made: dict[ir.Value, _Rows | None] = {}
        mask = self._fitter(written)(cast(leaf(written.mask), BOOL), self._covered)
        self.flags = emit.reshape(mask, (product(self._covered),))

    def _fitter(self, selection: Selection) -> Fitter:
        return emit.relabeled if selection.fits else self._fit

    def all_rows(self, selection: Selection) -> _Rows:
        x, axis = leaf(selection.data), selection.axis
        before, after = x.shape[:axis], x.shape[axis + len(self._covered) :]
        fitted = self._fitter(selection)(x, (*before, *self._covered, *after))
        return _Rows(emit.reshape(fitted, (*before, self.flags.numel, *after)), len(after) + 1)

    def of(self, value: ir.Value, depth: int) -> _Rows | None:
        """None if it is not known to follow the selected rows."""
        if value not in self._made:
            self._made[value] = self._computed(value, depth - 1) if depth and is_typed(value) else None
        return self._made[value]

    def _computed(self, value: ir.Value, depth: int) -> _Rows | None:
        found, node = self._find(value), value.producer()
        if found and is_typed(found.data) and patterns.are_equal(found.mask, self._written.mask):
            return self.all_rows(found)
        if node and is_op(node, *nodes.ELEMENTWISE):
            return self._elementwise(node, [self.of(x, depth) if x else None for x in node.inputs])
        if not (node and is_op(node, *nodes.RESHAPING, "CastLike", "Expand")):
            return None
        if (rows := self.of(inputs(node)[0], depth)) is None:
            return None
        if node.op_type == "CastLike":
            return _Rows(cast(rows.tensor, leaf(value).dtype), rows.back)
        return _with_axes_added(node, rows)

    def _elementwise(self, node: ir.Node, given: Sequence[_Rows | None]) -> _Rows | None:
        places = {rows.back for rows in given if rows}
        if len(places) != 1:
            return None
        (back,) = places
        pairs = zip(node.inputs, given, strict=True)
        operands = [rows.tensor if rows else _uniform(x, back) if x else None for x, rows in pairs]
        if _may_fail(node):
            assert operands[1] is not None
            operands[1] = emit.where(emit.placed(self.flags, 0, back), operands[1], 1)
        shape = broadcast(*(x.shape for x in operands if x is not None))
        return _Rows(Tensor(leaf(node.outputs[0]).dtype, shape, node.op_type, (*operands,), nodes.settings(node)), back)


def _may_fail(node: ir.Node) -> bool:
    """Dividing integers by 0 is an error, and dividing the least by -1 kills the process."""
    if not is_op(node, "Div", "Mod") or leaf(node.outputs[0]).dtype.is_floating_point():
        return False
    divisor = stored(node.inputs[1])
    return divisor is None or not (divisor > 0).all()


def _with_axes_added(node: ir.Node, rows: _Rows) -> _Rows | None:
    """After an Expand or a Reshape that only adds or removes axes of size 1."""
    before, after = dims(inputs(node)[0]), dims(node.outputs[0])
    long = [axis - len(before) for axis, dim in enumerate(before) if dim != 1]
    moved = [axis - len(after) for axis, dim in enumerate(after) if dim != 1]
    if -rows.back not in long or [before[axis] for axis in long] != [after[axis] for axis in moved]:
        return None
    own = padded(rows.tensor.shape, len(before))
    sizes = {new: own[old] for old, new in zip(long, moved, strict=True)}
    shape = [sizes.get(axis, 1) for axis in range(-len(after), 0)]
    return _Rows(emit.reshape(rows.tensor, shape), -moved[long.index(-rows.back)])


def _uniform(value: ir.Value, back: int) -> Tensor:
    """An operand that is the same for every row. It may have been spread over the selected ones."""
    decline_unless(is_typed(value), "a type or a rank is unknown")
    like = leaf(value)
    if node := made_by(value, "CastLike", "Cast"):
        return cast(_uniform(inputs(node)[0], back), like.dtype)
    if made_by(value, "ConstantOfShape") and (fill := patterns.filling(value)) is not None:
        return constant(fill.reshape(()), like.dtype)
    if padded(like.shape, back)[-back] == 1:
        return like
    found = patterns.spread(value)
    decline_unless(found.dims[-back] == 1, "its updates also take a value for each selected row")
    if isinstance(found.source, ir.Value) and not found.axes:
        return _uniform(found.source, back)
    return cast(found.aligned({x: leaf(x) for x in found.values}), like.dtype)
