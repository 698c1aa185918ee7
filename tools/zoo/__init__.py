"""Whole models as their libraries build them, each with two inputs that differ in size and in value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

Model = tuple[torch.nn.Module, list[tuple[torch.Tensor, ...]]]


class Call(torch.nn.Module):
    """Registers the weights of `layer`, and calls `how(layer, *inputs)`."""

    def __init__(self, layer: Any, how: Callable[..., Any]) -> None:
        super().__init__()
        self.layer, self.how = layer, how

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.how(self.layer, *inputs)


def built(model: str, config: str, **settings: Any) -> Any:
    """A model of transformers, with random weights."""
    import transformers

    return getattr(transformers, model)(getattr(transformers, f"{config}Config")(**settings))
