"""Python's operators on symbolic numbers, where PyTorch's would give another answer or none.

Python's integers have no limit, and it raises where ONNX gives infinity or NaN. The file checks for both.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import sympy
import torch

from onnx_ops.exporter import formulas
from onnx_ops.exporter.assumptions import Kind
from onnx_ops.exporter.capture import emptiness, magnitudes, sources
from onnx_ops.exporter.capture.answers import Answers
from onnx_ops.exporter.torch_private import frames, patches, symbols

Operate = Callable[[Any, Any], Any]
_Integer = int | torch.SymInt
_Number = _Integer | float | torch.SymFloat
_FOLDING = "onnx_ops.exporter.capture.control.statements"  # it runs the steps of the model's `sum` and `reduce`
_ANSWERS: ContextVar[Answers] = ContextVar("answers")
_LOOP_INDICES: ContextVar[Callable[[], set[Any]]] = ContextVar("loop_indices")


def by_tensors(function: Callable[..., torch.Tensor], *numbers: Any, dtype: torch.dtype = torch.float64) -> Any:
    """For what a graph cannot hold as a formula. The result counts as a number from data."""
    return function(*(torch.full((), number, dtype=dtype) for number in numbers)).item()


def may_be_nan(number: Any) -> bool:
    return any(map(symbols.is_a_float_from_data, symbols.term_of(number).free_symbols))


def formula_of(number: Any) -> Any:
    """One that a file can compute, and in which sizes may be 0."""
    if not formulas.can_be_computed(symbols.term_of(number)):
        number = by_tensors(torch.clone, number, dtype=torch.int64 if isinstance(number, _Integer) else torch.float64)
    return emptiness.allowing_zero(symbols.term_of(number))


def _is_certain(condition: Any) -> bool:
    return symbols.answer_within(condition, {}) is True


def require(condition: Any, reason: str, kind: Kind = Kind.REQUIREMENT) -> None:
    if condition.free_symbols and not _is_certain(condition):
        _ANSWERS.get().require(condition, reason, kind)


def _are_integers(*numbers: Any) -> bool:
    return all(isinstance(number, _Integer) for number in numbers)


def _require_int64(operation: str, left: Any, right: Any) -> None:
    if not _are_integers(left, right):
        return
    indices = _LOOP_INDICES.get()()
    if magnitudes.may_overflow(operation, symbols.term_of(left), symbols.term_of(right), indices):
        in_floats = {"Add": symbols.FloatAdd, "Mul": symbols.FloatMul, "Pow": symbols.functions.FloatPow}[operation]
        result = in_floats(*(symbols.functions.ToFloat(sympy.Abs(formula_of(x))) for x in (left, right)))
        is_exponential = operation == "Pow" and isinstance(right, torch.SymInt) and not sources.data_symbols(result)
        kind = Kind.LIMIT if is_exponential else Kind.REQUIREMENT  # a warning only where ordinary sizes get there
        reason = f"a Python integer must not exceed 2**{magnitudes.LIMIT.bit_length() - 1}"
        require(sympy.Le(result, float(magnitudes.LIMIT)), reason, kind)


def _growing(operation: str, operate: Operate, left: Any, right: Any) -> Any:
    _require_int64(operation, left, right)
    return operate(left, right)


def _power(operate: Operate, base: Any, exponent: Any) -> Any:
    require(sympy.Ne(formula_of(base), 0) | (formula_of(exponent) >= 0), "0 has no negative power")
    if _are_integers(base, exponent) and exponent >= 0:
        _require_int64("Pow", base, exponent)
        return operate(base, abs(exponent))  # or PyTorch would ask for the sign again each time it runs the graph
    if not _are_integers(exponent):
        return operate(base, exponent)
    magnitude = torch.sym_float(abs(base)) ** torch.sym_float(exponent)  # PyTorch asserts that no base is negative
    if _is_certain(formula_of(base) >= 0):
        return magnitude
    return by_tensors(_signed_power, magnitude, base, exponent % 2)


def _signed_power(magnitude: torch.Tensor, base: torch.Tensor, parity: torch.Tensor) -> torch.Tensor:
    return torch.where((base < 0) & (parity == 1), -magnitude, magnitude)


def _dividing(operate: Operate, dividend: Any, divisor: Any) -> Any:
    require(sympy.Ne(formula_of(divisor), 0), "a Python number must not be divided by zero")
    return operate(dividend, divisor)


def _remainder(operate: Operate, dividend: Any, divisor: Any) -> Any:
    """PyTorch takes any remainder for an integer, and so would settle `x % 2 > 1.5` as False."""
    if not _are_integers(dividend, divisor):
        operate = functools.partial(by_tensors, torch.remainder)
    return _dividing(operate, dividend, divisor)


def _floor_division(operate: Operate, dividend: Any, divisor: Any) -> Any:
    """PyTorch floors the rounded quotient to an integer. That makes `1 // 0.1` 10 and not 9, and loses a NaN."""
    has_exact_multiples = isinstance(divisor, _Integer) or (isinstance(divisor, float) and divisor % 2**-10 == 0)
    if not has_exact_multiples or may_be_nan(dividend):
        operate = functools.partial(by_tensors, torch.floor_divide)
    return _dividing(operate, dividend, divisor)


def _shift(by_a_power: Operate, _: Operate, number: Any, bits: Any) -> Any:
    if not _are_integers(number, bits):
        return NotImplemented
    if isinstance(bits, int):
        return by_a_power(number, 1 << bits)
    require(formula_of(bits) >= 0, "a shift count must not be negative")
    return by_a_power(number, 2 ** abs(bits))


def _bitwise(name: str, _: Operate, left: Any, right: Any) -> Any:
    """SymPy's terms for these have no translation."""
    if not _are_integers(left, right):
        return NotImplemented
    number, mask = (right, left) if isinstance(left, int) else (left, right)
    if name == "and" and isinstance(mask, int) and mask > 0 and not mask & (mask + 1):
        return number % (mask + 1)
    return by_tensors(getattr(torch, f"bitwise_{name}"), left, right, dtype=torch.int64)


