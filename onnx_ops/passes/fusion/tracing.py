"""Following a value back through the nodes that work on each edge alone, and writing those as terms."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from onnxscript import ir

from onnx_ops.formats import programs
from onnx_ops.formats.families import DOUBLE, FLOAT
from onnx_ops.formats.programs import Term
from onnx_ops.graph import emit, nodes
from onnx_ops.graph.expression import BOOL, Tensor, padded, product
from onnx_ops.graph.nodes import RESHAPING, is_typed
from onnx_ops.passes.analysis import patterns
from onnx_ops.passes.analysis.inference import Knowledge, dims, leaf
from onnx_ops.passes.fusion import terms
from onnx_ops.passes.fusion.views import EdgeView
from onnx_ops.passes.rules.rule import Declined, decline_unless

FLOAT16 = ir.DataType.FLOAT16
TYPES = {FLOAT: (FLOAT, FLOAT16, BOOL), DOUBLE: (DOUBLE, BOOL)}  # that a program of each type computes on


@dataclasses.dataclass(frozen=True)
class Handover:
    """What an input of a program holds, and why the program does not compute that itself."""

    value: ir.Value
    axes: tuple[int, ...]
    reason: str = dataclasses.field(default="", compare=False)


@dataclasses.dataclass
class Tracer:
    """For programs of one type. A value that is not open, or that no rule can follow, becomes an input."""

    dtype: ir.DataType
    knowledge: Knowledge
    rules: Mapping[str, Callable[[Tracer, ir.Value, EdgeView], Term]]
    is_open: Callable[[ir.Value], bool]
    lookups: set[Term] = dataclasses.field(default_factory=set)  # the gathers that stand for a node
    _terms: dict[tuple[ir.Value, EdgeView], Term] = dataclasses.field(default_factory=dict)
    _indices: dict[object, Term] = dataclasses.field(default_factory=dict)

    def term(self, value: ir.Value, view: EdgeView) -> Term:
        if (value, view) not in self._terms:
            try:
                decline_unless(self.is_open(value), "")
                found = self.opened(value, view)
            except Declined as reason:
                found = self.input(leaf(value), view)
                if found.word == "input" and view.is_plain:
                    found = dataclasses.replace(found, origin=Handover(value, view.axes, str(reason)))
            self._terms[value, view] = found
        return self._terms[value, view]

    def opened(self, value: ir.Value, view: EdgeView) -> Term:
        """The term of the traceable node that makes this value."""
        decline_unless(self.takes(value), "it has another type")
        decline_unless(not view.is_repeated(leaf(value).shape), "it is computed once for several edges")
        term, row = self.rules[maker(value).op_type](self, value, view), view.row(leaf(value).shape)
        return term if term.row == row else dataclasses.replace(term, row=row)  # under the names that inference gave

    def takes(self, value: ir.Value) -> bool:
        return value.dtype in TYPES[self.dtype]

    def operand(self, value: ir.Value, view: EdgeView, rank: int | None = None) -> Term:
        """With a `rank`, it is broadcast to that."""
        x = leaf(value)
        shape = padded(x.shape, rank or x.rank)
        decline_unless(self.takes(value), "an operand has another type")
        decline_unless(len(view.row(shape)) < programs.MOST_AXES, "its rows have too many axes")
        missing = len(shape) - x.rank
        if missing > min(view.axes):
            return self.input(emit.reshape(x, shape), view)
        return terms.reshaped(self.term(value, view.renumbered(lambda axis: axis - missing)), view.row(shape))

    def index(self, value: ir.Value, view: EdgeView) -> Term:
        """One position for each edge, or a row of them."""
        value = patterns.plain(value)
        if len(dims(value)) == 1:  # exporters put axes on an index, and our lowerings take them off again
            chain = nodes.through(value, *RESHAPING)
            value = next(x for x in reversed(chain) if is_typed(x) and dims(x) == dims(value))
        if (value, view) not in self._indices:
            self._indices[value, view] = self._index(value, view)
        return self._indices[value, view]

    def _index(self, value: ir.Value, view: EdgeView) -> Term:
        x = leaf(value)
        if product(view.row(x.shape)) != 1:
            decline_unless(view.picks is None, "only some of its edges are read")
            return programs.indices(emit.flatten(view.rows(x, spread=True), 1))
        # As in `edge_index[0]` or `source, target = edge_index`, which a program reads where it lies.
        if view.grid is None and (found := patterns.row_of_a_matrix(value, self.knowledge)):
            return programs.index(leaf(found[0]), found[1])
        in_order = emit.permuted(x, [*view.axes, *view.others(x.rank)])
        return programs.index(view.for_each_edge(emit.reshape(in_order, view.counts(x.shape))))

    def input(self, x: Tensor, view: EdgeView) -> Term:
        rows, counts = view.rows(x), view.counts(x.shape)
        if product(counts) == 1 or (view.fills(x.shape) and view.picks is None):
            return programs.given(rows)
        if view.picks is not None and view.fills(x.shape):
            return programs.gathered(rows, programs.index(emit.flatten(leaf(view.picks))))
        numbers = emit.reshape(emit.iota(rows.shape[0]), counts)
        return programs.gathered(rows, programs.index(view.for_each_edge(numbers)))


def maker(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node


def rounded(term: Term, value: ir.Value) -> Term:
    """To the type of the value that it stands for."""
    return terms.short_if(terms.applied("half", term), term.is_short) if value.dtype == FLOAT16 else term
