"""Turn expressions into ONNX nodes, in a tracer's graph or in one of the caller's own."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnxscript import ir

from onnx_ops import targets
from onnx_ops.errors import require
from onnx_ops.graph import internals
from onnx_ops.graph.expression import BOOL, DOMAIN, INT32, INT64, Body, Branch, Tensor, ancestors, is_on_host, is_size

OPSET = 18
TARGET = "onnx_ops.target"  # a key of a model's metadata
Rewrite = Callable[[Tensor], Tensor | None]

_MIXING = frozenset({"Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Where", "Concat", "Xor"})
_MIXING |= {"Equal", "Less", "Greater", "GreaterOrEqual"}
_COPIED = (BOOL, INT32, INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE)

# These say which target they were made for, so that `optimize` does not lower them a second time.
_SIGNED = frozenset({"ScatterND", "ScatterElements", "GatherND", "GatherElements", "TopK"})

_CALLS, _IN_A_PASS = "onnx_ops.calls", "onnx_ops.in_a_pass"
_traced_calls = itertools.count()
_made: contextvars.ContextVar[list[ir.Node] | None] = contextvars.ContextVar("onnx_ops nodes", default=None)


@dataclasses.dataclass(frozen=True)
class Sink:
    """Where nodes go. No name in their graph starts with `prefix` yet."""

    add: Callable[[str, Sequence[ir.Value | None], dict[str, Any], int], ir.Node]
    prefix: str


def into_tracer() -> Sink:
    # The optimizer inlines the branch of a constant condition as it is, so names must differ between calls.
    return Sink(internals.trace, f"call{next(_traced_calls)}_")


def into_host(values: Sequence[ir.Value], before: ir.Node | None) -> Sink:
    """The graph of these values, at its end or before one of its nodes."""
    graph, *others = {before.graph} if before else {value.graph for value in values}
    require(
        graph is not None and not others,
        "the arguments must belong to one graph: pass those of an outer graph through Identity",
    )
    assert graph is not None
    # A subgraph declares no opset, but its values may lead to the graph that does.
    sources = [x for value in values for x in (value, *getattr(value.producer(), "inputs", ())) if x]
    hosts = [graph, *(x.graph for x in sources if x.graph is not None)]
    declared = [host.opset_imports[name] for host in hosts for name in ("", "ai.onnx") if name in host.opset_imports]
    opset = declared[0] if declared else graph.opset_imports.setdefault("", OPSET)
    if _CALLS not in graph.meta:  # once for each graph, so that many calls take linear time
        _share_names(graph)
    fits = opset >= OPSET or _IN_A_PASS in graph.meta
    require(fits, f"the graph has opset {opset}, and these nodes need opset {OPSET} or later")
    return _into_graph(graph, f"{graph.name}_call{next(graph.meta[_CALLS])}_", before, max(opset, OPSET))


def start_pass(graph: ir.Graph) -> None:
    """Let a model's graphs take new nodes, whatever their opset: the caller will raise that if it must."""
    _share_names(graph)
    for inner in (graph, *graph.subgraphs()):
        inner.meta[_IN_A_PASS] = True


def _share_names(graph: ir.Graph) -> None:
    """Number the calls in a graph and its subgraphs together, and after those that it holds already."""
    graphs = [graph, *graph.subgraphs()]
    made = [node for inner in graphs for node in inner]
    names = [node.name or "" for node in made]  # a node keeps its name when its value takes over another
    names += [x.name or "" for x in (*(x for node in made for x in node.outputs), *graph.initializers.values())]
    used = [int(number) for name in names for number in re.findall(r"_call(\d+)_", name)]
    numbers = itertools.count(max(used, default=-1) + 1)
    for inner in graphs:
        inner.meta[_CALLS] = numbers


def _into_graph(graph: ir.Graph, prefix: str, before: ir.Node | None = None, opset: int = OPSET) -> Sink:
    numbers = itertools.count()

    def add(op: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any], output_count: int) -> ir.Node:
        domain, _, op = op.rpartition("::")
        name, version = f"{prefix}{op}_{next(numbers)}", None if domain else opset
        node = ir.node(op, inputs, attributes, domain=domain, num_outputs=output_count, version=version, name=name)
        for position, output in enumerate(node.outputs):
            output.name = f"{name}_{position}"
        graph.insert_before(before, node) if before else graph.append(node)
        if (made := _made.get()) is not None:
            made.append(node)
        return node

    return Sink(add, prefix)


