"""Models of points in space: a lidar detector's first step, and an interatomic potential."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from tools.zoo import Model


class Pillars(torch.nn.Module):
    """Points to a bird's-eye canvas, as in PointPillars with dynamic voxels."""

    def __init__(self, cells: int = 8) -> None:
        super().__init__()
        self.cells, self.encode = cells, torch.nn.Linear(7, 16)

    def forward(self, points: Tensor) -> Tensor:
        points = points[(points[:, :2].abs() < 1).all(1)]
        cell = ((points[:, :2] + 1) / 2 * self.cells).long()
        filled, pillar, counts = torch.unique(cell, dim=0, return_inverse=True, return_counts=True)
        centres = points.new_zeros(filled.shape[0], 3).index_add(0, pillar, points[:, :3]) / counts[:, None]
        features = self.encode(torch.cat([points, points[:, :3] - centres[pillar]], 1)).relu()
        pooled = features.new_zeros(filled.shape[0], 16).index_reduce(0, pillar, features, "amax", include_self=False)
        canvas = points.new_zeros(16, self.cells, self.cells)
        canvas[:, filled[:, 0], filled[:, 1]] = pooled.t()
        return canvas


class Potential(torch.nn.Module):
    """An energy from filtered messages between neighbours, as in SchNet, and the forces that follow from it."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.filter, self.read = torch.nn.Embedding(9, 16), torch.nn.Linear(8, 16), torch.nn.Linear(16, 1)

    def forward(self, positions: Tensor, species: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        positions = positions.detach().requires_grad_()
        distances = (positions[pairs[0]] - positions[pairs[1]]).square().sum(1, keepdim=True).sqrt()
        basis = torch.exp(-((distances - torch.arange(8) / 2) ** 2))
        atoms = self.embed(species)
        atoms = atoms.index_add(0, pairs[0], atoms[pairs[1]] * self.filter(basis).tanh())
        energy = self.read(torch.nn.functional.silu(atoms)).sum()
        return energy.detach(), -torch.autograd.grad(energy, positions)[0]


def molecule(atoms: int) -> tuple[Tensor, ...]:
    return torch.randn(atoms, 3), torch.randint(9, (atoms,)), (1 - torch.eye(atoms)).nonzero().t().contiguous()


MODELS: dict[str, Callable[[], Model]] = {
    "Pillars of a point cloud": lambda: (Pillars(), [(torch.randn(points, 4),) for points in (50, 400)]),
    "Potential with forces": lambda: (Potential(), [molecule(5), molecule(11)]),
}
