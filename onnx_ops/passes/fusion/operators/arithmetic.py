"""Rules for the operators that work on single elements, or along the axes of a row."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxscript import ir

from onnx_ops.formats import programs
from onnx_ops.formats.families import FLOAT
from onnx_ops.formats.programs import Term
from onnx_ops.graph import emit
from onnx_ops.graph.expression import BOOL, cast, padded, product
from onnx_ops.graph.nodes import attribute, inputs, stored
from onnx_ops.passes.analysis import patterns
from onnx_ops.passes.analysis.inference import dims, leaf
from onnx_ops.passes.fusion import terms
from onnx_ops.passes.fusion.operators import formulas
from onnx_ops.passes.fusion.terms import applied, folded
from onnx_ops.passes.fusion.tracing import Tracer, maker, rounded
from onnx_ops.passes.fusion.views import EdgeView
from onnx_ops.passes.rules.rule import decline, decline_unless


def _elementwise(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    node, shape = maker(value), leaf(value).shape
    decline_unless(tracer.takes(inputs(node)[0]), "it converts from another type")
    extreme = patterns.extreme_that_keeps_nan(node, tracer.knowledge)
    if extreme is not None and tracer.is_open(extreme):  # a program's own extremes keep it
        return tracer.opened(extreme, view)
    operands = {x: _argument(tracer, x, view, len(shape)) for x in inputs(node)}
    term = formulas.FORMULAS[node.op_type](node, *(x and operands[x] for x in node.inputs))
    is_exact = node.op_type in formulas.EXACT and all(x.dtype != FLOAT for x in operands)
    is_full = any(
        not found.is_short and view.counts(padded(leaf(x).shape, len(shape))) == view.counts(shape)
        for x, found in operands.items()
    )
    is_short = not is_full and any(found.is_short for found in operands.values())
    return terms.short_if(term if is_exact else rounded(term, value), is_short)


def _argument(tracer: Tracer, value: ir.Value, view: EdgeView, rank: int) -> Term:
    """A single number needs no axes. An exponent may be of another type."""
    if not dims(value) and tracer.takes(value):
        return programs.given(leaf(value))
    number = None if dims(value) else stored(value)
    if number is not None and number.astype(tracer.dtype.numpy()).item() == number.item():
        return programs.number(float(number))
    return tracer.operand(value, view, rank)


def _mean(x: Term, along: Sequence[int]) -> Term:
    count = product(x.row[axis] for axis in along)
    if not (isinstance(count, int) and count):
        decline("the number of its terms is unknown")
    return applied("div", folded("sum", x, along), float(count))


def _square(x: Term) -> Term:
    return applied("mul", x, x)


_REDUCTIONS: dict[str, Callable[[Term, Sequence[int]], Term]] = {
    "ReduceSum": lambda x, along: folded("sum", x, along),
    "ReduceMax": lambda x, along: folded("amax", x, along),
    "ReduceMin": lambda x, along: folded("amin", x, along),
    "ReduceMean": _mean,
    "ReduceL1": lambda x, along: folded("sum", applied("abs", x), along),
    "ReduceL2": lambda x, along: applied("sqrt", folded("sum", _square(x), along)),
    "ReduceSumSquare": lambda x, along: folded("sum", _square(x), along),
}


def _reduction(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    node = maker(value)
    source, axes = inputs(node)[0], patterns.reduced_axes(node, tracer.knowledge)
    decline_unless(value.dtype != BOOL, "it reduces truth values")
    if not axes:
        decline("its axes are unknown")
    inner = view if attribute(node, "keepdims", 1) else view.before_dropping(axes, len(dims(source)))
    along, x = list(map(inner.row_axis, axes)), tracer.operand(source, inner)
    term = terms.short_if(rounded(_REDUCTIONS[node.op_type](x, along), value), x.is_short)
    return terms.reshaped(term, view.row(leaf(value).shape))


def _softmax(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    node, rank = maker(value), len(dims(value))
    flattens = tracer.knowledge.opset < 13  # all the axes from its own on
    first = attribute(node, "axis", 1 if flattens else -1) % rank
    along = [view.row_axis(axis) for axis in range(first, rank if flattens else first + 1)]
    x = tracer.operand(inputs(node)[0], view)
    shifted = applied("sub", x, folded("amax", x, along))
    powers = applied("exp", shifted)
    total = folded("sum", powers, along)
    term = (
        applied("div", powers, total) if node.op_type == "Softmax" else applied("sub", shifted, applied("log", total))
    )
    return terms.short_if(rounded(term, value), x.is_short)


def _layer_norm(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    node, rank = maker(value), len(dims(value))
    along = [view.row_axis(axis) for axis in range(attribute(node, "axis", -1) % rank, rank)]
    x, *parameters = (tracer.operand(given, view, rank) for given in inputs(node))
    centred = x if node.op_type == "RMSNormalization" else applied("sub", x, _mean(x, along))
    deviation = applied("sqrt", applied("add", _mean(_square(centred), along), attribute(node, "epsilon", 1e-5)))
    term = applied("mul", centred, applied("div", 1.0, deviation))
    for function, parameter in zip(("mul", "add"), parameters, strict=False):
        term = applied(function, term, parameter)
    return terms.short_if(rounded(term, value), x.is_short)


def _batch_norm(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    node, rank = maker(value), len(dims(value))
    decline_unless(not attribute(node, "training_mode", 0) and rank > 1 and 1 not in view.axes, "it works across edges")
    x = tracer.operand(inputs(node)[0], view)
    scale, bias, mean, variance = (cast(leaf(given), tracer.dtype) for given in inputs(node)[1:])
    factor = scale / emit.unary("Sqrt", variance + attribute(node, "epsilon", 1e-5))
    term = x
    for function, parameter in (("sub", mean), ("mul", factor), ("add", bias)):
        term = applied(function, term, tracer.input(emit.placed(parameter, 1, rank), view))
    return terms.short_if(rounded(term, value), x.is_short)


RULES = {
    **dict.fromkeys(formulas.FORMULAS, _elementwise),
    **dict.fromkeys(_REDUCTIONS, _reduction),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    "BatchNormalization": _batch_norm,
}
