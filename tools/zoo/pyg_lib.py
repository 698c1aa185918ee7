"""pyg-lib's searches in plain PyTorch. No registry has a recent build of it, and PyTorch Geometric needs its names."""

from __future__ import annotations

import functools
import importlib.util
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

_PAIR = "Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y"


def _by_query(x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each query, with the points of its cloud and their squared distances."""
    stretches = (
        itertools.pairwise([0, len(z)] if ptr is None else ptr.tolist()) for z, ptr in ((x, ptr_x), (y, ptr_y))
    )
    for (low, high), (first, end) in zip(*stretches, strict=True):
        for query in range(first, end):
            yield query, torch.arange(low, high), (x[low:high] - y[query]).square().sum(1)


def _pairs(found: list[tuple[int, Tensor]]) -> Tensor:
    return torch.tensor([[query, point] for query, points in found for point in points.tolist()]).long().view(-1, 2).t()


def _knn(x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None, k: int, cosine: bool, _: int) -> Tensor:
    x, y = (torch.nn.functional.normalize(z) if cosine else z for z in (x, y))
    return _pairs([(i, near[far.argsort(stable=True)[:k]]) for i, near, far in _by_query(x, y, ptr_x, ptr_y)])


def _radius(x: Tensor, y: Tensor, ptr_x: Tensor, ptr_y: Tensor, r: float, most: int, _: int, skips: bool) -> Tensor:
    rows = _by_query(x, y, ptr_x, ptr_y)
    return _pairs([(i, near[(far < r * r) & ((near != i) | (not skips))][:most]) for i, near, far in rows])


def _nearest(x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None) -> Tensor:
    return _knn(y, x, ptr_y, ptr_x, 1, False, 1)[1]


def _fps(x: Tensor, ptr: Tensor, ratio: float, starts_at_random: bool) -> Tensor:
    found: list[int] = []
    for low, high in itertools.pairwise(ptr.tolist()):
        samples = [int(torch.randint(low, high, ())) if starts_at_random else low] if low < high else []
        while len(samples) < (torch.tensor(float(high - low)) * ratio).ceil():
            samples.append(low + int((x[low:high, None] - x[samples]).square().sum(2).amin(1).argmax()))
        found += samples
    return torch.tensor(found, dtype=torch.int64)


@functools.cache
def provide() -> torch.library.Library | None:
    """Unless the real library is installed. The operators last as long as the result, which the cache keeps."""
    if importlib.util.find_spec("pyg_lib"):
        importlib.import_module("pyg_lib")
        return None
    library = torch.library.Library("pyg", "FRAGMENT")
    for name, arguments, function in (
        ("knn", f"{_PAIR}, int k, bool cosine, int num_workers", _knn),
        ("radius", f"{_PAIR}, float r, int max_num_neighbors, int num_workers, bool ignore_same_index", _radius),
        ("nearest", _PAIR, _nearest),
        ("fps", "Tensor src, Tensor ptr, float ratio, bool random_start", _fps),
    ):
        library.define(f"{name}({arguments}) -> Tensor")
        library.impl(name, function, "CPU")
        if importlib.util.find_spec("torch_geometric"):
            setattr(importlib.import_module("torch_geometric.typing"), f"WITH_{name.upper()}", True)
    return library
