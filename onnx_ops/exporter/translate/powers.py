"""Powers of Python's numbers, as ONNX nodes.

Pow computes in floats, even for integers, and on CUDA its last bits may be off. `3 ** 4` would then be 80,
and `int(64 * 0.5 ** 3)` could be 7.
"""

from __future__ import annotations

import functools
import math
import operator
from fractions import Fraction

from onnxscript import ir

from onnx_ops.graph import emit
from onnx_ops.graph.expression import INT64, Tensor, binary, cast, constant

_EXPONENT_BITS = 6  # from the 64th power on, only those of -1, 0 and 1 fit an int64
_FEW_FACTORS = 8
_SHORT_BITS = 32  # of float64's 53
_RELATIVE_ERROR = 2.0**-48  # that of CUDA's `pow`, and that which a rounded exponent causes
_LARGEST_DENOMINATOR = 100


def power(base: Tensor, exponent: Tensor) -> Tensor:
    """Of two int64 or two float64 scalars. An integer result must fit."""
    fixed = _value_of(exponent)
    if base.dtype != INT64 or (fixed is not None and fixed < 0):
        return _of_floats(cast(base, ir.DataType.DOUBLE), cast(exponent, ir.DataType.DOUBLE))
    if fixed is not None and 1 <= fixed <= _FEW_FACTORS:
        return functools.reduce(operator.mul, [base] * int(fixed))
    return _by_squaring(base, exponent)


def _by_squaring(base: Tensor, exponent: Tensor) -> Tensor:
    largest_of_same_parity = binary("Mod", exponent, 2) + (2**_EXPONENT_BITS - 2)
    remaining = emit.extreme(exponent, largest_of_same_parity, smallest=True)
    result = constant(1)
    for _ in range(_EXPONENT_BITS):
        result = emit.where(binary("Mod", remaining, 2).equals(1), result * base, result)
        base, remaining = base * base, remaining / 2
    return result


def _of_floats(base: Tensor, exponent: Tensor) -> Tensor:
    """Pow, with Python's last bits where the true power is a short number, one with few significant bits."""
    fraction_error = _error_as_a_fraction(_value_of(exponent))
    base, exponent = (emit.reshape(x, (1,)) for x in (base, exponent))  # or `binary` would add the axis at each step
    result = binary("Pow", base, exponent)
    exact = _shortened(result)
    is_close = emit.unary("Abs", result - exact) < emit.unary("Abs", result) * _RELATIVE_ERROR
    is_exact = is_close & _shortened(base).equals(base)
    if fraction_error:  # `1 / 3` is under a third, so `64 ** (1 / 3)` is under 4
        exact = exact + exact * (emit.unary("Log", base) * fraction_error)
    else:
        is_exact = is_exact & _shortened(exponent).equals(exponent)
    return emit.gather(emit.where(is_exact, exact, result), 0, constant(0))


def _value_of(x: Tensor) -> float | None:
    return x.attributes["value"].item() if x.op == "Constant" else None


def _error_as_a_fraction(number: float | None) -> float:
    """By how much a float such as `1 / 3` exceeds the simple fraction that it stands for. 0 for any other."""
    if number is None or not math.isfinite(number):
        return 0.0
    meant = Fraction(number).limit_denominator(_LARGEST_DENOMINATOR)
    return float(Fraction(number) - meant) if float(meant) == number else 0.0


def _shortened(x: Tensor) -> Tensor:
    """Rounded to its leading bits, by Veltkamp's splitting. NaN if it is infinite or huge."""
    scaled = x * (2.0 ** (53 - _SHORT_BITS) + 1)
    return scaled - (scaled - x)
