"""The work that makes and consumes indices: sorting, searching, groups of different lengths, and message passing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, arange, rand, randint, randn
from torch.nn.functional import embedding_bag

from tools.models import graph
from tools.workloads import Case, Workload, named, scaled


def order_sort_stable(scale: float) -> Case:
    """Edges sorted by their node."""
    nodes, edges = scaled(scale, 50_000, 1_000_000)
    return (lambda x: x.sort(stable=True)[1]), (randint(nodes, (edges,)),)


def order_searchsorted(scale: float) -> Case:
    """Samples placed along rays."""
    (rays,) = scaled(scale, 4096)
    return torch.searchsorted, (rand(rays, 128).sort()[0], rand(rays, 64))


def order_unique(scale: float) -> Case:
    """Identifiers renumbered."""
    distinct, count = scaled(scale, 50_000, 1_000_000)
    return (lambda x: x.unique(return_inverse=True)[1]), (randint(distinct, (count,)),)


def ragged_embedding_bag(scale: float) -> Case:
    """A recommender's lookups."""
    (count,) = scaled(scale, 100_000)
    inputs = randint(count, (count,)), randn(count, 64), arange(0, count, 25)
    return (lambda picks, table, offsets: embedding_bag(picks, table, offsets, mode="sum")), inputs


def ragged_repeat_interleave(scale: float) -> Case:
    """Phonemes stretched to their durations."""
    (rows,) = scaled(scale, 4000)
    return (lambda x, counts: x.repeat_interleave(counts, dim=0)), (randn(rows, 64), randint(10, (rows,)))


def ragged_segment_mean(scale: float) -> Case:
    """The points of each voxel averaged."""
    lengths = randint(1, 20, scaled(scale, 20_000))
    inputs = randn(int(lengths.sum()), 64), lengths
    return (lambda x, lengths: torch.segment_reduce(x, "mean", lengths=lengths, unsafe=True)), inputs


def sort_scores(scale: float) -> Case:
    """Each row of logits in descending order."""
    (rows,) = scaled(scale, 8)
    return (lambda x: x.sort(descending=True, stable=True)), (randn(rows, 32_000),)


def unique_hashes(scale: float) -> Case:
    """Identifiers from a range too wide for a table."""
    distinct, count = scaled(scale, 10_000, 200_000)
    return (lambda x: x.unique(return_inverse=True)[1]), (randint(2**40, (distinct,))[randint(distinct, (count,))],)


def running_maximum(scale: float) -> Case:
    """The best score so far in each row."""
    (rows,) = scaled(scale, 64)
    return (lambda x: x.cummax(1)), (randn(rows, 4096),)


def _edges(scale: float, width: int = 64) -> tuple[Tensor, ...]:
    nodes, edges = scaled(scale, 20_000, 200_000)
    return randn(nodes, width), randint(nodes, (edges,)), randint(nodes, (edges,)), rand(edges)


def neighbour_sum(x: Tensor, source: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    return torch.zeros_like(x).index_add(0, target, x[source] * weight[:, None])


def fused_weighted_neighbour_sum(scale: float) -> Case:
    return neighbour_sum, _edges(scale)


def prebuilt_product(x: Tensor, source: Tensor, target: Tensor, weight: Tensor) -> Callable[[], Tensor]:
    """The same sum by a CSR matrix, whose building is not timed."""
    matrix = torch.sparse_coo_tensor(torch.stack([target, source]), weight, (len(x), len(x))).to_sparse_csr()
    return lambda: matrix @ x


def fused_row_maximum(scale: float) -> Case:
    nodes, edges = scaled(scale, 20_000, 200_000)

    def program(rows: Tensor, target: Tensor) -> Tensor:
        index = target[:, None].expand_as(rows)
        return rows.new_zeros(nodes, 64).scatter_reduce(0, index, rows, "amax", include_self=False)

    return program, (randn(edges, 64), randint(nodes, (edges,)))


def fused_gcn(scale: float) -> Case:
    from torch_geometric.nn import GCN

    return GCN(64, 64, 2), graph(scale)


def fused_graph_attention(scale: float) -> Case:
    from torch_geometric.nn import GATConv

    return GATConv(64, 16, heads=4, add_self_loops=False), graph(scale)


def _neighbours(width: int, spread: str, scale: float) -> Case:
    x, source, target, weight = _edges(scale, width)
    if spread == "hubs":
        target = torch.where(rand(len(target)) < 0.9, target % 5, target)
    if spread == "a power law":
        target = (rand(len(target)) ** 4 * len(x)).long()
    return neighbour_sum, (x, source, target.sort()[0] if spread == "sorted" else target, weight)


def _layer(name: str, scale: float, **options: Any) -> Case:
    from torch_geometric import nn

    return getattr(nn, name)(64, 64 // options.get("heads", 1), **options), graph(scale)


PIPELINES = named(order_sort_stable, order_searchsorted, order_unique)
PIPELINES |= named(ragged_embedding_bag, ragged_repeat_interleave, ragged_segment_mean)
# Inputs that none of the shortcuts fits.
HARD_ORDERS = named(sort_scores, unique_hashes, running_maximum)
FUSED = named(fused_weighted_neighbour_sum, fused_row_maximum, fused_gcn, fused_graph_attention)
# Other widths, degrees and layers than those that the kernels were tuned on.
OTHER_GRAPHS: dict[str, Workload] = {
    **{f"width {width}": functools.partial(_neighbours, width, "even") for width in (1, 3, 20, 256)},
    **{f"degrees: {how}": functools.partial(_neighbours, 64, how) for how in ("hubs", "a power law", "sorted")},
    "SAGEConv, mean": functools.partial(_layer, "SAGEConv"),
    "GATv2Conv": functools.partial(_layer, "GATv2Conv", heads=4),
    "TransformerConv": functools.partial(_layer, "TransformerConv", heads=4),
}
