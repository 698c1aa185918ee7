"""Ops in float64 whose ONNX operators hold their numbers as float32, or have no kernel for it on the CPU."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_ops.exporter.torchlib_fixes.registry import BY_PYTORCH, Fix, fixes

aten = torch.ops.aten


def _in_float64(*overloads: Any) -> Callable[[Fix], Fix]:
    def register(fix: Fix) -> Fix:
        @functools.wraps(fix)
        def if_float64(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            return fix(x, *args, **kwargs) if x.dtype == torch.float64 else NotImplemented

        return fixes(*overloads)(if_float64)

    return register


@_in_float64(
    aten.leaky_relu.default,
    aten.elu.default,
    aten.celu.default,
    aten.hardsigmoid.default,
    aten.hardswish.default,
    aten.native_layer_norm.default,
    aten.native_group_norm.default,
    aten._native_batch_norm_legit_no_training.default,
    aten.mish.default,
    aten.isinf.default,
    aten.sinc.default,
)
def _as_pytorch_decomposes_it(*args: Any, **kwargs: Any) -> Any:
    return BY_PYTORCH


@_in_float64(aten.selu.default)
def _selu(x: Tensor) -> Tensor:
    return aten.elu(x, 1.6732632423543772, 1.0507009873554805)


@_in_float64(aten.layer_norm.default)
def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    return aten.native_layer_norm(x, shape, weight, bias, eps)[0]


@_in_float64(aten.group_norm.default)
def _group_norm(x: Tensor, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Any:
    return aten.native_group_norm(x, weight, bias, *x.shape[:2], math.prod(x.shape[2:]), groups, eps)[0]


@_in_float64(aten.gelu.default)
def _gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    """Spelt so that the runtime does not fuse it into an operator of float32."""
    if approximate == "tanh":
        return x / (1 + (-math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x)).exp())
    return x * (-x * math.sqrt(0.5)).erfc() / 2


@_in_float64(aten.atan.default)
def _atan(x: Tensor) -> Tensor:
    """One step from the angle in float32 triples its digits."""
    x = x.clamp(-1e30, 1e30)
    rough = x.float().atan().double()
    sine, cosine = rough.sin(), rough.cos()
    return rough + (x * cosine - sine) / (cosine + x * sine)


@_in_float64(aten.asin.default)
def _asin(x: Tensor) -> Tensor:
    return torch.atan2(x, ((1 - x) * (1 + x)).sqrt())


@_in_float64(aten.acos.default)
def _acos(x: Tensor) -> Tensor:
    return torch.atan2(((1 - x) * (1 + x)).sqrt(), x)


@_in_float64(aten.tan.default)
def _tan(x: Tensor) -> Tensor:
    return x.sin() / x.cos()


@_in_float64(aten.sinh.default)
def _sinh(x: Tensor) -> Tensor:
    return (x.expm1() - (-x).expm1()) / 2


@_in_float64(aten.cosh.default)
def _cosh(x: Tensor) -> Tensor:
    return (x.exp() + (-x).exp()) / 2


@_in_float64(aten.atanh.default)
def _atanh(x: Tensor) -> Tensor:
    return (x.log1p() - (-x).log1p()) / 2
