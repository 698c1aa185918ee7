"""The spellings of one decoding step's write to a cache. Each updates its first argument, and returns it first."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, randn

from tools.workloads import Case, Workload, scaled


def by_index_copy(cache: Tensor, position: Tensor, new: Tensor) -> Tensor:
    return cache.index_copy_(2, position, new)


def by_index(cache: Tensor, position: Tensor, new: Tensor) -> Tensor:
    cache[:, :, position] = new
    return cache


def by_scatter(cache: Tensor, position: Tensor, new: Tensor) -> Tensor:
    return cache.scatter_(2, position.view(1, 1, -1, 1).expand_as(new), new)


def by_slices(cache: Tensor, _: Tensor, new: Tensor) -> Tensor:
    cache[:1, :, 7 : 7 + new.shape[2]] = new[:1]
    return cache


def by_sequence(cache: Tensor, position: Tensor, new: Tensor) -> Tensor:
    sequences = torch.arange(len(cache), device=cache.device)
    cache[sequences, :, position[0] + sequences] = new[:, :, 0]
    return cache


def by_pages(cache: Tensor, position: Tensor, new: Tensor) -> Tensor:
    cache.view(-1, cache.shape[-1])[position] = new[0, 0]
    return cache


def by_layers(cache: Tensor, position: Tensor, new: Tensor) -> Tensor:
    """A stack of layers, with a read of the next one before each write."""
    for layer in range(len(cache) - 1):
        cache[layer].index_copy_(1, position, new[layer] + cache[layer + 1][:, :1])
    return cache


def reading_each_layer(cache: Tensor, position: Tensor, new: Tensor) -> Tensor:
    """Each layer's write needs a few rows of the one before, as that was just written."""
    for layer in range(len(cache)):
        cache[layer].index_copy_(1, position, new[layer])
        new = new + cache[layer][:, 2:10].sum(1, keepdim=True) + cache[layer][:, position] / 2
    return cache


def twice_to_a_layer(cache: Tensor, position: Tensor, new: Tensor) -> Tensor:
    cache[1].index_copy_(1, position, new[0])
    cache[2].index_copy_(1, position, new[1])
    cache[1].index_copy_(1, position[-1:], new[2, :, :1])
    return cache


def adding_to_a_layer(cache: Tensor, position: Tensor, new: Tensor) -> Tensor:
    cache[1].index_add_(1, position.repeat(2), torch.cat([new[0], new[1]], 1))
    return cache


SPELLINGS = [by_index_copy, by_index, by_scatter, by_slices, by_sequence, by_pages, by_layers]
SPELLINGS += [reading_each_layer, twice_to_a_layer, adding_to_a_layer]


def _case(spelling: Callable[..., Any], scale: float) -> Case:
    (length,) = scaled(scale, 2048)
    return spelling, (randn(4, 16, length, 128), torch.tensor([length // 3]), randn(4, 16, 1, 128))


CACHES: dict[str, Workload] = {spelling.__name__: functools.partial(_case, spelling) for spelling in SPELLINGS}
