"""Writing calls as nodes. Each goes to the outermost graph in which it is computed on every path that gets there."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

from onnxscript import ir

from onnx_ops.errors import require_support
from onnx_ops.graph import nodes
from onnx_ops.passes.joining.calls import Alternatives, Call, Form, Paths, Result, in_order, outer_values

BRANCH = "onnx_ops.branch"  # under this key an If's metadata has the line of Python that it stands for
_DEEPEST = 28  # Protocol Buffers would refuse to read more Ifs within one another


@dataclasses.dataclass
class _Scope:
    graph: ir.Graph
    paths: Paths  # all that may get here
    outer: _Scope | None = None
    values: dict[Call, Sequence[ir.Value]] = dataclasses.field(default_factory=dict)

    @property
    def chain(self) -> list[_Scope]:
        return [*self.outer.chain, self] if self.outer else [self]

    def find(self, call: Call) -> Sequence[ir.Value] | None:
        return next((scope.values[call] for scope in self.chain if call in scope.values), None)

    def home_of(self, call: Call) -> _Scope:
        return next((scope for scope in self.chain if call.is_given or not scope.paths & ~call.paths), self)


class Placer:
    """It fills a graph that has its inputs and weights, and no nodes."""

    def __init__(self, graph: ir.Graph, results: Sequence[Result], paths: Paths) -> None:
        self._main, self._results, self._numbers = _Scope(graph, paths), results, itertools.count()
        self._given = {value.name: value for value in (*graph.inputs, *graph.initializers.values())}
        self._choices_before: dict[Call, frozenset[Call]] = {}
        for call in in_order(results):
            operands = [x.call for x in call.operands if x]
            own = (x for x in operands if isinstance(x.model, Alternatives))
            self._choices_before[call] = frozenset(own).union(*(self._choices_before[x] for x in operands))
        self._choices = [call for call in self._choices_before if isinstance(call.model, Alternatives)]
        self._in_hand: set[Call] = set()
        self._drawn: set[Call] = set()

    def outputs(self) -> list[ir.Value]:
        return [self._copy(result, self._main) for result in self._results]

    def _value(self, result: Result, scope: _Scope) -> ir.Value:
        pending = [(result.call, scope)]
        while pending:
            call, asking = pending[-1]
            home = asking.home_of(call)
            needed = call.operands[:1] if isinstance(call.model, Alternatives) else call.operands
            if asking.find(call) is not None:
                pending.pop()
            elif lacking := [(x.call, home) for x in reversed(needed) if x and home.find(x.call) is None]:
                pending += lacking
            else:
                self._write(call, home)
        values = scope.find(result.call)
        assert values is not None
        return values[result.position]

    def _write(self, call: Call, scope: _Scope) -> None:
        if isinstance(call.model, Alternatives):
            self._write_choices(self._alike(call, scope), call.model, scope)
        elif isinstance(call.model, ir.Value):
            scope.values[call] = [self._given_value(call, call.model)]
        else:
            require_support(call not in self._drawn, "one random draw would have to be made in several branches")
            self._drawn.update([call] if call.is_random else [])
            node = _like(call.model, [x and self._value(x, scope) for x in call.operands])
            self._append(node, call.forms, scope)
            scope.values[call] = node.outputs

    def _given_value(self, call: Call, value: ir.Value) -> ir.Value:
        if call.work == value.name:
            return self._given[value.name]
        constant = ir.Value(name=f"constant_{next(self._numbers)}", const_value=value.const_value)
        constant.type, constant.shape = value.type, value.shape
        self._main.graph.register_initializer(constant)
        return constant

    def _alike(self, first: Call, scope: _Scope) -> list[Call]:
        """The choices that can be made by the same If, and so share the work within it."""
        waiting = {x for x in self._choices if x.operands[0] == first.operands[0] and scope.find(x) is None}

        def can_join(call: Call) -> bool:
            is_safe_here = not scope.paths & ~call.paths and scope.home_of(call) is scope
            is_independent = self._choices_before[call].isdisjoint(waiting | self._in_hand)
            return is_safe_here and is_independent and call not in self._choices_before[first] | self._in_hand

        return [first, *(call for call in self._choices if call in waiting and call is not first and can_join(call))]

    def _write_choices(self, calls: list[Call], choice: Alternatives, scope: _Scope) -> None:
        require_support(len(scope.chain) <= _DEEPEST, f"more than {_DEEPEST} branches are nested at {choice.place}")
        self._in_hand.update(calls)
        branches = {}
        for name, position, elsewhere in (("then_branch", 1, calls[0].false_on), ("else_branch", 2, calls[0].true_on)):
            branches[name] = graph = ir.Graph([], [], nodes=[], name=f"{name}_{next(self._numbers)}")
            inner = _Scope(graph, scope.paths & ~elsewhere, scope)
            graph.outputs.extend([self._copy(x, inner) for call in calls if (x := call.operands[position])])
        condition = [self._value(x, scope) for x in calls[0].operands[:1] if x]
        node = ir.node("If", condition, branches, num_outputs=len(calls), metadata_props={BRANCH: choice.place})
        self._append(node, [call.forms[0] for call in calls], scope)
        scope.values |= {call: [value] for call, value in zip(calls, node.outputs, strict=True)}
        self._in_hand.difference_update(calls)

    def _copy(self, result: Result, scope: _Scope) -> ir.Value:
        """A graph's outputs must be distinct, and its own."""
        node = ir.node("Identity", [self._value(result, scope)])
        self._append(node, [result.form], scope)
        return node.outputs[0]

    def _append(self, node: ir.Node, forms: Sequence[Form], scope: _Scope) -> None:
        number = next(self._numbers)
        node.name = f"{node.name or node.op_type}_{number}"
        for position, (value, form) in enumerate(zip(node.outputs, forms, strict=True)):
            value.name = f"{node.op_type}_{number}_{position}"
            value.type = None if form.dtype is None else ir.TensorType(form.dtype)
            value.shape = None if form.dims is None else ir.Shape(form.dims)
        scope.graph.append(node)


def _like(node: ir.Node, operands: Sequence[ir.Value | None]) -> ir.Node:
    """The same work on other operands."""
    count = len(node.inputs)
    attributes = [
        ir.AttrGraph(x.name, x.as_graph().clone(allow_outer_scope_values=True))
        if x.type == ir.AttributeType.GRAPH
        else x
        for x in node.attributes.values()
    ]
    twin = ir.Node(
        node.domain, node.op_type, operands[:count], attributes, num_outputs=len(node.outputs), name=node.name
    )
    twin.version, twin.doc_string = node.version, node.doc_string
    twin.metadata_props.update(node.metadata_props)
    outer = dict(zip(outer_values(node), operands[count:], strict=True))
    for inner in nodes.within(twin):
        for position, value in enumerate(inner.inputs):
            if value in outer:
                inner.replace_input_with(position, outer[value])
    return twin
