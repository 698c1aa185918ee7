"""Where in a graph each symbol for data can be read: as a tensor's size, or as its only element."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from onnx_ops.exporter.torch_private import graphs, symbols

_ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
_HOLDS = "onnx_ops.holds"
CONTENTS = -1  # in place of an axis


class Source(NamedTuple):
    tensor: Node
    axis: int


def sources_in(graph: Graph) -> dict[str, Source]:
    """By each symbol's name, the first."""
    found: dict[str, Source] = {}
    for node in graph.nodes:
        value = node.meta.get("val")
        for name in node.meta.get(_HOLDS, ()):
            found.setdefault(name, Source(node, CONTENTS))
        numbers = [(value, Source(node.all_input_nodes[0], CONTENTS))] if node.target in _ITEMS else []
        if isinstance(value, torch.Tensor):
            numbers += [(size, Source(node, axis)) for axis, size in enumerate(value.shape)]
        for number, source in numbers:
            for name in symbols.names_of(number):
                found.setdefault(name, source)
    return found


def declare(holder: Node, name: str) -> None:
    """Say that the tensor's only element is the symbol of this name."""
    holder.meta[_HOLDS] = {name}


def data_symbols(condition: Any) -> list[Any]:
    return sorted(filter(symbols.is_from_data, condition.free_symbols), key=str)


def keep_numbers_of(condition: Any) -> str | None:
    """While a model is traced: keep the numbers that a condition reads, and name the last tensor before it.

    Capture drops a number that only decides a branch, and its tensor may be overwritten later. So that gets a copy.
    """
    graph, needed = graphs.graph_in_hand(), set(map(str, condition.free_symbols))
    if graph is None:
        return None
    for item in [node for op in _ITEMS for node in graph.find_nodes(op="call_function", target=op)]:
        names, (tensor,) = symbols.names_of(item.meta.get("val")), item.all_input_nodes
        if names & needed and _HOLDS not in item.prev.meta:
            with graph.inserting_before(item):
                copy = graph.call_function(torch.ops.aten.clone.default, (tensor,))
            copy.meta = item.meta | {"val": tensor.meta["val"], "unbacked_bindings": {}, _HOLDS: names}
    return next((node.name for node in reversed(graph.nodes) if isinstance(node.meta.get("val"), torch.Tensor)), None)
