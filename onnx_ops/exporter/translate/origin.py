"""What capture assumed about a program's sizes, and which of its values are constants.

Where an op needs two dynamic sizes to match, and they did in the example, capture gives them one symbol. The
exporter then drops the assertion, so with the table alone nothing keeps them equal when the model runs.
"""

from __future__ import annotations

import collections
import dataclasses
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from onnxscript import ir
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node

from onnx_ops.exporter.torch_private import frames, graphs, symbols
from onnx_ops.exporter.translate import bounds
from onnx_ops.graph import ranges
from onnx_ops.graph.arguments import Origin
from onnx_ops.graph.expression import Bounds, Size, Tensor, measure

# In the metadata of a graph module that `export` translates: the symbols whose sizes it keeps equal.
CHECKED_MERGES = "onnx_ops.checked_merges"
_SYMBOL = re.compile(r"\b[su]\d+\b")
_STORED = (InputKind.CONSTANT_TENSOR, InputKind.PARAMETER)


@dataclasses.dataclass(frozen=True)
class _Study:
    merged: set[str]  # symbols that stand for several sizes, which the user did not declare equal
    read: set[str]  # symbols whose value some node uses
    twins: dict[str, str]  # for each symbol, the first one that the user gave the same name
    constants: set[str]  # names of inputs
    first: dict[str, tuple[Node, int]]  # by the name of a size: the earliest node and axis of the main graph with it


_facts: weakref.WeakKeyDictionary[ExportedProgram, _Study] = weakref.WeakKeyDictionary()


class Captured(Origin):
    def __init__(self, translation: frames.Translation) -> None:
        self._translation = translation
        if translation.program not in _facts:
            _facts[translation.program] = _study(translation.program, translation.dynamic_shapes)
        self._facts = _facts[translation.program]
        # Kept with the first value of the graph in hand, as one program may be translated many times.
        first = next(iter(translation.values.values()), None)
        self.recorded = first.meta.setdefault("onnx_ops.recorded", {}) if isinstance(first, ir.Value) else None
        node, main = translation.node, translation.program.graph_module
        self.range_policy = ranges.Policy(
            is_on="_unsafe_" not in str(node.target),  # whose caller vouches for the indices
            is_deferred=CHECKED_MERGES in main.meta and node.graph is main.graph,
            earliest=self._earliest,
        )

    def bounds(self, value: ir.Value) -> Bounds:
        user, values = self._translation.node, self._translation.values
        given = next((x for x in user.all_input_nodes if values[x.name] is value), None)
        is_a_number = given is not None and isinstance(given.meta.get("val"), torch.SymInt)
        span = bounds.span_of_an_index(given, user) if given and is_a_number else bounds.span_of(given)
        if not isinstance(span.limit, torch.SymInt):
            return Bounds(span.is_nonnegative, span.limit)
        name = str(span.limit)
        limit = int(name) if name.isdigit() else None if self.may_differ(name) else self.canonical(name)
        return Bounds(span.is_nonnegative, limit)

    def _earliest(self, size: Size) -> Size:
        node, axis = self._facts.first.get(size.name, (None, 0))
        value = node and self._translation.values.get(node.name)
        if not isinstance(value, ir.Value) or value.dtype is None or self.may_differ(size.name):
            return size
        return Size(size.name, measure(Tensor(value.dtype, (), value=value), axis))

    def may_differ(self, name: str) -> bool:
        return not self._facts.merged.isdisjoint(_SYMBOL.findall(name))

    def stand_ins(self, name: str) -> Sequence[tuple[ir.Value, int]]:
        if self._facts.read.isdisjoint(_SYMBOL.findall(name)):
            return ()
        inputs = self._translation.node.graph.find_nodes(op="placeholder")
        axes = [(node, axis) for node in inputs for axis, size in _dynamic_sizes(node) if str(size) == name]
        return [(self._translation.values[node.name], axis) for node, axis in axes]

    def is_constant(self, value: ir.Value) -> bool:
        return value.name in self._facts.constants or super().is_constant(value)


class NamedByTheUser(Captured):
    """For an op that kept capture from merging its sizes: those that the user named alike are equal all the same."""

    def canonical(self, name: str) -> str:
        return _SYMBOL.sub(lambda symbol: self._facts.twins.get(symbol[0], symbol[0]), name)


