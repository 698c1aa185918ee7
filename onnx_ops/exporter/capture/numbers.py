"""Keeping Python's numbers symbolic. `int`, `len` and the functions of `math` insist on plain ones.

While a model is captured, its functions call stand-ins for those. Only calls change: `int` as a type is still `int`.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import math
import operator
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from onnx_ops.exporter import bytecode, formulas, torch_private
from onnx_ops.exporter.capture import number_operators, reach
from onnx_ops.exporter.capture.number_operators import by_tensors
from onnx_ops.exporter.torch_private import frames, is_fake, patches, symbols
from onnx_ops.exporter.torch_private.symbols import Symbolic

_BUILTINS = dict(vars(builtins))  # capture replaces some
_PLAIN = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
_POWERS = sorted({float(2**k) for k in range(-1074, 1024)} | {float(10**k) for k in range(-323, 309)})


def _len(thing: Any) -> Any:
    if isinstance(thing, reach.Holder) and hasattr(thing, "symbolic_length"):
        return thing.symbolic_length()
    return thing.shape[0] if is_fake(thing) and thing.ndim else len(thing)


def _int(*args: Any, **kwargs: Any) -> Any:
    number = args[0] if len(args) == 1 else None
    if number is not None and is_fake(number):
        return number.long().item()
    return torch.sym_int(number) if isinstance(number, torch.SymInt | torch.SymFloat) else int(*args, **kwargs)


def _float(number: Any = 0.0) -> Any:
    if is_fake(number):
        return (number if number.is_floating_point() else number.double()).item()
    return torch.sym_float(number) if isinstance(number, torch.SymInt | torch.SymFloat) else float(number)


def _isinstance(thing: Any, kinds: Any) -> bool:
    return isinstance(thing, kinds) or (type(thing) in _PLAIN and isinstance(_PLAIN[type(thing)], kinds))


def _type(*args: Any, **kwargs: Any) -> Any:
    kind = type(*args, **kwargs)
    if len(args) == 1 and issubclass(kind, list | tuple) and issubclass(kind, reach.Holder):
        return list if issubclass(kind, list) else tuple
    return type(_PLAIN[kind]) if len(args) == 1 and kind in _PLAIN else kind


def _divmod(dividend: Any, divisor: Any) -> Any:
    is_symbolic = isinstance(dividend, Symbolic) or isinstance(divisor, Symbolic)
    return (dividend // divisor, dividend % divisor) if is_symbolic else divmod(dividend, divisor)


def _of_math(name: str, symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def stand_in(*numbers: Any) -> Any:
        if any(isinstance(x, Symbolic) or is_fake(x) for x in numbers):
            return symbolic(*map(_float, numbers))
        return getattr(math, name)(*numbers)

    return stand_in


def _with_errors(function: Callable[[torch.Tensor], torch.Tensor], number: Any) -> Any:
    """`math` raises where a number gives NaN, or a finite one gives infinity."""

    def checked(x: torch.Tensor) -> torch.Tensor:
        result = function(x)
        is_defined = result.isfinite() | x.isnan() | (result.isinf() & x.isinf())
        torch_private.require(is_defined, "a function of `math` must get a number within its domain and range")
        return result

    return by_tensors(checked, number)


def _square_root(number: Any) -> Any:
    is_negative = number_operators.formula_of(number) < 0
    number_operators.require(formulas.negated(is_negative), "math.sqrt must not get a negative number")
    return torch_private.square_root(number)


def _log(number: Any, *base: Any) -> Any:
    natural = _logarithm("log", number) if isinstance(number, Symbolic) else math.log(number)
    return natural / _log(*base) if base else natural


def _logarithm(name: str, number: Any) -> Any:
    """At powers of 2 and 10, where the last bit decides what `int` and `ceil` give, Python's answers are looked up."""

    def compute(x: torch.Tensor) -> torch.Tensor:
        answers = torch.tensor([getattr(math, name)(power) for power in _POWERS], dtype=torch.float64)
        matches = torch.tensor(_POWERS, dtype=torch.float64) == x
        return torch.where(matches.any(), (answers * matches).sum(), getattr(torch, name)(x))

    result = _with_errors(compute, number)
    is_of_an_integer = isinstance(symbols.term_of(number), symbols.functions.ToFloat)
    return abs(result) if is_of_an_integer else result  # capture then knows that `2 ** int(result)` is an integer


