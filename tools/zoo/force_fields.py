"""Equivariant networks on e3nn: a convolution, and MACE with its energy, forces and stress."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tools.zoo import Call, Model

CUTOFF = 3.0
_ATOMS_IN_A_UNIT_VOLUME = 0.2


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """e3nn and MACE take theirs from it."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def crystal(atoms: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Positions, a cubic cell, the pairs within the cutoff by the nearest image, and how many cells apart each is."""
    side = (atoms / _ATOMS_IN_A_UNIT_VOLUME) ** (1 / 3)
    sites = int(np.ceil(atoms ** (1 / 3)))
    lattice = torch.cartesian_prod(*[torch.arange(sites, dtype=dtype)] * 3)[:atoms]
    positions = (lattice + torch.rand(atoms, 3, dtype=dtype) * 0.4) * side / sites
    offsets = positions[None] - positions[:, None]
    shifts = -(offsets / side).round()
    is_near = ((offsets + shifts * side).norm(dim=2) < CUTOFF).fill_diagonal_(False)
    return positions, torch.eye(3, dtype=dtype) * side, is_near.nonzero().t().contiguous(), shifts[is_near]


class Convolution(torch.nn.Module):
    """A tensor product of each neighbour's features with the harmonics of its direction, weighted by its distance."""

    def __init__(self, width: int) -> None:
        from e3nn import nn, o3

        super().__init__()
        features, harmonics = o3.Irreps(f"{width}x0e + {width}x1o"), o3.Irreps.spherical_harmonics(2)
        paths = [
            (i, j, kind)
            for i, (_, own) in enumerate(features)
            for j, (_, other) in enumerate(harmonics)
            for kind in own * other
            if kind in features
        ]
        products = o3.Irreps([(width, kind) for *_, kind in paths])
        instructions = [(i, j, place, "uvu", True) for place, (i, j, _) in enumerate(paths)]
        self.harmonics = o3.SphericalHarmonics(harmonics, normalize=True, normalization="component")
        self.product = o3.TensorProduct(features, harmonics, products, instructions, shared_weights=False)
        self.radial = nn.FullyConnectedNet([8, 32, self.product.weight_numel], torch.nn.functional.silu)
        self.mix = o3.Linear(products, features)

    def forward(self, features: Tensor, positions: Tensor, pairs: Tensor) -> Tensor:
        from e3nn.math import soft_one_hot_linspace

        offsets = positions[pairs[0]] - positions[pairs[1]]
        basis = soft_one_hot_linspace(offsets.norm(dim=1), 0.0, CUTOFF, 8, basis="gaussian", cutoff=True)
        messages = self.product(features[pairs[0]], self.harmonics(offsets), self.radial(basis))
        return self.mix(messages.new_zeros(features.shape[0], messages.shape[1]).index_add(0, pairs[1], messages))


def convolution(width: int, sizes: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Model:
    def given(atoms: int) -> tuple[Tensor, ...]:
        positions, _, pairs, _ = crystal(atoms, dtype)
        return torch.randn(atoms, 4 * width, dtype=dtype), positions, pairs

    with _default_dtype(dtype):
        return Convolution(width), list(map(given, sizes))


def _energy_forces_and_stress(
    model: Any, positions: Tensor, cell: Tensor, pairs: Tensor, unit_shifts: Tensor, species: Tensor
) -> tuple[Tensor, ...]:
    data = {"positions": positions.detach(), "cell": cell, "edge_index": pairs, "unit_shifts": unit_shifts}
    data |= {"shifts": unit_shifts @ cell, "node_attrs": species, "batch": pairs.new_zeros(positions.shape[0])}
    with torch.enable_grad():
        results = model(data | {"ptr": pairs.new_tensor([0, positions.shape[0]])}, compute_stress=True)
    return results["energy"].detach(), results["forces"], results["stress"].detach()


def mace(width: int, sizes: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Model:
    from e3nn import o3
    from mace import modules

    network: Any = modules.ScaleShiftMACE
    with _default_dtype(dtype):
        model = network(
            r_max=CUTOFF,
            num_bessel=8,
            num_polynomial_cutoff=5,
            max_ell=3,
            correlation=3,
            interaction_cls=modules.RealAgnosticResidualInteractionBlock,
            interaction_cls_first=modules.RealAgnosticInteractionBlock,
            num_interactions=2,
            num_elements=3,
            atomic_numbers=[1, 6, 8],
            avg_num_neighbors=20.0,
            hidden_irreps=o3.Irreps(f"{width}x0e + {width}x1o"),
            MLP_irreps=o3.Irreps("16x0e"),
            gate=torch.nn.functional.silu,
            atomic_energies=np.array([-1.0, -3.0, -5.0]),
            atomic_inter_scale=1.0,
            atomic_inter_shift=0.0,
        )
    runs = [(*crystal(atoms, dtype), torch.eye(3, dtype=dtype)[torch.randint(3, (atoms,))]) for atoms in sizes]
    return Call(model, _energy_forces_and_stress), runs


MODELS: dict[str, Callable[[], Model]] = {
    "e3nn convolution": lambda: convolution(8, (12, 30)),
    "e3nn convolution in float64": lambda: convolution(8, (12, 30), torch.float64),
    "MACE": lambda: mace(16, (12, 30)),
    "MACE in float64": lambda: mace(16, (12, 30), torch.float64),
}
