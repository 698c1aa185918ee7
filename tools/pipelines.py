"""The work that makes and consumes indices: sorting, searching, and groups of different lengths."""

from __future__ import annotations

import torch
from torch import arange, rand, randint, randn
from torch.nn.functional import embedding_bag

from tools.workloads import Case, Workload, scaled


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


def _named(*workloads: Workload) -> dict[str, Workload]:
    return {workload.__name__: workload for workload in workloads}


PIPELINES = _named(order_sort_stable, order_searchsorted, order_unique)
PIPELINES |= _named(ragged_embedding_bag, ragged_repeat_interleave, ragged_segment_mean)
# Inputs that none of the shortcuts fits.
HARD_ORDERS = _named(sort_scores, unique_hashes, running_maximum)
