"""Following a value back through the nodes that work on each edge alone, and writing those as terms."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from onnxscript import ir

from onnx_ops.formats import programs
from onnx_ops.formats.families import DOUBLE, FLOAT
from onnx_ops.formats.programs import Term, applied
from onnx_ops.graph import emit, nodes
from onnx_ops.graph.expression import BOOL, Shape, Tensor, padded, product, replaced
from onnx_ops.graph.nodes import RESHAPING, attribute, inputs, is_standard, is_typed, made_by, stored
from onnx_ops.passes.analysis import patterns
from onnx_ops.passes.analysis.inference import Knowledge, dims, leaf
from onnx_ops.passes.fusion import formulas
from onnx_ops.passes.fusion.views import EdgeView
from onnx_ops.passes.rules import rule
from onnx_ops.passes.rules.rule import decline, decline_unless

FLOAT16 = ir.DataType.FLOAT16
_TYPES = {FLOAT: (FLOAT, FLOAT16, BOOL), DOUBLE: (DOUBLE, BOOL)}  # that a program of each type computes on


def is_traceable(node: ir.Node) -> bool:
    """Whether it may work on each edge alone. Only tracing, which knows the edges' axes, can tell for certain."""
    if not (is_standard(node) and node.op_type in _RULES and is_typed(*inputs(node), *node.outputs)):
        return False
    return node.outputs[0].dtype in (*_TYPES[FLOAT], DOUBLE) and inputs(node)[0].dtype in (*_TYPES[FLOAT], DOUBLE)


def looks_up(node: ir.Node) -> bool:
    """Whether a traceable node is a gather by an index, which the runtime could not fold."""
    is_gather = node.op_type in ("Gather", "GatherElements") and bool(dims(inputs(node)[1]))
    return is_gather and any(stored(x) is None for x in inputs(node))


@dataclasses.dataclass
class Tracer:
    """For programs of one type. A value that is not open, or that no rule can follow, becomes an input."""

    dtype: ir.DataType
    knowledge: Knowledge
    is_open: Callable[[ir.Value], bool]
    lookups: set[Term] = dataclasses.field(default_factory=set)  # the gathers that stand for a node
    _terms: dict[tuple[ir.Value, EdgeView], Term] = dataclasses.field(default_factory=dict)
    _indices: dict[object, Term] = dataclasses.field(default_factory=dict)

    def term(self, value: ir.Value, view: EdgeView) -> Term:
        if (value, view) not in self._terms:
            found = None
            if self.is_open(value):
                with rule.attempt(_maker(value), "fuse"):
                    found = self.opened(value, view)
            self._terms[value, view] = found or self._input(leaf(value), view)
        return self._terms[value, view]

    def opened(self, value: ir.Value, view: EdgeView) -> Term:
        """The term of the node that makes this value."""
        node, shape = value.producer(), leaf(value).shape
        if node is None or not is_traceable(node):
            decline("no program has its operator")
        decline_unless(value.dtype in _TYPES[self.dtype], "it has another type")
        decline_unless(not view.is_repeated(shape), "it is computed once for several edges")
        return _RULES[node.op_type](self, value, view)

    def operand(self, value: ir.Value, view: EdgeView, rank: int | None = None) -> Term:
        """With a `rank`, it is broadcast to that."""
        x = leaf(value)
        shape = padded(x.shape, rank or x.rank)
        decline_unless(value.dtype in _TYPES[self.dtype], "an operand has another type")
        decline_unless(len(view.row(shape)) < programs.MOST_AXES, "its rows have too many axes")
        missing = len(shape) - x.rank
        if missing > view.first:
            return self._input(emit.reshape(x, shape), view)
        inner = view.shifted(-missing)
        return _reshaped(self.term(value, inner), inner.row(x.shape), view.row(shape))

    def index(self, value: ir.Value, view: EdgeView) -> Term:
        """For a value that has only the edges' axes, and perhaps unit ones after them."""
        value = patterns.plain(value)
        if len(dims(value)) == 1:  # exporters put axes on an index, and our lowerings take them off again
            chain = nodes.through(value, *RESHAPING)
            value = next(x for x in reversed(chain) if is_typed(x) and dims(x) == dims(value))
        key = value, view.grid, view.picks
        if key not in self._indices:
            x = leaf(value)
            row = None if view.grid else self._row_of_a_matrix(value)
            self._indices[key] = row or programs.index(
                view.for_each_edge(emit.reshape(x, x.shape[: view.last - view.first]))
            )
        return self._indices[key]

    def _row_of_a_matrix(self, value: ir.Value) -> Term | None:
        """As in `edge_index[0]` or `source, target = edge_index`, which a program reads where it lies."""
        found = patterns.row_of_a_matrix(value, self.knowledge)
        return programs.index(leaf(found[0]), found[1]) if found else None

    def _input(self, x: Tensor, view: EdgeView) -> Term:
        rows, counts = view.rows(x), view.counts(x.shape)
        if product(counts) == 1 or (view.fills(x.shape) and view.picks is None):
            return programs.given(rows)
        if view.picks is not None and view.fills(x.shape):
            return programs.gathered(rows, programs.index(emit.flatten(leaf(view.picks))))
        numbers = emit.reshape(emit.iota(rows.shape[0]), counts)
        return programs.gathered(rows, programs.index(view.for_each_edge(numbers)))


