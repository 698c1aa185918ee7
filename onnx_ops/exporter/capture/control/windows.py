"""How the nodes of a body use one tensor from outside, and which part of it each of their views is."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from onnx_ops.exporter.capture import custom_ops
from onnx_ops.exporter.capture.control import aliases
from onnx_ops.exporter.torch_private import graphs, symbols, tracer

aten = torch.ops.aten
_CHANGING_NOTHING = aten.alias.default, aten.detach_.default, aten.to.dtype  # the last only if it makes no copy


class Misfit(Exception):
    """The uses are not of the kind that was looked for."""


def held(argument: Any) -> Any:
    return tracer.held_by(argument) if isinstance(argument, Node) else argument


def term_of(argument: Any) -> Any:
    return None if argument is None else symbols.term_of(held(argument))


@dataclasses.dataclass(frozen=True)
class Window:
    """A view, by what it takes of each axis of its tensor. A key is None for all of it, a slice, or a position."""

    keys: tuple[Any, ...]

    @property
    def remaining(self) -> list[int]:
        return [axis for axis, key in enumerate(self.keys) if key is None or isinstance(key, slice)]

    @property
    def is_whole(self) -> bool:
        return all(key is None for key in self.keys)

    def taking(self, dim: int, key: Any) -> Window:
        if self.keys[axis := self.remaining[dim]] is not None:
            raise Misfit
        return Window((*self.keys[:axis], key, *self.keys[axis + 1 :]))

    def formulas(self) -> Any:
        parts = [(key.start, key.stop, key.step) if isinstance(key, slice) else (key,) for key in self.keys]
        return [list(map(term_of, part)) for part in parts]


def window_of(node: Node) -> Window:
    above, arguments = aliases.parent(node), list[Any](node.args[1:])
    if above is None:
        return Window((None,) * node.meta["val"].ndim)
    if node.target is aten.select.int:
        return window_of(above).taking(*arguments)
    if node.target is aten.slice.Tensor:
        dim, start, stop, step = arguments + [0, None, None, 1][len(arguments) :]
        takes_all = start in (None, 0) and stop in (None, sys.maxsize) and step == 1
        return window_of(above) if takes_all else window_of(above).taking(dim, slice(start, stop, step))
    if aliases.written_by(node) or node.target in _CHANGING_NOTHING:
        return window_of(above)
    raise Misfit


class Uses:
    """The nodes that read or write the elements of one storage."""

    def __init__(self, storage: aliases.Storage | None, nodes: Sequence[Node]) -> None:
        self._storage = storage
        self.nodes = [node for node in nodes if not graphs.measures(node) and self.operands_of(node)]

    def is_ours(self, argument: Any) -> bool:
        return isinstance(argument, Node) and self._storage in aliases.storages(argument)

    def operands_of(self, node: Node) -> list[Node]:
        operands = graphs.operands(node)
        return list(filter(self.is_ours, operands[1:] if node.target is custom_ops.BROADCAST_LIKE else operands))

    def writes(self, node: Node) -> bool:
        return any(map(self.is_ours, aliases.written_by(node)))
