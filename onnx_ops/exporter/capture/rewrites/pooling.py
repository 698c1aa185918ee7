"""Pooling whose windows follow from a dynamic size. PyTorch would keep those of the example."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onnx_ops.exporter.capture.rewrites.shapes import is_dynamic


def _windows(x: Tensor, axis: int, count: Any) -> tuple[Tensor, Tensor]:
    """`x` with the axis split in two: `count` windows, each filled up with its last element. And which are its own."""
    length, numbers = x.shape[axis], torch.arange(count, device=x.device)
    count = torch.sym_max(count, 1)
    starts, stops = numbers * length // count, ((numbers + 1) * length + count - 1) // count
    longest = (length + count - 2) // count + 1
    places = starts[:, None] + torch.arange(longest, device=x.device)
    windows = torch.ops.aten._unsafe_index(x, [None] * axis + [torch.minimum(places, stops[:, None] - 1)])
    return windows, (places < stops[:, None])[(..., *[None] * (x.ndim - 1 - axis))]


def _average(x: Tensor, axis: int, count: Any) -> Tensor:
    if isinstance(count, int) and count == 1:
        return x.mean(axis, keepdim=True)
    windows, is_own = _windows(x, axis, count)
    return windows.masked_fill(~is_own, 0).sum(axis + 1) / is_own.sum(1)


def _maximum(x: Tensor, axis: int, count: Any) -> Tensor:
    if isinstance(count, int) and count == 1:
        return x.amax(axis, keepdim=True)
    return _windows(x, axis, count)[0].amax(axis + 1)


def _per_axis(setting: Any, rank: int) -> list[Any]:
    given = list(setting) if isinstance(setting, Sequence) else [setting]
    return given * rank if len(given) == 1 else given


def _adaptive(
    pool: Callable[..., Tensor], rank: int, input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    counts = _per_axis(output_size, rank)
    if return_indices or len(counts) != rank or input.ndim - rank not in (1, 2) or not input.is_floating_point():
        return NotImplemented
    if not is_dynamic(input.shape[-rank:], counts):
        return NotImplemented
    if pool is _average and all(isinstance(count, int) and count == 1 for count in counts):
        return input.mean(list(range(-rank, 0)), keepdim=True)
    pooled = input.to(torch.promote_types(input.dtype, torch.float32))
    for axis, count in enumerate(counts, input.ndim - rank):
        pooled = pooled if count is None else pool(pooled, axis, count)
    return pooled.to(input.dtype)


def _global(
    pool: Callable[..., Tensor],
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    *others: Any,
    **options: Any,
) -> Any:
    """As in `avg_pool2d(x, x.shape[2:])`, where a window takes a whole axis or one element."""
    windows = _per_axis(kernel_size, rank)
    defaults = {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False}
    is_plain = not others and all(name in defaults and given == defaults[name] for name, given in options.items())
    if not (is_dynamic(windows) and is_plain and len(windows) == rank):
        return NotImplemented
    axes = range(input.ndim - rank, input.ndim)
    are_whole = [statically_known_true(window == input.shape[axis]) for axis, window in zip(axes, windows, strict=True)]
    if not all(
        is_whole or (not stride and statically_known_true(x == 1))
        for is_whole, x in zip(are_whole, windows, strict=True)
    ):
        return NotImplemented
    for axis in itertools.compress(axes, are_whole):
        input = pool(input, axis, 1)
    return input


def _interpolate(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **options: Any
) -> Any:
    rank = input.ndim - 2
    if mode != "area" or (size is None) == (scale_factor is None) or options.get("align_corners") is not None:
        return NotImplemented
    if size is None:
        pairs = zip(input.shape[2:], _per_axis(scale_factor, rank), strict=False)
        size = [math.floor(length * factor) for length, factor in pairs]
    return _adaptive(_average, rank, input, size)


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """PyTorch's fixes the length, where that for two axes does not."""
    if is_dynamic(kernel_size) and (padding, dilation, return_indices) == (0, 1, False):
        return _global(_maximum, 1, input, kernel_size, stride)
    if return_indices or not is_dynamic(input.shape):
        return NotImplemented
    window, step, margin, spacing = (
        _per_axis(x, 1)[0] for x in (kernel_size, stride or kernel_size, padding, dilation)
    )
    return F.max_pool2d(input.unsqueeze(-2), (1, window), (1, step), (0, margin), (1, spacing), ceil_mode).squeeze(-2)


RULES: dict[Any, Callable[..., Any]] = {F.interpolate: _interpolate}
for _rank in (1, 2, 3):
    for _name, _pool in (("avg", _average), ("max", _maximum)):
        RULES[getattr(F, f"adaptive_{_name}_pool{_rank}d")] = functools.partial(_adaptive, _pool, _rank)
        RULES[getattr(F, f"{_name}_pool{_rank}d")] = functools.partial(_global, _pool, _rank)
RULES[F.max_pool1d] = _max_pool1d
