"""A rough estimate of each node's time on a CPU, counted in elements that an elementwise operator could handle."""

from __future__ import annotations

import math
from collections.abc import Iterable

from onnxscript import ir

from onnx_ops.graph import nodes
from onnx_ops.graph.nodes import inputs, is_op, is_typed
from onnx_ops.passes.analysis.inference import dims

Costs = dict[ir.Node, float]

_UNKNOWN_LENGTH = 1024  # what a dynamic size counts as
_USUAL_NEIGHBOURS = 32
_PRODUCTS_PER_ELEMENT = 10
_BY_COORDINATES = 20  # an element that is moved or sorted by itself
_LEAST_SHARE = 0.1  # of a model's time, for a gain to be worth promising


def size(lengths: Iterable[object]) -> int:
    return math.prod(length if isinstance(length, int) else _UNKNOWN_LENGTH for length in lengths)


def neighbours(lengths: Iterable[object]) -> int:
    """Like `size`, for axes that count the neighbours of a node."""
    return math.prod(length if isinstance(length, int) else _USUAL_NEIGHBOURS for length in lengths)


def of(graph: ir.Graph) -> Costs:
    """Its values must bear inferred shapes."""
    return {node: _cost(node) for node in nodes.all_nodes(graph)}


def removed_nodes_matter(costs: Costs) -> bool:
    """Whether those that have left their graph since took a noticeable share of its time."""
    return matters((node for node in costs if node.graph is None), costs)


def matters(some: Iterable[ir.Node], costs: Costs) -> bool:
    return sum(costs.get(node, 0) for node in some) >= _LEAST_SHARE * sum(costs.values())


def _cost(node: ir.Node) -> float:
    if is_op(node, "Constant", "Shape", "Identity", *nodes.RESHAPING):
        return 0
    results = sum(map(_elements, node.outputs))
    if is_op(node, "MatMul", "Gemm", "Conv", "ConvTranspose") and is_typed(*node.inputs[:2]):
        left, right = inputs(node)[:2]
        terms = size(dims(left)[-1:] if node.op_type in ("MatMul", "Gemm") else dims(right)[1:])
        return results * (1 + terms / _PRODUCTS_PER_ELEMENT)
    if is_op(node, "ScatterND", "ScatterElements"):
        return results + _BY_COORDINATES * _elements(inputs(node)[2])
    return results * _BY_COORDINATES if is_op(node, *nodes.BY_COORDINATES, "TopK", "NonZero") else results


def _elements(value: ir.Value) -> int:
    return size(dims(value)) if is_typed(value) else 0
