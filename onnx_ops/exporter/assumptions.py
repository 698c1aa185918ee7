"""What capture assumed of sizes and values, as checks that the file makes when it runs.

The exporter drops assertions, and its optimizer whatever no output needs. So a check is an op of our own with a side
effect, its result is an output while the optimizer runs, and afterwards a real output waits for it.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from onnxscript import ir, opset18
from torch.export import ExportedProgram
from torch.fx import Node

from onnx_ops import targets
from onnx_ops.aten import calls
from onnx_ops.errors import require_support
from onnx_ops.exporter import formulas, internals, table
from onnx_ops.graph import emit, guards, nodes, record
from onnx_ops.graph.expression import INT64, Tensor, cast, constant, measure, static_part
from onnx_ops.passes.analysis.inference import leaf

_ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
_CONTENTS = -1  # in place of an axis: the tensor's only element
_IS_A_CHECK, _FORK, _HOLDS = "onnx_ops.is_a_check", "onnx_ops.fork", "onnx_ops.holds"


@dataclasses.dataclass(frozen=True)
class Assumption:
    condition: Any  # over capture's symbols
    cause: str
    after: str | None = None  # the name of a node that it should follow


# The conditions by their numbers, as an op's arguments cannot hold them.
_conditions: list[tuple[Any, list[Any]]] = []


@torch.library.custom_op("onnx_ops::check", mutates_args=())
def check(tensors: list[torch.Tensor], axes: list[int], number: int, cause: str) -> torch.Tensor:
    """A zero, if a condition holds of these tensors' sizes or contents."""
    if not _is_met(*_conditions[number], tensors, axes):
        raise RuntimeError(cause)
    return torch.zeros(1, dtype=torch.int64)


@torch.library.custom_op("onnx_ops::decide", mutates_args=())
def decide(tensors: list[torch.Tensor], axes: list[int], number: int, fork: int) -> torch.Tensor:
    """Whether a condition holds of these tensors' sizes or contents."""
    return torch.tensor([_is_met(*_conditions[number], tensors, axes)])


@torch.library.custom_op("onnx_ops::keep", mutates_args=())
def _keep(tensors: list[torch.Tensor]) -> torch.Tensor:
    """It does nothing, but that keeps the nodes of these tensors."""
    return torch.zeros(1, dtype=torch.int64)


check.register_fake(lambda tensors, axes, number, cause: tensors[0].new_empty(1, dtype=torch.int64))
decide.register_fake(lambda tensors, axes, number, fork: tensors[0].new_empty(1, dtype=torch.bool))
_keep.register_fake(lambda tensors: tensors[0].new_empty(1, dtype=torch.int64))
_OPS = torch.ops.onnx_ops
for _op in (_OPS.check.default, _OPS.decide.default, _OPS.keep.default):
    torch.fx.node.has_side_effect(_op)


def _is_met(condition: Any, symbols: Sequence[Any], tensors: Sequence[torch.Tensor], axes: Sequence[int]) -> bool:
    values = [x.item() if axis == _CONTENTS else x.shape[axis] for x, axis in zip(tensors, axes, strict=True)]
    return bool(condition.subs({symbol: value + 0 for symbol, value in zip(symbols, values, strict=True)}))


def holds(condition: Any, program: ExportedProgram, value_of: Callable[[Node], torch.Tensor]) -> bool:
    symbols, tensors, axes = _operands(Assumption(condition, ""), _sources(program.graph))
    return _is_met(condition, symbols, list(map(value_of, tensors)), axes)


def add_checks(program: ExportedProgram, assumed: Iterable[Assumption]) -> None:
    _add_calls(program, _OPS.check.default, [(assumption, assumption.cause) for assumption in assumed])


def add_decisions(program: ExportedProgram, forks: Sequence[Assumption]) -> None:
    _add_calls(program, _OPS.decide.default, [(fork, number) for number, fork in enumerate(forks)])


def keep(program: ExportedProgram, tensors: list[Node]) -> None:
    if tensors:
        _call_after(tensors[-1], _OPS.keep.default, tensors)
        program.graph_module.recompile()


