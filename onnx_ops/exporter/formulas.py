"""Capture's conditions, which are SymPy's terms over its symbols, as tensors of one element."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import sympy
from onnxscript import ir

from onnx_ops.graph import emit
from onnx_ops.graph.expression import BOOL, INT64, Tensor, binary, cast, constant

_DOUBLE = ir.DataType.DOUBLE


def _floored(left: Tensor, right: Tensor) -> Tensor:
    return (left - binary("Mod", left, right)) / right


_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _floored),
    **dict.fromkeys(("Mod", "PythonMod"), functools.partial(binary, "Mod")),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), functools.partial(binary, "Pow")),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), lambda left, right: cast(left, _DOUBLE) / cast(right, _DOUBLE)),
    "Max": functools.partial(emit.extreme, smallest=False),
    "Min": functools.partial(emit.extreme, smallest=True),
    "Equality": Tensor.equals,
    "Unequality": lambda left, right: ~left.equals(right),
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
    "LessThan": lambda left, right: binary("LessOrEqual", left, right, BOOL),
    "GreaterThan": lambda left, right: binary("GreaterOrEqual", left, right, BOOL),
    "And": operator.and_,
    "Or": operator.or_,
}
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Not": operator.invert,
    "Abs": functools.partial(emit.unary, "Abs"),
    "ToFloat": lambda x: cast(x, _DOUBLE),
    "TruncToInt": lambda x: cast(x, INT64),
    "FloorToInt": lambda x: cast(emit.unary("Floor", cast(x, _DOUBLE)), INT64),
    "CeilToInt": lambda x: cast(emit.unary("Ceil", cast(x, _DOUBLE)), INT64),
}


def computed(term: Any, numbers: Mapping[Any, Tensor]) -> Tensor:
    """As in Python, integers stay exact, and all else is float64."""
    if term.is_Symbol:
        return numbers[term]
    if term.is_Number:
        return constant([int(term)]) if term.is_Integer else constant([float(term)], _DOUBLE)
    name, parts = type(term).__name__, [computed(part, numbers) for part in term.args]
    if name in _UNARY:
        return _UNARY[name](*parts)
    if any(part.dtype == _DOUBLE for part in parts):
        parts = [cast(part, _DOUBLE) for part in parts]
    return functools.reduce(_BINARY[name], parts)


def can_be_computed(condition: Any) -> bool:
    terms = sympy.preorder_traversal(condition)
    return all(x.is_Number or x.is_Symbol or type(x).__name__ in _BINARY | _UNARY for x in terms)
