"""Ops whose own rules for shapes ask more than capture can answer, or that the exporter leaves untranslated."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from onnx_ops.exporter import point_ops, torch_private
from onnx_ops.exporter.capture import custom_ops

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


def _take_along_dim(input: torch.Tensor, indices: torch.Tensor, dim: int | None = None, **options: Any) -> Any:
    if dim is None or not input.ndim == indices.ndim > 0 or any(x is not None for x in options.values()):
        return NotImplemented
    if input.is_complex():  # have the tracer settle which sizes broadcast, or it takes them all for equal
        custom_ops.shape_along(input, indices, dim)
        return NotImplemented
    if torch_private.is_tracing_gradients():  # which do not pass through our op
        shape, axis = custom_ops.shape_along(input, indices, dim), dim % input.ndim
        return input.expand(*shape[:axis], -1, *shape[axis + 1 :]).gather(axis, indices.expand(shape))
    return custom_ops.take_along_dim(input, indices, dim)


def _unique_consecutive(input: Any, return_inverse: bool = False, return_counts: bool = False, dim: Any = None) -> Any:
    """Capture gives the result an axis too many for a `dim` of -1."""
    if dim != -1 or not input.ndim:
        return NotImplemented
    return torch.unique_consecutive(input, return_inverse, return_counts, input.ndim - 1)


def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: Any = 1, alpha: Any = 1, **options: Any) -> Any:
    """Gemm holds its factors as float32."""
    if input.dtype != torch.float64 or options or (alpha == 1 and beta in (0, 1)):
        return NotImplemented
    product = mat1 @ mat2 * alpha
    return product if beta == 0 else input * beta + product


def _arange(*limits: Any, dtype: Any = None, **options: Any) -> Any:
    """torchlib counts in float32, whatever the type."""
    are_numbers = all(isinstance(x, int | float) for x in limits) and set(options) <= {"device"}
    if dtype != torch.float64 or not are_numbers or len(limits) not in (2, 3):
        return NotImplemented
    start, end, step = (*limits, 1)[:3]
    return torch.arange(math.ceil((end - start) / step), **options).double() * step + start


def _where(condition: Any, *args: Any, **kwargs: Any) -> Any:
    """Eager PyTorch takes a mask of bytes, and capture does not."""
    is_bytes = isinstance(condition, torch.Tensor) and condition.dtype == torch.uint8
    return torch.where(condition != 0, *args, **kwargs) if is_bytes else NotImplemented


def _pad(input: torch.Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Any:
    """Its value must be a plain number."""
    if mode != "constant" or value is None or isinstance(value, int | float):
        return NotImplemented
    is_inside = F.pad(input.new_ones(input.shape[input.ndim - len(pad) // 2 :], dtype=torch.int32), pad) > 0
    filler = value.detach().reshape(()).to(input) if isinstance(value, torch.Tensor) else input.new_full((), value)
    return torch.where(is_inside, F.pad(input, pad), filler)


def _row_bounds(input: torch.Tensor, size: Any, *, out_int32: bool = False) -> torch.Tensor:
    """For PyTorch Geometric's `index2ptr`. The op takes only a plain size."""
    return point_ops.bounds_of("index2ptr", input, size).to(torch.int32 if out_int32 else torch.int64)


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch_private.pad_sequence, aten.pad_sequence, aten.pad_sequence.default), _pad_sequence),
    **dict.fromkeys((torch_private.grouped_mm, aten._grouped_mm, aten._grouped_mm.default), _grouped_mm),
    **dict.fromkeys((torch.take_along_dim, torch.Tensor.take_along_dim), _take_along_dim),
    **dict.fromkeys((torch.unique_consecutive, torch.Tensor.unique_consecutive), _unique_consecutive),
    **dict.fromkeys((torch.addmm, torch.Tensor.addmm, aten.addmm.default), _addmm),
    torch_private.row_bounds: _row_bounds,
    F.pad: _pad,
    torch.arange: _arange,
    torch.where: _where,
    torch.Tensor.where: lambda self, condition, other: _where(condition, self, other),
    **torch_private.UNTRANSLATED_GRADIENTS,
}
