"""Models that find their own neighbours, with PyTorch Geometric's layers and searches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric import nn

from tools.zoo import Call, Model, pyg_lib

pyg_lib.provide()


def _clouds(*sizes: tuple[int, int]) -> list[tuple[Tensor, ...]]:
    return [(torch.rand(points, 3), torch.arange(points) * clouds // points) for points, clouds in sizes]


def _two_layers(layers: Any, points: Tensor, batch: Tensor) -> Tensor:
    return nn.global_max_pool(layers[1](layers[0](points, batch), batch), batch)


def _edge_convolutions() -> Model:
    layers = [nn.DynamicEdgeConv(nn.MLP([2 * width, 16, 16]), k=6) for width in (3, 16)]
    return Call(torch.nn.ModuleList(layers), _two_layers), _clouds((40, 2), (150, 3))


def _abstracted(convolution: Any, points: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
    centres = nn.fps(points, batch, ratio=0.25)
    centre, member = nn.radius(points, points[centres], 0.4, batch, batch[centres], max_num_neighbors=16)
    return convolution((None, None), (points, points[centres]), torch.stack([member, centre])), batch[centres]


def _schnet() -> Model:
    runs = [(torch.randint(1, 9, batch.shape), points * 6, batch) for points, batch in _clouds((20, 2), (90, 4))]
    return Call(nn.SchNet(16, 16, 2, 10, cutoff=4.0), lambda model, *inputs: model(*inputs)), list(runs)


MODELS: dict[str, Callable[[], Model]] = {
    "DynamicEdgeConv": _edge_convolutions,
    "PointNet++ set abstraction": lambda: (
        Call(nn.PointNetConv(nn.MLP([3, 16, 16]), add_self_loops=False), _abstracted),
        _clouds((40, 2), (150, 3)),
    ),
    "SchNet that finds its pairs": _schnet,
}
