"""Planning the new nodes of a model, and then putting them all in."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence

from onnxscript import ir

from onnx_ops.formats.families import DOUBLE, FLOAT, Reduce, is_bare_reduction, kernel_of
from onnx_ops.graph import nodes, record
from onnx_ops.graph.expression import OWN, Tensor, ancestors
from onnx_ops.graph.nodes import RESHAPING, inputs, is_op, is_typed
from onnx_ops.passes import editing
from onnx_ops.passes.analysis import sharing
from onnx_ops.passes.analysis.inference import Knowledge, dims
from onnx_ops.passes.fusion import boundaries, jobs, keeping, operators, sorting, storing, teams
from onnx_ops.passes.fusion.jobs import Job, Namer, Replacements, TracedReduction
from onnx_ops.passes.fusion.operators.lookups import looks_up
from onnx_ops.passes.fusion.tracing import Tracer
from onnx_ops.passes.fusion.views import EdgeView
from onnx_ops.passes.rules import rule
from onnx_ops.passes.rules.rule import Declined, decline, decline_unless

_FIRST_AXIS = EdgeView((0,))
_VIEWING = ("Identity", "Cast", "Transpose", *RESHAPING)


def fuse(graph: ir.Graph, knowledge: Knowledge, name_of: Namer) -> None:
    """Its values must bear inferred shapes."""
    unused: list[ir.Value] = []
    is_in_order = True
    for inner in [*reversed(list(graph.subgraphs())), graph]:  # a subgraph reads the values around it
        planned = _Planner(inner, knowledge, name_of).plan()
        made: dict[ir.Value, ir.Value] = {}
        shared: dict[Tensor, ir.Value] = {}
        for node, replacements in planned.items():
            with rule.replacing(node, "fuse"):
                emitted = editing.all_emitted(list(replacements.values()), node, shared=shared)
                made |= zip(replacements, emitted, strict=True)
        for tensor, value in shared.items():
            if tensor.op.startswith(OWN):  # or no later inference would know a rank from here on
                record.annotate(value, tensor)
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
        self._tracers = {dtype: self._tracer(dtype, self._is_open) for dtype in (FLOAT, DOUBLE)}
        self._jobs: dict[ir.Value, Job] = {}
        self._planned: dict[ir.Node, Replacements] = {}

    def plan(self) -> dict[ir.Node, Replacements]:
        """Each stands with the node before which it can be computed."""
        for node in filter(is_bare_reduction, self._graph):
            with rule.attempt(node, "fuse"):
                self._plan_reduction(node)
        exposed = self._plan_stores()
        in_order = [self._jobs[x] for node in self._graph for x in node.outputs if x in self._jobs]
        replaced = {value: new for replacements in self._planned.values() for value, new in replacements.items()}
        index_of = functools.partial(self._tracers[FLOAT].index, view=_FIRST_AXIS)
        for members in sorting.with_sorted_edges(teams.teams(in_order, exposed, replaced), index_of):
            with rule.attempt(members[-1].node, "fuse"):
                self._planned.setdefault(members[-1].node, {}).update(self._node_for(members))
                boundaries.note(members)
        return {node: self._planned[node] for node in self._graph if self._planned.get(node)}

    def _tracer(self, dtype: ir.DataType, is_open: Callable[[ir.Value], bool]) -> Tracer:
        return Tracer(dtype, self._knowledge, operators.RULES, is_open)

    def _plan_reduction(self, node: ir.Node) -> None:
        member = self._traced(node)
        if member.kernel.start:
            self._add(member)
        else:
            self._planned[node] = self._in_groups(member)

    def _add(self, *of_one_node: Job) -> None:
        jobs.program_of(of_one_node)  # which declines if they do not fit into one
        self._jobs |= {job.result: job for job in of_one_node}

    def _plan_stores(self) -> set[ir.Value]:
        """From the outputs back, as far as values are still needed. It returns those that no program alone reads."""
        after_readers = _with_descendants(self._graph, self._readers)
        exposed, read_by_programs = set(self._graph.outputs), set()
        for node in reversed(self._graph):
            wanted = [value for value in node.outputs if value in exposed or value in read_by_programs]
            if wanted and wanted[0] in self._keeping.cones and node not in after_readers:
                with rule.attempt(node, "store"):
                    self._add(*map(self._store, wanted))
            if own := [self._jobs[x] for x in node.outputs if x in self._jobs]:
                read_by_programs.update(_values_read(jobs.tensors_read(own)))
            elif self._planned.get(node):
                exposed.update(_values_read(self._planned[node].values()))
            elif wanted and not is_op(node, "Shape"):
                exposed.update(x for member in (node, *nodes.within(node)) for x in inputs(member))
        return exposed

    def _store(self, value: ir.Value) -> Job:
        """A shared tracer may hold terms whose sizes are measured on later values, which need this one."""
        tracer = self._tracer(DOUBLE if value.dtype == DOUBLE else FLOAT, self._is_open)
        return storing.store(value, self._keeping.cones[value], tracer)

    def _is_open(self, value: ir.Value) -> bool:
        """A gather is always made again: its table is nearer than its result."""
        node = value.producer()
        if node is None or value not in self._keeping.cones or node in self._readers:
            return False
        return value not in self._keeping.kept or looks_up(node)

    def _traced(self, node: ir.Node, tracer: Tracer | None = None) -> TracedReduction:
        kernel = kernel_of(node)
        assert isinstance(kernel, Reduce)
        decline_unless(is_typed(*node.inputs, *node.outputs), "a type or a rank is unknown")
        _, keys, rows = inputs(node)
        decline_unless(len(dims(keys)) == 1 and dims(rows), "its inputs lack their axes")
        tracer = tracer or self._tracers[kernel.dtype]
        return TracedReduction(node, kernel, tracer.index(keys, _FIRST_AXIS), tracer.term(rows, _FIRST_AXIS))

    def _node_for(self, members: Sequence[Job]) -> Replacements:
        if len(members) == 1 and isinstance(members[0], TracedReduction):
            with contextlib.suppress(Declined):
                return jobs.without_a_program(members[0])
        return jobs.by_program(members, self._name_of)

    def _in_groups(self, member: TracedReduction) -> Replacements:
        """No program ends in groups. So only the last product is drawn in, or failing that nothing but views."""
        last = nodes.through(inputs(member.node)[2], *_VIEWING)[-1]

        def is_open(product: ir.Value | None, value: ir.Value) -> bool:
            node = value.producer()
            if node is None or not self._is_open(value):
                return False
            return is_op(node, *_VIEWING) or looks_up(node) or value is product

        for product in (last if nodes.made_by(last, "Mul") else None, None):
            tracer = self._tracer(member.dtype, functools.partial(is_open, product))
            with contextlib.suppress(Declined):
                return jobs.without_a_program(self._traced(member.node, tracer))
        decline("its rows are neither gathered nor scaled")


def _values_read(results: Iterable[Tensor]) -> list[ir.Value]:
    """Not those that are only measured: pruning finds their shapes without computing them."""
    return [x.value for x in ancestors(results, lambda x: x.op != "Shape") if x.value is not None]


def _with_descendants(graph: ir.Graph, first: set[ir.Node]) -> set[ir.Node]:
    found = set(first)
    for node in graph if first else ():
        if any(x.producer() in found for x in inputs(node)):
            found.add(node)
    return found
