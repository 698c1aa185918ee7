"""Proving that no write in place is lost.

A Loop's results are new tensors. In Python they may be the very ones that went in, as after no iterations, and a
list's items are the tensors that were appended. So after a write to one such tensor, the others must not be read.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from onnx_ops.exporter.capture.control.context import Unconvertible
from onnx_ops.exporter.torch_private import graphs, pytree, tracer, written_tensors

Storage = int
# Keys of a node's metadata
_MAY_BE, _IS_A_LIST = "onnx_ops.may_be", "onnx_ops.is_a_list"
_WRITES, _SPOILS, _SITE = "onnx_ops.writes", "onnx_ops.spoils", "onnx_ops.site"
REASON = "a tensor is changed in place while another name may stand for it"


class LostWrite(Unconvertible):
    def __init__(self, sites: Iterable[Any] = ()) -> None:
        super().__init__(REASON)
        self.sites = list(sites)


def storages(node: Node) -> set[Storage]:
    if node.op == "get_attr":
        value = tracer.held_by(node)
        return {tracer.storage_of(value)} if isinstance(value, torch.Tensor) else set()
    return {tracer.storage_of(x) for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)}


def storage(node: Node) -> Storage | None:
    return next(iter(found)) if len(found := storages(node)) == 1 else None


def parent(node: Node) -> Node | None:
    """The node of which this is a view, or which it changes in place."""
    own = storages(node)
    return next((x for x in node.all_input_nodes if own & storages(x)), None) if len(own) == 1 else None


def root(node: Node) -> Node:
    while (above := parent(node)) is not None and len(storages(above)) == 1:
        node = above
    return node


def written_by(node: Node) -> list[Node]:
    if not graphs.writes_in_place(node) or node.target is torch.ops.aten.detach_.default:
        return []
    return written_tensors(node.target, node.args, node.kwargs, Node)


def written_in(nodes: Iterable[Node]) -> set[Storage]:
    return {x for node in nodes for target in written_by(node) for x in storages(target)}


def _may_be(result: Node, others: Iterable[Node]) -> None:
    result.meta[_MAY_BE] = [*result.meta.get(_MAY_BE, ()), *(x for other in others for x in storages(other))]


def standing_for(column: torch.Tensor, items: Sequence[torch.Tensor]) -> torch.Tensor:
    """Note that this copy holds the items of a list."""
    node = tracer.node_of(column)
    _may_be(node, map(tracer.node_of, items))
    node.meta[_IS_A_LIST] = True
    return column


def forget(node: Node) -> None:
    for key in (_MAY_BE, _IS_A_LIST, _WRITES, _SPOILS, _SITE):
        node.meta.pop(key, None)


class Aliasing:
    """It follows a stretch of the graph, and raises where a write would be lost."""

    def __init__(self, nodes: Sequence[Node], results: Sequence[Node]) -> None:
        self._groups: dict[Storage, set[Storage]] = {}
        self._lists: set[Storage] = set()
        self._sites: dict[Storage, Any] = {}
        self.stale: set[Storage] = set()
        self.written: set[Storage] = set()
        if any(_MAY_BE in node.meta or _SPOILS in node.meta for node in nodes):
            for node in nodes:
                self._follow(node)
            self._read(results)
        else:
            self.written = written_in(nodes)

    def group(self, member: Storage) -> set[Storage]:
        return self._groups.get(member, {member})

    def _follow(self, node: Node) -> None:
        self._write(node.meta.get(_WRITES, ()))  # a body may write to one input before it reads another
        if not graphs.measures(node):
            self._read(node.all_input_nodes)
        self._write(written_in([node]))
        for spoilt in node.meta.get(_SPOILS, ()):
            operands = [x for x in pytree.tree_leaves(node.args) if isinstance(x, Node)]
            sharing = [x for x in operands if not self.group(spoilt).isdisjoint(storages(x))]
            if len(sharing) > 1:
                raise LostWrite([node.meta[_SITE]])
            self.stale |= self.group(spoilt)
            self._sites[spoilt] = node.meta[_SITE]
        if _MAY_BE in node.meta:
            united = set().union(*map(self.group, (*storages(node), *node.meta[_MAY_BE])))
            self._groups |= dict.fromkeys(united, united)
            self._lists |= storages(node) if _IS_A_LIST in node.meta else set()
            self._sites |= dict.fromkeys(storages(node), node.meta[_SITE]) if _SITE in node.meta else {}

    def _write(self, targets: Iterable[Storage]) -> None:
        for target in targets:
            if target in self._lists:  # two of its items may be one tensor
                self._fail(target)
            self.written.add(target)
            self.stale |= self.group(target) - {target}

    def _read(self, nodes: Iterable[Node]) -> None:
        for member in (x for node in nodes if self.stale for x in storages(node) & self.stale):
            self._fail(member)

    def _fail(self, member: Storage) -> None:
        raise LostWrite(self._sites[x] for x in self.group(member) if x in self._sites)


class Results:
    """What the results of a body may be, over all its paths and steps.

    Each is known by its position, which a carried one shares with its input. What they may be are such positions, and
    nodes from outside.
    """

    def __init__(self) -> None:
        self._shared: dict[int, set[int | Node]] = collections.defaultdict(set)
        self._spoilt: set[int] = set()  # carried inputs that the body writes to, and so to the tensors they start as

    def follow(self, nodes: Sequence[Node], carried: Sequence[Node], results: Sequence[Node]) -> None:
        """One path."""
        aliasing, own = Aliasing(nodes, results), set(nodes)
        outer = [x for x in (*(x for node in nodes for x in node.all_input_nodes), *results) if x not in own]
        if any(storage(x) in aliasing.stale for x in outer):
            raise LostWrite
        named: list[tuple[int | Node, Node]] = [*((x, x) for x in outer), *enumerate(carried), *enumerate(results)]
        for position, result in enumerate(results):
            group = aliasing.group(storage(result) or 0)
            self._shared[position].update(name for name, node in named if storage(node) in group)
        self._spoilt |= {place for place, x in enumerate(carried) if storage(x) in aliasing.written | aliasing.stale}

    def start_from(self, initial: Sequence[torch.Tensor], written: Collection[Storage]) -> None:
        """With what a loop's results are after no steps, and the outer tensors that the body writes to."""
        for position in self._spoilt:
            holders = {other for other, group in self._shared.items() if position in group}
            if self._shared[position] | holders != {position}:
                raise LostWrite
        self._initial, self._written = list(map(tracer.node_of, initial)), list(written)
        for position, node in enumerate(self._initial):
            self._shared[position].add(node)
        if any(storage(x) in written for group in self._shared.values() for x in group if isinstance(x, Node)):
            raise LostWrite

    def note(
        self, zero: torch.Tensor, carried: Sequence[torch.Tensor], gathered: Sequence[torch.Tensor], site: Any
    ) -> None:
        """Leave all this in the graph, at the op that gave these tensors."""
        call, nodes = tracer.node_of(zero).all_input_nodes[0], list(map(tracer.node_of, (*carried, *gathered)))
        spoilt = [x for position in self._spoilt for x in storages(self._initial[position])]
        call.meta |= {_WRITES: self._written, _SPOILS: spoilt, _SITE: site}
        for position, node in enumerate(nodes):
            others = self._shared[position] - {position} if position not in self._spoilt else set()
            _may_be(node, (nodes[x] if isinstance(x, int) else x for x in others))
            node.meta |= {_SITE: site, _IS_A_LIST: True} if position >= len(carried) and others else {_SITE: site}
