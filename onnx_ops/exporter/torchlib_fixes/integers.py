"""Integer arithmetic that torchlib or ONNX Runtime would pass through a float."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from onnx_ops import targets
from onnx_ops.exporter.torchlib_fixes.registry import fixes, promoted

aten = torch.ops.aten

_EXPONENT_BITS = 63


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def is_onnx_runtime() -> bool:
    """Whether the faults of its CPU and CUDA providers count. Other engines may lack what avoids them."""
    return "cuda" in targets.current().providers


@fixes(aten.fmod.Tensor, aten.fmod.Scalar)
def _fmod(left: Tensor, right: Any) -> Any:
    if not is_integer(torch.result_type(left, right)):
        return NotImplemented
    left, right = promoted(left, right)
    rest = left % right
    return torch.where((rest != 0) & ((left < 0) != (right < 0)), rest - right, rest)


@fixes(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divided(left: Tensor, right: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return torch.floor_divide(*promoted(left, right))
    if rounding_mode is None or not is_integer(torch.result_type(left, right)):
        return NotImplemented
    left, right = promoted(left, right)
    return torch.floor_divide(left - torch.fmod(left, right), right)


@fixes(aten.pow.Tensor_Scalar)
def _to_a_fixed_power(base: Tensor, exponent: Any) -> Any:
    if not (is_integer(base.dtype) and type(exponent) is int and exponent > 0):
        return NotImplemented
    result = base = base.to(torch.result_type(base, exponent))
    for bit in bin(exponent)[3:]:
        result = result * result * base if bit == "1" else result * result
    return result.clone()


@fixes(aten.pow.Tensor_Tensor, aten.pow.Scalar)
def _to_any_power(base: Any, exponent: Tensor) -> Any:
    """By repeated squaring, which also overflows as PyTorch does."""
    dtype = torch.result_type(base, exponent)
    if not is_integer(dtype) or dtype == torch.bool:
        return NotImplemented
    if isinstance(base, int) and base == 2:
        powers = torch.ones_like(exponent, dtype=torch.int64).bitwise_left_shift(exponent.long().clamp(0, 63))
        return torch.where((exponent >= 0) & (exponent < 64), powers, 0).to(dtype)
    base, exponent = (x.long() for x in promoted(base, exponent))
    vanishes, remaining, result = (exponent < 0) & (base.abs() != 1), exponent.abs(), torch.ones_like(base)
    for _ in range(_EXPONENT_BITS):
        bit = remaining % 2
        result, base, remaining = result * (1 + bit * (base - 1)), base * base, remaining // 2
    return torch.where(vanishes, 0, result).to(dtype)


def reduced_axes(x: Tensor, dim: Any) -> list[int]:
    """In descending order. No `dim` means all of them."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return sorted({axis % x.ndim for axis in dims if x.ndim}, reverse=True)


@fixes(aten.sum.default, aten.sum.dim_IntList)
def _sum(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    """ReduceSum adds integers in float64 on the CPU, and in float32 on CUDA. CumSum is exact on both."""
    dtype = dtype or (torch.int64 if is_integer(x.dtype) else x.dtype)
    if not (is_integer(dtype) and dtype != torch.bool and x.ndim and is_onnx_runtime()):
        return NotImplemented
    if is_integer(x.dtype) and x.dtype.itemsize <= 2:  # no sum of these reaches 2**53
        return x.double().sum(dim, keepdim).long().to(dtype) if targets.current().minds_gpu else NotImplemented
    total = x.to(dtype).long()
    for axis in reduced_axes(x, dim):
        total = _last_prefix_sum(total, axis)
        total = total.unsqueeze(axis) if keepdim else total
    return total.to(dtype)


def _last_prefix_sum(x: Tensor, axis: int) -> Tensor:
    zeros = x.new_zeros(*x.shape[:axis], 1, *x.shape[axis + 1 :])  # for an empty axis
    return torch.cat([zeros, x], axis).cumsum(axis).select(axis, -1)


@fixes(aten.prod.default, aten.prod.dim_int)
def _product(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    """ReduceProd rounds as ReduceSum does, and ScatterElements does not."""
    dtype = dtype or (torch.int64 if is_integer(x.dtype) else x.dtype)
    if not (is_integer(dtype) and dtype != torch.bool and x.ndim and is_onnx_runtime()):
        return NotImplemented
    total = x.to(dtype).long()
    for axis in reduced_axes(x, dim):
        ones = total.new_ones(*total.shape[:axis], 1, *total.shape[axis + 1 :])
        total = ones.scatter_reduce(axis, torch.zeros_like(total), total, "prod")
        total = total if keepdim else total.squeeze(axis)
    return total.to(dtype)


def _by_a_symbol(shift: Any, x: Tensor, bits: Any) -> Any:
    """torchlib takes only a plain number."""
    return shift(x, x.new_full((), bits)) if not isinstance(bits, int) else NotImplemented


for _shift, _operator in ((aten.bitwise_left_shift, aten.__lshift__), (aten.bitwise_right_shift, aten.__rshift__)):
    fixes(_shift.Tensor_Scalar, _operator.Scalar)(functools.partial(_by_a_symbol, _shift.Tensor))
