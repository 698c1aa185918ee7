"""Python's arithmetic on sizes and other numbers, as ONNX nodes. Integers stay exact, and all else is float64.

It serves the conditions of checks and branches, and replaces torchlib's translations of the operators on numbers.
Those compute in float32, and round a negative quotient towards zero.
"""

from __future__ import annotations

import builtins
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from onnxscript import ir

from onnx_ops import targets
from onnx_ops.exporter import formulas, torch_private
from onnx_ops.exporter.torch_private import frames
from onnx_ops.exporter.translate.powers import power
from onnx_ops.graph import emit, record
from onnx_ops.graph.expression import BOOL, INT64, Tensor, binary, cast, constant

_FLOAT, _DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
_EXACT = "onnx_ops.exact"  # the exporter declares each float a float32, so that holds its float64 under this key


def _number(value: bool | int | float) -> Tensor:
    return constant(value, BOOL if isinstance(value, bool) else INT64 if isinstance(value, int) else _DOUBLE)


def _floats(operate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: operate(*(cast(x, _DOUBLE) for x in operands))


def _promoted(operate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def promoted(*operands: Tensor) -> Tensor:
        dtype = _DOUBLE if any(x.dtype == _DOUBLE for x in operands) else INT64
        return operate(*(cast(x, dtype) for x in operands))

    return promoted


def _node(op: str, dtype: ir.DataType | None = None) -> Callable[..., Tensor]:
    return lambda *operands: Tensor(dtype or operands[0].dtype, max((x.shape for x in operands), key=len), op, operands)


def _remainder(left: Tensor, right: Tensor) -> Tensor:
    """With the sign of the divisor."""
    if left.dtype == INT64:
        return binary("Mod", left, right)
    rest = dataclasses.replace(_node("Mod")(left, right), attributes={"fmod": 1})
    return emit.where(~rest.equals(0) & binary("Xor", rest < 0, right < 0), rest + right, rest)


def _floored(left: Tensor, right: Tensor) -> Tensor:
    quotient = _node("Div")(_node("Sub")(left, _remainder(left, right)), right)
    return quotient if left.dtype == INT64 else emit.unary("Round", quotient)


def _to_int(op: str) -> Callable[[Tensor], Tensor]:
    return lambda x: cast(emit.unary(op, x) if x.dtype == _DOUBLE else x, INT64)


def _logical(op: str) -> Callable[..., Tensor]:
    return lambda *operands: _node(op if operands[0].dtype == BOOL else f"Bitwise{op}")(*operands)


# formulas.py has the same operations on arrays.
OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: _promoted(_node(name)) for name in ("Add", "Sub", "Mul", "Abs")},
    "FloorDiv": _promoted(_floored),
    "TrueDiv": _floats(_node("Div")),
    "Mod": _promoted(_remainder),
    "Pow": _promoted(power),
    "Max": _promoted(functools.partial(emit.extreme, smallest=False)),
    "Min": _promoted(functools.partial(emit.extreme, smallest=True)),
    "Equality": _promoted(Tensor.equals),
    "Unequality": _promoted(lambda left, right: ~left.equals(right)),
    "StrictLessThan": _promoted(operator.lt),
    "StrictGreaterThan": _promoted(operator.gt),
    "LessThan": _promoted(_node("LessOrEqual", BOOL)),
    "GreaterThan": _promoted(_node("GreaterOrEqual", BOOL)),
    "And": _logical("And"),
    "Or": _logical("Or"),
    "Not": operator.invert,
    "ToFloat": _floats(lambda x: x),
    "TruncToInt": lambda x: cast(x, INT64),
    "FloorToInt": _to_int("Floor"),
    "CeilToInt": _to_int("Ceil"),
    "RoundToInt": _to_int("Round"),
    "sqrt": _floats(_node("Sqrt")),
}


