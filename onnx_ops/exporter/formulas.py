"""Conditions on sizes and numbers, which are SymPy's terms: computing them for many values, and writing them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import sympy
from sympy.printing.precedence import PRECEDENCE, precedence
from sympy.printing.str import StrPrinter

# By the name of a term's class, the operation that it stands for. Several classes differ only in what SymPy knows.
_SYNONYMS = {
    "FloatAdd": "Add",
    "FloatMul": "Mul",
    "CleanDiv": "FloorDiv",
    "PythonMod": "Mod",
    **dict.fromkeys(("PowByNatural", "FloatPow"), "Pow"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "TrueDiv"),
    "floor": "FloorToInt",
    "ceiling": "CeilToInt",
}


def _to_int(rounding: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: np.asarray(rounding(x)).astype(np.int64)


# translate/arithmetic.py has the same operations as ONNX nodes.
OPERATIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "FloorDiv": np.floor_divide,
    "TrueDiv": np.true_divide,
    "Mod": np.mod,
    "Pow": lambda base, power: np.power(base, power if np.all(power >= 0) else np.asarray(power, float)),
    "Max": np.maximum,
    "Min": np.minimum,
    "Equality": np.equal,
    "Unequality": np.not_equal,
    "StrictLessThan": np.less,
    "StrictGreaterThan": np.greater,
    "LessThan": np.less_equal,
    "GreaterThan": np.greater_equal,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Not": np.logical_not,
    "Abs": np.abs,
    "ToFloat": lambda x: np.asarray(x, float),
    "TruncToInt": _to_int(np.trunc),
    "FloorToInt": _to_int(np.floor),
    "CeilToInt": _to_int(np.ceil),
    "RoundToInt": _to_int(np.rint),
    "sqrt": np.sqrt,
}


def operation_of(term: Any) -> str:
    name = type(term).__name__.removeprefix("OpaqueUnaryFn_")
    return _SYNONYMS.get(name, name)


def can_be_computed(condition: Any) -> bool:
    return all(x.is_Atom or operation_of(x) in OPERATIONS for x in sympy.preorder_traversal(condition))


def folded(
    term: Any, values: Mapping[Any, Any], operations: Mapping[str, Callable[..., Any]], constant: Callable[[Any], Any]
) -> Any:
    """The term's value, given those of its symbols. An operation with many operands takes them two at a time."""

    @functools.cache
    def value_of(part: Any) -> Any:
        if part.is_Symbol:
            return values[part]
        if part.is_Atom:
            return constant(bool(part) if part.is_Boolean else int(part) if part.is_Integer else float(part))
        operate, operands = operations[operation_of(part)], [value_of(operand) for operand in part.args]
        return operate(*operands) if len(operands) == 1 else functools.reduce(operate, operands)

    return value_of(term)


def computed(term: Any, values: Mapping[Any, Any]) -> Any:
    """For numbers, or for arrays of them."""
    with np.errstate(all="ignore"):
        return folded(term, values, OPERATIONS, np.asarray)


def substituted(term: Any, values: Mapping[Any, Any]) -> Any:
    """NaN where it divides by 0."""
    try:
        return term.xreplace({symbol: sympy.sympify(value) for symbol, value in values.items()})
    except (ZeroDivisionError, TypeError):
        return sympy.nan


def negated(condition: Any) -> Any:
    """To turn a comparison of floats round would be wrong for NaN."""
    is_exact = all(symbol.is_integer for symbol in condition.free_symbols)
    return sympy.Not(condition, evaluate=is_exact)


class _Python(StrPrinter):
    _INFIX = {"Add": "+", "Mul": "*", "FloorDiv": "//", "TrueDiv": "/", "Mod": "%", "Pow": "**"}  # noqa: RUF012
    _CALLS = {"TruncToInt": "int", "FloorToInt": "floor", "CeilToInt": "ceil", "RoundToInt": "round"}  # noqa: RUF012

    def __init__(self, names: Mapping[Any, str]) -> None:
        super().__init__()
        self._names = names

    def _print(self, term: Any, **options: Any) -> str:
        if not isinstance(term, sympy.Basic):
            return super()._print(term, **options)
        name = operation_of(term)
        if term.is_Symbol:
            return self._names.get(term, term.name)
        if term.is_Float:
            return repr(float(term))
        if term.is_Relational:
            return self._comparison(term)
        if name in ("And", "Or"):
            return f" {name.lower()} ".join(self.parenthesize(x, precedence(term)) for x in term.args)
        return self._function(name, term) if term.is_Function else super()._print(term, **options)

    def _comparison(self, term: Any) -> str:
        term = term.reversed if term.lhs.is_Number else term
        return f"{self._print(term.lhs)} {term.rel_op} {self._print(term.rhs)}"

    def _function(self, name: str, term: Any) -> str:
        if name in self._INFIX:
            return f" {self._INFIX[name]} ".join(self.parenthesize(x, PRECEDENCE["Add"]) for x in term.args)
        operands = ", ".join(map(self._print, term.args))
        return operands if name == "ToFloat" else f"{self._CALLS.get(name, name.lower())}({operands})"

    def parenthesize(self, item: Any, level: int, strict: bool = False) -> str:
        is_infix = item.is_Function and operation_of(item) in self._INFIX
        return f"({self._print(item)})" if is_infix else super().parenthesize(item, level, strict)


def as_python(condition: Any, names: Mapping[Any, str]) -> str:
    return _Python(names).doprint(condition)
