"""Writing the op of a converted loop or branch as ONNX, around the graph that its body was translated to."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from onnxscript import ir

from onnx_ops.exporter.capture.control import regions
from onnx_ops.exporter.capture.control.regions import Gathered, Region
from onnx_ops.exporter.translate import checks
from onnx_ops.graph import internals, nodes, record
from onnx_ops.graph.expression import BOOL, DOMAIN, INT64, OWN

_STAND_IN = "Region"
# Each insertion into a sequence takes ONNX Runtime time in proportion to its length. So a long loop goes in blocks.
_STEPS_IN_A_BLOCK = 256
_names = itertools.count()


@dataclasses.dataclass(frozen=True)
class BodyGraph:
    """The graph of all of a body's paths. If it `has_checks`, their zero is one more output."""

    graph: ir.Graph
    has_checks: bool
    opsets: Mapping[str, int]


def entries() -> dict[Any, Callable[..., Any]]:
    def region(tensors: Any, numbers: Any, number: int) -> Any:
        def as_a_value(x: Any) -> ir.Value:
            return x if isinstance(x, ir.Value) else internals.trace("Constant", [], {"value_int": x}, 1).outputs[0]

        inputs = [*tensors, *map(as_a_value, numbers)] or [as_a_value(0)]
        count = 1 + len(regions.numbered(number).results)
        return list(internals.trace(f"{OWN}{_STAND_IN}", inputs, {"number": number}, count).outputs)

    return {regions.REGION: region}


def write(model: ir.Model, bodies: Mapping[int, BodyGraph]) -> None:
    """In place of the nodes that `entries` made."""
    for node in [x for x in model.graph if (x.domain, x.op_type) == (DOMAIN, _STAND_IN)]:
        region, writer = regions.numbered(nodes.attribute(node, "number")), _Writer()
        body = bodies[region.number]
        model.opset_imports.update({**body.opsets, **model.opset_imports})
        if region.is_a_loop:
            zero, *results = _Loop(region, body, nodes.inputs(node), node.outputs[1:]).written(writer)
        else:
            _, *results = writer.inline(body, nodes.inputs(node))
            zero = results.pop() if body.has_checks else writer.constant([0])
        copies = [writer.add("Identity", x, like=old) for x, old in zip((zero, *results), node.outputs, strict=True)]
        model.graph.insert_before(node, writer.nodes)
        ir.convenience.replace_all_uses_with(node.outputs, copies, replace_graph_outputs=True)
        model.graph.remove(node, safe=True)
        for copy, old in zip(copies, node.outputs, strict=True):
            copy.name = old.name
        if body.has_checks:
            checks.note_a_zero(copies[0])


class _Writer:
    """It collects the nodes of one graph, under names that no other has."""

    def __init__(self) -> None:
        self.nodes: list[ir.Node] = []

    def many(
        self, op: str, inputs: Sequence[ir.Value | None], likes: Sequence[ir.Value | None], **attributes: Any
    ) -> list[ir.Value]:
        name = f"{op}_of_a_loop_{next(_names)}"
        node = ir.node(op, inputs, attributes, num_outputs=len(likes), name=name, version=record.OPSET)
        for position, (value, like) in enumerate(zip(node.outputs, likes, strict=True)):
            value.name = f"{name}_{position}"
            if like is not None:
                value.type, value.shape = like.type, like.shape and like.shape.copy()
        self.nodes.append(node)
        return list(node.outputs)

    def add(self, op: str, *inputs: ir.Value, like: ir.Value | None = None, **attributes: Any) -> ir.Value:
        return self.many(op, inputs, [like], **attributes)[0]

    def constant(self, numbers: Any) -> ir.Value:
        tensor = ir.tensor(np.array(numbers))
        return self.add("Constant", like=_value(tensor.dtype, tensor.shape.numpy()), value=tensor)

    def inline(self, body: BodyGraph, inputs: Sequence[ir.Value]) -> list[ir.Value]:
        """A copy of the body's nodes, on these inputs. Returns its outputs."""
        graph, prefix = body.graph.clone(), f"body{next(_names)}_"
        for inner in (graph, *graph.subgraphs()):
            inner.name = f"{prefix}{inner.name}"
            for value in (*inner.inputs, *(x for node in inner for x in node.outputs)):
                value.name, value.shape = f"{prefix}{value.name}", value.shape and _with_own_names(value.shape, prefix)
            for node in inner:
                node.name = f"{node.name} ({prefix[:-1]})"
        for stored in list(graph.initializers.values()):
            constant = self.add("Constant", like=stored, value=stored.const_value)
            ir.convenience.replace_all_uses_with(stored, constant, replace_graph_outputs=True)
        outer = dict(zip(graph.inputs, inputs, strict=False))
        outputs, members = [outer.get(x, x) for x in graph.outputs], list(graph)
        for node in nodes.all_nodes(graph):
            for position, operand in enumerate(node.inputs):
                node.replace_input_with(position, operand and outer.get(operand, operand))
        graph.outputs.clear()
        graph.remove(members)
        self.nodes += members
        return outputs

    def as_a_body(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], likes: Sequence[ir.Value]) -> ir.Graph:
        """A graph's outputs must be distinct, and its own. A copy of a sequence would take time."""
        own = [
            x if isinstance(x.type, ir.SequenceType) else self.add("Identity", x, like=like)
            for x, like in zip(outputs, likes, strict=True)
        ]
        return ir.Graph(inputs, own, nodes=self.nodes, name=f"loop_{next(_names)}")


