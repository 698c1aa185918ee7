"""PyTorch Geometric's layers, pools and utilities, with default arguments wherever it has them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear
from torch_geometric import nn, utils

from tools.zoo import Call, Model


def _graph(sizes: list[int], edges: int) -> dict[str, Tensor]:
    """A batch of graphs of these sizes."""
    batch, nodes = torch.repeat_interleave(torch.tensor(sizes)), sum(sizes)
    pointers = torch.tensor([0, *sizes]).cumsum(0)
    source = torch.randint(nodes, (edges,))
    target = pointers[batch[source]] + torch.randint(1000, (edges,)) % torch.tensor(sizes)[batch[source]]
    features = {"x": torch.randn(nodes, 8), "pos": torch.randn(nodes, 3), "attr": torch.randn(edges, 4)}
    labels = {"kind": torch.randint(3, (edges,)), "weight": torch.rand(edges), "pick": torch.rand(nodes) < 0.6}
    return {"edges": torch.stack([source, target]), "batch": batch, "ptr": pointers, **features, **labels}


def _model(
    make: Callable[[], Any], inputs: str = "x edges", how: Callable[..., Any] | None = None
) -> Callable[[], Model]:
    def build() -> Model:
        graphs = _graph([3, 5, 4], 40), _graph([6, 1, 4, 9, 11], 90)
        module = Call(make(), how or (lambda layer, *tensors: layer(*tensors)))
        return module, [tuple(graph[name] for name in inputs.split()) for graph in graphs]

    return build


def _function(function: Callable[..., Any], inputs: str) -> Callable[[], Model]:
    return _model(lambda: function, inputs)


def _pooled(layer: Any, *tensors: Tensor) -> Any:
    return layer(*tensors)[:2]


def _typed(layer: Any, x: Tensor, edges: Tensor) -> Any:
    """Two types of node, with edges both ways."""
    return layer({"a": x, "b": -x}, {("a", "to", "b"): edges, ("b", "to", "a"): edges.flip(0)})


def _forces(layer: Any, batch: Tensor, positions: Tensor, edges: Tensor) -> tuple[Tensor, Tensor]:
    """The edges are given, as SchNet's own search for neighbours needs torch_cluster."""
    with torch.enable_grad():
        positions = positions.detach().requires_grad_()
        edges = edges[:, edges[0] != edges[1]]
        layer.interaction_graph.forward = lambda x, _: (edges, (x[edges[0]] - x[edges[1]]).norm(dim=1))
        energies = layer(batch + 1, positions, batch)
        return energies.detach(), -torch.autograd.grad(energies.sum(), positions)[0]


_TYPES = ["a", "b"], [("a", "to", "b"), ("b", "to", "a")]
_DEGREES = torch.tensor([1, 4, 6, 3, 1])