_SYMBOLIC_MATH: dict[str, Callable[..., Any]] = {
    "sqrt": _square_root,
    "pow": operator.pow,
    "fabs": abs,
    "log": _log,
    **{name: functools.partial(_logarithm, name) for name in ("log2", "log10")},
    **{name: functools.partial(_with_errors, getattr(torch, name)) for name in ("exp", "sin", "cos")},
    **{name: functools.partial(by_tensors, getattr(torch, name)) for name in ("tanh", "isnan", "isinf", "isfinite")},
}
_MATH = {name: _of_math(name, symbolic) for name, symbolic in _SYMBOLIC_MATH.items()}
_STAND_INS: list[tuple[Any, Any]] = [
    *((len, _len), (int, _int), (float, _float), (isinstance, _isinstance), (type, _type), (divmod, _divmod)),
    *((getattr(math, name), stand_in) for name, stand_in in _MATH.items()),
    (math, types.SimpleNamespace(**vars(math) | _MATH)),
]


def stand_in_for(function: Any) -> Any:
    """For one that the model passes on and does not call itself, as in `map(int, ...)`."""
    return next((stand_in for original, stand_in in _STAND_INS if original is function), function)


def code_with_stand_ins(
    functions: Mapping[types.FunctionType, types.CodeType], others: Iterable[tuple[Any, Any]]
) -> dict[types.FunctionType, types.CodeType]:
    """For each function whose code is new, or calls what has a stand-in, under whatever name."""
    stand_ins = [*_STAND_INS, *others]
    names = {id(original): f"_onnx_ops_{type(original).__name__}_{original.__name__}" for original, _ in stand_ins}
    # They stay among the builtins for good, as a closure made during capture may outlive it.
    vars(builtins).update({names[id(original)]: stand_in for original, stand_in in stand_ins})
    found = {}
    for function, code in functions.items():
        meanings = {
            name: function.__globals__.get(name, _BUILTINS.get(name)) for name in reach.names_in(function.__code__)
        }
        renames = {name: names[id(meaning)] for name, meaning in meanings.items() if id(meaning) in names}
        modules = {name: renames.pop(name) for name in list(renames) if isinstance(meanings[name], types.ModuleType)}
        if renames or modules or code is not function.__code__:
            found[function] = bytecode.with_other_globals(code, renames, modules)
    return found


def _compare(name: str, left: Any, right: Any) -> Any:
    """SymPy knows no NaN, so floats from data are compared as tensors."""
    numbers = [x for x in (left, right) if isinstance(x, Symbolic | int | float)]
    asker = frames.asker()
    if (
        len(numbers) == 2
        and any(map(number_operators.may_be_nan, numbers))
        and asker
        and frames.is_the_models(asker)
        and not frames.is_within("__pow__", "__rpow__")
    ):
        return by_tensors(getattr(operator, name), left, right)
    return None


def _bit_length(_: Any, number: Any) -> Any:
    powers = torch.tensor([2**bit for bit in range(63)])
    return torch_private.as_a_size((torch.full((), number, dtype=torch.int64).abs() >= powers).sum())


@contextlib.contextmanager
def kept_symbolic(code: dict[types.FunctionType, types.CodeType]) -> Iterator[None]:
    with (
        patches.with_code(code),
        patches.comparing_floats(_compare),
        patches.replaced(torch.SymInt, "bit_length", _bit_length),
    ):
        yield
