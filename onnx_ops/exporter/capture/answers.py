"""Answering the conditions that come up during one capture.

A condition that the model's Python asks is a decision between paths. One on the inputs' sizes is answered by the sizes
at which this path is captured, and one on data as planned. Capture is never told what a decision implies: it would
apply that to the nodes before the decision too.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from onnx_ops.exporter import bytecode, formulas, messages, sizes, torch_private, witnesses
from onnx_ops.exporter.assumptions import Assumption, Kind
from onnx_ops.exporter.capture import decisions, emptiness, padding, sources
from onnx_ops.exporter.capture.decisions import MOST_PATHS, Decision, Outcome, TooManyPaths, Topic
from onnx_ops.exporter.capture.ledger import Ledger, over_variables
from onnx_ops.exporter.sizes import Sizes, Values
from onnx_ops.exporter.torch_private import frames, graphs, symbols
from onnx_ops.exporter.torch_private.symbols import Question

_LARGEST_INDEX = 2**31 - 1
_OUR_QUESTIONS = "onnx_ops.exporter.capture.rewrites.shapes", "onnx_ops.exporter.capture.control.context"
_RELATIONS = {"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le, "gt": sympy.Gt, "ge": sympy.Ge}
RAISES = "these inputs take a path that raises"


class Answers(Ledger):
    def __init__(
        self, declared: Sizes, plan: Sequence[Decision], values: Values, assumes_indices: bool, not_idle: Container[str]
    ) -> None:
        """The `plan` holds the first decisions of the path. Those on sizes hold at these `values`.

        At the places in `not_idle`, a body that pads or crops was seen to matter.
        """
        super().__init__()
        self.declared, self._values, self.assumes_indices = declared, values, assumes_indices
        self._decisions = [dataclasses.replace(decision) for decision in plan]
        self._planned = [decision for decision in self._decisions if decision.is_on_data]
        self.variables: dict[Any, Any] = {}  # only non-strict capture gives them in time, and so follows sizes
        self._size_ranges = decisions.ranges_after(declared.ranges, plan)
        self._data_ranges: dict[Any, tuple[Any, Any]] = {}
        self._settled = {decision.condition: decision.answer for decision in plan if not decision.is_on_data}
        self._compared: set[Any] = set()
        self._asked_by_ops: dict[Any, bool] = {}
        self._has_learnt: list[tuple[Decision, Callable[[], bool]]] = []
        self._not_idle = not_idle
        self._padding: padding.GuardedBlock | None = None
        self._errors: list[Exception] = []
        self.indices: list[Any] = []
        self.idle_places: list[str] = []
        self.on_decision: Callable[[bool], None] = lambda is_on_data: None
        self._enclosing: Answers | None = None  # within a body, as they were around it

    def start(self, leaves: Sequence[Any]) -> None:
        """With the fake leaves of the arguments."""
        self.variables = self.declared.variables_in(leaves)

    def giving_up(self, error: Exception) -> None:
        if frames.is_asked_by_the_model(frames.asker()):
            self.raised(error)

    def raised(self, error: Exception) -> None:
        """An error of capture itself is on its way to the model, which would never meet it in eager PyTorch."""
        self._errors.append(error)

    def require_no_swallowed_error(self) -> None:
        if self._errors:
            raise self._errors[0]

    def guarded(self, condition: Any, is_asserted: bool) -> None:
        super().guarded(condition, is_asserted)
        if sources.data_symbols(condition) and frames.is_asked_by_the_model(frames.asker()):
            sources.keep_numbers_of(condition)

    # Conditions on the inputs' sizes

    def on_sizes(self, question: Question, by_example: Callable[[], bool]) -> bool | None:
        asker, condition = frames.asker(), question.condition.xreplace(self.variables)
        if not (_decides(asker) and self._can_follow(condition)):
            return super().on_sizes(question, by_example)
        if (known := question.known_answer()) is not None:
            return known
        answer = by_example()
        if _answer_that_raises() == (not answer):
            return None
        if (entering := self._entering_padding(asker, condition)) is not None:
            return entering
        self.on_decision(False)
        self._decide_on_sizes(Topic.SIZES, condition, answer, frames.place())
        return answer

    def _entering_padding(self, asker: Any, condition: Any) -> bool | None:
        """See padding.py."""
        if self._enclosing:
            return None
        if self._padding is None and frames.is_the_models(asker) and (place := frames.place()) not in self._not_idle:
            self._padding = padding.GuardedBlock.at(asker, place)
        if self._padding is None:
            return None
        if asker is not self._padding.frame or asker.f_lasti >= self._padding.steps[0].offset:
            raise padding.NotIdle(self._padding.place)
        return self._padding.answer(condition)

    def after_call(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Of the model's, to torch."""
        body = self._padding
        if body and body.follow(next(filter(frames.is_the_models, frames.stack()), None), func, args, kwargs, result):
            condition, self._padding = body.is_harmless.xreplace(self.variables), None
            taken = [decision.held for decision in self._decisions if not decision.is_on_data]
            others = [formulas.negated(condition), *taken, *self.declared.declared()]
            if not self._can_follow(condition) or witnesses.find(self._values, others) is not None:
                raise padding.NotIdle(body.place)
            self.assume(Assumption(condition, Kind.REQUIREMENT, body.place))
            self.idle_places.append(body.place)

    def _only_shapes_depend(self) -> bool:
        return super()._only_shapes_depend() or frames.is_within("proxy_call")  # capture records each op whole

    def _can_follow(self, condition: Any) -> bool:
        is_on_sizes = all(map(sizes.is_a_variable, condition.free_symbols))
        return is_on_sizes and formulas.can_be_computed(condition) and not frames.is_within_control_flow()

    def _decide_on_sizes(self, topic: Topic, condition: Any, answer: bool, place: str) -> None:
        if self._enclosing:  # the inputs' sizes are the same at every step
            self._enclosing._decide_on_sizes(topic, condition, answer, place)
        elif condition not in self._settled and symbols.answer_within(condition, self._size_ranges) is None:
            self._decisions.append(Decision(topic, condition, answer, place, len(self.entries)))
            self._settled[condition] = answer
            self._size_ranges |= decisions.narrowed(self._size_ranges, condition, answer)

    def overhear(self, operation: str, left: Any, right: Any) -> None:
        """SymPy settles `size > 0` and `max(size, 1)` unasked, as it takes sizes for positive."""
        asker = frames.caller()
        if not (frames.is_asked_by_the_model(asker) or _decides(asker)):
            return
        self._compared |= left.free_symbols | right.free_symbols
        for relation in [_RELATIONS[operation]] if operation in _RELATIONS else [sympy.Ge, sympy.Le]:
            if relation(left, right) in (sympy.true, sympy.false):
                self._take_for_not_empty(relation(*map(emptiness.allowing_zero, (left, right))), asker)

    def _take_for_not_empty(self, condition: Any, asker: Any) -> None:
        """As many of the inputs' sizes in this condition as it takes to settle it."""
        place, by_name = frames.place(), {str(symbol): x for symbol, x in self.variables.items()}
        for symbol in sorted((x for x in condition.free_symbols if not symbols.is_from_data(x)), key=str):
            if str(symbol) not in by_name:
                self.assume(Assumption(symbol >= 1, Kind.LIMIT, place))
                continue
            ranges = {x: self._size_ranges[by_name[str(x)]] for x in condition.free_symbols if str(x) in by_name}
            if len(ranges) < len(condition.free_symbols) or symbols.answer_within(condition, ranges) is None:
                is_by_an_op = not _decides(asker) or frames.is_within_control_flow()
                topic = Topic.EMPTINESS_IN_AN_OP if is_by_an_op else Topic.EMPTINESS
                self._decide_on_sizes(topic, by_name[str(symbol)] >= 1, True, place)

    # Conditions on data

    def on_data(self, question: Question) -> bool | None:
        answer = self._as_settled(question)
        if answer is None and (answer := self._as_usual(question)) is not None:
            return answer
        if answer is None and formulas.can_be_computed(question.condition) and not frames.is_within_control_flow():
            answer = self._decide_on_data(question)
        if answer is not None and not frames.is_asked_by_the_model(frames.asker()):
            self._asked_by_ops[question.condition] = answer
        return answer

    def _as_settled(self, question: Question) -> bool | None:
        if question.condition in self._settled:
            return self._settled[question.condition]
        return question.answer_within(self._data_ranges) if self._data_ranges else None

    def _as_usual(self, question: Question) -> bool | None:
        """A condition that only asks whether a size is 0, or huge."""
        inputs, maxima = emptiness.non_empty_inputs(question), _indices(question) if self.assumes_indices else {}
        for limits in (inputs, maxima, inputs | maxima):
            if (answer := question.answer_within(limits)) is None:
                continue
            if inputs.keys() & limits.keys():
                self._take_for_not_empty(emptiness.allowing_zero(question.condition), frames.asker())
            for symbol in maxima.keys() & limits.keys():
                condition, reason = (
                    (symbol >= 0) & (symbol <= _LARGEST_INDEX),
                    "a data-dependent size must be from 1 to 2**31",
                )
                self.assume(Assumption(condition, Kind.REQUIREMENT, frames.place(), reason))
                self.entries.setdefault(symbols.canonical(symbol >= 0), self.entries[condition])
                self.indices.append(condition)
                question.assume(symbol >= 0)
            return answer
        return None

    def _decide_on_data(self, question: Question) -> bool:
        condition, place, after = question.condition, frames.place(), sources.keep_numbers_of(question.condition)
        if (raising := _answer_that_raises()) is not None:
            answer = not raising
            self.assume(
                Assumption(condition if answer else formulas.negated(condition), Kind.REQUIREMENT, place, RAISES)
            )
        else:
            self.on_decision(True)
            decision = self._next_decision(place)
            decision.condition, decision.after = condition.xreplace(self.variables), after
            self._has_learnt.append((decision, question.watch()))
            answer = decision.answer
        self._settled[condition] = answer
        self._data_ranges |= decisions.narrowed(question.ranges() | self._data_ranges, condition, answer)
        return answer

    def _next_decision(self, place: str) -> Decision:
        """Unless it is planned, a line gets the same answer as before. So a loop on data soon shows itself."""
        if self._planned:
            if self._planned[0].place != place:
                self.raised(RuntimeError("it took other branches when it was traced again"))
                self.require_no_swallowed_error()
            return self._planned.pop(0)
        asker = frames.asker()
        topic = Topic.SHAPE_FROM_DATA if asker and frames.module_of(asker) in _OUR_QUESTIONS else Topic.DATA
        if sum(decision.topic is Topic.DATA for decision in self._decisions) >= MOST_PATHS:
            raise TooManyPaths(self._decisions)
        before = [decision.answer for decision in self._decisions if decision.place == place and decision.is_on_data]
        self._decisions.append(Decision(topic, None, before[-1] if before else False, place, len(self.entries)))
        return self._decisions[-1]

    # The body of a converted loop or branch

    @contextlib.contextmanager
    def within_a_body(self, plan: Sequence[Decision]) -> Iterator[None]:
        """For one of its paths, which has decisions on data and assumptions of its own."""
        self.require_no_open_padding()
        outer = self._enclosing = copy.copy(self)
        self.entries, self._has_learnt, self._errors, self.indices = {}, [], [], []
        self._decisions = [dataclasses.replace(decision) for decision in plan]
        self._planned, self._asked_by_ops = list(self._decisions), dict(self._asked_by_ops)
        self._settled, self._data_ranges = dict(self._settled), dict(self._data_ranges)
        try:
            yield
        finally:
            vars(self).update(vars(outer))

    @property
    def has_decided(self) -> bool:
        return bool(self._decisions)

    def keep_the_body(self) -> None:
        """It has decided nothing, so its nodes stay where they are."""
        outer = self._enclosing
        assert outer is not None
        for assumption in self.entries.values():
            outer.assume(assumption)
        outer.indices += self.indices
        outer._asked_by_ops |= self._asked_by_ops
        outer._settled |= self._settled
        outer._data_ranges |= self._data_ranges

    def outcome_of_a_body(self, nodes: Iterable[Node], error: Exception | None = None) -> Outcome:
        """It has no program yet. The sizes of a body's results may rest on any merge, so each is checked."""
        if self._planned and not error:
            raise RuntimeError("it took fewer branches when it was traced again")
        variables = self._closed(nodes)
        assumed = over_variables(self.entries.values(), variables)
        assumed = [dataclasses.replace(x, kind=Kind.REQUIREMENT) if x.kind is Kind.MERGE else x for x in assumed]
        error = error and (self._errors or [error])[0]
        return Outcome(self._decisions, self._values, None, error, assumed, variables, asked_by_ops=self._asked_by_ops)

    def checkpoint(self) -> Callable[[], None]:
        """A way to forget the later decisions on sizes, if the tracing that asked them is thrown away."""
        if self._enclosing:
            return self._enclosing.checkpoint()
        count, ranges = len(self._decisions), dict(self._size_ranges)

        def forget() -> None:
            for decision in self._decisions[count:]:
                del self._settled[decision.condition]
            del self._decisions[count:]
            self._size_ranges.update(ranges)

        return forget

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        entries, self.entries = self.entries, {}
        try:
            yield
        finally:
            self.entries = entries

    def take_for_granted(self, condition: Any) -> None:
        """What holds by construction, such as the range of a loop's index."""
        with self.unrecorded():
            torch_private.assume(condition)

    def require(self, condition: Any, reason: str, kind: Kind = Kind.REQUIREMENT) -> None:
        sources.keep_numbers_of(condition)
        self.assume(Assumption(condition, kind, frames.place(), reason))

    def settle(self, term: Any, value: int) -> None:
        """The decisions so far leave only this value."""
        self._settled |= {sympy.Eq(term, value): True, sympy.Eq(value, term): True}
        self._data_ranges |= {term: (value, value)} if term.is_Symbol else {}

    @contextlib.contextmanager
    def explaining(self, reason: str) -> Iterator[None]:
        """Give it to the assumptions that are made within."""
        known = set(self.entries)
        yield
        self.entries |= {
            key: dataclasses.replace(x, reason=reason) for key, x in self.entries.items() if key not in known
        }

    # The end of the capture

    def _closed(self, nodes: Iterable[Node]) -> dict[Any, Any]:
        """Complete the decisions of the path that has these nodes. Returns what each of its symbols stands for."""
        for variable, place in emptiness.relied_on(nodes, self.variables, self._values):
            self._decide_on_sizes(Topic.EMPTINESS_IN_AN_OP, variable >= 1, True, place)
        for decision, has_learnt in self._has_learnt:
            decision.is_general, decision.condition = not has_learnt(), decision.condition.xreplace(self.variables)
        return self.variables | {emptiness.allowing_zero(symbol): x for symbol, x in self.variables.items()}

    def require_no_open_padding(self) -> None:
        if self._padding:
            raise padding.NotIdle(self._padding.place)

    def failure(self, error: Exception) -> Outcome:
        self.require_no_open_padding()
        assumed = over_variables(self.entries.values(), self.variables)
        return Outcome(self._decisions, self._values, error=(self._errors or [error])[0], assumptions=assumed)

    def success(self, program: ExportedProgram) -> Outcome:
        self.require_no_open_padding()
        if self.idle_places and graphs.writes_to_padding(program):  # which Python may have skipped, and so not copied
            raise padding.NotIdle(self.idle_places[0])
        if self._planned:
            return self.failure(RuntimeError("it took fewer branches when it was traced again"))
        leaves = [node.meta.get("val") for node in graphs.user_inputs(program)]
        self.variables = self.variables or self.declared.variables_in(leaves)
        variables = self._closed(graphs.nodes(program))
        assumed = [*over_variables(self.entries.values(), variables), *self._of_the_inputs()]
        assumed += self._unaccounted(leaves, assumed)
        compared = frozenset(x for symbol in self._compared for x in symbol.xreplace(variables).free_symbols)
        return Outcome(self._decisions, self._values, program, None, assumed, variables, compared, self._asked_by_ops)

    def _unaccounted(self, leaves: Sequence[Any], assumed: Sequence[Assumption]) -> list[Assumption]:
        """The replacements and ranges of the inputs' sizes that these assumptions do not already imply.

        Such are those of `torch._constrain_range`, and those whose symbols strict capture no longer shows.
        """
        sizes_now = [(axis.variable, axis.size_in(leaves)) for axis in self.declared.axes]
        ranges = [
            x
            for variable, size in sizes_now
            if isinstance(size, torch.SymInt)
            for x in sizes.within(variable, *symbols.range_of(size))
        ]
        known = [assumption.condition for assumption in assumed]
        place = next((x.place for x in self.entries.values() if isinstance(x.condition, sympy.Eq)), "")
        candidates = [x for x in (*self.declared.equations_in(leaves), *ranges) if x not in known]
        return [
            Assumption(x, Kind.LIMIT, place)
            for x in candidates
            if witnesses.find(self._values, [formulas.negated(x), *known])
        ]

    def _of_the_inputs(self) -> list[Assumption]:
        """Capture was given the declared ranges, and an empty axis as a static one."""
        reason = "as dynamic_shapes declares"
        ranges = [x for variable, limits in self.declared.ranges.items() for x in sizes.within(variable, *limits)]
        empty = [sympy.Eq(x, 0) for x, size in self._values.items() if x.is_nonnegative and not size]
        return [Assumption(x, Kind.REQUIREMENT, reason=reason) for x in ranges] + [
            Assumption(x, Kind.LIMIT) for x in empty
        ]


def _decides(asker: Any) -> bool:
    return asker is not None and (frames.is_the_models(asker) or frames.module_of(asker) in _OUR_QUESTIONS)


def _answer_that_raises() -> bool | None:
    """If the model asks in an `assert` or the like, and nothing can catch that: its failing side needs no capture."""
    asker = frames.asker()
    if asker is None or not frames.is_the_models(asker) or messages.may_be_caught():
        return None
    return bytecode.answer_that_raises(asker)


def _indices(question: Question) -> dict[Any, tuple[Any, Any]]:
    """In `int(index.max()) + 1`, the maximum is taken for an index."""
    maxima = [x for x, (low, _) in question.ranges().items() if low == -1 or question.condition.has(x + 1)]
    return {x: (0, _LARGEST_INDEX) for x in maxima if symbols.is_from_data(x)}
