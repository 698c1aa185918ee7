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

import sympy
import torch
from onnxscript import ir
from torch.export import ExportedProgram
from torch.fx import Node

from onnx_ops import targets
from onnx_ops.aten import calls
from onnx_ops.errors import require_support
from onnx_ops.exporter import internals, table
from onnx_ops.graph import emit, guards, nodes, record
from onnx_ops.graph.expression import INT64, Tensor, binary, constant, measure, static_part
from onnx_ops.passes.analysis.inference import leaf

_ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)
_CONTENTS = -1  # in place of an axis: the tensor's only element
_IS_A_CHECK = "onnx_ops.is_a_check"


@dataclasses.dataclass(frozen=True)
class Assumption:
    condition: Any  # over capture's symbols
    cause: str


# The conditions by their numbers, as an op's arguments cannot hold them.
_conditions: list[tuple[Any, list[Any]]] = []


@torch.library.custom_op("onnx_ops::check", mutates_args=())
def check(tensors: list[torch.Tensor], axes: list[int], number: int, cause: str) -> torch.Tensor:
    """A zero, if a condition holds of these tensors' sizes or contents."""
    condition, symbols = _conditions[number]
    values = [int(x) if axis == _CONTENTS else x.shape[axis] for x, axis in zip(tensors, axes, strict=True)]
    if not condition.subs(dict(zip(symbols, values, strict=True))):
        raise RuntimeError(cause)
    return torch.zeros(1, dtype=torch.int64)


check.register_fake(lambda tensors, axes, number, cause: tensors[0].new_empty(1, dtype=torch.int64))
torch.fx.node.has_side_effect(torch.ops.onnx_ops.check.default)


def add_checks(program: ExportedProgram, assumed: Iterable[Assumption]) -> None:
    """Each goes right after the last tensor that it looks at."""
    graph, sources = program.graph, _sources(program.graph)
    places = {node: place for place, node in enumerate(graph.nodes)}
    last_input = graph.find_nodes(op="placeholder")[-1:]
    for assumption in assumed:
        symbols = sorted(assumption.condition.free_symbols, key=str)
        require_support(set(map(str, symbols)) <= set(sources), f"the file could not check this: {assumption.cause}")
        tensors, axes = (list(column) for column in zip(*(sources[str(symbol)] for symbol in symbols), strict=True))
        if (entry := (assumption.condition, symbols)) not in _conditions:
            _conditions.append(entry)
        with graph.inserting_after(max([*tensors, *last_input], key=places.__getitem__)):
            call = graph.call_function(
                torch.ops.onnx_ops.check.default, (tensors, axes, _conditions.index(entry), assumption.cause)
            )
        with tensors[0].meta["val"].fake_mode:
            call.meta["val"] = tensors[0].meta["val"].new_empty(1, dtype=torch.int64)
    program.graph_module.recompile()


def can_find(program: ExportedProgram, assumed: Iterable[Assumption]) -> bool:
    """Strict capture drops a number that only decided a branch."""
    needed = {str(symbol) for assumption in assumed for symbol in assumption.condition.free_symbols}
    return not needed or needed <= set(_sources(program.graph))


def _sources(graph: torch.fx.Graph) -> dict[str, tuple[Node, int]]:
    """By each symbol's name, the first tensor that has it as a size or as its only element."""
    found: dict[str, tuple[Node, int]] = {}
    for node in graph.nodes:
        value = node.meta.get("val")
        numbers = [(value, (node.all_input_nodes[0], _CONTENTS))] if node.target in _ITEMS else []
        if isinstance(value, torch.Tensor):
            numbers += [(size, (node, axis)) for axis, size in enumerate(value.shape)]
        for number, source in numbers:
            for name in internals.names_of(number):
                found.setdefault(name, source)
    return found


def entries(target: targets.Target) -> dict[Any, Callable[..., Any]]:
    translate = table.entry(calls.Op("onnx_ops::check", _lowered, broadcasts=True), target)

    def marked(*args: Any) -> Any:
        zero = translate(*args)
        zero.meta[_IS_A_CHECK] = True
        return zero

    return {torch.ops.onnx_ops.check.default: marked}


def _lowered(tensors: Sequence[Tensor], axes: Sequence[int], number: int, cause: str) -> Tensor:
    def measured(x: Tensor, axis: int) -> Tensor:
        if axis == _CONTENTS:
            return emit.size_of(x).vector
        return emit.opaque(measure(x, axis))  # the optimizer believes the assumption, and would fold it

    condition, symbols = _conditions[number]
    numbers = {symbol: measured(x, axis) for symbol, x, axis in zip(symbols, tensors, axes, strict=True)}
    zero = guards.zero_if(_computed(condition, numbers), cause)
    return zero + zero  # the exporter renames the last node, and the check's name is its message


def _floored(left: Tensor, right: Tensor) -> Tensor:
    return (left - binary("Mod", left, right)) / right


_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": _floored,
    **dict.fromkeys(("Mod", "PythonMod"), functools.partial(binary, "Mod")),
    **dict.fromkeys(("Pow", "PowByNatural"), functools.partial(binary, "Pow")),
    "Max": functools.partial(emit.extreme, smallest=False),
    "Min": functools.partial(emit.extreme, smallest=True),
    "Equality": Tensor.equals,
    "Unequality": lambda left, right: ~left.equals(right),
    "StrictLessThan": operator.lt,
    "StrictGreaterThan": operator.gt,
    "LessThan": lambda left, right: ~(left > right),
    "GreaterThan": lambda left, right: ~(left < right),
    "And": operator.and_,
    "Or": operator.or_,
}


def _computed(term: Any, numbers: Mapping[Any, Tensor]) -> Tensor:
    if term.is_Symbol:
        return numbers[term]
    if term.is_Integer:
        return constant([int(term)])
    if isinstance(term, sympy.Not):
        return ~_computed(term.args[0], numbers)
    return functools.reduce(_OPERATIONS[type(term).__name__], (_computed(part, numbers) for part in term.args))


def can_be_checked(condition: Any) -> bool:
    """Whether it is made of arithmetic on integers."""
    terms = sympy.preorder_traversal(condition)
    return all(
        x.is_Integer or x.is_Symbol or isinstance(x, sympy.Not) or type(x).__name__ in _OPERATIONS for x in terms
    )


def hold_as_outputs(graph: ir.Graph) -> int:
    """Returns how many outputs it added."""
    zeros = [value for node in graph for value in node.outputs if _IS_A_CHECK in value.meta]
    graph.outputs.extend(zeros)
    return len(zeros)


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
