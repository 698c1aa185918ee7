"""Indexing as real models do it. At scale 1 the sizes are real ones; the work grows in proportion to the scale."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, arange, rand, randint, randn, randperm, zeros

Case = tuple[Callable[..., Any], tuple[Tensor, ...]]
Workload = Callable[[float], Case]

WORKLOADS: dict[str, Workload] = {}
ALL = slice(None)


def workload(function: Workload) -> Workload:
    WORKLOADS[function.__name__] = function
    return function


def named(*workloads: Workload) -> dict[str, Workload]:
    return {function.__name__: function for function in workloads}


def scaled(scale: float, *sizes: int) -> list[int]:
    return [max(round(size * scale), 2) for size in sizes]


def assigned(x: Tensor, key: Any, value: Tensor) -> Tensor:
    x = x.clone()
    x[key] = value
    return x


@workload
def read_rows(scale: float) -> Case:
    """Graph network: features of each edge's source node."""
    nodes, edges = scaled(scale, 20_000, 200_000)
    return (lambda x, i: x[i]), (randn(nodes, 64), randint(nodes, (edges,)))


@workload
def read_middle_axis(scale: float) -> Case:
    """Token pruning."""
    tokens, kept = scaled(scale, 4096, 1024)
    return (lambda x, i: x[:, i]), (randn(32, tokens, 64), randint(tokens, (kept,)))


@workload
def read_last_axis(scale: float) -> Case:
    """Logits of a candidate vocabulary."""
    words, candidates = scaled(scale, 32_000, 512)
    return (lambda x, i: x[..., i]), (randn(8, 32, words), randint(words, (candidates,)))


@workload
def read_points(scale: float) -> Case:
    """Features at key points."""
    height, points = scaled(scale, 128, 1024)
    return (lambda x, i, j: x[:, :, i, j]), (
        randn(8, 64, height, 128),
        randint(height, (points,)),
        randint(128, (points,)),
    )


@workload
def read_grid(scale: float) -> Case:
    """Nearest-neighbour resampling."""
    (height,) = scaled(scale, 96)
    return (lambda x, i, j: x[:, :, i[:, None], j]), (
        randn(4, 32, height, 96),
        arange(2 * height) // 2,
        arange(192) // 2,
    )


@workload
def read_split_axes(scale: float) -> Case:
    """Heat-map peaks: batch and position picked, channels kept."""
    cells, peaks = scaled(scale, 16_384, 800)
    return (lambda x, b, p: x[b, :, p]), (randn(8, 64, cells), randint(8, (peaks,)), randint(cells, (peaks,)))


@workload
def read_masked_rows(scale: float) -> Case:
    """Detections above a threshold."""
    (boxes,) = scaled(scale, 100_000)
    return (lambda x, m: x[m]), (randn(boxes, 85), rand(boxes) < 0.2)


@workload
def gather_expanded_index(scale: float) -> Case:
    """Masked autoencoder: the tokens that each image keeps."""
    tokens, kept = scaled(scale, 196, 98)
    inputs = randn(32, tokens, 768), rand(32, tokens).argsort(1)[:, :kept].contiguous()
    return (lambda x, i: x.gather(1, i[..., None].expand(-1, -1, x.shape[2]))), inputs


@workload
def write_kv_cache(scale: float) -> Case:
    """One decoding step."""
    (length,) = scaled(scale, 2048)
    inputs = randn(2, 16, length, 128), torch.tensor([length * 777 // 2048]), randn(2, 16, 1, 128)
    return (lambda c, p, v: assigned(c, (ALL, ALL, p), v)), inputs


@workload
def index_copy_kv_cache(scale: float) -> Case:
    """A prefill chunk."""
    (chunk,) = scaled(scale, 256)
    inputs = randn(2, 16, 8 * chunk, 128), arange(chunk, 2 * chunk), randn(2, 16, chunk, 128)
    return (lambda c, p, v: c.index_copy(2, p, v)), inputs


@workload
def write_canvas(scale: float) -> Case:
    """Lidar pillars onto a bird's-eye canvas."""
    cells, pillars = scaled(scale, 214_272, 12_000)
    return (lambda c, i, v: assigned(c, (ALL, i), v)), (zeros(64, cells), randperm(cells)[:pillars], randn(64, pillars))


@workload
def write_masked_value(scale: float) -> Case:
    """Clearing masked activations with a value known at run time."""
    (rows,) = scaled(scale, 512)
    return assigned, (randn(8, rows, 512), rand(8, rows, 512) < 0.5, randn(1))


@workload
def masked_scatter_tokens(scale: float) -> Case:
    """Image features into a text sequence."""
    tokens, patches = scaled(scale, 1024, 576)
    inputs = randn(2, tokens, 1024), (arange(tokens) < patches).repeat(2, 1), randn(2 * patches, 1024)
    return (lambda x, m, s: x.masked_scatter(m[..., None].expand_as(x), s)), inputs


@workload
def slice_scatter_last_axis(scale: float) -> Case:
    """Detection head: box centres rewritten."""
    (height,) = scaled(scale, 80)
    return (lambda x, v: x.slice_scatter(v, -1, 0, 2)), (randn(4, 3, height, 80, 85), randn(4, 3, height, 80, 2))


@workload
def select_scatter_channel(scale: float) -> Case:
    """One channel replaced."""
    (height,) = scaled(scale, 512)
    return (lambda x, v: x.select_scatter(v, 1, 2)), (randn(8, 4, height, 512), randn(8, height, 512))


def _messages(scale: float) -> tuple[Tensor, ...]:
    nodes, edges = scaled(scale, 20_000, 200_000)
    return zeros(nodes, 64), randint(nodes, (edges,)), randn(edges, 64)


@workload
def index_add_rows(scale: float) -> Case:
    """Graph network: messages summed at their target node."""
    return (lambda x, i, v: x.index_add(0, i, v)), _messages(scale)


@workload
def scatter_add_expanded_index(scale: float) -> Case:
    """The same sum, written as PyTorch Geometric does."""
    return (lambda x, i, v: x.scatter_add(0, i[:, None].expand_as(v), v)), _messages(scale)


def _aggregation(reduce: str) -> Callable[..., Tensor]:
    return lambda x, i, v: x.scatter_reduce(0, i[:, None].expand_as(v), v, reduce, include_self=False)


@workload
def scatter_max_expanded_index(scale: float) -> Case:
    """Max aggregation, written as PyTorch Geometric does."""
    return _aggregation("amax"), _messages(scale)


def aggregations(spread: str) -> dict[str, Workload]:
    """Row sums, means and maxima whose indices are "even", skewed onto "hubs", or "few" for the size of the target."""

    def case(reduce: str, scale: float) -> Case:
        x, index, values = _messages(scale)
        if spread == "hubs":
            index = torch.where(rand(len(index)) < 0.9, index % 5, index)
        if spread == "few":
            x, index, values = randn(25 * len(x), 64), index[:1000] * 25, values[:1000]
        return _aggregation(reduce), (x, index, values)

    return {f"row_{reduce}": functools.partial(case, reduce) for reduce in ("sum", "mean", "amax")}
