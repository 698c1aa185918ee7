"""Making each scatter from an input to an output wait for the gathers of that input, so that they may share."""

from __future__ import annotations

import collections
import functools
import operator

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import emit, nodes
from onnx_ops.graph.expression import INT64, Tensor, at_most, cast, constant
from onnx_ops.graph.nodes import inputs, is_op, is_typed
from onnx_ops.passes import editing
from onnx_ops.passes.analysis import sharing
from onnx_ops.passes.analysis.inference import leaf


def may_be_needed(graph: ir.Graph) -> bool:
    return any(len(source.consumers()) > 1 for source, _, _ in sharing.updates(graph))


def put_reads_first(graph: ir.Graph) -> None:
    """The graph's values must bear inferred shapes."""
    readers = {
        writer: sharing.reach(source).readers for source, _, writer in sharing.updates(graph) if _is_large(source)
    }
    order = sharing.Order(graph, [reader for found in readers.values() for reader in found])
    places = _with_writers_last(graph, set(readers))
    has_waits = False
    for writer, found in readers.items():
        late = [x for x in found if not order.precedes(x, writer) and not is_op(x, "Identity", "Reshape")]
        # Every wait agrees with one order of the nodes, so they cannot close a cycle.
        if late and all(_can_be_awaited(x) and places.get(x, len(places)) < places[writer] for x in late):
            has_waits |= _wait(writer, late)
    if has_waits:
        graph.sort()


def _is_large(source: ir.Value) -> bool:
    if not is_typed(source) or source.dtype == ir.DataType.STRING:
        return False
    return not at_most(leaf(source).numel, targets.tuning().small)


def _can_be_awaited(reader: ir.Node) -> bool:
    return is_op(reader, *nodes.GATHERS, "Slice") and is_typed(reader.outputs[0])


def _with_writers_last(graph: ir.Graph, writers: set[ir.Node]) -> dict[ir.Node, int]:
    """Each node's place in an order that runs a writer only when nothing else can."""
    followers, lacking = collections.defaultdict(list), {}
    for node in graph:
        used = (x.producer() for member in (node, *nodes.within(node)) for x in inputs(member))
        sources = {source for source in used if source is not None and source.graph is graph}
        lacking[node] = len(sources)
        for source in sources:
            followers[source].append(node)
    ready: collections.deque[ir.Node] = collections.deque()
    places: dict[ir.Node, int] = {}
    freed = [node for node in graph if not lacking[node]]
    while freed or ready:
        for node in freed:
            ready.append(node) if node in writers else ready.appendleft(node)
        places[node := ready.popleft()] = len(places)
        for follower in followers[node]:
            lacking[follower] -= 1
        freed = [follower for follower in followers[node] if not lacking[follower]]
    return places


def _wait(writer: ir.Node, readers: list[ir.Node]) -> bool:
    """Add to the writer's index a zero that needs the readers. False if it has no such index."""
    position = 2 if writer.op_type == "TensorScatter" else 1
    given = writer.inputs[position] if position < len(writer.inputs) else None
    if given is None or not is_typed(given):
        return False
    zero, index = functools.reduce(operator.add, (_zero_after(leaf(x.outputs[0])) for x in readers)), leaf(given)
    writer.replace_input_with(position, editing.emitted(index + cast(zero, index.dtype), writer))
    return True


def _zero_after(x: Tensor) -> Tensor:
    """A zero that no optimizer can foresee, as it depends on an element of `x`."""
    first = emit.sliced(Tensor(x.dtype, (2,), "Reshape", (x, constant([-1]))), 0, 0, 1, 1)
    number = emit.grand_total(cast(first, ir.DataType.FLOAT))
    return cast(number < number, INT64)
