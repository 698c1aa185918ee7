"""ONNX's elementwise operators in the functions that a program has. Each keeps the order of its definition.

A truth value is 1 or 0.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from onnxscript import ir

from onnx_ops.formats.programs import Term
from onnx_ops.graph.nodes import attribute, stored
from onnx_ops.passes.fusion.terms import applied

Formula = Callable[..., Term]  # of the node and its operands, of which one that is left out is None


def _function(word: str) -> Formula:
    return lambda _, *operands: applied(word, *operands)


def _chained(word: str) -> Formula:
    return lambda _, *operands: functools.reduce(functools.partial(applied, word), operands)


def _not(x: Term) -> Term:
    return applied("equal", x, 0.0)


def _cast(node: ir.Node, x: Term) -> Term:
    """Rounding to float16 is left to the caller, as for every operator."""
    return _not(_not(x)) if node.outputs[0].dtype == ir.DataType.BOOL else x


def _clip(_: ir.Node, x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    raised = x if low is None else applied("max", x, low)
    return raised if high is None else applied("min", raised, high)


def _pow(node: ir.Node, x: Term, exponent: Term) -> Term:
    """PyTorch has special cases for these exponents too."""
    known = stored(node.inputs[1])
    number = known.item() if known is not None and known.size == 1 else None
    if number in (1, 2, 3):
        return functools.reduce(functools.partial(applied, "mul"), [x] * int(number))
    if number == 0.5:
        return applied("sqrt", x)
    return applied("div", 1.0, x) if number == -1 else applied("pow", x, exponent)


def _elu(x: Term, alpha: float) -> Term:
    plain = applied("elu", x)
    return plain if alpha == 1 else applied("leaky_relu", plain, alpha)


def _selu(node: ir.Node, x: Term) -> Term:
    alpha, gamma = (
        attribute(node, "alpha", 1.67326319217681884765625),
        attribute(node, "gamma", 1.05070102214813232421875),
    )
    return applied("mul", _elu(x, alpha), gamma)


def _gelu(node: ir.Node, x: Term) -> Term:
    if attribute(node, "approximate", "none") == "tanh":
        cubic = applied("add", x, applied("mul", applied("mul", applied("mul", x, x), x), 0.044715))
        gate = applied("tanh", applied("mul", cubic, math.sqrt(2 / math.pi)))
    else:
        gate = applied("erf", applied("mul", x, math.sqrt(0.5)))
    return applied("mul", applied("mul", x, 0.5), applied("add", gate, 1.0))


def _hard_sigmoid(x: Term, alpha: float, beta: float) -> Term:
    return applied("max", applied("min", applied("add", applied("mul", x, alpha), beta), 1.0), 0.0)


_SAME_NAME = ("Neg", "Abs", "Sqrt", "Exp", "Log", "Sin", "Cos", "Erf", "Tanh", "Sigmoid", "Softplus", "Relu", "Where")
FORMULAS: dict[str, Formula] = {
    **{op: _function(op.lower()) for op in (*_SAME_NAME, "Add", "Sub", "Mul", "Div", "Less", "Equal")},
    "Identity": lambda _, x: x,
    "Cast": _cast,
    "Max": _chained("max"),
    "Min": _chained("min"),
    "Sum": _chained("add"),
    "Clip": _clip,
    "Pow": _pow,
    "Reciprocal": lambda _, x: applied("div", 1.0, x),
    "LessOrEqual": _function("less_or_equal"),
    "Greater": lambda _, a, b: applied("less", b, a),
    "GreaterOrEqual": lambda _, a, b: applied("less_or_equal", b, a),
    "IsNaN": lambda _, x: _not(applied("equal", x, x)),
    "Not": lambda _, x: _not(x),
    "And": _function("mul"),
    "Or": _function("max"),
    "Xor": lambda _, a, b: _not(applied("equal", a, b)),
    "PRelu": _function("leaky_relu"),
    "LeakyRelu": lambda node, x: applied("leaky_relu", x, attribute(node, "alpha", 0.01)),
    "Elu": lambda node, x: _elu(x, attribute(node, "alpha", 1.0)),
    "Selu": _selu,
    "Gelu": _gelu,
    "Mish": lambda _, x: applied("mul", x, applied("tanh", applied("softplus", x))),
    "Softsign": lambda _, x: applied("div", x, applied("add", applied("abs", x), 1.0)),
    "HardSigmoid": lambda node, x: _hard_sigmoid(x, attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)),
    "HardSwish": lambda _, x: applied("mul", x, _hard_sigmoid(x, 1 / 6, 0.5)),
}
# From operands in float16, these can give only numbers that it holds.
EXACT = frozenset({"Identity", "Cast", "Neg", "Abs", "Relu", "Where", "Max", "Min", "Clip"})
