"""What lets the file follow Python's questions to a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onnx_ops.exporter import torch_private
from onnx_ops.exporter.torch_private import is_fake


def _is_true(x: torch.Tensor) -> bool:
    """By way of a tensor of bools, so that the file decides as the tensor would, whatever its type."""
    return bool((x if x.dtype == torch.bool else x != 0).item())


def _allclose(input: torch.Tensor, other: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not (is_fake(input) or is_fake(other)):
        return NotImplemented
    return _is_true(torch.isclose(input, other, *args, **kwargs).all())


def _equal(input: torch.Tensor, other: torch.Tensor) -> Any:
    """Sizes that may differ are compared as data, so that they make no branch of their own."""
    if not (is_fake(input) or is_fake(other)):
        return NotImplemented
    if input.ndim != other.ndim:
        return False
    unsure = [(a, b) for a, b in zip(input.shape, other.shape, strict=True) if not statically_known_true(a == b)]
    if not unsure:
        return _is_true((input == other).all())
    gaps = torch.stack([torch.full((), a - b, dtype=torch.int64, device=input.device) for a, b in unsure])
    common = torch.arange(torch.sym_min(input.numel(), other.numel()), device=input.device)
    return _is_true((gaps == 0).all() & (input.take(common) == other.take(common)).all())


RULES: dict[Any, Callable[..., Any]] = {
    torch.Tensor.__bool__: _is_true,
    **dict.fromkeys((torch.allclose, torch.Tensor.allclose), _allclose),
    **dict.fromkeys((torch.equal, torch.Tensor.equal), _equal),
    torch_private.set_grad_enabled: torch_private.set_grad_enabled_unseen,
}
