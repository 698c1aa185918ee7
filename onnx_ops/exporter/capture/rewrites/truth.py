"""What lets the file follow Python's questions to a tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from onnx_ops.exporter import torch_private


def _is_true(x: torch.Tensor) -> bool:
    """By way of a tensor of bools, so that the file decides as the tensor would, whatever its type."""
    return bool((x if x.dtype == torch.bool else x != 0).item())


RULES: dict[Any, Callable[..., Any]] = {
    torch.Tensor.__bool__: _is_true,
    torch_private.set_grad_enabled: torch_private.set_grad_enabled_unseen,
}
