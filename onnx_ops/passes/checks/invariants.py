"""The range of an index that enters or leaves a Loop. Translation knows ranges only within one graph."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from onnxscript import ir

from onnx_ops.graph import nodes
from onnx_ops.graph.nodes import attribute, inputs, is_op, is_typed, stored
from onnx_ops.passes.analysis import patterns
from onnx_ops.passes.analysis.inference import dims
from onnx_ops.passes.checks import roots


class Invariants:
    """By induction, a state holds only numbers that it started with, or that some step put into it."""

    def __init__(self, main: ir.Graph) -> None:
        loops = (node for node in nodes.all_nodes(main) if is_op(node, "Loop"))
        self._carried = dict(pair for loop in loops for pair in _carried_by(loop))

    def limit(self, index: ir.Value) -> float | None:
        """A number that all of its elements are below, which may be infinity. None if one may be negative."""
        pending, seen, limit = [index], {index}, 0.0
        while pending:
            value = pending.pop()
            if sources := self._carried.get(value) or _sources(value):
                pending += [x for x in sources if x not in seen]
                seen.update(sources)
            elif (own := _own_limit(value)) is None:
                return None
            else:
                limit = max(limit, own)
        return limit


def _carried_by(loop: ir.Node) -> Iterator[tuple[ir.Value, Sequence[ir.Value]]]:
    """Each state and each result, with the values whose elements it holds."""
    body = attribute(loop, "body")
    states, results = body.inputs[2:], body.outputs[1:]
    for state, first, following, last in zip(states, loop.inputs[2:], results, loop.outputs, strict=False):
        assert first is not None
        yield state, (first, following)
        yield last, (state,)
    for piece, stacked in zip(results[len(states) :], loop.outputs[len(states) :], strict=True):
        yield stacked, (piece,)


def _sources(value: ir.Value) -> Sequence[ir.Value]:
    """The values whose elements it holds, if its node only moves elements."""
    node = value.producer()
    if node is None:
        return ()
    if roots.keeps_every_element(node) or is_op(node, *roots.SELECTING):
        return inputs(node)[:1]
    if is_op(node, "If"):
        return [side.outputs[node.outputs.index(value)] for side in nodes.subgraphs(node)]
    if is_op(node, "Where"):
        return inputs(node)[1:]
    return inputs(node) if is_op(node, "Concat") else ()


def _own_limit(value: ir.Value) -> float | None:
    if (numbers := patterns.filling(value)) is not None:
        return None if (numbers < 0).any() else int(numbers.max(initial=0)) + 1
    if (node := nodes.made_by(value, "ArgMax", "ArgMin")) and is_typed(node.inputs[0]):
        length = dims(inputs(node)[0])[attribute(node, "axis", 0)]
        return length if isinstance(length, int) else math.inf
    if node := nodes.made_by(value, "Range"):
        start, _, step = map(stored, node.inputs)
        return math.inf if start is not None and step is not None and start >= 0 and step > 0 else None
    return None
