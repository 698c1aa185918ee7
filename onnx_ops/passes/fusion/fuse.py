"""Planning the new nodes of a model, and then putting them all in. The arithmetic stays as it was written."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator

from onnxscript import ir

from onnx_ops.formats import programs
from onnx_ops.formats.families import DOUBLE, FLOAT, Reduce, is_bare_reduction, kernel_of
from onnx_ops.formats.programs import Term
from onnx_ops.graph import nodes
from onnx_ops.graph.expression import BOOL, Shape, Tensor, ancestors
from onnx_ops.graph.nodes import RESHAPING, inputs, is_op, is_typed
from onnx_ops.passes import editing
from onnx_ops.passes.analysis import costs, sharing
from onnx_ops.passes.analysis.inference import Knowledge, dims, leaf
from onnx_ops.passes.fusion import jobs, keeping, teams
from onnx_ops.passes.fusion.jobs import Namer, Replacements, TracedReduction
from onnx_ops.passes.fusion.tracing import Tracer, looks_up
from onnx_ops.passes.fusion.views import EdgeView
from onnx_ops.passes.rules import rule
from onnx_ops.passes.rules.rule import Declined, decline, decline_unless

_FIRST_AXIS = EdgeView(0, 1)
_DEEPEST_GRID = 3  # axes that count edges
_WIDEST_STORED = 2**14  # beyond this a row is rather an image, of which there are too few to share among threads
_FREE = ("input", "index", "gather", "reshape")  # the steps that are no work to save
_VIEWING = ("Identity", "Cast", "Transpose", *RESHAPING)


def fuse(graph: ir.Graph, knowledge: Knowledge, name_of: Namer) -> None:
    """Its values must bear inferred shapes."""
    unused: list[ir.Value] = []
    is_in_order = True
    for inner in [*reversed(list(graph.subgraphs())), graph]:  # a subgraph reads the values around it
        planned = _Planner(inner, knowledge, name_of).plan()
        made: dict[ir.Value, ir.Value] = {}
        for node, replacements in planned.items():
            with rule.replacing(node, "fuse"):
                made |= zip(replacements, editing.all_emitted(list(replacements.values()), node), strict=True)
        for old, new in made.items():
            editing.replace(old, new)
        unused += made
        is_in_order &= all(len(replacements) == 1 for replacements in planned.values())
    editing.prune(unused)
    if not is_in_order:
        graph.sort()


class _Planner:
    def __init__(self, graph: ir.Graph, knowledge: Knowledge, name_of: Namer) -> None:
        self._graph, self._knowledge, self._name_of = graph, knowledge, name_of
        self._keeping = keeping.keeping(graph)
        # Buffers stay safe to share only through standard operators.
        self._readers = {node for source, _, _ in sharing.updates(graph) for node in sharing.reach(source).readers}
        self._tracers = {dtype: Tracer(dtype, knowledge, self._is_open) for dtype in (FLOAT, DOUBLE)}

    def plan(self) -> dict[ir.Node, Replacements]:
        """Each stands with the node before which it can be computed."""
        planned = self._reductions()
        replaced = {value for replacements in planned.values() for value in replacements}
        after_readers = _with_descendants(self._graph, self._readers)
        needed = set(self._graph.outputs)
        for node in reversed(self._graph):
            wanted = [value for value in node.outputs if value in needed and value not in replaced]
            if len(wanted) == 1 and wanted[0] in self._keeping.cones and node not in after_readers:
                with rule.attempt(node, "store"):
                    planned[node], wanted = self._store(wanted[0]), []
            needed.update(_values_read(planned.get(node, {}).values()))
            if wanted and not is_op(node, "Shape"):
                needed.update(x for member in (node, *nodes.within(node)) for x in inputs(member))
        return planned

    def _is_open(self, value: ir.Value) -> bool:
        """A gather is always made again: its table is nearer than its result."""
        node = value.producer()
        if node is None or value not in self._keeping.cones or node in self._readers:
            return False
        return value not in self._keeping.kept or looks_up(node)

    def _reductions(self) -> dict[ir.Node, Replacements]:
        traced = {}
        for node in filter(is_bare_reduction, self._graph):
            with rule.attempt(node, "fuse"):
                traced[node] = self._traced(node)
        planned = {}
        for members in teams.teams(self._graph, traced):
            with rule.attempt(members[-1].node, "fuse"):
                planned[members[-1].node] = self._reduced(members)
        return {node: replacements for node, replacements in planned.items() if replacements}

    def _traced(self, node: ir.Node, tracer: Tracer | None = None) -> TracedReduction:
        kernel = kernel_of(node)
        assert isinstance(kernel, Reduce)
        decline_unless(is_typed(*node.inputs, *node.outputs), "a type or a rank is unknown")
        _, keys, rows = inputs(node)
        decline_unless(len(dims(keys)) == 1 and dims(rows), "its inputs lack their axes")
        tracer = tracer or self._tracers[kernel.dtype]
        return TracedReduction(node, kernel, tracer.index(keys, _FIRST_AXIS), tracer.term(rows, _FIRST_AXIS))

    def _reduced(self, members: list[TracedReduction]) -> Replacements:
        if len(members) == 1:
            with contextlib.suppress(Declined):
                return jobs.without_a_program(members[0])
        if members[0].kernel.start:
            return _if_acyclic(jobs.by_program(members, self._name_of))
        return self._in_groups(members[0])

    def _in_groups(self, member: TracedReduction) -> Replacements:
        """No program ends in groups. So only the last product is drawn in, or failing that nothing but views."""
        last = nodes.through(inputs(member.node)[2], *_VIEWING)[-1]

        def is_open(product: ir.Value | None, value: ir.Value) -> bool:
            node = value.producer()
            if node is None or not self._is_open(value):
                return False
            return is_op(node, *_VIEWING) or looks_up(node) or value is product

        for product in (last if nodes.made_by(last, "Mul") else None, None):
            tracer = Tracer(member.kernel.dtype, self._knowledge, functools.partial(is_open, product))
            with contextlib.suppress(Declined):
                return jobs.without_a_program(self._traced(member.node, tracer))
        decline("its rows are neither gathered nor scaled")

    def _store(self, value: ir.Value) -> Replacements:
        """The edges' axes are those of a gather's index. Work on nodes, and Softplus, gain on any rows."""
        decline_unless(value.dtype != BOOL and dims(value), "it has no rows of numbers")
        # A shared tracer may hold terms whose sizes are measured on later values, which need this one.
        cone, tracer = (
            self._keeping.cones[value],
            Tracer(DOUBLE if value.dtype == DOUBLE else FLOAT, self._knowledge, self._is_open),
        )
        causes: list[tuple[bool, Callable[[list[Term]], bool]]] = [
            (cone.has_a_lookup, functools.partial(_computes_on_a_gather, tracer)),
            (any(node.op_type == "Softplus" for node in cone.nodes), _has_softplus),
            (cone.follows_a_kernel, _has_several_passes),
        ]
        for is_worthwhile in (test for may_hold, test in causes if may_hold):
            for term, shape in _as_rows(value, tracer):
                terms = list(programs.in_order([term]))
                if is_worthwhile(terms) and all(costs.size(x.row) <= _WIDEST_STORED for x in terms):
                    return jobs.stored(value, term, shape, tracer.dtype, self._name_of)
        decline("a program would save it no work")


def _if_acyclic(replacements: Replacements) -> Replacements:
    """A term that two reductions share may measure its sizes on what one of them goes into."""
    if len(replacements) > 1:
        earlier = nodes.ancestors(value for x in replacements.values() for value in editing.values_in(x))
        decline_unless(all(x.producer() not in earlier for x in replacements), "its sizes depend on its own result")
    return replacements


def _as_rows(value: ir.Value, tracer: Tracer) -> Iterator[tuple[Term, Shape]]:
    """Its term for each number of leading axes that may count the edges, and its shape."""
    measurable = editing.shape_from_inputs(value)
    shape = measurable or leaf(value).shape
    deepest = min(len(shape), _DEEPEST_GRID if measurable else 1)
    for depth in range(max(len(shape) - programs.MOST_AXES + 1, 1), deepest + 1):
        with contextlib.suppress(Declined):
            yield tracer.opened(value, EdgeView.of(shape, 0, depth)), shape


def _computes_on_a_gather(tracer: Tracer, terms: list[Term]) -> bool:
    return not tracer.lookups.isdisjoint(terms) and any(term.word not in (*_FREE, "expand") for term in terms)


def _has_softplus(terms: list[Term]) -> bool:
    return any(term.word == "softplus" for term in terms)


def _has_several_passes(terms: list[Term]) -> bool:
    return sum(term.word not in (*_FREE, "half") for term in terms) > 1


def _values_read(results: Iterable[Tensor]) -> list[ir.Value]:
    """Not those that are only measured: pruning finds their shapes without computing them."""
    return [x.value for x in ancestors(results, lambda x: x.op != "Shape") if x.value is not None]


def _with_descendants(graph: ir.Graph, first: set[ir.Node]) -> set[ir.Node]:
    found = set(first)
    for node in graph if first else ():
        if any(x.producer() in found for x in inputs(node)):
            found.add(node)
    return found
