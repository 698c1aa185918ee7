"""Turn expressions into ONNX nodes, in a tracer's graph or in one of the caller's own."""

from __future__ import annotations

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
from onnx_ops.graph.expression import BOOL, INT32, INT64, Body, Branch, Tensor, ancestors, is_on_host, is_size

OPSET = 18

_MIXING = frozenset({"Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Where", "Concat", "Xor"})
_MIXING |= {"Equal", "Less", "Greater", "GreaterOrEqual"}
_COPIED = (BOOL, INT32, INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE)

_NEXT_CALL = "onnx_ops.next_call"
_traced_calls = itertools.count()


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
    require(opset >= OPSET, f"the graph has opset {opset}, and these nodes need opset {OPSET} or later")
    if _NEXT_CALL not in graph.meta:  # once for each graph, so that many calls take linear time
        names = (x.name or "" for node in ir.traversal.RecursiveGraphIterator(graph) for x in node.outputs)
        used = [int(number) for name in names for number in re.findall(r"_call(\d+)_", name)]
        graph.meta[_NEXT_CALL] = max(used, default=-1) + 1
    graph.meta[_NEXT_CALL] += 1
    return _into_graph(graph, f"{graph.name}_call{graph.meta[_NEXT_CALL] - 1}_", before, opset)


def _into_graph(graph: ir.Graph, prefix: str, before: ir.Node | None = None, opset: int = OPSET) -> Sink:
    numbers = itertools.count()

    def add(op: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any], output_count: int) -> ir.Node:
        name = f"{prefix}{op}_{next(numbers)}"
        node = ir.node(op, inputs, attributes, num_outputs=output_count, version=opset, name=name)
        for position, output in enumerate(node.outputs):
            output.name = f"{name}_{position}"
        graph.insert_before(before, node) if before else graph.append(node)
        return node

    return Sink(add, prefix)


def annotate(value: ir.Value, tensor: Tensor) -> ir.Value:
    """Give a value its tensor's type and shape. Sizes made up in a lowering stay unnamed."""
    dims = [dim if isinstance(dim, int) else dim.name if dim.name.isidentifier() else None for dim in tensor.shape]
    value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(dims)
    return value


def record(op: str, results: Sequence[Tensor], substitutes: Mapping[Tensor, Tensor], sink: Sink) -> list[ir.Value]:
    """A new value for each result. Nodes that a substitute does not need take it in place of its original."""
    recorder = _Recorder(op, sink, itertools.count())
    for original, substitute in substitutes.items():
        recorder.values[original] = recorder.value(substitute)
    return recorder.outputs(results)


@dataclasses.dataclass
class _Recorder:
    """Records each distinct node once. What a Loop's body need not repeat goes to the `outer` graph."""

    op: str
    sink: Sink
    numbers: Iterator[int]
    outer: _Recorder | None = None
    values: dict[Tensor, ir.Value] = dataclasses.field(default_factory=dict)
    nodes: dict[Hashable, Sequence[ir.Value]] = dataclasses.field(default_factory=dict)
    own: set[ir.Value] = dataclasses.field(default_factory=set)

    def value(self, result: Tensor) -> ir.Value:
        for tensor in ancestors([result], lambda x: self._known(x) is None):
            if (known := self._known(tensor)) is None:
                inputs = tuple(self.values[x] if x else None for x in tensor.inputs)
                known = self._outputs(tensor, self._kept_on_device(tensor, inputs))[tensor.output]
            self.values[tensor] = known
        return self.values[result]

    def _kept_on_device(self, tensor: Tensor, inputs: tuple[ir.Value | None, ...]) -> tuple[ir.Value | None, ...]:
        """With CUDA, ONNX Runtime moves a node to the CPU if it reads only sizes, constants and the graph's inputs."""
        given = [x for x in tensor.inputs if x and self.values[x].producer() is None and not x.holds_sizes]
        others = [x for x in tensor.inputs if x and x not in given]
        target = targets.current()
        pays = tensor.op in _MIXING or (tensor.op == "Gather" and not target.minds_cpu)  # which may read only a little
        if not (given and pays and target.minds_gpu and is_on_host(others)):
            return inputs

        def copied(x: Tensor) -> ir.Value:
            return self._outputs(Tensor(x.dtype, (), "Or" if x.dtype == BOOL else "Max"), (self.values[x],) * 2)[0]

        return tuple(
            copied(x) if x and x in given and x.dtype in _COPIED else v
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

    def _visible(self) -> dict[Tensor, ir.Value]:
        return self.outer._visible() | self.values if self.outer else self.values

    def _known(self, tensor: Tensor) -> ir.Value | None:
        if tensor in self.values:
            return self.values[tensor]
        return self.outer._known(tensor) if self.outer else tensor.value

    def _outputs(self, tensor: Tensor, inputs: tuple[ir.Value | None, ...]) -> Sequence[ir.Value]:
        if self.outer and self.own.isdisjoint(inputs) and tensor.op not in ("If", "Loop"):
            return self.outer._outputs(tensor, inputs)
        key = (tensor.op, inputs, *((name, _fingerprint(value)) for name, value in tensor.attributes.items()))
        if key not in self.nodes:
            attributes = {name: self._attribute(value) for name, value in tensor.attributes.items()}
            node = self.sink.add(tensor.op, inputs, attributes, tensor.output_count)
            if tensor.label:  # ONNX Runtime names the failing node
                node.name = f"{self.op}: {tensor.label} ({self.sink.prefix}{next(self.numbers)})"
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
        for operand in branch.operands:
            self.value(operand)
        graph, sink = self._subgraph("branch")
        # Sizes are computed again inside: on CUDA, one from outside would be copied to the device and back.
        shared = {tensor: value for tensor, value in self._visible().items() if not is_size(tensor)}
        inner = _Recorder(self.op, sink, self.numbers, values=shared)
        graph.outputs.extend(inner.outputs(branch.results))
        return graph

    def _body(self, body: Body) -> ir.Graph:
        graph, sink = self._subgraph("loop")
        step = annotate(ir.Value(name=f"{sink.prefix}step"), body.step)
        going = annotate(ir.Value(name=f"{sink.prefix}going"), Tensor(BOOL, ()))
        states = {x: annotate(ir.Value(name=f"{sink.prefix}state{i}"), x) for i, x in enumerate(body.states)}
        graph.inputs.extend([step, going, *states.values()])
        inner = _Recorder(self.op, sink, self.numbers, self, {body.step: step, **states}, own={step, *states.values()})
        results = inner.outputs(body.results)
        for value in (*states.values(), *results) if body.carries_sequence else ():
            value.type, value.shape = ir.SequenceType(ir.TensorType(body.states[0].dtype)), None
        graph.outputs.extend([annotate(sink.add("Identity", [going], {}, 1).outputs[0], Tensor(BOOL, ())), *results])
        return graph


def _fingerprint(value: Any) -> Hashable:
    # Bytes, because 0.0 == -0.0.
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value
