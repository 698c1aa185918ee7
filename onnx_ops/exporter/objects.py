"""Reading a call's arguments: which are keywords, and which are objects that the exporter must see as dicts."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch.export import Dim

from onnx_ops.exporter.libraries import torch_geometric
from onnx_ops.exporter.torch_private import pytree


def split_keywords(model: Any, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A dict at the end holds keywords, unless the model has no such parameters and takes the dict itself."""
    if not (arguments and isinstance(arguments[-1], dict)):
        return tuple(arguments), {}
    try:
        inspect.signature(getattr(model, "forward", model)).bind(*arguments[:-1], **arguments[-1])
    except TypeError:
        return tuple(arguments), {}
    except ValueError:  # a built-in function tells no signature
        pass
    return tuple(arguments[:-1]), arguments[-1]


def name_of(path: Any) -> str:
    """That of the ONNX input for a leaf of the arguments."""
    return "_".join(str(getattr(step, "key", getattr(step, "idx", step))) for step in path)


def has_graphs(tree: Any) -> bool:
    return any(map(torch_geometric.is_a_graph, pytree.tree_leaves(tree)))


def opened(tree: Any) -> Any:
    """With a dict in place of each graph."""
    return (
        pytree.tree_map_only(torch_geometric.is_a_graph, torch_geometric.as_a_dict, tree) if has_graphs(tree) else tree
    )


@dataclasses.dataclass(frozen=True)
class Packaging:
    """Where an example has graphs, and what those are like."""

    example: Any

    def closed(self, tree: Any) -> Any:
        """The reverse of `opened`."""
        if not has_graphs(self.example):
            return tree

        def close(old: Any, new: Any) -> Any:
            return torch_geometric.rebuilt(old, new) if torch_geometric.is_a_graph(old) else new

        return pytree.tree_map(close, self.example, tree)

    def opening(self, model: Callable[..., Any]) -> Callable[..., Any]:
        """The model with dicts for its graphs. The example must be a pair of arguments and keywords."""

        def call(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = self.closed((args, kwargs))
            return opened(model(*args, **kwargs))

        return call


def opened_shapes(arguments: inspect.BoundArguments, dynamic_shapes: Any) -> Any:
    """For a graph, `dynamic_shapes` may hold `Dim.DYNAMIC` or `Dim.AUTO`, or name only some of its attributes."""

    def of_an_argument(given: Any, said: Any) -> Any:
        if torch_geometric.is_a_graph(given) and said in (Dim.DYNAMIC, Dim.AUTO):
            return torch_geometric.dynamic_shapes(given, Dim.AUTO)
        if torch_geometric.is_a_graph(given):
            fields = torch_geometric.as_a_dict(given).items()  # a stated number of nodes must follow its tensors
            return {
                name: Dim.AUTO if said and isinstance(x, int) else pytree.tree_map(lambda _: None, x)
                for name, x in fields
            } | (said or {})
        if isinstance(given, dict) and isinstance(said, dict):
            return {key: of_an_argument(given.get(key), x) for key, x in said.items()}
        if isinstance(given, list | tuple) and isinstance(said, list | tuple) and len(given) == len(said):
            return type(said)(map(of_an_argument, given, said))
        return said

    given = arguments.arguments
    return of_an_argument(given if isinstance(dynamic_shapes, dict) else list(given.values()), dynamic_shapes)
