"""The searches that torch_cluster and pyg-lib both offer, with the arguments of their compiled operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnx_ops.exporter import point_ops, torch_private


def _clouds(op: str, x: Tensor, bounds: Tensor | None) -> tuple[Tensor, Tensor]:
    x = point_ops.coordinates(x)
    torch_private.require((x * 0).sum() == 0, f"{op}: a coordinate is NaN or infinite")
    return x, point_ops.equal_clouds(1, x.shape[0], x.device) if bounds is None else bounds.long()


def _both(op: str, x: Tensor, y: Tensor, x_bounds: Tensor | None, y_bounds: Tensor | None) -> tuple[Tensor, ...]:
    points = _clouds(op, x, x_bounds)
    return *points, *(points if y is x and y_bounds is x_bounds else _clouds(op, y, y_bounds))


def knn(x: Tensor, y: Tensor, x_bounds: Any, y_bounds: Any, k: int, cosine: bool = False, _workers: int = 1) -> Tensor:
    if cosine:
        x, y = (points / points.norm(dim=1, keepdim=True) for points in (x, y))
    table = point_ops.nearest(*_both("knn", x, y, x_bounds, y_bounds), k).flatten()
    (places,) = (table >= 0).nonzero(as_tuple=True)
    return torch.stack([places.div(torch.sym_max(k, 1), rounding_mode="trunc"), table[places]])


def radius(
    x: Tensor, y: Tensor, x_bounds: Any, y_bounds: Any, r: Any, most: int = 32, _workers: int = 1, skips: bool = False
) -> Tensor:
    limit = r.double().square() if isinstance(r, Tensor) else x.new_full((), r * r, dtype=torch.float64)
    return point_ops.within_radius(*_both("radius", x, y, x_bounds, y_bounds), limit, most, skips)


def nearest(x: Tensor, y: Tensor, x_bounds: Any = None, y_bounds: Any = None) -> Tensor:
    """Here `x` holds the queries."""
    found = point_ops.nearest(*_both("nearest", y, x, y_bounds, x_bounds), 1)[:, 0]
    torch_private.require((found >= 0).all(), "nearest: a cloud of x has no points in y")
    return found


def fps(x: Tensor, bounds: Tensor | None, ratio: Any = 0.5, _starts_at_random: bool = True) -> Tensor:
    x, bounds = _clouds("fps", x, bounds)
    counts = ((bounds[1:] - bounds[:-1]).float() * ratio).ceil().long()
    sample_bounds = torch.cat([counts.new_zeros(1), counts]).cumsum(0)
    return point_ops.farthest(x, bounds, sample_bounds, torch_private.as_a_size(sample_bounds[-1]))


def grid(pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None) -> Tensor:
    pos = pos.detach()[:, None] if pos.ndim == 1 else pos.detach().flatten(1)
    start, end = pos.amin(0) if start is None else start, pos.amax(0) if end is None else end
    voxels = ((end - start) / size).long() + 1
    strides = torch.cat([voxels.new_ones(1), voxels[:-1]]).cumprod(0)
    return (((pos - start) / size).long() * strides).sum(1)
