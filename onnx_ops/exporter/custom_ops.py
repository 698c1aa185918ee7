"""Ops that `export` puts in a captured graph where aten's own would make capture assume too much."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from onnx_ops import targets
from onnx_ops.exporter import origin, table
from onnx_ops.registry import OPS


@torch.library.custom_op("onnx_ops::broadcast_like", mutates_args=())
def broadcast_like(like: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """`aten.copy`, but capture does not ask which sizes of `value` are 1."""
    return torch.empty_like(like).copy_(value)


broadcast_like.register_fake(lambda like, value: like.new_empty(like.shape))


def entries(target: targets.Target) -> dict[Any, Callable[..., Any]]:
    return {torch.ops.onnx_ops.broadcast_like.default: table.entry(OPS["copy.default"], target, origin.Declared)}
