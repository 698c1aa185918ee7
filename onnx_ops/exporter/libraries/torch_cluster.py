"""torch_cluster's searches. Its Python functions branch on the size of the batch, and `nearest` calls SciPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onnx_ops.exporter import point_ops, torch_private
from onnx_ops.exporter.libraries import searches


def _bounds(op: str, count: Any, *batches: tuple[Tensor, Tensor | None]) -> list[Tensor | None]:
    """For the batch vector of each set of points. Where only one has none, that is all zeros."""
    given = [batch for _, batch in batches if batch is not None]
    if not given:
        return [None] * len(batches)
    if count is None:
        count = torch_private.as_a_size(torch.cat([given[0].new_zeros(1), *(x[-1:] for x in given)]).amax() + 1)
    found: dict[int, Tensor] = {}
    for points, batch in batches:
        if id(batch) not in found:
            numbers = points.new_zeros(points.shape[0], dtype=torch.int64) if batch is None else batch.long()
            torch_private.assume(numbers.shape[0] == points.shape[0])
            found[id(batch)] = point_ops.bounds_of(op, numbers, count)
    return [found[id(batch)] for _, batch in batches]


def _knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    x_bounds, y_bounds = _bounds("knn", batch_size, (x, batch_x), (y, batch_y))
    return searches.knn(x, y, x_bounds, y_bounds, k, cosine)


def _radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    ignore_same_index: bool = False,
) -> Tensor:
    x_bounds, y_bounds = _bounds("radius", batch_size, (x, batch_x), (y, batch_y))
    return searches.radius(x, y, x_bounds, y_bounds, r, max_num_neighbors, num_workers, ignore_same_index)


def _nearest(x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None) -> Tensor:
    return searches.nearest(x, y, *_bounds("nearest", None, (x, batch_x), (y, batch_y)))


def _fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Any = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Any = None,
) -> Tensor:
    (bounds,) = _bounds("fps", batch_size, (src, batch)) if ptr is None else [torch.as_tensor(ptr, device=src.device)]
    if not isinstance(ratio, Tensor):
        ratio = src.new_full((), 0.5 if ratio is None else ratio)
    return searches.fps(src, bounds, ratio)


FUNCTIONS: dict[tuple[str, str], Callable[..., Any]] = {
    ("torch_cluster", "knn"): _knn,
    ("torch_cluster", "radius"): _radius,
    ("torch_cluster", "nearest"): _nearest,
    ("torch_cluster", "fps"): _fps,
}
OPERATORS: dict[str, Callable[..., Any]] = {
    "torch_cluster::knn": searches.knn,
    "torch_cluster::radius": searches.radius,
    "torch_cluster::nearest": searches.nearest,
    "torch_cluster::fps": searches.fps,
    "torch_cluster::grid": searches.grid,
}
