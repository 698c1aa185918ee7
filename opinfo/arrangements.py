"""Our samples for `index` and `index_put`: every arrangement of None, indices and masks up to rank 4."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

Call = tuple[Callable[..., Any], tuple[Any, ...]]
Entry = str | int  # "none", "index", or the rank of a mask

_SHAPE = (5, 4, 6, 3)
_SELECTED = 2  # by each mask, and so the length of the indices' last axis
_INDEX_SHAPES = ((_SELECTED,), (3, _SELECTED), (2, 3, _SELECTED))
_OTHER_DTYPES_TAKE_ONE_IN = 11


def calls(op: str, dtype: torch.dtype) -> list[Call]:
    """All the arrangements in float32, and an evenly spread share in the other dtypes."""
    if op not in ("index", "index_put"):
        return []
    found = [
        (_SHAPE[:rank], entries, index_shape)
        for rank in range(1, 5)
        for entries in _arrangements(rank)
        for index_shape in (_INDEX_SHAPES if "index" in entries else _INDEX_SHAPES[:1])
    ]
    # Those that torch.export is likely to refuse go together, as one failure costs its batch a retry.
    found.sort(key=lambda case: any(isinstance(entry, int) for entry in case[1]))
    if dtype != torch.float32:
        found = found[len(str(dtype)) % _OTHER_DTYPES_TAKE_ONE_IN :: _OTHER_DTYPES_TAKE_ONE_IN]
    return [_call(op, dtype, turn, *case) for turn, case in enumerate(found)]


def _arrangements(rank: int) -> list[tuple[Entry, ...]]:
    def extended(room: int) -> Iterator[tuple[Entry, ...]]:
        yield ()
        for entry in ("none", "index", *range(1, room + 1)) if room else ():
            yield from ((entry, *rest) for rest in extended(room - (entry if isinstance(entry, int) else 1)))

    return [entries for entries in extended(rank) if entries and entries[-1] != "none"]


def _call(op: str, dtype: torch.dtype, turn: int, shape: tuple[int, ...], entries: Any, index_shape: Any) -> Call:
    x = torch.testing.make_tensor(shape, dtype=dtype, device="cpu")
    key: list[torch.Tensor | None] = []
    axis = 0
    for entry in entries:
        if entry == "none":
            key.append(None)
        elif entry == "index":
            own_shape = index_shape[sum(k is not None for k in key) % len(index_shape) :]
            index = torch.randint(-shape[axis], shape[axis], own_shape)
            key.append(index.int() if turn % 5 == 0 else index)
        else:
            covered = shape[axis : axis + entry]
            key.append((torch.randperm(math.prod(covered)) < _SELECTED).view(covered))
        axis += entry if isinstance(entry, int) else 1
    if op == "index":
        return torch.ops.aten.index.Tensor, (x, key)

    selected = torch.ops.aten.index.Tensor(x, key).shape
    values = torch.testing.make_tensor((selected, selected[-1:], selected, ())[turn % 4], dtype=dtype, device="cpu")
    # Which of two plain writes to one element wins is undefined, so repeats only ever accumulate.
    places = torch.ops.aten.index.Tensor(torch.arange(x.numel()).view(shape), key)
    accumulate = turn % 3 == 0 or (values.ndim > 0 and places.unique().numel() < places.numel())
    return torch.ops.aten.index_put.default, (x, key, values, accumulate)
