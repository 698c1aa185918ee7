"""Rules for the operators that only move the elements of a row."""

from __future__ import annotations

import itertools

from onnxscript import ir

from onnx_ops.formats.programs import Term
from onnx_ops.graph import guards, nodes
from onnx_ops.graph.expression import padded, product
from onnx_ops.graph.nodes import RESHAPING, attribute, inputs
from onnx_ops.passes.analysis import patterns
from onnx_ops.passes.analysis.inference import dims, leaf
from onnx_ops.passes.fusion import terms
from onnx_ops.passes.fusion.tracing import Tracer, maker
from onnx_ops.passes.fusion.views import EdgeView
from onnx_ops.passes.rules.rule import decline, decline_unless


def selected(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    """For a Gather of one position."""
    node = maker(value)
    whole, position = inputs(node)[0], tracer.knowledge.integers(node.inputs[1])
    axis = attribute(node, "axis", 0) % len(dims(whole))
    length = dims(whole)[axis]
    if not (position and isinstance(length, int) and -length <= position[0] < length):
        decline("its position is unknown")
    start = position[0] % length
    part = _part(tracer, whole, view.before_dropping([axis], len(dims(whole))), axis, start, start + 1)
    return terms.reshaped(part, view.row(leaf(value).shape))


def _part(tracer: Tracer, whole: ir.Value, view: EdgeView, axis: int, start: int, stop: int) -> Term:
    own_axis = view.row_axis(axis)
    return terms.sliced(tracer.operand(whole, view), own_axis, start, stop)


def _slice(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    whole, found = inputs(maker(value))[0], patterns.slice_of(maker(value), tracer.knowledge)
    if found is None:
        decline("it is no plain slice")
    axis, (start, stop, step) = found[0] % len(dims(whole)), found[1]
    length = dims(whole)[axis]
    if not (isinstance(start, int) and isinstance(stop, int) and isinstance(length, int) and step == 1):
        decline("its bounds are unknown")
    span = range(length)[start:stop]
    return _part(tracer, whole, view, axis, span.start, span.start + len(span))


def _split(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    node = maker(value)
    axis = attribute(node, "axis", 0) % len(dims(value))
    lengths = [length for part in node.outputs if isinstance(length := dims(part)[axis], int)]
    decline_unless(len(lengths) == len(node.outputs), "its lengths are unknown")
    decline_unless(sum(lengths) == dims(inputs(node)[0])[axis], "its lengths may not add up")
    place = node.outputs.index(value)
    return _part(tracer, inputs(node)[0], view, axis, sum(lengths[:place]), sum(lengths[: place + 1]))


def _concat(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    node = maker(value)
    axis = view.row_axis(attribute(node, "axis") % len(dims(value)))
    parts = [tracer.operand(x, view) for x in inputs(node)]
    decline_unless(not any(part.is_short for part in parts), "a part is repeated")
    with guards.collected() as zeros:  # the grid would spread a part that Concat refuses
        for one, other in itertools.pairwise(inputs(node) if view.grid else ()):
            guards.ensure_equal(
                view.counts(leaf(one).shape), view.counts(leaf(other).shape), "the parts must agree in their other axes"
            )
    has_rows_alike = view.grid is None or len({product(view.counts(leaf(x).shape)) == 1 for x in inputs(node)}) == 1
    decline_unless(has_rows_alike, "its parts may differ")
    return terms.joined(parts, axis, tuple(zeros.values()))


def _reshape(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    source, after = inputs(maker(value))[0], leaf(value).shape
    inner = view.before_reshaping(leaf(source).shape, after)
    return terms.reshaped(tracer.operand(source, inner), view.row(after))


def _transpose(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    order = nodes.permutation(maker(value), len(dims(value)))
    inner = view.renumbered(order.__getitem__)
    within_a_row = [0] * (view.grouping is not None) + [inner.row_axis(order[axis]) for axis in view.others(len(order))]
    return terms.transposed(tracer.operand(inputs(maker(value))[0], inner), within_a_row)


def _expand(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    small, shape = inputs(maker(value))[0], leaf(value).shape
    term, own = tracer.operand(small, view, len(shape)), padded(leaf(small).shape, len(shape))
    is_short = term.is_short or view.counts(own) != view.counts(shape)
    row = view.row(shape)
    if view.row(own) == row:
        return terms.short_if(term, is_short)
    sizes = [1 if dim == before else dim for dim, before in zip(row, view.row(own), strict=True)]
    numbers = tuple(size for size in sizes if isinstance(size, int) and size)
    decline_unless(len(numbers) == len(row), "a size is unknown")
    return Term("expand", (term,), numbers, row, is_short=is_short)


def _tile(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    """As PyTorch's `repeat` of unit axes, which is an Expand."""
    small, repeats = inputs(maker(value))
    counts = tracer.knowledge.integers(repeats)
    if counts is None or not all(1 in pair for pair in zip(counts, dims(small), strict=True)):
        decline("it repeats an axis that is longer than 1")
    return _expand(tracer, value, view)


RULES = {
    **dict.fromkeys(RESHAPING, _reshape),
    "Slice": _slice,
    "Split": _split,
    "Concat": _concat,
    "Transpose": _transpose,
    "Expand": _expand,
    "Tile": _tile,
}
