"""Answering the conditions at which one capture would stop, and noting what it assumes, so that the file checks that.

A condition that only asks whether a size is 0, or huge, gets the usual answer. Any other is a decision between paths.
Capture is never told what a decision implies: it would apply that to the nodes before the decision too.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import sympy
from torch.export import ExportedProgram

from onnx_ops.errors import TranslationError
from onnx_ops.exporter import assumptions, formulas, internals, messages
from onnx_ops.exporter.assumptions import Assumption
from onnx_ops.exporter.numbers import Numbers

MOST_PATHS = 128
_LARGEST_INDEX = 2**31 - 1
Ranges = dict[Any, tuple[Any, Any]]


@dataclasses.dataclass
class Decision:
    condition: Any  # over capture's symbols
    answer: bool
    place: str
    after: str | None  # the name of the last node before it, if that is known
    is_general: bool = True  # capture learnt nothing afterwards about the sizes that there were by then

    @property
    def held(self) -> Any:
        """Left as a negation: to turn a comparison round would be wrong for NaN."""
        return self.condition if self.answer else sympy.Not(self.condition, evaluate=False)


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Of one capture: a program, or an error."""

    decisions: Sequence[Decision]
    program: ExportedProgram | None = None
    error: Exception | None = None


class Again(Exception):
    """A capture has learnt what to do differently, and is to start afresh."""


class TooManyPaths(BaseException):
    """It must pass the handlers of the model and of the exporter."""

    def __init__(self, decisions: Sequence[Decision]) -> None:
        self.place = collections.Counter(decision.place for decision in reversed(decisions)).most_common(1)[0][0]


@dataclasses.dataclass
class _Asked:
    """What the ops of a captured program asked, and which of those answers the file makes sure of."""

    answers: dict[Any, bool] = dataclasses.field(default_factory=dict)
    enforced: set[Any] = dataclasses.field(default_factory=set)


_asked: weakref.WeakKeyDictionary[ExportedProgram, _Asked] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class _Answers:
    """Those for one capture. Its decisions get the `planned` answers in turn."""

    planned: Sequence[bool]
    assumes_indices: bool = True
    decisions: list[Decision] = dataclasses.field(default_factory=list)
    assumed: dict[Any, Assumption] = dataclasses.field(default_factory=dict)
    asked: _Asked = dataclasses.field(default_factory=_Asked)
    ranges: Ranges = dataclasses.field(default_factory=dict)  # that follow from the decisions
    has_learnt: list[Callable[[], bool]] = dataclasses.field(default_factory=list)  # since each decision

    def __call__(self, question: internals.Question) -> bool | None:
        answer = self._as_decided(question)
        is_by_an_op = not (place := internals.asking_line()) or messages.is_machinery(place[0])
        if answer is None and (answer := self._as_usual(question)) is not None:
            return answer
        if answer is None and formulas.can_be_computed(question.condition) and not internals.is_within_control_flow():
            answer = self._decide(question)
        if answer is not None and is_by_an_op:
            self.asked.answers[question.condition] = answer
        return answer

    def _as_decided(self, question: internals.Question) -> bool | None:
        earlier = [decision.answer for decision in self.decisions if decision.condition == question.condition]
        return earlier[0] if earlier else question.answer_within(self.ranges) if self.ranges else None

    def _as_usual(self, question: internals.Question) -> bool | None:
        inputs, maxima = _non_empty_inputs(question), _indices(question) if self.assumes_indices else {}
        for limits in (inputs, maxima, inputs | maxima):
            if (answer := question.answer_within(limits)) is not None:
                self._assume_within(limits, question)
                return answer
        return None

    def _decide(self, question: internals.Question) -> bool:
        """Unless it is planned, a line gets the same answer as before. So a loop on data soon shows itself."""
        turn, place = len(self.decisions), messages.line_in_hand()
        if turn >= MOST_PATHS:
            raise TooManyPaths(self.decisions)
        before = [decision.answer for decision in self.decisions if decision.place == place] or [False]
        answer = self.planned[turn] if turn < len(self.planned) else before[-1]
        decision = Decision(question.condition, answer, place, assumptions.prepare_to_decide(question.condition))
        self.decisions.append(decision)
        self.has_learnt.append(question.watch())
        self.ranges |= _narrowed(question.ranges() | self.ranges, decision)
        return decision.answer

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
        if place and messages.is_users_own(place[0]) and formulas.can_be_computed(condition):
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