MODELS: dict[str, Callable[[], Model]] = {
    "AGNNConv": _model(nn.AGNNConv),
    "APPNP": _model(lambda: nn.APPNP(2, 0.1)),
    "ARMAConv": _model(lambda: nn.ARMAConv(8, 8)),
    "CGConv": _model(lambda: nn.CGConv(8, 4), "x edges attr"),
    "ChebConv": _model(lambda: nn.ChebConv(8, 8, 3)),
    "ClusterGCNConv": _model(lambda: nn.ClusterGCNConv(8, 8)),
    "EdgeConv": _model(lambda: nn.EdgeConv(Linear(16, 8))),
    "FastRGCNConv": _model(lambda: nn.FastRGCNConv(8, 8, 3), "x edges kind"),
    "FeaStConv": _model(lambda: nn.FeaStConv(8, 8)),
    "FiLMConv": _model(lambda: nn.FiLMConv(8, 8)),
    "GATConv": _model(lambda: nn.GATConv(8, 4, heads=2)),
    "GATv2Conv": _model(lambda: nn.GATv2Conv(8, 4, heads=2)),
    "GatedGraphConv": _model(lambda: nn.GatedGraphConv(8, 2)),
    "GCNConv": _model(lambda: nn.GCNConv(8, 8)),
    "GCNConv, weighted": _model(lambda: nn.GCNConv(8, 8), "x edges weight"),
    "GENConv": _model(lambda: nn.GENConv(8, 8)),
    "GINConv": _model(lambda: nn.GINConv(Linear(8, 8))),
    "GINEConv": _model(lambda: nn.GINEConv(Linear(8, 8), edge_dim=4), "x edges attr"),
    "GMMConv": _model(lambda: nn.GMMConv(8, 8, 4, 2), "x edges attr"),
    "GraphConv": _model(lambda: nn.GraphConv(8, 8)),
    "HeteroLinear": _model(lambda: nn.HeteroLinear(4, 8, 3), "attr kind"),
    "HGTConv": _model(lambda: nn.HGTConv(8, 8, _TYPES, heads=2), how=_typed),
    "HypergraphConv": _model(lambda: nn.HypergraphConv(8, 8)),
    "LEConv": _model(lambda: nn.LEConv(8, 8)),
    "LGConv": _model(nn.LGConv),
    "MFConv": _model(lambda: nn.MFConv(8, 8, max_degree=3)),
    "NNConv": _model(lambda: nn.NNConv(8, 8, Linear(4, 64)), "x edges attr"),
    "PNAConv": _model(lambda: nn.PNAConv(8, 8, ["mean", "min", "max", "std"], ["identity", "amplification"], _DEGREES)),
    "PointNetConv": _model(lambda: nn.PointNetConv(Linear(11, 8)), "x pos edges"),
    "PointTransformerConv": _model(lambda: nn.PointTransformerConv(8, 8), "x pos edges"),
    "ResGatedGraphConv": _model(lambda: nn.ResGatedGraphConv(8, 8)),
    "RGATConv": _model(lambda: nn.RGATConv(8, 8, 3), "x edges kind"),
    "RGCNConv": _model(lambda: nn.RGCNConv(8, 8, 3), "x edges kind"),
    "SAGEConv": _model(lambda: nn.SAGEConv(8, 8)),
    "SchNet, with forces": _model(lambda: nn.SchNet(16, 16, 2, 8, 5.0), "batch pos edges", _forces),
    "SGConv": _model(lambda: nn.SGConv(8, 8, 2)),
    "TAGConv": _model(lambda: nn.TAGConv(8, 8)),
    "TransformerConv": _model(lambda: nn.TransformerConv(8, 4, heads=2)),
    "GraphNorm": _model(lambda: nn.GraphNorm(8), "x batch"),
    "InstanceNorm": _model(lambda: nn.InstanceNorm(8), "x batch"),
    "LayerNorm": _model(lambda: nn.LayerNorm(8), "x batch"),
    "global_add_pool": _function(nn.global_add_pool, "x batch"),
    "global_max_pool": _function(nn.global_max_pool, "x batch"),
    "global_mean_pool": _function(nn.global_mean_pool, "x batch"),
    "SAGPooling": _model(lambda: nn.SAGPooling(8), how=_pooled),
    "TopKPooling": _model(lambda: nn.TopKPooling(8), how=_pooled),
    "AttentionalAggregation": _model(lambda: nn.aggr.AttentionalAggregation(Linear(8, 1)), "x batch"),
    "MedianAggregation": _model(nn.aggr.MedianAggregation, "x batch"),
    "Set2Set": _model(lambda: nn.aggr.Set2Set(8, 2), "x batch"),
    "SoftmaxAggregation": _model(nn.aggr.SoftmaxAggregation, "x batch"),
    "SortAggregation": _model(lambda: nn.aggr.SortAggregation(3), "x batch"),
    "add_self_loops": _function(lambda edges: utils.add_self_loops(edges)[0], "edges"),
    "coalesce": _function(utils.coalesce, "edges"),
    "degree": _function(lambda edges: utils.degree(edges[0]), "edges"),
    "get_laplacian": _function(utils.get_laplacian, "edges"),
    "remove_self_loops": _function(utils.remove_self_loops, "edges attr"),
    "scatter": _function(lambda x, batch: utils.scatter(x, batch, reduce="max"), "x batch"),
    "segment": _function(utils.segment, "x ptr"),
    "softmax": _function(utils.softmax, "x batch"),
    "softmax, by pointers": _function(lambda x, ptr: utils.softmax(x, ptr=ptr), "x ptr"),
    "sort_edge_index": _function(utils.sort_edge_index, "edges"),
    "subgraph": _function(lambda pick, edges: utils.subgraph(pick, edges, relabel_nodes=True)[0], "pick edges"),
    "to_dense_adj": _function(utils.to_dense_adj, "edges"),
    "to_dense_batch": _function(utils.to_dense_batch, "x batch"),
    "to_undirected": _function(utils.to_undirected, "edges attr"),
}
