"""Cutting the paths of a body from the graph that is being traced, as programs that all take the same inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from onnx_ops.exporter import sizes
from onnx_ops.exporter.capture import sources
from onnx_ops.exporter.capture.control import aliases, context
from onnx_ops.exporter.capture.decisions import Outcome
from onnx_ops.exporter.torch_private import symbols, tracer

aten = torch.ops.aten


@dataclasses.dataclass
class TracedPath:
    outcome: Outcome
    nodes: Sequence[Node] = ()
    given: Sequence[Node] = ()  # the index of a loop, and what it carries
    results: Sequence[Node] = ()


def _identity(node: Node) -> Hashable:
    """Each use of a constant has a node of its own."""
    return node.target if node.op == "get_attr" else node


class Excision:
    def __init__(self, paths: Sequence[TracedPath], replayed: Container[aliases.Storage], outer: tracer.Facts) -> None:
        """Views of the `replayed` storages are taken again within the body, where they must see its writes."""
        self._paths, self._replayed, self._outer = paths, replayed, outer
        self._read: dict[Hashable, Node] = {}
        self._steps = [list(self._needed(path)) for path in paths]
        tensors = [x for x in self._read.values() if isinstance(tracer.fake_of(x), torch.Tensor)]
        self._numbers = [x for x in self._read.values() if x not in tensors]
        self._tensors, self._symbols = tensors, self._outer_symbols()

    def _needed(self, path: TracedPath) -> Iterator[Node]:
        """The path's nodes, after those from outside that it must repeat."""
        own = {x for x in path.nodes if x.op != "get_attr"}
        seen = set(path.given)

        def visit(node: Node) -> Iterator[Node]:
            if node in seen:
                return
            seen.add(node)
            if node in own or self._is_repeated(node):
                is_only_an_alias = node not in own and aliases.written_by(node)
                for operand in node.all_input_nodes[:1] if is_only_an_alias else node.all_input_nodes:
                    yield from visit(operand)
                yield node
            else:
                self._read.setdefault(_identity(node), node)

        for node in (*(x for x in path.nodes if x in own), *path.results):
            yield from visit(node)

    def _is_repeated(self, node: Node) -> bool:
        """A program takes only tensors and integers, so other numbers are computed again."""
        if isinstance(node.meta.get("val"), torch.SymFloat | torch.SymBool | float | bool):
            return True
        return aliases.storage(node) in self._replayed and aliases.root(node) is not node

    def _outer_symbols(self) -> list[Any]:
        """Those that a check or a branch within may need to read."""
        found = {x for node in self._read.values() for x in free_symbols(tracer.fake_of(node))}
        by_variable = {x: symbol for symbol, x in context.current().answers.variables.items()}
        for path in self._paths:
            found |= {x for node in path.given for x in free_symbols(node.meta["val"])}
            conditions = [x.condition for x in path.outcome.decisions] + [x.condition for x in path.outcome.assumptions]
            found |= {x for condition in conditions for x in condition.free_symbols}
        terms = {by_variable.get(x, x) for x in found}
        return sorted((x for x in terms if sizes.is_a_variable(x) or self._outer.knows(x)), key=str)

    def inputs(self) -> tuple[list[torch.Tensor], list[Any], dict[Any, int]]:
        """The tensors and the integers, and for each variable the position of the tensor that holds it.

        The paths' nodes must be gone from the graph.
        """
        control, tensors = context.current(), list(self._held)
        self._holding: list[str | None] = [None] * len(tensors)
        variables = {}
        wanted = {y for x in self._symbols for y in x.xreplace(control.answers.variables).free_symbols}
        for axis in (x for x in control.answers.declared.axes if x.variable in wanted):
            variables[axis.variable] = len(tensors)
            tensors.append(torch.full((), axis.size_in(control.leaves), dtype=torch.int64))
            self._holding.append(None)
        of_data = [x for x in self._symbols if symbols.is_from_data(x)]
        sources.keep_numbers_of(sympy.Tuple(*of_data))
        found = sources.sources_in(tracer.graph()) if of_data else {}
        for name in (x for x in map(str, of_data) if x in found):
            held, dim = tracer.held_by(found[name].tensor), found[name].axis
            tensors.append(held if dim == sources.CONTENTS else torch.full((), held.shape[dim], dtype=torch.int64))
            self._holding.append(name)
        return tensors, [tracer.held_by(x) for x in self._numbers], variables

    def detach(self) -> None:
        """Copy the paths, which may then be erased."""
        self._held = [tracer.held_by(x) for x in self._tensors]
        self._graphs = [self._copied(*pair) for pair in zip(self._paths, self._steps, strict=True)]

    def _copied(self, path: TracedPath, steps: Sequence[Node]) -> Graph:
        graph, own = Graph(), set(path.nodes)
        written = aliases.written_in(path.nodes)
        inputs = [*path.given, *self._tensors, *self._numbers]
        copies = {
            _identity(x): _placeholder(graph, f"outer_{place}", tracer.fake_of(x)) for place, x in enumerate(inputs)
        }
        for node in (x for x in inputs if aliases.storage(x) in written):
            copies[_identity(node)] = _cloned(copies[_identity(node)])
        for node in steps:
            if node not in own and aliases.written_by(node):
                copies[node] = copies[_identity(node.all_input_nodes[0])]
            else:
                copies[node] = graph.node_copy(node, lambda x: copies[_identity(x)])
                aliases.forget(copies[node])
        graph.output(tuple(_cloned(copies[_identity(x)]) for x in path.results))
        for decision in path.outcome.decisions:
            decision.after = next((copies[x].name for x in steps if x.name == decision.after), None)
        return graph

    def finish(self, tensors: Sequence[torch.Tensor]) -> None:
        """Give each outcome its program, which takes these inputs."""
        for path, graph in zip(self._paths, self._graphs, strict=True):
            placeholders, position = graph.find_nodes(op="placeholder"), len(path.given) + len(self._tensors)
            following = (
                placeholders[position]
                if position < len(placeholders)
                else next(x for x in graph.nodes if x.op != "placeholder")
            )
            for place in range(len(self._tensors), len(tensors)):
                with graph.inserting_before(following):
                    holder = _placeholder(graph, f"size_{place}", tracer.fake_of(tracer.node_of(tensors[place])))
                if name := self._holding[place]:
                    sources.declare(holder, name)
            module = GraphModule(torch.nn.Module(), graph)
            with context.current().answers.unrecorded():
                path.outcome.facts.assert_in(module, self._outer)
            path.outcome.program = tracer.as_a_program(module)


def _placeholder(graph: Graph, name: str, value: Any) -> Node:
    """Bodies that differ only in their inputs share a translation, so that must not see a constant's elements."""
    node = graph.placeholder(name)
    # A constant has no symbols. An op on a tensor that has some may fail here, as capture has forgotten the body's.
    may_be_a_constant = isinstance(value, torch.Tensor) and not free_symbols(value)
    node.meta["val"] = tracer.without_contents(value) if may_be_a_constant else value
    return node


def _cloned(node: Node) -> Node:
    clone = node.graph.call_function(aten.clone.default, (node,))
    clone.meta = {"val": node.meta["val"], "nn_module_stack": {}}
    return clone
