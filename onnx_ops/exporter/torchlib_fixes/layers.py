"""Attention, resizing, normalization and losses."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onnx_ops.exporter.torchlib_fixes.registry import BY_PYTORCH, fixes

aten = torch.ops.aten

_ATTENTION_RANK = 4  # the only one that torchlib takes


@fixes(aten.scaled_dot_product_attention.default)
def _attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *args: Any, **options: Any
) -> Any:
    """A query whose keys are all masked gives zeros. torchlib takes the root of the scale, which may be negative."""
    if (options.get("scale") or 0) < 0:
        query, options["scale"] = -query, -options["scale"]
    added = max(_ATTENTION_RANK - max(x.ndim for x in (query, key, value)), 0)
    operands = (x[(None,) * (_ATTENTION_RANK - x.ndim)] if x.ndim < _ATTENTION_RANK else x for x in (query, key, value))
    result = aten.scaled_dot_product_attention(*operands, mask, *args, **options)
    result = result.squeeze(list(range(added))) if added else result
    if mask is None:
        return result
    has_keys = (mask if mask.dtype == torch.bool else mask != -math.inf).any(-1, keepdim=True)
    return torch.where(has_keys, result, 0)


@fixes(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec)
def _nearest_by_size_or_factor(x: Tensor, sizes: Sequence[Any] | None, factors: Sequence[float] | None) -> Any:
    if sizes is not None:
        return _nearest(x, sizes)
    assert factors is not None
    lengths = zip(x.shape[2:], factors, strict=True)
    return _nearest(x, [n * int(f) if f == int(f) else torch.sym_int(n * f) for n, f in lengths], *factors)


@fixes(aten.upsample_nearest1d.default, aten.upsample_nearest2d.default, aten.upsample_nearest3d.default)
def _nearest(x: Tensor, sizes: Sequence[Any], *given: float | None) -> Any:
    """Resize divides by the factor, and PyTorch multiplies by its reciprocal. Only a power of two rounds alike."""
    factors = [*given, *[None] * len(sizes)][: len(sizes)]
    axes = list(zip(range(2, x.ndim), sizes, factors, strict=True))
    if all(_is_by_a_power_of_two(x.shape[axis], size, factor) for axis, size, factor in axes):
        return NotImplemented
    for axis, size, factor in reversed(axes):
        length = x.shape[axis]
        step = 1 / factor if factor else length / torch.sym_max(size, 1)
        places = (torch.arange(size, device=x.device).float() * step).long().clamp(max=length - 1)
        x = aten._unsafe_index(x, [None] * axis + [places])
    return x


def _is_by_a_power_of_two(length: Any, size: Any, factor: float | None) -> bool:
    if factor:
        return math.frexp(factor)[0] == 0.5
    return any(
        statically_known_true(size == length * 2**bits) or statically_known_true(length == size * 2**bits)
        for bits in range(6)
    )


@fixes(aten._native_batch_norm_legit_functional.default, aten.native_batch_norm.default)
def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *_: Any) -> Any:
    """torchlib uses the running statistics in training mode too."""
    return BY_PYTORCH if training or x.dtype == torch.float64 else NotImplemented


@fixes(aten.cross_entropy_loss.default, aten.nll_loss.default, aten.nll_loss_forward.default)
def _loss(*args: Any, **kwargs: Any) -> Any:
    """torchlib ignores `label_smoothing`, and wraps a negative class. PyTorch's `gather` gets our check."""
    return BY_PYTORCH


@fixes(aten.one_hot.default)
def _one_hot(classes: Tensor, num_classes: Any = -1) -> Any:
    """In torch 2.11, PyTorch's own decomposition gives a row of zeros for a class that is out of range."""
    is_counted = isinstance(num_classes, int) and num_classes == -1
    fits = classes >= 0 if is_counted else (classes >= 0) & (classes < num_classes)
    aten._assert_async(fits.all(), "one_hot: a class is negative or out of range")
    return BY_PYTORCH if is_counted else (classes[..., None] == torch.arange(num_classes, device=classes.device)).long()


@fixes(aten._linalg_det.default)
def _determinant(x: Tensor) -> Any:
    """torchlib gives one result of three. The others serve only its gradient."""
    return determinant(x), torch.full_like(x, math.nan), x.new_zeros(x.shape[:-1], dtype=torch.int32)


@torch.library.custom_op("onnx_ops::determinant", mutates_args=())
def determinant(x: Tensor) -> Tensor:
    return torch.linalg.det(x)


determinant.register_fake(lambda x: x.new_empty(x.shape[:-2]))
