"""The nodes of many graphs as calls, of which equal ones are the same object."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from onnxscript import ir

from onnx_ops.graph import nodes

Paths = int  # a set of them, as bits
_STACK_TRACE = "pkg.torch.onnx.stack_trace"
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")


@dataclasses.dataclass(frozen=True)
class Form:
    """What is known of a value, on every path that has it."""

    dtype: ir.DataType | None = None
    dims: tuple[int | str | None, ...] | None = None

    @staticmethod
    def of(value: ir.Value) -> Form:
        dims = None if value.shape is None else tuple(x if isinstance(x, int) else x.value for x in value.shape)
        return Form(value.dtype if isinstance(value.type, ir.TensorType) else None, dims)

    def agrees_with(self, other: Form) -> bool:
        """In type and rank, as the two results of an If must."""
        if self.dims is None or other.dims is None:
            return False
        return self.dtype is not None and (self.dtype, len(self.dims)) == (other.dtype, len(other.dims))

    def __and__(self, other: Form) -> Form:
        if not self.agrees_with(other):
            return Form(self.dtype if self.dtype == other.dtype else None)
        return Form(
            self.dtype, tuple(a if a == b else None for a, b in zip(self.dims or (), other.dims or (), strict=True))
        )


@dataclasses.dataclass(frozen=True)
class Alternatives:
    """In place of a node: the second operand if the first is true, and otherwise the third."""

    place: str


class Result(NamedTuple):
    call: Call
    position: int = 0

    @property
    def form(self) -> Form:
        return self.call.forms[self.position]


@dataclasses.dataclass(eq=False)
class Call:
    work: Hashable  # all that decides its results, but for its operands
    operands: tuple[Result | None, ...]  # a node's inputs, and then what its subgraphs read from outside
    model: ir.Node | ir.Value | Alternatives  # a value is an input or a weight
    forms: list[Form]
    origin: Hashable  # equal for the same line of Python, at the same stage of two paths
    paths: Paths  # on which it is computed, so that computing it does no harm
    true_on: Paths = 0  # of a choice
    false_on: Paths = 0

    @property
    def is_given(self) -> bool:
        return isinstance(self.model, ir.Value) or (
            isinstance(self.model, ir.Node) and self.model.op_type == "Constant"
        )

    @property
    def is_random(self) -> bool:
        return isinstance(self.model, ir.Node) and _is_random(self.model)


class Store:
    def __init__(self) -> None:
        self._calls: dict[Hashable, Call] = {}

    def kept(self, call: Call) -> Call:
        """The one call that equals this, which then holds for the paths of both.

        Calls of different origins stay apart: each may have its own counterpart on another path.
        """
        known = self._calls.setdefault((call.work, call.operands, call.origin), call)
        known.paths, known.true_on = known.paths | call.paths, known.true_on | call.true_on
        known.false_on |= call.false_on
        known.forms = [ours & theirs for ours, theirs in zip(known.forms, call.forms, strict=True)]
        return known

    def read(
        self, graph: ir.Graph, path: Paths, stages: Mapping[ir.Node, Hashable], group: Hashable
    ) -> dict[ir.Value, Result]:
        """`stages` names the nodes that end a stretch of the path. Only paths of one `group` share work on data."""
        found = {
            value: Result(self.kept(Call(_given(value), (), value, [Form.of(value)], None, path)))
            for value in (*graph.inputs, *graph.initializers.values())
        }
        draws: collections.Counter[str] = collections.Counter()
        from_data = set(graph.inputs)
        for node, stage in zip(graph, _next_stages(graph, stages), strict=True):
            outer = outer_values(node)
            work = _work(node, {value: place for place, value in enumerate(outer)})
            if _is_random(node):  # two draws are never one
                draws[node.op_type] += 1
                work = work, draws[node.op_type]
            operands = tuple(None if x is None else found[x] for x in (*node.inputs, *outer))
            reads_data = node.op_type != "Shape" and not from_data.isdisjoint((*node.inputs, *outer))
            from_data.update(node.outputs if reads_data else ())
            origin: Hashable = node.metadata_props.get(_STACK_TRACE), stage, group if reads_data else None
            origin = None if node.op_type == "Constant" else origin
            call = self.kept(Call(work, operands, node, list(map(Form.of, node.outputs)), origin, path))
            found |= {value: Result(call, position) for position, value in enumerate(node.outputs)}
        return found


def in_order(results: Iterable[Result | None]) -> Iterator[Call]:
    """The calls that these need, each after its operands."""
    pending = [(x.call, False) for x in reversed(list(results)) if x]
    seen: set[Call] = set()
    while pending:
        call, is_ready = pending.pop()
        if is_ready:
            yield call
        elif call not in seen:
            seen.add(call)
            pending += [(call, True), *((x.call, False) for x in reversed(call.operands) if x)]


def outer_values(node: ir.Node) -> list[ir.Value]:
    """Those that its subgraphs read from the graph around them."""
    members = list(nodes.within(node))
    graphs = [graph for member in (node, *members) for graph in nodes.subgraphs(member)]
    used = [*(x for member in members for x in nodes.inputs(member)), *(x for graph in graphs for x in graph.outputs)]
    return [x for x in dict.fromkeys(used) if not any(x.graph is graph for graph in graphs)]


def _is_random(node: ir.Node) -> bool:
    members = (node, *nodes.within(node))
    return any(x.op_type in _RANDOM or (x.op_type == "Dropout" and len(x.inputs) > 2) for x in members)


def _next_stages(graph: ir.Graph, stages: Mapping[ir.Node, Hashable]) -> Sequence[Hashable]:
    found: list[Hashable] = [None]
    for node in reversed(graph):
        found.append(stages.get(node, found[-1]))
    return found[:0:-1]


def _given(value: ir.Value) -> Hashable:
    """Each capture numbers its constants anew. Inputs and weights keep their names."""
    is_a_constant = value.metadata_props.get("pkg.torch.export.graph_signature.InputSpec.kind") == "CONSTANT_TENSOR"
    return _bits(value.const_value) if is_a_constant and value.const_value is not None else value.name


def _bits(tensor: ir.TensorProtocol) -> Hashable:
    return tensor.dtype, tuple(tensor.shape.numpy()), hashlib.sha256(tensor.tobytes()).digest()


def _work(node: ir.Node, numbers: dict[ir.Value, int]) -> Hashable:
    """`numbers` stands in for the names of the values that its subgraphs may read."""
    settings = tuple((name, _setting(node.attributes[name], numbers)) for name in sorted(node.attributes))
    return node.op_identifier(), len(node.outputs), settings


def _setting(attribute: ir.Attr, numbers: dict[ir.Value, int]) -> Hashable:
    if attribute.type == ir.AttributeType.TENSOR:
        return _bits(attribute.as_tensor())
    if attribute.type != ir.AttributeType.GRAPH:
        return repr(attribute.value)  # as 0.0 == -0.0
    graph = attribute.as_graph()

    def numbered(values: Iterable[ir.Value | None]) -> Hashable:
        return tuple(x and numbers.setdefault(x, len(numbers)) for x in values)

    weights = tuple(
        (numbered([x]), None if x.const_value is None else _bits(x.const_value)) for x in graph.initializers.values()
    )
    start = numbered(graph.inputs), weights
    steps = tuple((_work(node, numbers), numbered(node.inputs), numbered(node.outputs)) for node in graph)
    return start, steps, numbered(graph.outputs)