def _add_calls(program: ExportedProgram, op: Any, asked: Sequence[tuple[Assumption, object]]) -> None:
    """Each goes right after the last tensor that it looks at, unless it asks to come later."""
    graph, sources = program.graph, _sources(program.graph)
    places = {node: place for place, node in enumerate(graph.nodes)}
    last_input, by_name = graph.find_nodes(op="placeholder")[-1:], {node.name: node for node in graph.nodes}
    for assumption, label in asked:
        symbols, tensors, axes = _operands(assumption, sources)
        if (entry := (assumption.condition, symbols)) not in _conditions:
            _conditions.append(entry)
        last = max([*tensors, *last_input, by_name.get(assumption.after, tensors[0])], key=places.__getitem__)
        _call_after(last, op, tensors, axes, _conditions.index(entry), label)
    program.graph_module.recompile()


def _operands(
    assumption: Assumption, sources: Mapping[str, tuple[Node, int]]
) -> tuple[list[Any], list[Node], list[int]]:
    symbols = sorted(assumption.condition.free_symbols, key=str)
    require_support(set(map(str, symbols)) <= set(sources), f"the file could not check this: {assumption.cause}")
    return symbols, [sources[str(x)][0] for x in symbols], [sources[str(x)][1] for x in symbols]


def _call_after(node: Node, op: Any, tensors: list[Node], *others: Any) -> None:
    with node.graph.inserting_after(node):
        call = node.graph.call_function(op, (tensors, *others))
    with tensors[0].meta["val"].fake_mode:
        call.meta["val"] = op([x.meta["val"] for x in tensors], *others)


def prepare_to_decide(condition: Any) -> str | None:
    """While a model is traced: keep the numbers that a condition reads, and name the last tensor before it.

    Capture drops a number that only decides a branch, and its tensor may be overwritten later. So that gets a copy.
    """
    graph, symbols = internals.graph_in_hand(), set(map(str, condition.free_symbols))
    if graph is None:
        return None
    for item in [node for op in _ITEMS for node in graph.find_nodes(op="call_function", target=op)]:
        names, (tensor,) = internals.names_of(item.meta.get("val")), item.all_input_nodes
        if names & symbols and _HOLDS not in item.prev.meta:
            with graph.inserting_before(item):
                copy = graph.call_function(torch.ops.aten.clone.default, (tensor,))
            copy.meta = item.meta | {"val": tensor.meta["val"], "unbacked_bindings": {}, _HOLDS: names}
    return next((node.name for node in reversed(graph.nodes) if isinstance(node.meta.get("val"), torch.Tensor)), None)


def can_find(program: ExportedProgram, conditions: Iterable[Any]) -> bool:
    """Strict capture drops a number that only decided a branch."""
    needed = {str(symbol) for condition in conditions for symbol in condition.free_symbols}
    return not needed or needed <= set(_sources(program.graph))


def _sources(graph: torch.fx.Graph) -> dict[str, tuple[Node, int]]:
    """By each symbol's name, the first tensor that has it as a size or as its only element."""
    found: dict[str, tuple[Node, int]] = {}
    for node in graph.nodes:
        value = node.meta.get("val")
        for name in node.meta.get(_HOLDS, ()):
            found.setdefault(name, (node, _CONTENTS))
        numbers = [(value, (node.all_input_nodes[0], _CONTENTS))] if node.target in _ITEMS else []
        if isinstance(value, torch.Tensor):
            numbers += [(size, (node, axis)) for axis, size in enumerate(value.shape)]
        for number, source in numbers:
            for name in internals.names_of(number):
                found.setdefault(name, source)
    return found


def entries(target: targets.Target) -> dict[Any, Callable[..., Any]]:
    checked = table.entry(calls.Op("onnx_ops::check", _checked, broadcasts=True), target)
    decided = table.entry(calls.Op("onnx_ops::decide", _decided, broadcasts=True), target)

    def marked_check(tensors: Any, axes: Any, number: int, cause: str) -> Any:
        zero = checked(_with_sizes_forgotten(tensors, axes), axes, number, cause)
        zero.meta[_IS_A_CHECK] = True
        return zero

    def marked_decision(tensors: Any, axes: Any, number: int, fork: int) -> Any:
        condition = decided(_with_sizes_forgotten(tensors, axes), axes, number)
        condition.meta[_FORK] = fork
        return condition

    def kept(tensors: Any) -> Any:
        return opset18.Constant(value_ints=[0])

    return {_OPS.check.default: marked_check, _OPS.decide.default: marked_decision, _OPS.keep.default: kept}