def _narrowed(ranges: Ranges, decision: Decision) -> Ranges:
    """What a comparison of one integer with a number leaves of that integer's range."""
    relation, symbols = decision.condition, list(decision.condition.free_symbols)
    if not (relation.is_Relational and len(symbols) == 1 and symbols[0] in ranges):
        return {}
    (symbol,) = symbols
    offset, rest = (relation.lhs - relation.rhs).as_independent(symbol, as_Add=True)
    factor = rest / symbol
    if not (factor.is_Integer and offset.is_Integer):
        return {}
    # The answer is the same for all integers below the root, and for all above it.
    root, (low, high) = -offset / factor, ranges[symbol]
    below, above = math.ceil(root) - 1, math.floor(root) + 1
    parts = {below: (low, min(high, below)), above: (max(low, above), high)}
    parts |= {root: (max(low, root), min(high, root))} if root.is_Integer else {}
    left = [
        (a, b) for sample, (a, b) in parts.items() if a <= b and bool(relation.subs(symbol, sample)) == decision.answer
    ]
    return {symbol: (min(a for a, _ in left), max(b for _, b in left))} if left else {}


def captured(capture: Callable[[], ExportedProgram], numbers: Numbers, planned: Sequence[bool]) -> Outcome:
    """One path. It is captured again if it failed for a plain number that we can now keep symbolic."""
    answers = _Answers(planned)
    while True:
        modules = len(numbers.modules)
        try:
            program = _answered(capture, numbers, answers)
        except TranslationError:
            raise
        except Exception as error:
            wanted_a_number = len(numbers.modules) > modules
            if not (wanted_a_number or isinstance(error, Again)):
                return Outcome(answers.decisions, error=error)
            answers = _Answers(planned, answers.assumes_indices)
            continue
        if not answers.assumes_indices or assumptions.can_find(program, answers.assumed):
            return _completed(program, answers)
        answers = _Answers(planned, assumes_indices=False)


def _answered(capture: Callable[[], ExportedProgram], numbers: Numbers, answers: _Answers) -> ExportedProgram:
    with (
        numbers.kept_symbolic(),
        internals.answering(answers, answers.overhear, lambda: numbers.note(messages.frame_in_hand())),
        internals.overhearing_comparisons(answers.overhear),
    ):
        return capture()


def _completed(program: ExportedProgram, answers: _Answers) -> Outcome:
    for decision, has_learnt in zip(answers.decisions, answers.has_learnt, strict=True):
        decision.is_general = not has_learnt()
    assumptions.add_checks(program, answers.assumed.values())
    _asked[program] = answers.asked
    return Outcome(answers.decisions, program)


def note_enforced(program: ExportedProgram, decisions: Iterable[Decision]) -> None:
    """The file makes sure of these answers, by an If or a check."""
    _asked[program].enforced.update(decision.condition for decision in decisions)


@contextlib.contextmanager
def as_in_capture(program: ExportedProgram) -> Iterator[list[Assumption]]:
    """Translation traces the program again, and its ops then repeat their conditions.

    An answer that decided nothing in capture may decide how an op is decomposed. The list gathers those.
    """
    baked: list[Assumption] = []
    if program not in _asked:
        yield baked
        return
    asked = _asked[program]

    def answer(question: internals.Question) -> bool | None:
        alike = {x: said for x, said in asked.answers.items() if _form(x) == _form(question.condition)}
        alike = {question.condition: alike[question.condition]} if question.condition in alike else alike
        if len(set(alike.values())) != 1:
            return question.answer_within(_non_empty_inputs(question))
        if not internals.is_working_out_shapes():
            cause = "an op was translated for other sizes than these, such as for a selection that is not empty"
            unsure = {x: said for x, said in alike.items() if x not in asked.enforced}
            baked.extend(Assumption(x if said else ~x, cause) for x, said in unsure.items())
        return next(iter(alike.values()))

    with internals.answering(answer):
        yield baked


def _form(condition: Any) -> str:
    """Each trace numbers the sizes from data anew."""
    return re.sub(r"\bu\d+", "u", str(condition))