def _with_own_names(shape: ir.Shape, prefix: str) -> ir.Shape:
    """One translation serves all bodies that are alike, whose data-dependent sizes differ."""
    return ir.Shape(
        [x if isinstance(x, int) else x.value and re.sub(r"\b(u\d+)\b", rf"{prefix}\1", x.value) for x in shape]
    )


def _value(dtype: ir.DataType, dims: Sequence[Any] = ()) -> ir.Value:
    return ir.Value(name=f"state_{next(_names)}", type=ir.TensorType(dtype), shape=ir.Shape(dims))


def _state_like(value: ir.Value) -> ir.Value:
    """Its sizes may differ from step to step, so only numbers stay."""
    if isinstance(value.type, ir.SequenceType):
        return ir.Value(name=f"state_{next(_names)}", type=value.type)
    assert value.dtype is not None and value.shape is not None
    return _value(value.dtype, [x if isinstance(x, int) else None for x in value.shape])


class _Loop:
    def __init__(
        self, region: Region, body: BodyGraph, inputs: Sequence[ir.Value], results: Sequence[ir.Value]
    ) -> None:
        self._region, self._body, self._results = region, body, results
        (self._count, self._starts), self._initial, self._empties, self._read = region.split(inputs)

    def written(self, writer: _Writer) -> list[ir.Value]:
        """The zero of its checks, and then the op's results."""
        zero = writer.constant([0])
        states = [*self._initial, *[zero] * self._body.has_checks]
        self._likes = [*self._results[: len(self._initial)], *[zero] * self._body.has_checks]
        if all(x.is_even for x in self._region.gathered):
            _, states, gathered = self._steps(writer, self._count, self._starts, None, states)
        else:
            states, gathered = self._in_blocks(writer, states)
        return [states.pop() if self._body.has_checks else zero, *states, *gathered]

    def _loop(self, writer: _Writer, inputs: Sequence[ir.Value], body: ir.Graph) -> list[ir.Value]:
        carried, stacked = body.inputs[2:], body.outputs[len(body.inputs) - 1 :]
        likes = [*carried, *(_value(x.dtype or INT64, [None, *(x.shape or ())]) for x in stacked)]
        results = writer.many("Loop", inputs, likes, body=body)
        writer.nodes[-1].metadata_props[nodes.LOOP] = self._region.place
        return results

    def _steps(
        self, writer: _Writer, count: ir.Value, starts: ir.Value, first: ir.Value | None, states: Sequence[ir.Value]
    ) -> tuple[ir.Value, list[ir.Value], list[ir.Value]]:
        """A Loop from the index `first`. Returns whether to go on after it, its states, and what it gathered."""
        how, inner = self._region.gathered, _Writer()
        lists = [self._sequence(writer, empty) for empty, x in zip(self._empties, how, strict=True) if not x.is_even]
        # As a number, since ONNX Runtime's CUDA provider crashes where a Loop's condition is also one of its states.
        reports = [writer.constant(1)] if first is not None and self._region.can_stop else []
        index, going, given = _value(INT64), _value(BOOL), [_state_like(x) for x in (*self._likes, *reports, *lists)]
        step, carried = index if first is None else inner.add("Add", index, first, like=index), len(self._initial)
        goes_on, *outputs = inner.inline(self._body, [step, *given[:carried], *self._read])
        goes_on = goes_on if self._region.can_stop else going
        zeros = [inner.add("Add", given[carried], outputs.pop())] if self._body.has_checks else []
        pieces = list(zip(outputs[carried:], how, strict=True))
        uneven = zip(given[len(given) - len(lists) :], (piece for piece, x in pieces if not x.is_even), strict=True)
        grown = [inner.add("SequenceInsert", held, piece, like=held) for held, piece in uneven]
        even = [piece for piece, x in pieces if x.is_even]
        results = [
            goes_on,
            *outputs[:carried],
            *zeros,
            *(inner.add("Cast", goes_on, to=INT64) for _ in reports),
            *grown,
            *even,
        ]
        body = inner.as_a_body([index, going, *given], results, [going, *given, *map(_state_like, even)])
        coming = iter(self._loop(writer, [count, starts, *states, *reports, *lists], body))
        states = [next(coming) for _ in states]
        going = writer.add("Cast", next(coming), to=BOOL) if reports else starts
        lists = [next(coming) for _ in lists]
        gathered = [
            self._unstacked(writer, next(coming), empty)
            if x.is_even
            else self._concatenated(writer, lists.pop(0), empty, x)
            for empty, x in zip(self._empties, how, strict=True)
        ]
        return going, states, gathered

    def _in_blocks(self, writer: _Writer, states: Sequence[ir.Value]) -> tuple[list[ir.Value], list[ir.Value]]:
        inner, lists = _Writer(), [self._sequence(writer, empty) for empty in self._empties]
        block, going, given = _value(INT64), _value(BOOL), [_state_like(x) for x in (*self._likes, *lists)]
        length = writer.constant(_STEPS_IN_A_BLOCK)
        first = inner.add("Mul", block, length, like=block)
        left = inner.add("Sub", self._count, first, like=block)
        has_more = inner.add("Greater", left, length, like=going)
        count = inner.add("Where", has_more, length, left, like=block)
        goes_on, after, gathered = self._steps(inner, count, inner.constant(True), first, given[: len(states)])
        grown = [
            inner.add("SequenceInsert", held, x, like=held)
            for held, x in zip(given[len(states) :], gathered, strict=True)
        ]
        body = inner.as_a_body(
            [block, going, *given], [inner.add("And", goes_on, has_more), *after, *grown], [going, *given]
        )
        results = self._loop(writer, [self._count, self._starts, *states, *lists], body)
        parts = zip(results[len(states) :], self._empties, self._region.gathered, strict=True)
        return results[: len(states)], [self._concatenated(writer, *part) for part in parts]

    @staticmethod
    def _sequence(writer: _Writer, empty: ir.Value) -> ir.Value:
        assert empty.type is not None
        return writer.add("SequenceConstruct", empty, like=ir.Value(type=ir.SequenceType(empty.type)))

    @staticmethod
    def _grown(empty: ir.Value, axis: int) -> ir.Value:
        assert empty.dtype is not None and empty.shape is not None
        return _value(empty.dtype, [None if place == axis else x for place, x in enumerate(empty.shape)])

    def _concatenated(self, writer: _Writer, pieces: ir.Value, empty: ir.Value, how: Gathered) -> ir.Value:
        return writer.add("ConcatFromSequence", pieces, like=self._grown(empty, how.axis), axis=how.axis)

    def _unstacked(self, writer: _Writer, stacked: ir.Value, empty: ir.Value) -> ir.Value:
        """After no steps the runtime does not know the other sizes, which the empty tensor has."""
        length = writer.add("Mul", *(writer.add("Shape", stacked, start=axis, end=axis + 1) for axis in (0, 1)))
        sizes = writer.add("Concat", length, writer.add("Shape", empty, start=1), axis=0)
        return writer.add("Reshape", stacked, sizes, like=self._grown(empty, 0), allowzero=1)
