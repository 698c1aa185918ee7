"""PyTorch Geometric's `Data`, `Batch` and `HeteroData` as arguments and results. To the exporter each is a dict."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onnx_ops.exporter.torch_private import pytree

_OF_THE_EXAMPLE = "_num_graphs", "_slice_dict", "_inc_dict"  # a Batch counts its graphs by `ptr` without these


def is_a_graph(thing: Any) -> bool:
    module = sys.modules.get("torch_geometric.data.data")
    return module is not None and isinstance(thing, module.BaseData)


def _counts_its_nodes(store: Any) -> bool:
    """Whether a stated number of nodes is just what PyTorch Geometric would read off a tensor."""
    lengths = [x.shape[0] for key in ("x", "pos", "batch") if isinstance(x := store.get(key), torch.Tensor) and x.ndim]
    return bool(lengths) and all(statically_known_true(length == store.get("num_nodes")) for length in lengths)


def _fields(graph: Any) -> Iterator[tuple[str, Any, str]]:
    """The name, the store and the key of each attribute with tensors, and of a number of nodes that no tensor tells."""
    for store in graph.stores:
        kind = store._key if isinstance(store._key, tuple) else [store._key] * (store._key is not None)
        for key, value in store.items():
            has_tensors = any(isinstance(x, torch.Tensor) for x in pytree.tree_leaves(value))
            if has_tensors or (key == "num_nodes" and not _counts_its_nodes(store)):
                yield "_".join([*kind, key]), store, key


def as_a_dict(graph: Any) -> dict[str, Any]:
    """In the order of the names, which then does not depend on how the object was built."""
    fields = list(_fields(graph))
    found = {name: store[key] for name, store, key in sorted(fields, key=lambda field: field[0])}
    if len(found) < len(fields):
        raise ValueError(f"two attributes of {type(graph).__name__} would get one name, among {list(found)}")
    return found


def rebuilt(example: Any, values: dict[str, Any]) -> Any:
    """The example with these values. Its other attributes are constants."""
    graph = copy.copy(example)
    fields = list(_fields(graph))
    for store in filter(_counts_its_nodes, graph.stores):
        del store["num_nodes"]
    for name, store, key in fields:
        store[key] = values[name]
    for holder in (graph, *graph.stores):
        for name in _OF_THE_EXAMPLE:
            vars(holder).pop(name, None)
    return graph


def dynamic_shapes(graph: Any, dim: Any) -> dict[str, Any]:
    """With `dim` for the axis of each tensor along which PyTorch Geometric batches graphs."""

    def of_a_leaf(store: Any, key: str, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return dim if key == "num_nodes" else None
        return {(graph.__cat_dim__(key, value, store) or 0) % value.ndim: dim} if value.ndim else None

    return {
        name: pytree.tree_map(functools.partial(of_a_leaf, store, key), store[key])
        for name, store, key in sorted(_fields(graph), key=lambda field: field[0])
    }
