"""Which outputs may be bound to the buffer of an input.

Before it orders the nodes, a runtime inlines functions and constant Ifs, removes, copies and fuses nodes, and hands
buffers on. So each step below works from a list of what is known to be safe, and all else counts as unsafe.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence

from onnxscript import ir

from onnx_ops.graph import nodes
from onnx_ops.graph.nodes import GATHERS, SCATTERS, inputs, is_op, is_standard, made_by, unwrapped

Pair = tuple[ir.Value, ir.Value]  # an input and an output

_REDUCING = tuple(f"Reduce{name}" for name in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare"))
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_FUNCTIONS = ("Neg", "Abs", "Exp", "Log", "Sqrt", "Tanh", "Sigmoid", "Relu", "Softmax")
# These write a new tensor, and are neither removed nor copied for each of their readers.
_SOLID = (*GATHERS, *SCATTERS, *_FUNCTIONS, "MatMul", "Gemm")
# Whatever a runtime makes of these still waits for the contents of all their inputs, or of their first.
_NEED_ALL = (*_SOLID, *_REDUCING, *_ARITHMETIC, "Concat", "Pow", "Max", "Min", "Less", "Greater", "Equal", "Where")
_VIEWS = (*nodes.RESHAPING, "Identity", "Cast", "CastLike", "Transpose", "Expand", "Tile", "Slice", "Split")
_NEED_THE_FIRST = (*_VIEWS, "Erf", "Gelu", "Reciprocal", "LayerNormalization")


@dataclasses.dataclass(frozen=True)
class Aliases:
    """Where an input's contents may still lie in its buffer, and the nodes that may read them there."""

    values: frozenset[ir.Value]
    readers: tuple[ir.Node, ...]


def updates(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.Value, ir.Node]]:
    """Each input that a scatter turns into an output, with that output and that scatter."""
    for output in graph.outputs:
        scatter = made_by(unwrapped(output), *SCATTERS)
        if scatter and (source := unwrapped(inputs(scatter)[0])).is_graph_input():
            yield source, output, scatter


def safe_updates(graph: ir.Graph) -> list[tuple[ir.Value, ir.Value, ir.Node]]:
    found = list(updates(graph))
    causes = obstacles(graph, [(source, output) for source, output, _ in found])
    return [update for update, cause in zip(found, causes, strict=True) if cause is None]


def obstacles(graph: ir.Graph, pairs: Sequence[Pair]) -> list[str | None]:
    """For each pair, why binding both to one buffer is not certain to be safe, or None if it is."""
    reaches = [reach(source) for source, _ in pairs]
    order = Order(graph, [reader for found in reaches for reader in found.readers])
    return [_obstacle(*pair, found, order) for pair, found in zip(pairs, reaches, strict=True)]


def _obstacle(source: ir.Value, output: ir.Value, found: Aliases, order: Order) -> str | None:
    if source.dtype != output.dtype or not _may_be_as_large(source, output):
        return "their types or shapes differ"
    writer = unwrapped(output).producer()
    if writer is None:
        return None if unwrapped(output) is source else "the output is another input, or a constant"
    if not _writes_safely(writer, source, found):
        return f"{nodes.described(writer)} writes the output, and may read the input while it does"
    written = nodes.through(output, "Identity")
    if any(x.is_graph_output() and x not in written for x in found.values):
        return "another output may lie in the input's buffer"
    for reader in found.readers:
        if not order.precedes(reader, writer) and reader.outputs[0] not in written:
            return f"{nodes.described(reader)} may read the input after {nodes.described(writer)} has overwritten it"
    return None


def _writes_safely(writer: ir.Node, source: ir.Value, found: Aliases) -> bool:
    shared = [position for position, x in enumerate(writer.inputs) if x in found.values]
    if is_op(writer, *SCATTERS):
        return not shared or (shared == [0] and unwrapped(inputs(writer)[0]) is source)
    if is_op(writer, *_ARITHMETIC):  # it might be fused with what made an operand
        return all(x.producer() is None or made_by(x, "Constant") for x in inputs(writer))
    return not shared and is_op(writer, "Concat", "Slice", *GATHERS) and _is_solid(writer)


def reach(source: ir.Value) -> Aliases:
    """A node that is not known to be solid may hand the buffer on, or be fused into its readers."""
    values, pending = {source}, [source]
    readers: dict[ir.Node, None] = {}
    while pending:
        for reader in pending.pop().consumers():
            if reader in readers or is_op(reader, "Shape", "Size"):
                continue
            readers[reader] = None
            if not _is_solid(reader):
                values.update(reader.outputs)
                pending += reader.outputs
    return Aliases(frozenset(values), tuple(readers))


def _is_solid(node: ir.Node) -> bool:
    if is_op(node, *_REDUCING):
        return not nodes.attribute(node, "noop_with_empty_axes", 0) or _has_axes(node)
    if is_op(node, "Slice"):  # one that takes everything is removed
        return not _may_be_as_large(inputs(node)[0], node.outputs[0])
    if is_op(node, "Concat"):  # a runtime cannot count on a dynamic size being 0
        return sum(x.shape is not None and 0 not in x.shape for x in inputs(node)) > 1
    return is_op(node, *_SOLID)


def _has_axes(reduction: ir.Node) -> bool:
    axes = nodes.stored(reduction.inputs[1]) if len(reduction.inputs) > 1 else None
    return axes is not None and axes.size > 0


def _may_be_as_large(one: ir.Value, other: ir.Value) -> bool:
    if one.shape is None or other.shape is None:
        return True
    if len(one.shape) != len(other.shape):
        is_static = one.shape.is_static() and other.shape.is_static()
        return not is_static or math.prod(one.shape.numpy()) == math.prod(other.shape.numpy())
    pairs: list[tuple[object, object]] = list(zip(one.shape, other.shape, strict=True))
    return all(a == b or not (isinstance(a, int) and isinstance(b, int)) for a, b in pairs)


class Order:
    """Which of some nodes are certain to have ended when another starts. One sweep answers for all."""

    def __init__(self, graph: ir.Graph, watched: Sequence[ir.Node]) -> None:
        self._bits = {node: 1 << number for number, node in enumerate(dict.fromkeys(watched))}
        self._ended: dict[ir.Node | None, int] = {}
        for node in graph if self._bits else ():
            self._ended[node] = self._bits.get(node, 0) if _runs_as_one(node) else 0
            for value in _awaited(node):
                self._ended[node] |= self._ended.get(value.producer(), 0)

    def precedes(self, reader: ir.Node, writer: ir.Node) -> bool:
        """A node counts as preceding itself. One in a subgraph precedes none."""
        return reader is writer or bool(self._ended.get(writer, 0) & self._bits[reader])


def _runs_as_one(node: ir.Node) -> bool:
    """A function or an If may be inlined, and then part of it may run later than the result that was waited for."""
    return is_standard(node) and not nodes.subgraphs(node)


def _awaited(node: ir.Node) -> list[ir.Value]:
    if is_op(node, *_NEED_ALL):
        return inputs(node)
    return inputs(node)[:1] if is_op(node, *_NEED_THE_FIRST) else []
