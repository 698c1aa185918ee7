"""Each step of an EdgeProgram in standard operators. native/src/program/functions.h has the same for the library.

The tensors here carry no shapes, as a body must serve inputs of every size.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnxscript import ir

from onnx_ops.formats.programs import Step
from onnx_ops.graph.expression import BOOL, INT64, Tensor, cast, constant, measure
from onnx_ops.lowering.activations import sigmoid, softplus

_UNARY = ("Neg", "Abs", "Sqrt", "Exp", "Log", "Erf", "Tanh", "Relu")
_OPERATORS = {op.lower(): op for op in (*_UNARY, "Add", "Sub", "Mul", "Div", "Pow", "Max", "Min")}
_COMPARISONS = {"less": "Less", "less_or_equal": "LessOrEqual", "equal": "Equal"}


def computed(step: Step, operands: list[Tensor]) -> Tensor:
    """For any step that is neither an input nor a result."""
    if step.word == "mul":
        operands = list(map(_unless_a_reciprocal, operands))
    if step.word in _OPERATORS:
        return _node(_OPERATORS[step.word], *operands)
    if step.word in _COMPARISONS:
        return cast(Tensor(BOOL, (), _COMPARISONS[step.word], tuple(operands)), operands[0].dtype)
    return _OTHERS[step.word](*operands, *step.numbers)


def _node(op: str, *operands: Tensor, **attributes: Any) -> Tensor:
    return Tensor(operands[0].dtype, (), op, operands, attributes)


def _unless_a_reciprocal(factor: Tensor) -> Tensor:
    """ONNX Runtime makes `y / x` of `1 / x * y`, and can then fail to load. A Sum of one term is a copy."""
    numerator = factor.inputs[0] if factor.op == "Div" else None
    may_be_one = numerator is not None and numerator.op in ("Cast", "Reshape", "Expand", "Slice")
    return _node("Sum", factor) if may_be_one else factor


def _reshape(x: Tensor, *sizes: int) -> Tensor:
    if all(size > 0 or size == -axis for axis, size in enumerate(sizes, start=1)):
        return _node("Reshape", x, constant([0, *(max(size, 0) for size in sizes)]))
    parts = [measure(x, 0), *(constant([size]) if size > 0 else measure(x, -size) for size in sizes)]
    return _node("Reshape", x, Tensor(INT64, (), "Concat", tuple(parts), {"axis": 0}), allowzero=1)


def _slice(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return _node("Slice", x, constant([start]), constant([stop]), constant([axis]), constant([1]))


def _where(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    before = condition.inputs[0] if condition.op == "Cast" else None
    flags = before if before is not None and before.dtype == BOOL else cast(condition, BOOL)
    return Tensor(then.dtype, (), "Where", (flags, then, otherwise))


def _elu(x: Tensor) -> Tensor:
    """Older runtimes lack it in float64. The hyperbolic tangent keeps the digits that `exp(x) - 1` would lose."""
    if x.dtype != ir.DataType.DOUBLE:
        return _node("Elu", x)
    tangent = _node("Tanh", x * 0.5)
    return _where(x < 0, tangent * 2.0 / (constant(1, x.dtype) - tangent), x)


def _leaky_relu(x: Tensor, slope: Tensor) -> Tensor:
    """ONNX Runtime's PRelu can make NaN of an infinity."""
    return _where(x > 0, x, x * slope)


_OTHERS: dict[str, Callable[..., Tensor]] = {
    "gather": lambda table, index: _node("Gather", table, index),
    "reshape": _reshape,
    "expand": lambda x, *sizes: _node("Expand", x, constant([1, *sizes])),
    "slice": _slice,
    "join": lambda front, back, axis: _node("Concat", front, back, axis=axis),
    "sum": lambda x, axis: _node("ReduceSum", x, constant([axis]), keepdims=1),
    "sigmoid": sigmoid,
    "softplus": softplus,
    "elu": _elu,
    "leaky_relu": _leaky_relu,
    "half": lambda x: cast(cast(x, ir.DataType.FLOAT16), x.dtype),
    "where": _where,
}