def _reshaped(term: Term, before: Shape, after: Shape) -> Term:
    if before == after:
        return term
    decline_unless(all(dim in before or isinstance(dim, int) for dim in after) and 0 not in after, "a size is unknown")
    numbers = tuple(dim if isinstance(dim, int) else -1 - before.index(dim) for dim in after)
    return Term("reshape", (term,), numbers, after, is_short=term.is_short)


def _rounded(term: Term, value: ir.Value) -> Term:
    return applied("half", term) if value.dtype == FLOAT16 else term


def _maker(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def _elementwise(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    node, shape = _maker(value), leaf(value).shape
    decline_unless(inputs(node)[0].dtype in _TYPES[tracer.dtype], "it converts from another type")
    operands = {x: _argument(tracer, x, view, len(shape)) for x in inputs(node)}
    term = formulas.FORMULAS[node.op_type](node, *(x and operands[x] for x in node.inputs))
    is_exact = node.op_type in formulas.EXACT and all(x.dtype != FLOAT for x in operands)
    term = term if is_exact else _rounded(term, value)
    is_full = any(
        not found.is_short and view.counts(padded(leaf(x).shape, len(shape))) == view.counts(shape)
        for x, found in operands.items()
    )
    is_short = not is_full and any(found.is_short for found in operands.values())
    return term if is_short == term.is_short else dataclasses.replace(term, is_short=is_short)


def _argument(tracer: Tracer, value: ir.Value, view: EdgeView, rank: int) -> Term:
    """A single number needs no axes. An exponent may be of another type."""
    if not dims(value) and value.dtype in _TYPES[tracer.dtype]:
        return programs.given(leaf(value))
    number = None if dims(value) else stored(value)
    if number is not None and number.astype(tracer.dtype.numpy()).item() == number.item():
        return programs.number(float(number))
    return tracer.operand(value, view, rank)


def _lookup(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    node = _maker(value)
    table, index = map(leaf, inputs(node))
    axis, depth = attribute(node, "axis", 0) % table.rank, view.last - view.first
    if node.op_type == "Gather" and not index.rank:
        return _selected(tracer, node, axis, view)
    decline_unless(looks_up(node), "the runtime folds it")
    decline_unless(axis == view.first, "it gathers along another axis")
    if node.op_type == "Gather":
        decline_unless(index.rank >= depth and product(index.shape[depth:]) == 1, "its index has other axes")
    else:
        has_single_elements = all(product(replaced(x.shape, axis)) == 1 for x in (table, index))
        decline_unless(has_single_elements and (axis, depth) == (0, 1), "it gathers no whole rows")
    source, positions = inputs(node)
    if axis == 0 and view.grid is None and _is_lone_outer_product(source):
        term = tracer.opened(source, EdgeView.of(table.shape, 0, 1, positions))
    else:
        term = programs.gathered(emit.moved(table, axis, 0), tracer.index(positions, view))
        tracer.lookups.add(term)
    return _reshaped(term, replaced(table.shape, axis), view.row(leaf(value).shape))


def _is_lone_outer_product(table: ir.Value) -> bool:
    """Whether a table is a product that is larger than its factors, which only one gather reads."""
    chain = nodes.through(table, *RESHAPING)
    node = made_by(chain[-1], "Mul")
    if node is None or not is_typed(*node.inputs, *chain) or not all(_has_one_reader(x) for x in chain):
        return False
    whole = dims(chain[-1])
    return all(
        any(own == 1 != full for own, full in zip(dims(x)[::-1], whole[::-1], strict=False)) for x in inputs(node)
    )


def _has_one_reader(value: ir.Value) -> bool:
    return not value.is_graph_output() and sum(not nodes.is_op(x.node, "Shape") for x in value.uses()) == 1


def _selected(tracer: Tracer, node: ir.Node, axis: int, view: EdgeView) -> Term:
    whole, position = inputs(node)[0], tracer.knowledge.integers(node.inputs[1])
    length = dims(whole)[axis]
    if not (position and isinstance(length, int) and -length <= position[0] < length):
        decline("its position is unknown")
    decline_unless(axis >= view.last, "it removes an axis before the edges")
    part = _part(tracer, whole, view, axis, position[0] % length, position[0] % length + 1)
    return _reshaped(part, part.row, view.row(leaf(node.outputs[0]).shape))


def _part(tracer: Tracer, whole: ir.Value, view: EdgeView, axis: int, start: int, stop: int) -> Term:
    own_axis, term = view.row_axis(axis), tracer.operand(whole, view)
    row = replaced(view.row(leaf(whole).shape), own_axis - 1, stop - start)
    return Term("slice", (term,), (own_axis, start, stop), row, is_short=term.is_short)


def _slice(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    whole, found = inputs(_maker(value))[0], patterns.slice_of(_maker(value), tracer.knowledge)
    if found is None:
        decline("it is no plain slice")
    axis, (start, stop, step) = found[0] % len(dims(whole)), found[1]
    length = dims(whole)[axis]
    if not (isinstance(start, int) and isinstance(stop, int) and isinstance(length, int) and step == 1):
        decline("its bounds are unknown")
    span = range(length)[start:stop]
    return _part(tracer, whole, view, axis, span.start, span.start + len(span))


def _split(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    node = _maker(value)
    axis = attribute(node, "axis", 0) % len(dims(value))
    lengths = [length for part in node.outputs if isinstance(length := dims(part)[axis], int)]
    decline_unless(len(lengths) == len(node.outputs), "its lengths are unknown")
    decline_unless(sum(lengths) == dims(inputs(node)[0])[axis], "its lengths may not add up")
    place = node.outputs.index(value)
    return _part(tracer, inputs(node)[0], view, axis, sum(lengths[:place]), sum(lengths[: place + 1]))


def _concat(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    node, shape = _maker(value), leaf(value).shape
    axis = view.row_axis(attribute(node, "axis") % len(shape))
    parts = [tracer.operand(x, view) for x in inputs(node)]
    decline_unless(not any(part.is_short for part in parts), "a part is repeated")
    decline_unless(view.grid is None or all(view.fills(leaf(x).shape) for x in inputs(node)), "its parts may differ")

    def joined(front: Term, back: Term) -> Term:
        length = front.row[axis - 1] + back.row[axis - 1]
        return Term("join", (front, back), (axis,), replaced(front.row, axis - 1, length))

    return functools.reduce(joined, parts)


def _reshape(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    source = inputs(_maker(value))[0]
    before, after = leaf(source).shape, leaf(value).shape
    inner = view.before_reshaping(before, after)
    return _reshaped(tracer.operand(source, inner), inner.row(before), view.row(after))


def _transpose(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    order = nodes.permutation(_maker(value), len(dims(value)))
    inner = view.shifted(order[view.first] - view.first)
    others = order[: view.first] + order[view.last :]
    keeps_edges = order[view.first : view.last] == list(range(inner.first, inner.last))
    decline_unless(keeps_edges and others == sorted(others), "it reorders a row")
    return tracer.operand(inputs(_maker(value))[0], inner)


def _expand(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    small, shape = inputs(_maker(value))[0], leaf(value).shape
    term, own = tracer.operand(small, view, len(shape)), padded(leaf(small).shape, len(shape))
    is_short = term.is_short or view.counts(own) != view.counts(shape)
    row = view.row(shape)
    if view.row(own) == row:
        return term if is_short == term.is_short else dataclasses.replace(term, is_short=is_short)
    sizes = [1 if dim == before else dim for dim, before in zip(row, view.row(own), strict=True)]
    numbers = tuple(size for size in sizes if isinstance(size, int) and size)
    decline_unless(len(numbers) == len(row), "a size is unknown")
    return Term("expand", (term,), numbers, row, is_short=is_short)


def _sum(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    node = _maker(value)
    source = inputs(node)[0]
    asked = tracer.knowledge.integers(node.inputs[1]) if len(node.inputs) > 1 else attribute(node, "axes")
    decline_unless(asked, "its axes are unknown")
    shape = leaf(source).shape
    axes = sorted({axis % len(shape) for axis in asked or ()})
    decline_unless(attribute(node, "keepdims", 1) or axes[0] >= view.last, "it removes an axis before the edges")
    operand = tracer.operand(source, view)
    term, row = formulas.BEFORE_SUMMING[node.op_type](operand), view.row(shape)
    for axis in map(view.row_axis, reversed(axes)):
        row = replaced(row, axis - 1, 1)
        term = Term("sum", (term,), (axis,), row)
    if node.op_type == "ReduceMean":
        count = product(shape[axis] for axis in axes)
        if not (isinstance(count, int) and count):
            decline("the number of its terms is unknown")
        term = applied("div", term, float(count))
    term = _rounded(applied("sqrt", term) if node.op_type == "ReduceL2" else term, value)
    return _reshaped(dataclasses.replace(term, is_short=operand.is_short), row, view.row(leaf(value).shape))


_RULES: dict[str, Callable[[Tracer, ir.Value, EdgeView], Term]] = {
    **dict.fromkeys(formulas.FORMULAS, _elementwise),
    **dict.fromkeys(formulas.BEFORE_SUMMING, _sum),
    **dict.fromkeys(RESHAPING, _reshape),
    "Gather": _lookup,
    "GatherElements": _lookup,
    "Slice": _slice,
    "Split": _split,
    "Concat": _concat,
    "Transpose": _transpose,
    "Expand": _expand,
}
