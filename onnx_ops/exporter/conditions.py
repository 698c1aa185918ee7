"""Answering the conditions at which capture would stop, where that cannot make the model wrong.

One kind only asks whether a size is 0, or huge. The other decides nothing: each answer leads to the same graph.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram

from onnx_ops.exporter import custom_ops, internals, messages

_given: weakref.WeakKeyDictionary[ExportedProgram, dict[Any, bool]] = weakref.WeakKeyDictionary()

_MOST_CAPTURES = 16
_ITEMS = (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default)


@dataclasses.dataclass
class _Answers:
    """Those for one capture. Conditions on data get the `planned` answers in turn, and then False."""

    planned: list[bool] | None
    given: dict[Any, bool] = dataclasses.field(default_factory=dict)
    indices: set[Any] = dataclasses.field(default_factory=set)
    checks_indices: bool = True

    def __call__(self, question: internals.Question) -> bool | None:
        ranges = question.ranges()
        # Capture itself answers a condition on the inputs' sizes alone as for a non-empty example.
        inputs = {x: (1, high) for x, (low, high) in ranges.items() if not question.is_from_data(x) and low < 1 <= high}
        if (answer := question.answer_within(inputs)) is not None:
            return answer
        # In `int(index.max()) + 1`, the maximum is taken for an index. That is checked when the model runs.
        maxima = [x for x, (low, _) in ranges.items() if low == -1 or question.condition.has(x + 1)]
        limits = {x: (0, custom_ops.LARGEST_INDEX) for x in maxima if question.is_from_data(x)}
        if limits and self.checks_indices and (answer := question.answer_within(inputs | limits)) is not None:
            for symbol in limits:
                question.assume(symbol >= 0)
            self.indices |= set(limits)
            return answer
        if self.planned is None:
            return None
        turn = len(self.given)
        return self.given.setdefault(question.condition, turn < len(self.planned) and self.planned[turn])


def settled(capture: Callable[[], ExportedProgram]) -> ExportedProgram:
    """The result of `capture`, with help."""
    try:
        return _answered(capture, _Answers(None))
    except Exception as error:
        if not (messages.is_branch(error) and (program := _same_on_every_path(capture))):
            raise
        return program


def as_in_capture(program: ExportedProgram) -> contextlib.AbstractContextManager[None]:
    """Translation traces the program again, and an op's rule for shapes then repeats its conditions."""
    if program not in _given:
        return contextlib.nullcontext()

    def form(condition: Any) -> str:  # each trace numbers the sizes from data anew
        return re.sub(r"\bu\d+", "u", str(condition))

    given, on_sizes = {form(x): answer for x, answer in _given[program].items()}, _Answers(None, checks_indices=False)
    return internals.answering(lambda question: given.get(form(question.condition), on_sizes(question)))


def _answered(capture: Callable[[], ExportedProgram], answers: _Answers) -> ExportedProgram:
    with internals.answering(answers):
        program = capture()
    items = {internals.symbol_of(node): node for node in program.graph.nodes if node.target in _ITEMS}
    needed = _needed(program.graph)
    if not all(items.get(symbol) in needed for symbol in answers.indices):  # its check would be removed with it
        answers.given, answers.indices, answers.checks_indices = {}, set(), False
        return _answered(capture, answers)
    for symbol in answers.indices:
        node = items[symbol]
        with program.graph.inserting_before(node):
            checked = program.graph.call_function(torch.ops.onnx_ops.checked_index.default, node.args)
        checked.meta, node.args = dict(node.all_input_nodes[0].meta), (checked,)
    program.graph_module.recompile()
    _given[program] = answers.given
    return program


def _needed(graph: torch.fx.Graph) -> set[torch.fx.Node]:
    found = {graph.output_node()}
    for node in reversed(graph.nodes):
        found.update(node.all_input_nodes if node in found else ())
    return found


def _same_on_every_path(capture: Callable[[], ExportedProgram]) -> ExportedProgram | None:
    plans: list[list[bool]] = [[]]
    first = None
    for _ in range(_MOST_CAPTURES):
        answers = _Answers(plan := plans.pop())
        try:
            program = _answered(capture, answers)
        except Exception:  # the first error, which names the condition, is the one to report
            return None
        first = first or program
        if not _are_same(first, program):
            return None
        path = list(answers.given.values())
        plans += [[*path[:turn], True] for turn in range(len(plan), len(path))]
        if not plans:
            return first
    return None


def _are_same(one: ExportedProgram, other: ExportedProgram) -> bool:
    def outline(program: ExportedProgram) -> Any:
        modules = [module for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
        shapes = [str(node.meta.get("val")) for node in internals.nodes(program)]
        return [module.code for module in modules], shapes, str(program.graph_signature), program.call_spec

    constants = zip(one.constants.values(), other.constants.values(), strict=False)
    return outline(one) == outline(other) and all(a.dtype == b.dtype and torch.equal(a, b) for a, b in constants)
