"""Computing sizes within the subgraphs that read them.

On CUDA, ONNX Runtime keeps sizes on the host. It overlooks that an If or a Loop on the device still needs one from
outside, and may give its buffer to a later node first.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import nodes
from onnx_ops.passes import editing

_ON_SIZES = (*nodes.ELEMENTWISE, *nodes.RESHAPING, "Gather", "Slice", "Concat", "ReduceProd")


def measure_within(model: ir.Model) -> None:
    graphs = list(model.graph.subgraphs())
    if not (graphs and targets.current().minds_gpu):
        return
    sizes, numbers = _sizes_in(model.graph), itertools.count()
    for graph in graphs:
        copier = _Copier(graph, sizes, numbers)
        for node in list(graph):
            for position, value in enumerate(node.inputs):
                node.replace_input_with(position, value and copier.own(value))
        editing.prune(list(copier.copies))


def _sizes_in(main: ir.Graph) -> set[ir.Value]:
    """The values that are computed from shapes and constants alone, and are no constants themselves."""
    found: set[ir.Value] = set()
    for node in nodes.all_nodes(main):
        follows = nodes.is_op(node, *_ON_SIZES) and not nodes.is_a_check(node) and not found.isdisjoint(node.inputs)
        if nodes.is_op(node, "Shape", "Size") or (
            follows and all(x in found or _is_constant(x) for x in nodes.inputs(node))
        ):
            found.update(node.outputs)
    return found


def _is_constant(value: ir.Value) -> bool:
    return value.const_value is not None or nodes.made_by(value, "Constant") is not None


class _Copier:
    def __init__(self, graph: ir.Graph, sizes: set[ir.Value], numbers: Iterator[int]) -> None:
        self._graph, self._sizes, self._numbers = graph, sizes, numbers
        self._first = graph[0] if len(graph) else None
        self.copies: dict[ir.Value, ir.Value] = {}

    def own(self, value: ir.Value) -> ir.Value:
        node = value.producer()
        if node is None or node.graph is self._graph or value not in self._sizes:
            return value
        if value not in self.copies:
            operands = node.inputs if nodes.is_op(node, "Shape", "Size") else [x and self.own(x) for x in node.inputs]
            name = f"{value.name}_within_{next(self._numbers)}"
            copy = ir.Node("", node.op_type, operands, node.attributes.values(), name=name, version=node.version)
            (result,) = copy.outputs
            result.name, result.type, result.shape = name, value.type, value.shape
            assert self._first is not None
            self._graph.insert_before(self._first, copy)
            self.copies[value] = result
        return self.copies[value]
