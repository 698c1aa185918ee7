"""Layers whose messages are more than a gather and a factor, and whole networks on a molecule."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn, rand, randint, randn

from tools.workloads import Case, Workload, named, scaled


def _graph(scale: float, nodes: int = 10_000, edges: int = 120_000) -> tuple[int, Tensor]:
    """The number of nodes, and edges whose destinations are a little skewed."""
    nodes, edges = scaled(scale, nodes, edges)
    return nodes, torch.stack([randint(nodes, (edges,)), (rand(edges) ** 1.5 * nodes).long()])


def edge_features_added(scale: float) -> Case:
    from torch_geometric.nn import GINEConv

    nodes, pairs = _graph(scale)
    return GINEConv(nn.Linear(128, 128)), (randn(nodes, 128), pairs, randn(pairs.shape[1], 128))


def edge_attention(scale: float) -> Case:
    from torch_geometric.nn import GATv2Conv

    nodes, pairs = _graph(scale)
    return GATv2Conv(64, 32, heads=4), (randn(nodes, 64), pairs)


def edge_dot_products(scale: float) -> Case:
    nodes, pairs = _graph(scale)
    inputs = randn(nodes, 64), randn(nodes, 64), pairs
    return (lambda users, items, pairs: (users[pairs[0]] * items[pairs[1]]).sum(1)), inputs


def edge_gates(scale: float) -> Case:
    def program(query: Tensor, key: Tensor, value: Tensor, pairs: Tensor) -> Tensor:
        source, destination = pairs
        messages = (query[source] + key[destination]).sigmoid() * value[source]
        return torch.zeros_like(value).index_add(0, destination, messages)

    nodes, pairs = _graph(scale)
    return program, (*randn(3, nodes, 50), pairs)


def edge_pair_forces(scale: float) -> Case:
    def program(positions: Tensor, pairs: Tensor) -> Tensor:
        apart = positions[pairs[0]] - positions[pairs[1]]
        pull = apart * (-apart.norm(dim=1, keepdim=True)).exp()
        return torch.zeros_like(positions).index_add(0, pairs[0], pull).index_add(0, pairs[1], -pull)

    nodes, pairs = _graph(scale, edges=500_000)
    return program, (randn(nodes, 3), pairs)


class _MeshBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.message = nn.Sequential(nn.Linear(272, 128), nn.SiLU(), nn.Linear(128, 128))

    def forward(self, x: Tensor, pairs: Tensor, features: Tensor) -> Tensor:
        return x.index_add(0, pairs[1], self.message(torch.cat([x[pairs[0]], x[pairs[1]], features], 1)))


def dense_mesh_message(scale: float) -> Case:
    nodes, pairs = _graph(scale, 5000, 40_000)
    return _MeshBlock(), (randn(nodes, 128), pairs, randn(pairs.shape[1], 16))


def dense_principal_neighbourhood(scale: float) -> Case:
    from torch_geometric.nn import PNAConv

    degrees = torch.tensor([0, 2, 5, 9, 5])
    layer = PNAConv(64, 64, ["mean", "min", "max", "std"], ["identity", "amplification"], degrees, towers=4)
    nodes, pairs = _graph(scale, 5000, 50_000)
    return layer, (randn(nodes, 64), pairs)


def dense_continuous_filter(scale: float) -> Case:
    from torch_geometric.nn.models.schnet import InteractionBlock

    nodes, pairs = _graph(scale, 1500, 30_000)
    edges = pairs.shape[1]
    return InteractionBlock(128, 50, 128, 5.0), (randn(nodes, 128), pairs, rand(edges) * 5, rand(edges, 50))


def _library_layer(name: str, scale: float, *widths: int, **options: Any) -> Case:
    import torch_geometric.nn

    nodes, pairs = _graph(scale)
    return getattr(torch_geometric.nn, name)(64, *widths, **options), (randn(nodes, 64), pairs)


def edge_transformer(scale: float) -> Case:
    return _library_layer("TransformerConv", scale, 32, heads=4)


def softmax_aggregation(scale: float) -> Case:
    return _library_layer("GENConv", scale, 64, aggr="softmax")


def maxima_of_differences(scale: float) -> Case:
    def program(x: Tensor, pairs: Tensor) -> Tensor:
        apart = x[pairs[0]] - x[pairs[1]]
        destinations = pairs[1][:, None].expand_as(apart)
        return torch.zeros_like(x).scatter_reduce(0, destinations, apart, "amax", include_self=False)

    nodes, pairs = _graph(scale)
    return program, (randn(nodes, 64), pairs)


def products_into_a_grid(scale: float) -> Case:
    def program(depths: Tensor, features: Tensor, cells: Tensor) -> Tensor:
        points = (depths.softmax(1)[:, :, None] * features[:, None]).flatten(0, 1)
        return features.new_zeros(4096, 64).index_add(0, cells.flatten(), points)

    (pixels,) = scaled(scale, 4000)
    return program, (randn(pixels, 40), randn(pixels, 64), randint(4096, (pixels, 40)))


def translation_distances(scale: float) -> Case:
    def program(entities: Tensor, relations: Tensor, pairs: Tensor, kinds: Tensor) -> Tensor:
        return (entities[pairs[0]] + relations[kinds] - entities[pairs[1]]).norm(p=1, dim=1)

    nodes, pairs = _graph(scale)
    return program, (randn(nodes, 100), randn(50, 100), pairs, randint(50, pairs.shape[1:]))


class _PlainNetwork(nn.Module):
    """Message passing as it is written without a library."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))

    def forward(self, x: Tensor, pairs: Tensor) -> Tensor:
        for layer in self.layers:
            x = torch.zeros_like(x).index_add(0, pairs[1], layer(x)[pairs[0]]).relu()
        return x


def _on_a_molecule(name: str | None, scale: float, **options: Any) -> Case:
    import torch_geometric.nn

    nodes, pairs = _graph(scale, 20, 40)
    network = getattr(torch_geometric.nn, name)(64, 64, 3, **options) if name else _PlainNetwork()
    return network, (randn(nodes, 64), pairs)


EDGE_LAYERS = named(edge_features_added, edge_attention, edge_dot_products, edge_gates, edge_pair_forces)
DENSE_LAYERS = named(dense_mesh_message, dense_principal_neighbourhood, dense_continuous_filter)
OTHER_LAYERS = named(
    edge_transformer, softmax_aggregation, maxima_of_differences, products_into_a_grid, translation_distances
)
WIDE_MESSAGES = named(edge_features_added, edge_attention, edge_transformer)
MOLECULES: dict[str, Workload] = {
    "GCN": functools.partial(_on_a_molecule, "GCN"),
    "GIN": functools.partial(_on_a_molecule, "GIN"),
    "GraphSAGE, max": functools.partial(_on_a_molecule, "GraphSAGE", aggr="max"),
    "GAT": functools.partial(_on_a_molecule, "GAT", heads=4, add_self_loops=False),
    "index_add": functools.partial(_on_a_molecule, None),
}