def _round(original: Any, number: Any, digits: Any = None) -> Any:
    """PyTorch returns an integer as it is, even for negative digits."""
    if isinstance(digits, int) and digits < 0:
        return round(number / 10**-digits) * 10**-digits
    return original(number, digits)


# By the name of the operator. A rule takes PyTorch's own operator, and the operands.
_OF_NUMBERS: dict[str, Callable[..., Any]] = {
    "truediv": _dividing,
    "mod": _remainder,
    "floordiv": _floor_division,
    "pow": _power,
}
_OF_INTEGERS: dict[str, Callable[..., Any]] = {
    **_OF_NUMBERS,
    **dict.fromkeys(("add", "sub"), functools.partial(_growing, "Add")),
    "mul": functools.partial(_growing, "Mul"),
    "lshift": functools.partial(_shift, operator.mul),
    "rshift": functools.partial(_shift, operator.floordiv),
    **{name: functools.partial(_bitwise, name) for name in ("and", "or", "xor")},
}


def _is_the_models(other: Any) -> bool:
    """Whether the model applies the operator in hand, to another number."""
    caller = frames.caller() if isinstance(other, _Number) else None
    return caller is not None and (frames.is_the_models(caller) or frames.module_of(caller) == _FOLDING)


def _patches(kind: type, name: str, rule: Callable[..., Any]) -> list[patches.Patch]:
    def forward(original: Any, number: Any, other: Any) -> Any:
        return rule(original, number, other) if _is_the_models(other) else original(number, other)

    def reflected(original: Any, number: Any, other: Any) -> Any:
        if _is_the_models(other):
            return rule(lambda left, right: original(right, left), other, number)
        return original(number, other)

    return [patches.replaced(kind, f"__{name}__", forward), patches.replaced(kind, f"__r{name}__", reflected)]


@contextlib.contextmanager
def as_in_python(answers: Answers, loop_indices: Callable[[], set[Any]]) -> Iterator[None]:
    """The checks go to `answers`."""
    with contextlib.ExitStack() as stack:
        stack.callback(_ANSWERS.reset, _ANSWERS.set(answers))
        stack.callback(_LOOP_INDICES.reset, _LOOP_INDICES.set(loop_indices))
        for kind, rules in ((torch.SymInt, _OF_INTEGERS), (torch.SymFloat, _OF_NUMBERS)):
            for name, rule in rules.items():
                for patch in _patches(kind, name, rule):
                    stack.enter_context(patch)
        stack.enter_context(patches.replaced(torch.SymInt, "__round__", _round))
        yield
