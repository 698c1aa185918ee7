"""Answering the conditions at which capture would stop, and noting what it assumes, so that the file checks that.

One kind of condition only asks whether a size is 0, or huge. The other decides nothing: each answer leads to the same
graph.
"""

from __future__ import annotations

import contextlib
import dataclasses
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from onnx_ops.exporter import assumptions, internals, messages
from onnx_ops.exporter.arrays import to_array
from onnx_ops.exporter.assumptions import Assumption

_given: weakref.WeakKeyDictionary[ExportedProgram, dict[Any, bool]] = weakref.WeakKeyDictionary()

_MOST_CAPTURES = 16
_LARGEST_INDEX = 2**31 - 1


@dataclasses.dataclass
class _Answers:
    """Those for one capture. Conditions on data get the `planned` answers in turn, and then False."""

    planned: list[bool] | None
    given: dict[Any, bool] = dataclasses.field(default_factory=dict)
    assumed: dict[Any, Assumption] = dataclasses.field(default_factory=dict)
    assumes_indices: bool = True

    def __call__(self, question: internals.Question) -> bool | None:
        inputs, maxima = _non_empty_inputs(question), _indices(question) if self.assumes_indices else {}
        for limits in (inputs, maxima, inputs | maxima):
            if (answer := question.answer_within(limits)) is not None:
                self._assume_within(limits, question)
                return answer
        if self.planned is None:
            return None
        turn = len(self.given)
        return self.given.setdefault(question.condition, turn < len(self.planned) and self.planned[turn])

    def _assume_within(self, limits: dict[Any, tuple[Any, Any]], question: internals.Question) -> None:
        for symbol in limits:
            if question.is_from_data(symbol):
                question.assume(symbol >= 0)
                self._assume((symbol >= 0) & (symbol <= _LARGEST_INDEX), "a size from data must be from 1 to 2**31")
            else:
                self._assume(internals.may_be_zero(symbol) >= 1, "capture took this input for one that is not empty")

    def overhear(self, condition: Any, decision: bool) -> None:
        """Capture follows a branch on the inputs' sizes as the example takes it."""
        place = internals.asking_line()
        if place and messages.is_users_own(place[0]) and assumptions.can_be_checked(condition):
            cause = "the sizes must take the branch that the example took, at {}:{}".format(*place)
            self._assume(condition if decision else ~condition, cause)

    def _assume(self, condition: Any, cause: str) -> None:
        self.assumed.setdefault(condition, Assumption(condition, cause))


def _non_empty_inputs(question: internals.Question) -> dict[Any, tuple[Any, Any]]:
    ranges = question.ranges().items()
    return {x: (1, high) for x, (low, high) in ranges if not question.is_from_data(x) and low < 1 <= high}


def _indices(question: internals.Question) -> dict[Any, tuple[Any, Any]]:
    """In `int(index.max()) + 1`, the maximum is taken for an index."""
    maxima = [x for x, (low, _) in question.ranges().items() if low == -1 or question.condition.has(x + 1)]
    return {x: (0, _LARGEST_INDEX) for x in maxima if question.is_from_data(x)}


def settled(capture: Callable[[], ExportedProgram]) -> ExportedProgram:
    """The result of `capture`, with help."""
    try:
        return _answered(capture, _Answers(None))
    except Exception as error:
        if not (messages.is_branch(error) and (program := _same_on_every_path(capture))):
            raise
        return program


def _answered(capture: Callable[[], ExportedProgram], answers: _Answers) -> ExportedProgram:
    with internals.answering(answers, answers.overhear), internals.overhearing_comparisons(answers.overhear):
        program = capture()
    if answers.assumes_indices and not assumptions.can_find(program, answers.assumed.values()):
        answers.given, answers.assumed, answers.assumes_indices = {}, {}, False
        return _answered(capture, answers)
    assumptions.add_checks(program, answers.assumed.values())
    _given[program] = answers.given
    return program


@contextlib.contextmanager
def as_in_capture(program: ExportedProgram) -> Iterator[list[Assumption]]:
    """Translation traces the program again, and its ops then repeat their conditions.

    An answer that decided nothing in capture may decide how an op is decomposed. The list gathers those.
    """
    baked: list[Assumption] = []
    if program not in _given:
        yield baked
        return

    def answer(question: internals.Question) -> bool | None:
        alike = {x: said for x, said in _given[program].items() if _form(x) == _form(question.condition)}
        if not alike:
            return question.answer_within(_non_empty_inputs(question))
        if not internals.is_working_out_shapes():
            cause = "an op was translated for other sizes than these, such as for a selection that is not empty"
            baked.extend(Assumption(x if said else ~x, cause) for x, said in alike.items())
        return next(iter(alike.values()))

    with internals.answering(answer):
        yield baked


def _form(condition: Any) -> str:
    """Each trace numbers the sizes from data anew."""
    return re.sub(r"\bu\d+", "u", str(condition))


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
        # Bits, as 0.0 == -0.0.
        constants = [(x.dtype, x.shape, to_array(x).tobytes()) for x in program.constants.values()]
        return [module.code for module in modules], shapes, constants, str(program.graph_signature), program.call_spec

    return outline(one) == outline(other)