@contextlib.contextmanager
def watched() -> Iterator[list[ir.Node]]:
    """The nodes that are added to a graph within, in order. A subgraph's come before the node that holds it."""
    made: list[ir.Node] = []
    token = _made.set(made)
    try:
        yield made
    finally:
        _made.reset(token)


def annotate(value: ir.Value, tensor: Tensor) -> ir.Value:
    """Give a value its tensor's type and shape. Sizes made up in a lowering stay unnamed."""
    dims = [dim if isinstance(dim, int) else dim.name if dim.name.isidentifier() else None for dim in tensor.shape]
    value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(dims)
    return value


def signature() -> str:
    return f"{DOMAIN} for {targets.current().name}{', with kernels' * targets.settings().has_kernels}"


def note_target(model: ir.Model, target: targets.Target) -> None:
    """So that `session` can refuse the model on CUDA."""
    if not target.is_safe_on_cuda:
        model.metadata_props[TARGET] = target.name


def is_signed(node: ir.Node) -> bool:
    """Whether we made this gather, scatter or TopK."""
    return signed_for(node.doc_string) is not None


def signed_for(doc_string: str | None) -> str | None:
    """The name of the target in a signature."""
    found = re.match(rf"{DOMAIN} for ([^,]+)", doc_string or "")
    return found[1] if found else None


def record(
    op: str,
    results: Sequence[Tensor],
    substitutes: Mapping[Tensor, Tensor],
    sink: Sink,
    recorded: dict[Tensor, ir.Value] | None = None,
    rewrite: Rewrite | None = None,
) -> list[ir.Value]:
    """A new value for each result. Nodes that a substitute does not need take it in place of its original.

    Tensors that are `recorded` already are not emitted again, and the new ones are added there.
    `rewrite` may give any node a replacement, or None to keep it.
    """
    recorder = _Recorder(op, sink, itertools.count(), rewrite, values={} if recorded is None else recorded)
    for original, substitute in substitutes.items():
        recorder.values[original] = recorder.value(substitute)
    return recorder.outputs(results)


