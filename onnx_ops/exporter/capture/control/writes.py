"""Tensors from outside that a body writes to in place.

ONNX Runtime copies a tensor that a Loop carries each time that it is written to. So where it can, a body only gathers
what it writes, and one scatter follows the loop.
"""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onnx_ops.exporter.capture.control import aliases, forms, packing
from onnx_ops.exporter.capture.control.columns import Growth
from onnx_ops.exporter.capture.control.forms import Array, Outside
from onnx_ops.exporter.capture.control.variables import Port
from onnx_ops.exporter.capture.custom_ops import broadcast_like
from onnx_ops.exporter.torch_private import graphs, symbols, tracer

aten = torch.ops.aten
_ASSIGNING = aten.copy_.default, aten.fill_.Tensor, aten.fill_.Scalar
_BROADCAST = torch.ops.onnx_ops.broadcast_like.default
_ADDING = aten.add_.Tensor, aten.index_add_.default


class Manner(enum.Enum):
    """In the order in which they are tried."""

    WRITE_ONLY = enum.auto()
    ROW_BY_ROW = enum.auto()  # each step has a row of its own, and may also read that of the step before
    WHOLE = enum.auto()


class _Misfit(Exception):
    """The path's uses of the tensor need a later manner."""


@dataclasses.dataclass(frozen=True)
class _Window:
    """A view, by what it takes of each axis of its tensor. An entry is None for all, a slice, or a position."""

    keys: tuple[Any, ...]

    @property
    def remaining(self) -> list[int]:
        return [axis for axis, key in enumerate(self.keys) if key is None or isinstance(key, slice)]

    def taking(self, dim: int, key: Any) -> _Window:
        if self.keys[axis := self.remaining[dim]] is not None:
            raise _Misfit
        return _Window((*self.keys[:axis], key, *self.keys[axis + 1 :]))

    def described(self) -> Any:
        parts = [(key.start, key.stop, key.step) if isinstance(key, slice) else (key,) for key in self.keys]
        return [[_term(x) for x in part] for part in parts]


def _term(argument: Any) -> Any:
    return None if argument is None else symbols.term_of(_held(argument))


def _held(argument: Any) -> Any:
    return tracer.held_by(argument) if isinstance(argument, Node) else argument


def _window_of(node: Node) -> _Window:
    above = aliases.parent(node)
    if above is None:
        return _Window((None,) * node.meta["val"].ndim)
    if node.target is aten.select.int:
        return _window_of(above).taking(node.args[1], node.args[2])  # type: ignore[arg-type]
    if node.target is aten.slice.Tensor:
        dim, start, stop, step = (*node.args[1:], *(0, None, None, 1)[len(node.args) - 1 :])
        takes_all = start in (None, 0) and stop in (None, sys.maxsize) and step == 1
        return _window_of(above) if takes_all else _window_of(above).taking(dim, slice(start, stop, step))  # type: ignore[arg-type]
    if aliases.written_by(node) or node.target in (aten.alias.default, aten.detach_.default):
        return _window_of(above)
    raise _Misfit


