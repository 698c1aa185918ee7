"""Neighbour searches beside torch_cluster's, and force fields on e3nn."""

from __future__ import annotations

import math
from typing import Any

import torch

from tools.workloads import Case, Workload
from tools.zoo import force_fields

_POINTS, _NEIGHBOURS = 12_000, 16


def _cluster() -> Any:
    import torch_cluster

    return torch_cluster


def _cloud(scale: float) -> tuple[torch.Tensor]:
    return (torch.rand(int(_POINTS * scale), 3),)


def knn(scale: float) -> Case:
    cluster = _cluster()
    return lambda points: cluster.knn(points, points, _NEIGHBOURS), _cloud(scale)


def radius(scale: float) -> Case:
    """It finds both rows, and returns the one whose order the library does not leave open."""
    cluster, reach = _cluster(), (_NEIGHBOURS / (_POINTS * scale) / (4 / 3 * math.pi)) ** (1 / 3)
    return lambda points: cluster.radius(points, points, reach)[0], _cloud(scale)


def fps(scale: float) -> Case:
    cluster = _cluster()
    return lambda points: cluster.fps(points, ratio=0.125, random_start=False), _cloud(scale)


def e3nn_convolution(scale: float) -> Case:
    model, (inputs,) = force_fields.convolution(32, (int(2000 * scale),))
    return model, inputs


def mace_with_forces(scale: float) -> Case:
    model, (inputs,) = force_fields.mace(64, (int(300 * scale),))
    return model, inputs


SEARCHES: dict[str, Workload] = {search.__name__: search for search in (knn, radius, fps)}
FORCE_FIELDS: dict[str, Workload] = {model.__name__: model for model in (e3nn_convolution, mace_with_forces)}