def separate_merged_sizes(model: ir.Model, axes: Sequence[tuple[ir.Value, int, str | None]]) -> None:
    """Stop declaring these axes of inputs equal, as the runtime reuses buffers by that. Each has the user's name."""
    declared = [str(x.shape[axis]) for x, axis, _ in axes if x.shape is not None]
    merged = {name for name in declared if declared.count(name) > 1 and name.isidentifier()}

    def is_merged(dim: object) -> bool:
        return not merged.isdisjoint(re.findall(r"\w+", str(dim)))

    for number, ((x, axis, label), name) in enumerate(zip(axes, declared, strict=True)):
        if name in merged and x.shape is not None:
            x.shape = ir.Shape([*x.shape[:axis], label or f"{name}_{number}", *x.shape[axis + 1 :]])
    for x in (x for node in model.graph.all_nodes() if merged for x in node.outputs):
        x.shape = x.shape and ir.Shape([None if is_merged(dim) else dim for dim in x.shape])


def _study(program: ExportedProgram, dynamic_shapes: Any) -> _Study:
    user_inputs = set(program.graph_signature.user_inputs)
    inputs = program.graph.find_nodes(op="placeholder")
    kinds = [spec.kind for spec in program.graph_signature.input_specs]
    given = [node for node, kind in zip(inputs, kinds, strict=True) if kind == InputKind.USER_INPUT]
    labels = dict(_labels(given, dynamic_shapes))
    meanings, twins = collections.defaultdict(set), {}
    first: dict[Any, str] = {}
    for node in (node for node in given if node.name in user_inputs):
        for axis, size in _dynamic_sizes(node):
            label = labels.get((node, axis), (node, axis))
            for symbol in _SYMBOL.findall(str(size)):
                meanings[symbol].add(label)
                if symbol == str(size):
                    twins[symbol] = first.setdefault(label, symbol)
    merged = {symbol for symbol, found in meanings.items() if len(found) > 1}
    nodes = list(graphs.nodes(program))
    if sizes := [size for node in nodes for _, size in _dynamic_sizes(node)]:
        merged |= symbols.merged_with_data(sizes[0])
    merged -= program.graph_module.meta.get(CHECKED_MERGES, set())
    constants = {node.name for node, kind in zip(inputs, kinds, strict=True) if kind in _STORED}
    earliest = {str(size): (x, axis) for x in reversed(program.graph.nodes) for axis, size in _dynamic_sizes(x)}
    return _Study(merged, read_symbols(program), twins, constants, earliest)


def read_symbols(program: ExportedProgram) -> set[str]:
    """Those whose value some node uses."""
    used = [x.meta["val"] for x in graphs.nodes(program) if x.target == torch.ops.aten.sym_size.int and _is_used(x)]
    return {symbol for size in used for symbol in _SYMBOL.findall(str(size))}


def _dynamic_sizes(node: Node) -> list[tuple[int, torch.SymInt]]:
    tensor = node.meta.get("val")
    shape: Any = tensor.shape if isinstance(tensor, torch.Tensor) else ()
    return [(axis, size) for axis, size in enumerate(shape) if isinstance(size, torch.SymInt)]


def _is_used(number: Node) -> bool:
    """What is left of an assertion computes numbers from numbers, and ends nowhere."""
    kinds = torch.SymInt | torch.SymBool | torch.SymFloat | int | float
    return any(not isinstance(user.meta.get("val"), kinds) or _is_used(user) for user in number.users)


def _labels(inputs: list[Node], dynamic_shapes: Any) -> Iterator[tuple[tuple[Node, int], str]]:
    """The names that the user gave to axes. One that cannot be placed for certain is left out."""
    declared, by_name = symbols.declared_axes(dynamic_shapes), {node.name: node for node in inputs}
    for position, (keys, axes) in enumerate(declared):
        node = by_name.get("_".join(map(str, keys)).lower())
        if node is None and len(declared) == len(inputs):
            in_order = all(key.lower() in inputs[position].name for key in keys if isinstance(key, str))
            node = inputs[position] if in_order else None
        for axis, dim in axes.items() if node else ():
            if node and isinstance(dim, str | Dim):
                yield (node, axis), dim if isinstance(dim, str) else getattr(dim, "root", dim).__name__