def _with_sizes_forgotten(tensors: Sequence[ir.Value], axes: Sequence[int]) -> Sequence[ir.Value]:
    """Capture may have come to take a size from data for a number. The optimizer would believe that, unchecked."""
    for x, axis in zip(tensors, axes, strict=True):
        if axis != _CONTENTS and x.shape is not None and x.producer() and isinstance(x.shape[axis], int):
            x.shape = ir.Shape([None if place == axis else dim for place, dim in enumerate(x.shape)])
    return tensors


def _decided(tensors: Sequence[Tensor], axes: Sequence[int], number: int) -> Tensor:
    def measured(x: Tensor, axis: int) -> Tensor:
        if axis != _CONTENTS:
            return emit.opaque(measure(x, axis))  # the optimizer believes the assumption, and would fold it
        return emit.reshape(cast(x, ir.DataType.DOUBLE if x.dtype.is_floating_point() else INT64), (1,))

    condition, symbols = _conditions[number]
    numbers = {symbol: measured(x, axis) for symbol, x, axis in zip(symbols, tensors, axes, strict=True)}
    return formulas.computed(condition, numbers)


def _checked(tensors: Sequence[Tensor], axes: Sequence[int], number: int, cause: str) -> Tensor:
    """A Reshape that does not fit fails on every device. On CUDA, the lookup of other checks would not."""
    length = emit.where(_decided(tensors, axes, number), 1, 2)
    # The optimizer would work out a single length by itself.
    square = Tensor(INT64, (1, 1), "Reshape", (constant([0]), emit.concat([length, length], 0)), label=cause)
    return emit.gather(square, 0, constant(0))


def hold_as_outputs(graph: ir.Graph) -> int:
    """Returns how many outputs it added."""
    zeros = [value for node in graph for value in node.outputs if _IS_A_CHECK in value.meta]
    graph.outputs.extend(zeros)
    return len(zeros)


def as_one_output(graph: ir.Graph, count: int) -> None:
    """Replace the last `count` outputs, which may be none, by their sum. Each path then has equally many."""
    zeros = [Tensor(INT64, (1,), value=graph.outputs.pop()) for _ in range(count)]
    record.start_pass(graph)
    total = functools.reduce(operator.add, reversed(zeros)) if zeros else constant([0])
    graph.outputs.extend(record.record("checks", [total], {}, record.into_host(graph.outputs[:1], None)))


def conditions_of_forks(graph: ir.Graph) -> list[ir.Value]:
    found = {value.meta[_FORK]: value for node in graph for value in node.outputs if _FORK in value.meta}
    return [found[number] for number in range(len(found))]


def make_an_output_wait(graph: ir.Graph, count: int) -> None:
    """Take the last `count` outputs away, and let the cheapest of the others wait for them."""
    zeros = [graph.outputs.pop() for _ in range(count)]
    if not zeros:
        return
    carrier = min((x for x in graph.outputs if nodes.is_typed(x)), key=_cost_of_a_copy)
    record.start_pass(graph)
    zero = functools.reduce(operator.add, (Tensor(INT64, (1,), value=value) for value in zeros))
    (waiting,) = record.record("checks", [guards.after(leaf(carrier), zero)], {}, record.into_host([carrier], None))
    waiting.type, waiting.shape = carrier.type, carrier.shape
    if carrier.producer():
        carrier.name, waiting.name = waiting.name, carrier.name
    graph.outputs[list(graph.outputs).index(carrier)] = waiting


def _cost_of_a_copy(output: ir.Value) -> tuple[bool, int]:
    """One that a scatter writes may be meant to stay in its input's buffer."""
    return bool(nodes.made_by(nodes.unwrapped(output), *nodes.SCATTERS)), static_part(leaf(output).shape)
