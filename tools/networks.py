"""Whole networks of the kinds that people deploy. A scale of 8 suits a GPU."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, rand, randint, randn

from tools.workloads import Case, Workload


class Network(nn.Module):
    def __init__(self, function: Callable[..., Tensor], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(self.parts, *inputs)


def stack(*widths: int, after: Sequence[nn.Module] = ()) -> nn.Module:
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1], *after)


def neighbours(nodes: int, count: int) -> Tensor:
    return (torch.arange(nodes)[:, None] + randint(1, 300, (nodes, count))) % nodes


def pairs(nodes: int, count: int) -> Tensor:
    return torch.stack([neighbours(nodes, count).flatten(), torch.arange(nodes * count) // count])


def total(rows: Tensor, to: Tensor, nodes: int) -> Tensor:
    return rows.new_zeros(nodes, *rows.shape[1:]).index_add(0, to, rows)


def weather_processor(scale: float) -> Case:
    def program(parts: Any, nodes: Tensor, links: Tensor, pair: Tensor) -> Tensor:
        for on_links, on_nodes in zip(parts[::2], parts[1::2], strict=True):
            links = links + on_links(torch.cat([links, nodes[pair[0]], nodes[pair[1]]], 1))
            nodes = nodes + on_nodes(torch.cat([nodes, total(links, pair[1], nodes.shape[0])], 1))
        return nodes

    parts, n = [stack(k * 96, 96, 96, after=[nn.LayerNorm(96)]) for k in (3, 2) * 2], int(5000 * scale)
    return Network(program, *parts), (randn(n, 96), randn(7 * n, 96), pairs(n, 7))


def moving_particles(scale: float) -> Case:
    def program(parts: Any, state: Tensor, places: Tensor, pair: Tensor) -> Tensor:
        for talk, gate, push in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            offset = places[pair[0]] - places[pair[1]]
            heard = talk(torch.cat([state[pair[0]], state[pair[1]], offset.norm(dim=1, keepdim=True)], 1))
            heard = heard * gate(heard).sigmoid()
            places = places + total(offset * push(heard), pair[1], state.shape[0]) / 24
            state = state + total(heard, pair[1], state.shape[0]) / 24
        return torch.cat([state, places], 1)

    parts = [
        part for _ in range(2) for part in (stack(97, 48, 48, after=[nn.SiLU()]), nn.Linear(48, 1), stack(48, 48, 1))
    ]
    n = int(3000 * scale)
    return Network(program, *parts), (randn(n, 48), randn(n, 3), pairs(n, 24))


def polarized_forces(scale: float) -> Case:
    def energy(parts: Any, scalars: Tensor, places: Tensor, pair: Tensor) -> Tensor:
        offset = places[pair[0]] - places[pair[1]]
        length = offset.norm(dim=1, keepdim=True)
        basis = (length * torch.arange(1, 13, device=length.device) / 2).sin() / length * ((length / 2).cos() + 1)
        gain, lean = (parts[0](basis) * parts[1](scalars)[pair[0]]).split(48, 1)
        vectors = total(lean[:, None] * (offset / length)[:, :, None], pair[1], scalars.shape[0])
        return parts[2](total(gain, pair[1], scalars.shape[0]) + vectors.square().sum(1) / 40).sum()

    def program(parts: Any, scalars: Tensor, places: Tensor, pair: Tensor) -> Tensor:
        with torch.enable_grad():
            places = places.detach().requires_grad_()
            return -torch.autograd.grad(energy(parts, scalars, places, pair), places)[0]

    n = int(2000 * scale)
    return Network(program, nn.Linear(12, 96), stack(48, 48, 96), stack(48, 24, 1)), (
        randn(n, 48),
        rand(n, 3) * 3,
        pairs(n, 28),
    )


def spherical_products(scale: float) -> Case:
    coupling = randn(3, 5, 3) * (rand(3, 5, 3) < 0.3)

    def program(parts: Any, plain: Tensor, turning: Tensor, harmonics: Tensor, basis: Tensor, pair: Tensor) -> Tensor:
        first, second = parts[0](basis).chunk(2, 1)
        raised = torch.einsum("zu,zj->zuj", first * plain[pair[0]], harmonics)
        coupled = (
            torch.einsum("ijk,zui,zj->zuk", coupling.to(plain.device), turning[pair[0]], harmonics[:, 3:])
            * second[:, :, None]
        )
        return total(torch.cat([raised.flatten(1), coupled.flatten(1)], 1), pair[1], plain.shape[0])

    n = int(800 * scale)
    return Network(program, stack(10, 48, 96)), (
        randn(n, 48),
        randn(n, 48, 3),
        randn(36 * n, 8),
        randn(36 * n, 10),
        pairs(n, 36),
    )


def eight_hops(scale: float) -> Case:
    from torch_geometric.nn import SGConv

    n = int(25_000 * scale)
    return SGConv(24, 8, K=8), (randn(n, 24), randint(n, (2, 10 * n)))


def set_abstraction(scale: float) -> Case:
    def program(parts: Any, points: Tensor, features: Tensor, centres: Tensor, members: Tensor) -> Tensor:
        batch = torch.arange(points.shape[0], device=points.device)[:, None, None]
        grouped = torch.cat([points[batch, members] - centres[:, :, None], features[batch, members]], -1)
        return parts[0](grouped.permute(0, 3, 2, 1)).max(2).values

    layers = [x for a, b in ((35, 48), (48, 96)) for x in (nn.Conv2d(a, b, 1), nn.BatchNorm2d(b), nn.ReLU())]
    b = int(4 * scale)
    return Network(program, nn.Sequential(*layers)), (
        randn(b, 4096, 3),
        randn(b, 4096, 32),
        randn(b, 512, 3),
        randint(4096, (b, 512, 32)),
    )


def local_attention(scale: float) -> Case:
    def program(parts: Any, x: Tensor, table: Tensor) -> Tensor:
        query, key, value = (part(x).unflatten(1, (4, 24)) for part in parts)
        weights = ((query[:, None] * key[table]).sum(-1) / 5).softmax(1)
        return torch.einsum("nkh,nkhc->nhc", weights, value[table])

    n = int(7000 * scale)
    return Network(program, *(nn.Linear(96, 96) for _ in range(3))), (randn(n, 96), neighbours(n, 20))


def voxel_convolution(scale: float) -> Case:
    def program(parts: Any, x: Tensor, table: Tensor) -> Tensor:
        return parts[0]((x[table.clamp(min=0)] * (table >= 0)[:, :, None]).flatten(1))

    n = int(30_000 * scale)
    return Network(program, nn.Linear(27 * 24, 48)), (randn(n, 24), neighbours(n, 27).where(rand(n, 27) < 0.35, -1))


def sampled_maps(scale: float) -> Case:
    def program(fine: Tensor, coarse: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        seen = [F.grid_sample(x, places[:, :, k], align_corners=False) for k, x in enumerate((fine, coarse))]
        return (torch.cat(seen, 3) * weights.softmax(2)[:, None]).sum(3)

    heads = int(8 * scale)
    return program, (
        randn(heads, 32, 48, 64),
        randn(heads, 32, 24, 32),
        rand(heads, 3000, 2, 4, 2) * 2.2 - 1.1,
        randn(heads, 3000, 8),
    )


def many_tables(scale: float) -> Case:
    def program(parts: Any, ids: Tensor, offsets: Tensor) -> Tensor:
        return torch.cat([table(row, offsets) for table, row in zip(parts, ids, strict=True)], 1)

    bags = int(1024 * scale)
    return Network(program, *(nn.EmbeddingBag(50_000, 64, mode="mean") for _ in range(10))), (
        randint(50_000, (10, 16 * bags)),
        torch.arange(bags) * 16,
    )


def nucleus(scale: float) -> Case:
    def program(logits: Tensor) -> Tensor:
        chances, order = logits.softmax(1).sort(1, descending=True)
        return torch.zeros_like(chances).scatter(
            1, order, chances * (0.95 - chances.cumsum(1) + chances).clamp(0.0, 0.01)
        )

    return program, (randn(int(2 * scale), 100_000) * 3,)


NETWORKS: dict[str, Workload] = {
    network.__name__: network
    for network in (
        weather_processor,
        moving_particles,
        polarized_forces,
        spherical_products,
        eight_hops,
        set_abstraction,
        local_attention,
        voxel_convolution,
        sampled_maps,
        many_tables,
        nucleus,
    )
}
