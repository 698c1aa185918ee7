"""Ops whose own rules for shapes ask more of capture than it can answer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from onnx_ops.exporter import custom_ops, internals

aten = torch.ops.aten


def _pad_sequence(
    sequences: Sequence[torch.Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Any:
    return custom_ops.pad_sequence(list(sequences), batch_first, float(padding_value), padding_side)


def _grouped_mm(input: Any, mat2: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    is_plain = bias is None and out_dtype in (None, input.dtype)
    return custom_ops.grouped_mm(input, mat2, offs) if is_plain else NotImplemented


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((internals.pad_sequence, aten.pad_sequence, aten.pad_sequence.default), _pad_sequence),
    **dict.fromkeys((internals.grouped_mm, aten._grouped_mm, aten._grouped_mm.default), _grouped_mm),
}
