"""Elementwise ops whose formulas in torchlib cancel, overflow, or mistake a sign or a NaN."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from onnx_ops.exporter.torchlib_fixes.integers import is_onnx_runtime
from onnx_ops.exporter.torchlib_fixes.registry import BY_PYTORCH, fixes, in_full_precision, promoted

aten = torch.ops.aten


@fixes(aten.log1p.default)
@in_full_precision
def _log1p(x: Tensor) -> Tensor:
    """The quotient undoes the rounding of `1 + x`."""
    rounded = 1 + x
    return torch.where((rounded == 1) | (x == math.inf), x, rounded.log() * (x / (rounded - 1)))


@fixes(aten.log2.default)
def _log2(x: Tensor) -> Any:
    """In float32, the quotient for 8192 is just under 13."""
    if x.dtype == torch.float64 or not is_onnx_runtime():
        return NotImplemented
    return (x.double().log() / math.log(2)).to(torch.result_type(x, 1.0))


@fixes(aten.expm1.default, aten.special_expm1.default)
@in_full_precision
def _expm1(x: Tensor) -> Tensor:
    tangent = (x / 2).tanh()
    return torch.where(x.abs() < 1, 2 * tangent / (1 - tangent), x.exp() - 1)


@fixes(aten.log_sigmoid.default)
@in_full_precision
def _log_sigmoid(x: Tensor) -> Tensor:
    return -torch.log1p((-x.abs()).exp()) - (-x).relu()


@fixes(aten.elu.default)
def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    """torchlib scales the positive inputs too."""
    return NotImplemented if input_scale == 1 else BY_PYTORCH


@fixes(aten.logaddexp.default)
@in_full_precision
def _logaddexp(left: Tensor, right: Tensor) -> Tensor:
    return torch.maximum(left, right) + torch.log1p((-_distance(left, right)).exp())


@fixes(aten.logaddexp2.default)
@in_full_precision
def _logaddexp2(left: Tensor, right: Tensor) -> Tensor:
    return torch.maximum(left, right) + torch.log1p((-_distance(left, right)).exp2()) / math.log(2)


def _distance(left: Tensor, right: Tensor) -> Tensor:
    """0 between equal infinities."""
    return torch.where(left == right, 0, left - right).abs()


@fixes(aten.signbit.default)
def _signbit(x: Tensor) -> Any:
    """Only its reciprocal shows the sign of a zero."""
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else NotImplemented


@fixes(aten.atan2.default)
@in_full_precision
def _atan2(y: Tensor, x: Tensor) -> Tensor:
    rise, run = y.abs(), x.abs()
    slope = torch.where(rise == run, (rise > 0).to(x.dtype), rise / run)  # also of two zeros, or two infinities
    acute = slope.atan()
    angle = torch.where(x.signbit(), math.pi - acute, acute)
    return angle * (1 - 2 * y.signbit().to(x.dtype))


@fixes(aten.angle.default)
@in_full_precision
def _angle(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), x, (x < 0).to(x.dtype) * math.pi)


@fixes(aten.sign.default)
def _sign(x: Tensor) -> Any:
    """That of NaN is 0."""
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.is_floating_point() else NotImplemented


@fixes(aten.heaviside.default)
def _heaviside(x: Tensor, values: Tensor) -> Tensor:
    return torch.where(x == 0, values, (x > 0).to(x.dtype))


@fixes(aten.xlogy.Tensor, aten.xlogy.Scalar_Self, aten.xlogy.Scalar_Other)
@in_full_precision
def _xlogy(x: Tensor, y: Tensor) -> Tensor:
    return torch.where((x == 0) & ~y.isnan(), 0, x * y.log())


@fixes(aten.logit.default)
def _logit(x: Tensor, eps: float | None = None) -> Any:
    x = x if x.is_floating_point() else x.to(torch.get_default_dtype())
    if eps is not None:
        x = torch.where(x < eps, eps, torch.where(x > 1 - eps, 1 - eps, x))
    return (x / (1 - x)).log()


@fixes(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def _remainder(left: Any, right: Any) -> Any:
    """torchlib subtracts a rounded product, which is far off for a large quotient."""
    if not torch.result_type(left, right).is_floating_point:
        return NotImplemented
    left, right = promoted(left, right)
    rest = torch.fmod(left, right)
    return torch.where(_has_the_wrong_sign(rest, right), rest + right, rest)


@fixes(aten.floor_divide.default)
def _floor_divide(left: Tensor, right: Any) -> Any:
    """As in Python, `1 // 0.1` is 9, though the quotient rounds to 10."""
    if not torch.result_type(left, right).is_floating_point:
        return NotImplemented
    return in_full_precision(_floored_quotient)(left, right)


def _floored_quotient(left: Tensor, right: Tensor) -> Tensor:
    rest = torch.fmod(left, right)
    quotient = (left - rest) / right - _has_the_wrong_sign(rest, right).to(left.dtype)
    floor = quotient.floor()
    return torch.where(right == 0, left / right, floor + (quotient - floor > 0.5).to(left.dtype))


def _has_the_wrong_sign(rest: Tensor, divisor: Tensor) -> Tensor:
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@fixes(aten.clamp_min.default)
def _clamp_min(x: Tensor, min: Any) -> Any:
    """A Clip with one bound makes an infinity finite."""
    return torch.clamp(x, min, math.inf) if x.is_floating_point() else NotImplemented


@fixes(aten.clamp_max.default)
def _clamp_max(x: Tensor, max: Any) -> Any:
    return torch.clamp(x, -math.inf, max) if x.is_floating_point() else NotImplemented


@fixes(aten.clamp.default)
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Any:
    """The exporter fails on an int beside a float."""
    if min is None or max is None or isinstance(min, float | torch.SymFloat) == isinstance(max, float | torch.SymFloat):
        return NotImplemented
    return torch.clamp(x, min * 1.0, max * 1.0)
