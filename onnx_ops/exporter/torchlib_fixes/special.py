"""The error function's complement, which `1 - erf(x)` loses, and the error function in float64, which the CPU lacks.

Each is a polynomial that interpolates a smooth function at the Chebyshev points.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnx_ops.exporter.torchlib_fixes.registry import fixes, in_full_precision

aten = torch.ops.aten

_DEGREES = {torch.float32: 11, torch.float64: 26}
_DEGREE_NEAR_ZERO = 11


@functools.cache
def _coefficients(function: Callable[[float], float], degree: int) -> list[float]:
    """For arguments from -1 to 1, with the highest power first."""
    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(function), degree)
    return np.polynomial.chebyshev.cheb2poly(series).tolist()[::-1]


def _interpolated(function: Callable[[float], float], degree: int, x: Tensor) -> Tensor:
    highest, second, *others = _coefficients(function, degree)
    return functools.reduce(lambda total, coefficient: total * x + coefficient, others, highest * x + second)


def _tail(place: float) -> float:
    """`exp(x * x) * erfc(x) / t`, where `t = 2 / (2 + x)` runs from 0 to 1 as the place does from -1 to 1."""
    t = (place + 1) / 2
    x = 2 / t - 2
    if x < 2:
        return math.exp(x * x) * math.erfc(x) / t
    continued_fraction = functools.reduce(lambda rest, step: x + step / 2 / rest, range(200, 0, -1), x)
    return 1 / (math.sqrt(math.pi) * continued_fraction * t)


def _slope(place: float) -> float:
    """`erf(x) / x`, where `x * x` runs from 0 to 1."""
    x = math.sqrt((place + 1) / 2)
    return math.erf(x) / x


def _scaled_complement(x: Tensor) -> Tensor:
    """`erfcx` of the magnitude."""
    t = 2 / (2 + x.abs())
    return t * _interpolated(_tail, _DEGREES[x.dtype], 2 * t - 1)


@fixes(aten.special_erfcx.default)
@in_full_precision
def _erfcx(x: Tensor) -> Tensor:
    scaled = _scaled_complement(x)
    return torch.where(x < 0, 2 * (x * x).exp() - scaled, scaled)


@fixes(aten.erfc.default, aten.special_erfc.default)
@in_full_precision
def _erfc(x: Tensor) -> Tensor:
    tail = (-x * x).exp() * _scaled_complement(x)
    return torch.where(x < 0, 2 - tail, tail)


@fixes(aten.erf.default, aten.special_erf.default)
def _erf(x: Tensor) -> Any:
    if x.dtype != torch.float64:
        return NotImplemented
    return torch.where(x.abs() < 1, x * _interpolated(_slope, _DEGREE_NEAR_ZERO, 2 * x * x - 1), 1 - x.erfc())