class Written(Port):
    def __init__(self, root: Node, outside: Outside, is_in_a_loop: bool) -> None:
        self.root, self.storage, self._outside = root, aliases.storage(root), outside
        self._form = forms.array_of(tracer.fake_of(root))
        self.manner = Manner.WRITE_ONLY if is_in_a_loop and root.op != "get_attr" else Manner.WHOLE
        self._axes: tuple[int, ...] = ()  # those that the writes index
        self._adds = self._lags = False
        self._row: Any = None  # its formula, with `_STEP` for the loop's index

    def _rest(self) -> Array:
        sizes = tuple(size for axis, size in enumerate(self._form.sizes) if axis not in self._axes)
        return dataclasses.replace(self._form, sizes=sizes)

    def carried(self) -> list[Array]:
        return [self._form] if self.manner is Manner.WHOLE else [self._rest()] * self._lags

    def gathered(self) -> list[Growth]:
        if self.manner is Manner.WHOLE:
            return []
        coordinates = Growth(Array(torch.int64, self._form.device, (None,)))
        values = Growth(dataclasses.replace(self._form, sizes=(None, *self._rest().sizes)))
        return [*[coordinates] * len(self._axes), values]

    def initial(self) -> list[Tensor]:
        return [tracer.held_by(self.root)] if self.manner is Manner.WHOLE else packing.blank(self._rest()) * self._lags

    def finish(self, carried: Iterator[Tensor], gathered: Iterator[Tensor]) -> None:
        whole, state = tracer.held_by(self.root), [next(carried) for _ in self.carried()]
        if self.manner is Manner.WHOLE:
            whole.copy_(*state)
            return
        *coordinates, values = (next(gathered) for _ in self.gathered())
        for other in (*coordinates[1:], values):
            torch._check(other.shape[0] == coordinates[0].shape[0])
        first = self._axes[0]
        aten.index_put_.default(whole, [*[None] * first, *coordinates], values.movedim(0, first) if first else values, self._adds)

    def _uses(self, nodes: Sequence[Node]) -> list[Node]:
        """Those that read or write its elements."""
        operands = ((x, x.args[1:] if x.target is _BROADCAST else x.all_input_nodes) for x in nodes)
        return [node for node, given in operands if not graphs.measures(node) and any(map(self._is_ours, given))]

    def _is_ours(self, argument: Any) -> bool:
        return isinstance(argument, Node) and self.storage in aliases.storages(argument)

    def fit(self, nodes: Sequence[Node], index: Any) -> bool:
        """Whether it had to change to describe this path too."""
        before = self.manner, self._axes, self._lags, self._row
        while self.manner is not Manner.WHOLE:
            try:
                self._logged_writes(nodes) if self.manner is Manner.WRITE_ONLY else self._rows(nodes, index)
                break
            except _Misfit:
                self.manner, self._axes, self._adds, self._lags = Manner(self.manner.value + 1), (), False, False
        return before != (self.manner, self._axes, self._lags, self._row)

    def rewritten(self, nodes: Sequence[Node], index: Tensor | None, step: Any) -> tuple[list[Node], list[Tensor], list[Tensor]]:
        """The path's placeholders for what is carried, and its results. Afterwards it leaves the tensor alone."""
        if self.manner is Manner.WHOLE:
            return [self.root], [tracer.held_by(self.root)], []
        if self.manner is Manner.ROW_BY_ROW:
            assert index is not None
            return self._by_rows(*self._rows(nodes, step), index)
        writes, idle = self._logged_writes(nodes)
        logs = [self._log_of(write) for write in writes]
        for write in (*writes, *idle):
            write.replace_all_uses_with(write.all_input_nodes[0])
            tracer.erase([write])
        by_tensor = [[log[place] for log in logs] for place in range(len(self.gathered()))]
        return [], [], [torch.cat(x) if x else growth.empty() for growth, x in zip(self.gathered(), by_tensor, strict=True)]

    # Writes that nothing reads

    def _logged_writes(self, nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """Those that count, and those by which `x[i] += y` assigns a view to itself."""
        writes, idle = [], []
        for node in self._uses(nodes):
            if not aliases.written_by(node):
                if aliases.parent(node) is None:
                    raise _Misfit
                _window_of(node)
            elif not any(map(self._is_ours, graphs.operands(node)[1:])):
                self._agree(*self._kind_of(node))
                writes.append(node)
            elif node.target is aten.copy_.default and self._is_ours(node.args[0]):
                target, value = (_window_of(x).described() for x in node.args[:2])  # type: ignore[arg-type]
                if target != value:
                    raise _Misfit
                idle.append(node)
            else:
                raise _Misfit
        return writes, idle

    def _agree(self, axes: tuple[int, ...], adds: bool) -> None:
        are_adjacent = bool(axes) and axes == tuple(range(axes[0], axes[-1] + 1))
        if not are_adjacent or (self._axes and (axes, adds) != (self._axes, self._adds)):
            raise _Misfit
        self._axes, self._adds = axes, adds

    def _kind_of(self, write: Node) -> tuple[tuple[int, ...], bool]:
        """The axes that it indexes, and whether it adds."""
        window, indices = _window_of(write), _indices_of(write)
        value = write.args[3 if write.target is aten.index_add_.default else 2 if indices else 1] if len(write.args) > 1 else None
        is_wider = write.target in _ADDING and isinstance(value, Node) and getattr(tracer.fake_of(value), "dtype", self._form.dtype) != self._form.dtype
        if write.target not in (*_ASSIGNING, *_ADDING, aten.index_put_.default) or write.kwargs or is_wider:
            raise _Misfit
        are_integers = all(tracer.fake_of(x).dtype in (torch.int32, torch.int64) for x in indices.values())
        slices = sum(isinstance(key, slice) for key in window.keys)
        is_a_block = not indices or max(indices) - min(indices) == len(indices) - 1
        if not (are_integers and is_a_block) or slices + bool(indices) > 1:
            raise _Misfit
        axes = {axis for axis, key in enumerate(window.keys) if key is not None} | {window.remaining[x] for x in indices}
        return tuple(sorted(axes)), write.target in _ADDING or (bool(indices) and write.args[3:] == (True,))

    def _log_of(self, write: Node) -> list[Tensor]:
        """A list of coordinates for each axis, and one of values."""

        def as_it_was(argument: Any) -> Any:
            is_a_tensor = isinstance(argument, Node) and isinstance(tracer.fake_of(argument), Tensor)
            return _held(tracer.copied_before(write, argument) if is_a_tensor else argument)

        window, view = _window_of(write), tracer.held_by(write.all_input_nodes[0])
        indices = {dim: as_it_was(x).long() for dim, x in _indices_of(write).items()}
        value = as_it_was(write.args[3 if write.target is aten.index_add_.default else 2 if indices else 1])
        by_axis = {window.remaining[dim]: x for dim, x in indices.items()}
        first, block = min(indices, default=0), torch.broadcast_shapes(*(x.shape for x in indices.values()))
        for axis, key in enumerate(window.keys):
            if isinstance(key, slice):
                first = window.remaining.index(axis)
                block = (view.shape[first],)  # type: ignore[assignment]
                by_axis[axis] = self._positions(axis, key, *block)
            elif key is not None:
                by_axis[axis] = torch.full((), _held(key), dtype=torch.int64, device=view.device)
        shape = [*view.shape[:first], *block, *view.shape[first + (len(indices) or len(block)) :]]
        values = _broadcast(value, shape, view)
        values = values.flatten(first, first + len(block) - 1).movedim(first, 0) if block else values.unsqueeze(0)
        return [*(by_axis[axis].expand(block).reshape(-1) for axis in self._axes), values]

    def _positions(self, axis: int, key: slice, count: Any) -> Tensor:
        start = torch.full((), _held(0 if key.start is None else key.start), dtype=torch.int64, device=self._form.device)
        start = torch.where(start < 0, (start + tracer.held_by(self.root).shape[axis]).clamp(min=0), start)
        return torch.arange(count, device=start.device) * _held(key.step) + start

    # A row for each step

    def _rows(self, nodes: Sequence[Node], index: Any) -> tuple[list[Node], list[Node]]:
        """The nodes that select this step's row, and those that select the row of the step before."""
        if index is None:
            raise _Misfit
        uses = self._uses(nodes)
        inner = set(uses)
        direct = [x for x in uses if any(self._is_ours(y) and not self._is_within_a_row(y, inner) for y in x.all_input_nodes)]
        selects = [x for x in direct if aliases.parent(x) is None or aliases.written_by(x) or any(k is not None for k in _window_of(x).keys)]
        if any(x.target is not aten.select.int or any(k is not None for k in _window_of(x.all_input_nodes[0]).keys) for x in selects):
            raise _Misfit
        formulas = {x: _term(x.args[2]).xreplace({symbols.term_of(index): _STEP}) for x in selects}
        written = {self._select_above(x, formulas) for x in uses if any(map(self._is_ours, aliases.written_by(x)))}
        self._row = next((formulas[x] for x in written), None) if self._row is None else self._row
        stride = sympy.expand(self._row.xreplace({_STEP: _STEP + 1}) - self._row) if self._row is not None else 0
        if not (stride != 0 and stride.is_Integer and self._outside.knows(self._row.xreplace({_STEP: sympy.S.Zero}))):  # type: ignore[attr-defined]
            raise _Misfit
        own, earlier = ([x for x in selects if sympy.expand(self._row - formulas[x] - back) == 0] for back in (0, stride))
        self._lags |= bool(earlier)
        for select in selects:
            self._agree((select.args[1] % len(self._form.sizes),), False)  # type: ignore[operator]
        may_wrap = not all(statically_known_true(_held(x.args[2]) >= 0) for x in own)  # two steps would share a row
        if len(own) + len(earlier) < len(selects) or not written <= set(own) or may_wrap or (self._lags and not own):
            raise _Misfit
        # With one row, that before the first is the first.
        first_write = next((place for place, x in enumerate(uses) if any(map(self._is_ours, aliases.written_by(x)))), len(uses))
        late = {self._select_above(y, formulas) for x in uses[first_write + 1 :] for y in x.all_input_nodes if self._is_within_a_row(y, inner)}
        if not all(statically_known_true(_held(x.args[2]) >= 0) for x in late & set(earlier)):
            raise _Misfit
        return own, earlier

    def _is_within_a_row(self, node: Node | None, inner: set[Node]) -> bool:
        while node in inner and node is not None and self._is_ours(node):
            if node.target is aten.select.int:
                return True
            node = aliases.parent(node)
        return False

    @staticmethod
    def _select_above(node: Node, selects: dict[Node, Any]) -> Node:
        while node not in selects:
            if (above := aliases.parent(node)) is None:
                raise _Misfit
            node = above
        return node

    def _by_rows(self, own: list[Node], earlier: list[Node], index: Tensor) -> tuple[list[Node], list[Tensor], list[Tensor]]:
        if not own:
            return [], [], [growth.empty() for growth in self.gathered()]
        position = torch.full((1,), _held(own[0].args[2]), dtype=torch.int64, device=self._form.device)
        rest = self._rest()
        given = [tracer.new_input(rest.dtype, rest.device, rest.sizes)] * self._lags if self._lags else []
        row = tracer.copied_before(own[0].next, own[0])
        for select in own:
            select.replace_all_uses_with(row, lambda user: user is not row)
        for select in earlier:
            end = tracer.last_node()
            chosen = tracer.node_of(torch.where(index > 0, given[0], tracer.held_by(select)))
            select.replace_all_uses_with(chosen, lambda user, chosen=chosen: user is not chosen)  # type: ignore[misc]
            for node in reversed(tracer.nodes_after(end)):
                select.append(node)
        held = tracer.held_by(row)
        return list(map(tracer.node_of, given)), [held] * self._lags, [position, held.unsqueeze(0)]


_STEP = sympy.Symbol("step", integer=True)


def _indices_of(write: Node) -> dict[int, Node]:
    """By the axis of its view."""
    arguments: Any = write.args
    if write.target is aten.index_add_.default:
        return {arguments[1] % arguments[0].meta["val"].ndim: arguments[2]}
    return {dim: x for dim, x in enumerate(arguments[1]) if x is not None} if write.target is aten.index_put_.default else {}


def _broadcast(value: Any, shape: Sequence[Any], like: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        value = packing.as_a_tensor(value, float if isinstance(value, float | torch.SymFloat) else int)
    value = value.to(like.device, like.dtype)
    while value.ndim > len(shape):
        value = value.squeeze(0)
    pairs = zip(reversed(value.shape), reversed(shape), strict=False)
    if all(statically_known_true(size == whole) or statically_known_true(size == 1) for size, whole in pairs):
        return value.expand(shape)
    return broadcast_like(like.new_empty(shape), value)