@dataclasses.dataclass
class _Recorder:
    """Records each distinct node once. What a Loop's body need not repeat goes to the `outer` graph."""

    op: str
    sink: Sink
    numbers: Iterator[int]
    rewrite: Rewrite | None
    outer: _Recorder | None = None
    values: dict[Tensor, ir.Value] = dataclasses.field(default_factory=dict)
    nodes: dict[Hashable, Sequence[ir.Value]] = dataclasses.field(default_factory=dict)
    own: set[ir.Value] = dataclasses.field(default_factory=set)
    enclosing: _Recorder | None = None  # of a branch

    def value(self, result: Tensor) -> ir.Value:
        for tensor in ancestors([result], lambda x: self._known(x) is None):
            known = self._known(tensor)
            self.values[tensor] = self._emitted(tensor) if known is None else known
        return self.values[result]

    def _emitted(self, tensor: Tensor) -> ir.Value:
        if self.rewrite and (other := self.rewrite(tensor)) is not None:
            return self.value(other)
        inputs = tuple(self.values[x] if x is not None else None for x in tensor.inputs)
        return self._outputs(tensor, self._kept_on_device(tensor, inputs))[tensor.output]

    def _kept_on_device(self, tensor: Tensor, inputs: tuple[ir.Value | None, ...]) -> tuple[ir.Value | None, ...]:
        """With a GPU, ONNX Runtime moves a node to the CPU if it reads only sizes, constants and the graph's inputs."""
        target = targets.current()
        pays = tensor.op in _MIXING or (tensor.op == "Gather" and not target.minds_cpu)  # which may read only a little
        if not (pays and target.minds_gpu):
            return inputs
        given = {x for x in tensor.inputs if x is not None and self.values[x].producer() is None and not x.holds_sizes}
        if not (given and is_on_host(x for x in tensor.inputs if x is not None and x not in given)):
            return inputs

        def copied(x: Tensor) -> ir.Value:
            return self._outputs(Tensor(x.dtype, (), "And" if x.dtype == BOOL else "Max"), (self.values[x],) * 2)[0]

        return tuple(
            copied(x) if x is not None and x in given and x.dtype in _COPIED else v
            for x, v in zip(tensor.inputs, inputs, strict=True)
        )

    def outputs(self, results: Sequence[Tensor]) -> list[ir.Value]:
        """Distinct values made here, as a subgraph needs. The exporter too renames what it is given."""
        found: list[ir.Value] = []
        for result in results:
            value = self.value(result)
            if value not in self.own or value in found or not value.producer():
                value = self.sink.add("Identity", [value], {}, 1).outputs[0]
            found.append(annotate(value, result))
        return found

    def _known(self, tensor: Tensor) -> ir.Value | None:
        if tensor in self.values:
            return self.values[tensor]
        # A branch computes sizes again: on CUDA, one from outside would be copied to the device and back.
        if self.enclosing and (known := self.enclosing._known(tensor)) is not None and not is_size(tensor):
            return known
        return self.outer._known(tensor) if self.outer else tensor.value

    def _outputs(self, tensor: Tensor, inputs: tuple[ir.Value | None, ...]) -> Sequence[ir.Value]:
        if self.outer and self.own.isdisjoint(inputs) and tensor.op not in ("If", "Loop"):
            return self.outer._outputs(tensor, inputs)
        key = (tensor.op, inputs, *((name, _fingerprint(value)) for name, value in tensor.attributes.items()))
        if key not in self.nodes:
            attributes = {name: self._attribute(value) for name, value in tensor.attributes.items()}
            node = self.sink.add(tensor.op, inputs, attributes, tensor.output_count)
            if tensor.label:  # ONNX Runtime names the failing node
                node.name = f"{self.op}: {_fit_for_a_profile(tensor.label)} ({self.sink.prefix}{next(self.numbers)})"
            node.doc_string = signature() if tensor.op in _SIGNED else tensor.note or None
            self.nodes[key] = node.outputs
            self.own.update(node.outputs)
        return self.nodes[key]

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, Body):
            return self._body(value)
        if isinstance(value, Branch):
            return self._branch(value)
        return ir.tensor(value) if isinstance(value, np.ndarray) else value

    def _subgraph(self, kind: str) -> tuple[ir.Graph, Sink]:
        name = f"{self.sink.prefix}{kind}{next(self.numbers)}"
        graph = ir.Graph([], [], nodes=[], name=name, opset_imports={"": OPSET})
        return graph, _into_graph(graph, f"{name}_")

    def _branch(self, branch: Branch) -> ir.Graph:
        graph, sink = self._subgraph("branch")
        inner = _Recorder(self.op, sink, self.numbers, self.rewrite, enclosing=self)
        graph.outputs.extend(inner.outputs(branch.results))
        return graph

    def _body(self, body: Body) -> ir.Graph:
        graph, sink = self._subgraph("loop")
        step = annotate(ir.Value(name=f"{sink.prefix}step"), body.step)
        going = annotate(ir.Value(name=f"{sink.prefix}going"), Tensor(BOOL, ()))
        states = {x: annotate(ir.Value(name=f"{sink.prefix}state{i}"), x) for i, x in enumerate(body.states)}
        graph.inputs.extend([step, going, *states.values()])
        given = {body.step: step, **states}
        inner = _Recorder(self.op, sink, self.numbers, self.rewrite, self, given, own=set(given.values()))
        results = inner.outputs(body.results)
        for value in (*states.values(), *results) if body.carries_sequence else ():
            value.type, value.shape = ir.SequenceType(ir.TensorType(body.states[0].dtype)), None
        graph.outputs.extend([annotate(sink.add("Identity", [going], {}, 1).outputs[0], Tensor(BOOL, ())), *results])
        return graph


def _fit_for_a_profile(label: str) -> str:
    """ONNX Runtime writes a node's name into JSON as it is."""
    return " ".join(label.replace('"', "'").replace("\\", "/").split())


def _fingerprint(value: Any) -> Hashable:
    # Bytes, because 0.0 == -0.0.
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value