def computed(condition: Any, numbers: Mapping[Any, Tensor]) -> Tensor:
    """All its parts are computed, even one that divides by 0 where another settles the answer. That must not fail."""

    def safely(name: str) -> Callable[[Tensor, Tensor], Tensor]:
        return lambda left, right: OPERATIONS[name](
            left, right if right.literal else emit.where(right.equals(0), 1, right)
        )

    return formulas.folded(condition, numbers, OPERATIONS | {x: safely(x) for x in ("FloorDiv", "Mod")}, _number)


def element_of(x: Tensor) -> Tensor:
    """A tensor's only element, as Python would hold it."""
    return cast(emit.reshape(x, ()), _DOUBLE if x.dtype.is_floating_point() else BOOL if x.dtype == BOOL else INT64)


def _rounded(x: Tensor, digits: Tensor | None = None) -> Tensor:
    if digits is None:
        return OPERATIONS["RoundToInt"](x)
    scale = power(_number(10.0), cast(digits, _DOUBLE))
    return _node("Div")(emit.unary("Round", _node("Mul")(x, scale)), scale)


_OF_OPERATORS: dict[Any, Callable[..., Tensor]] = {
    **{
        getattr(operator, name.lower()): OPERATIONS[name]
        for name in ("Add", "Sub", "Mul", "Abs", "FloorDiv", "TrueDiv", "Mod", "Pow")
    },
    operator.neg: _promoted(_node("Neg")),
    operator.pos: lambda x: x,
    operator.eq: OPERATIONS["Equality"],
    operator.ne: OPERATIONS["Unequality"],
    operator.lt: OPERATIONS["StrictLessThan"],
    operator.gt: OPERATIONS["StrictGreaterThan"],
    operator.le: OPERATIONS["LessThan"],
    operator.ge: OPERATIONS["GreaterThan"],
    math.trunc: OPERATIONS["TruncToInt"],
    math.floor: OPERATIONS["FloorToInt"],
    math.ceil: OPERATIONS["CeilToInt"],
    math.pow: _floats(power),
    builtins.round: _rounded,
    torch.sym_int: OPERATIONS["TruncToInt"],
    torch.sym_float: OPERATIONS["ToFloat"],
    torch.sym_max: OPERATIONS["Max"],
    torch.sym_min: OPERATIONS["Min"],
    torch.sym_ite: lambda condition, then, otherwise: emit.where(condition, then, otherwise),
    torch_private.square_root: OPERATIONS["sqrt"],
}


def entries(settings: targets.Settings) -> dict[Any, Callable[..., Any]]:
    found = {function: _entry(operate, settings) for function, operate in _OF_OPERATORS.items()}
    return found | {torch.ops.aten._local_scalar_dense.default: _entry(_item, settings)}


def _item(x: Tensor) -> Tensor:
    """By a Gather, which the optimizer does not take for a Reshape of sizes."""
    return element_of(emit.gather(Tensor(x.dtype, (1,), "Reshape", (x, constant([-1]))), 0, constant(0)))


def _entry(operate: Callable[..., Tensor], settings: targets.Settings) -> Callable[..., Any]:
    def translate(*operands: Any) -> Any:
        is_a_float = isinstance(frames.current_translation().node.meta["val"], torch.SymFloat | float)
        with targets.selected(settings):
            result = operate(*(_operand(x) for x in operands if x is not None))
            results = [cast(result, _FLOAT), cast(result, _DOUBLE)] if is_a_float else [result]
            declared, *exact = record.record("number", results, {}, record.into_tracer())
        if is_a_float:
            declared.meta[_EXACT] = exact[0]
        return declared

    return translate


def _operand(x: Any) -> Tensor:
    if not isinstance(x, ir.Value):
        return _number(x)
    value = in_float64(x) or x
    assert value.dtype is not None
    return Tensor(value.dtype, (), value=value)


def in_float64(value: ir.Value | None) -> ir.Value | None:
    """If this is a float32 that stands for one of Python's floats: that float with all its digits."""
    return value and value.meta.get(_EXACT)
