"""Turn an expression into ONNX nodes, in the exporter's graph or in one of the caller's own."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from onnxscript import ir, opset18

from onnx_ops.graph.expression import BOOL, Body, Branch, Tensor

Sink = Callable[[str, Sequence["ir.Value | None"], dict[str, Any]], Sequence[ir.Value]]

# The optimizer inlines the branch of a constant condition as it is, so names must differ between calls.
_branch_numbers = itertools.count()
_SIZE_ARITHMETIC = frozenset({"Constant", "Add", "Sub", "Mul", "Div", "Less", "Equal", "Where", "Concat", "Gather"})


def through_evaluator(op: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any]) -> Sequence[ir.Value]:
    """Hand a node to onnxscript's current evaluator, which is how the exporter collects them."""
    operator = opset18[op]
    if op == "Loop":  # by name, as the exporter misreads a variadic input that follows other inputs
        outputs = operator(M=inputs[0], cond=inputs[1], v_initial=inputs[2:], **attributes)
    else:
        outputs = operator(*inputs, **attributes)
    outputs = [outputs] if isinstance(outputs, ir.Value) else outputs
    # The exporter spells out defaults, and TensorRT refuses even reduction="none".
    node = outputs[0].producer()
    for name in set(node.attributes) - set(attributes):
        del node.attributes[name]
    return outputs


def into_graph(graph: ir.Graph, prefix: str) -> Sink:
    def append(op: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any]) -> Sequence[ir.Value]:
        node = ir.node(op, inputs, attributes, num_outputs=2 if op == "TopK" else 1, version=18)
        for position, output in enumerate(node.outputs):
            output.name = f"{prefix}{op}_{len(graph)}_{position}"
        graph.append(node)
        return node.outputs

    return append


def annotate(value: ir.Value, tensor: Tensor) -> ir.Value:
    """Give a value its tensor's type and shape. Sizes made up in a lowering stay unnamed."""
    dims = [dim if isinstance(dim, int) else dim.name if dim.name.isidentifier() else None for dim in tensor.shape]
    value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(dims)
    return value


def record(result: Tensor, sink: Sink) -> ir.Value:
    if not result.op:  # the exporter renames what it is given, so an argument must never be returned
        result = Tensor(result.dtype, result.shape, "Identity", (result,))
    return _Recorder(sink).value(result)


@dataclasses.dataclass
class _Recorder:
    """Records each distinct node once. What a Loop's body need not repeat goes to the `outer` graph."""

    sink: Sink
    outer: _Recorder | None = None
    values: dict[Tensor, ir.Value] = dataclasses.field(default_factory=dict)
    nodes: dict[Hashable, Sequence[ir.Value]] = dataclasses.field(default_factory=dict)
    own: set[ir.Value] = dataclasses.field(default_factory=set)

    def value(self, tensor: Tensor) -> ir.Value:
        if tensor.value is not None:
            return tensor.value
        if tensor not in self.values:
            inputs = tuple(self.value(x) if x else None for x in tensor.inputs)
            self.values[tensor] = self._outputs(tensor, inputs)[tensor.output]
        return self.values[tensor]

    def _outputs(self, tensor: Tensor, inputs: tuple[ir.Value | None, ...]) -> Sequence[ir.Value]:
        if self.outer and self.own.isdisjoint(inputs):
            return self.outer._outputs(tensor, inputs)
        key = (tensor.op, inputs, *((name, _fingerprint(value)) for name, value in tensor.attributes.items()))
        if key not in self.nodes:
            attributes = {name: self._attribute(value) for name, value in tensor.attributes.items()}
            self.nodes[key] = self.sink(tensor.op, inputs, attributes)
            self.own.update(self.nodes[key])
        return self.nodes[key]

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, Body):
            return self._body(value)
        if isinstance(value, Branch):
            return self._branch(value)
        return ir.tensor(value) if isinstance(value, np.ndarray) else value

    def _branch(self, branch: Branch) -> ir.Graph:
        for operand in branch.operands:
            self.value(operand)
        name = f"branch{next(_branch_numbers)}"
        graph = ir.Graph([], [], nodes=[], name=name, opset_imports={"": 18})
        # Sizes are computed again inside: on CUDA, one from outside would be copied to the device and back.
        shared = {tensor: value for tensor, value in self.values.items() if not _is_size(tensor)}
        inner = _Recorder(into_graph(graph, f"{name}_"), values=shared)
        graph.outputs.append(annotate(inner.value(branch.result), branch.result))
        return graph

    def _body(self, body: Body) -> ir.Graph:
        prefix = f"loop{len(self.nodes)}_"  # names must differ from those of the enclosing graph
        step = annotate(ir.Value(name=f"{prefix}step"), body.step)
        going = annotate(ir.Value(name=f"{prefix}going"), Tensor(BOOL, ()))
        state = ir.Value(name=f"{prefix}state")
        graph = ir.Graph([step, going, state], [], nodes=[], name=f"{prefix}body", opset_imports={"": 18})
        append = into_graph(graph, prefix)
        inner = _Recorder(append, self, {body.step: step, body.state: state}, own={step, state})
        result = inner.value(body.result)
        for value in (state, result):
            if body.carries_sequence:
                value.type = ir.SequenceType(ir.TensorType(body.state.dtype))
            else:
                annotate(value, body.state)
        graph.outputs.extend([annotate(append("Identity", [going], {})[0], Tensor(BOOL, ())), result])
        return graph


def _is_size(tensor: Tensor) -> bool:
    if tensor.op in _SIZE_ARITHMETIC:
        return all(x and _is_size(x) for x in tensor.inputs)
    return tensor.op == "Shape"


def _fingerprint(value: Any) -> Hashable:
    # Bytes, because 0.0 == -0.0.
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value
