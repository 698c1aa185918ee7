"""The searches among points that `export` captures, whichever library was asked. lowering/points.py translates them.

Their eager forms make the same choices as the file, so they are also what the file is compared with.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from onnx_ops.exporter import torch_private

_QUERIES_AT_ONCE = 128


def _squared_distances(queries: Tensor, points: Tensor) -> Tensor:
    gaps = (own[:, None] - others for own, others in zip(queries.t(), points.t(), strict=True))
    return sum((gap * gap for gap in gaps), queries.new_zeros(len(queries), len(points)))


def _stretches(x: Tensor, x_bounds: Tensor, y: Tensor, y_bounds: Tensor) -> Iterator[tuple[int, int, Tensor]]:
    """The first query and the first point of each, and its squared distances."""
    for (low, high), (first, end) in zip(*(itertools.pairwise(b.tolist()) for b in (x_bounds, y_bounds)), strict=True):
        for front in range(first, end, _QUERIES_AT_ONCE):
            yield front, low, _squared_distances(y[front : min(front + _QUERIES_AT_ONCE, end)], x[low:high])


@torch.library.custom_op("onnx_ops::nearest", mutates_args=())
def nearest(x: Tensor, x_bounds: Tensor, y: Tensor, y_bounds: Tensor, count: int) -> Tensor:
    table = y_bounds.new_full((len(y), count), -1)
    for front, low, distances in _stretches(x, x_bounds, y, y_bounds):
        order = distances.argsort(dim=1, stable=True)[:, :count]
        table[front : front + len(order), : order.shape[1]] = order + low
    return table


@torch.library.custom_op("onnx_ops::within_radius", mutates_args=())
def within_radius(
    x: Tensor, x_bounds: Tensor, y: Tensor, y_bounds: Tensor, squared_radius: Tensor, most: int, skips_itself: bool
) -> Tensor:
    found = [y_bounds.new_empty(0, 2)]
    for front, low, distances in _stretches(x, x_bounds, y, y_bounds):
        is_near = distances < squared_radius.to(x.dtype)
        if skips_itself:
            is_near.diagonal(front - low).fill_(False)
        found.append((is_near & (is_near.cumsum(1) <= most)).nonzero() + y_bounds.new_tensor([front, low]))
    return torch.cat(found).t().contiguous()


@torch.library.custom_op("onnx_ops::farthest", mutates_args=())
def farthest(x: Tensor, bounds: Tensor, sample_bounds: Tensor, total: int) -> Tensor:
    samples = []
    for (low, high), count in zip(itertools.pairwise(bounds.tolist()), sample_bounds.diff().tolist(), strict=True):
        cloud, distances, latest = x[low:high].t().contiguous().t(), x.new_full((high - low,), torch.inf), 0
        for _ in range(count):
            samples.append(low + latest)
            distances = distances.minimum(_squared_distances(cloud[latest : latest + 1], cloud)[0])
            latest = int(distances.argmax())
    return bounds.new_tensor(samples)


nearest.register_fake(lambda x, x_bounds, y, y_bounds, count: y_bounds.new_empty(y.shape[0], count))
within_radius.register_fake(lambda x, x_bounds, *_: x_bounds.new_empty(2, torch.library.get_ctx().new_dynamic_size()))
farthest.register_fake(lambda x, bounds, sample_bounds, total: bounds.new_empty(total))


def coordinates(x: Tensor) -> Tensor:
    """As the ops take them: a matrix of float32 or float64. No gradient passes through a choice of points."""
    x = x.detach()
    x = x[:, None] if x.ndim == 1 else x.flatten(1)
    return x if x.dtype == torch.float64 else x.to(torch.float32 if x.is_floating_point() else torch.float64)


def bounds_of(op: str, batch: Tensor, count: Any) -> Tensor:
    """Where each of so many clouds starts, from the cloud of each point."""
    is_sorted = (torch.cat([batch.new_zeros(1), batch])[:-1] <= batch) & (batch < count)
    torch_private.require(is_sorted.all(), f"{op}: the index must be sorted, and lie within its size")
    return torch.searchsorted(batch.contiguous(), torch.arange(count + 1, dtype=batch.dtype, device=batch.device))


def equal_clouds(count: Any, length: Any, device: torch.device) -> Tensor:
    """The bounds of so many clouds of one length."""
    return torch.arange(count + 1, device=device) * length
