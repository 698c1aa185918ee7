"""Capturing each path of a model whose Python branches.

Every side of a branch on data must be captured. The other side of a branch on the inputs' sizes is captured at sizes
that take it, and only while a budget lasts, since a check can stand in for it.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence

import sympy

from onnx_ops.errors import TranslationError
from onnx_ops.exporter import messages, witnesses
from onnx_ops.exporter.assumptions import Kind
from onnx_ops.exporter.capture import example as examples
from onnx_ops.exporter.capture import likeness
from onnx_ops.exporter.capture.decisions import MOST_PATHS, Decision, Outcome, TooManyPaths, Topic
from onnx_ops.exporter.sizes import Example, Values
from onnx_ops.exporter.torch_private import symbols

Capture = Callable[[Sequence[Decision], Values], Outcome]

_SECONDS_OF_SILENCE = 10
# The budget for optional paths. Only one whose graph is new needs a translation, which costs several captures. The
# length of a graph's outline stands for its cost, as that grows with its nodes and with the formulas of their sizes.
MOST_OPTIONAL_PATHS = 24
_FEWEST_OPTIONAL_PATHS = 2
_MOST_TRANSLATED = 90_000
_MOST_CAPTURED = 200_000
_MOST_ELEMENTS = 2**28  # of an input that is made for a path


def explored(capture: Capture, example: Example, note_paths: Callable[[int], None], is_verbose: bool) -> list[Outcome]:
    """The outcome that the example takes comes first, if that is known. It raises if that is an error.

    `note_paths` learns how many paths on data there are at least.
    """
    explorer = _Explorer(capture, example, note_paths, is_verbose)
    outcomes = explorer.by_data([], example.sizes.example, MOST_PATHS)
    taken = examples.path_of(outcomes, example)
    if not any(outcome.program for outcome in ([taken] if taken else outcomes)):
        raise _most_telling([taken] if taken else outcomes)
    outcomes += explorer.optional()
    if any(decision.topic is Topic.SHAPE_FROM_DATA for outcome in outcomes for decision in outcome.decisions):
        taken = examples.path_of([x for x in outcomes if x.values == example.sizes.example], example) or taken
    return sorted(outcomes, key=lambda outcome: outcome is not taken)


def _most_telling(outcomes: Sequence[Outcome]) -> Exception:
    return min((outcome.error for outcome in outcomes if outcome.error), key=messages.is_deliberate)


@dataclasses.dataclass
class _Explorer:
    capture: Capture
    example: Example
    note_paths: Callable[[int], None]
    is_verbose: bool
    # Each entry is an outcome, and the position of an optional decision whose other side is still to come.
    pending: list[tuple[Outcome, int]] = dataclasses.field(default_factory=list)
    graphs: set[str] = dataclasses.field(default_factory=set)
    spent: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    captures: int = 0
    last_report: float = dataclasses.field(default_factory=time.monotonic)

    def by_data(self, start: list[Decision], values: Values, limit: int) -> list[Outcome]:
        """All paths that start so. Early decisions are reversed first, which soonest shows that there are too many."""
        plans, outcomes, optional = collections.deque([start]), list[Outcome](), []
        while plans:
            outcomes.append(outcome := self.capture(plan := plans.popleft(), values))
            for turn in range(len(plan), len(outcome.decisions)):
                if outcome.decisions[turn].topic is Topic.DATA:
                    plans.append(_turned(outcome, turn))
                else:
                    optional.append((outcome, turn))
            self.note_paths(count := sum(x.program is not None for x in outcomes) + len(plans))
            if count > limit or len(outcomes) > 2 * MOST_PATHS:
                raise TooManyPaths(outcome.decisions)
            self._report(bool(plans or optional or self.pending))
        self.pending += optional
        return outcomes

    def _report(self, has_more: bool) -> None:
        self.captures += 1
        if self.is_verbose and has_more and time.monotonic() > self.last_report + _SECONDS_OF_SILENCE:
            print(f"[onnx_ops] Captured {self.captures} paths so far", flush=True)
            self.last_report = time.monotonic()

    def optional(self) -> list[Outcome]:
        """Those that differ least from the example's come first."""
        outcomes: list[Outcome] = []
        self.graphs |= {likeness.outline(outcome) for outcome, _ in self.pending if outcome.program}
        while self.pending:
            self.pending.remove(best := min(self.pending, key=self._priority))
            found = self._other_side(*best)
            for outcome in found:
                outcome.is_optional = True
                self._charge(outcome)
            outcomes += found
        return outcomes

    def _priority(self, entry: tuple[Outcome, int]) -> tuple[int, int]:
        """A larger or a smaller input is likelier than one that is not a multiple, or has one particular size."""
        outcome, turn = entry
        decision = outcome.decisions[turn]
        other_side = decision.reversed().held
        is_one_size = isinstance(other_side, sympy.Eq) and any(x.is_Integer and x > 1 for x in other_side.args)
        has_a_remainder = other_side.has(symbols.functions.Mod, symbols.functions.PythonMod)
        rarity = 0 if decision.is_on_data else 3 if is_one_size else 2 if has_a_remainder else 1
        return outcome.is_optional, rarity

    def _other_side(self, outcome: Outcome, turn: int) -> list[Outcome]:
        plan = _turned(outcome, turn)
        values = outcome.values if plan[-1].is_on_data else self._sizes_for(plan, outcome)
        if values is None:
            return [Outcome(plan, outcome.values, is_unreachable=True)]
        if self._has_budget() and self.example.elements(values) <= _MOST_ELEMENTS:
            try:
                with contextlib.suppress(TooManyPaths):
                    return self.by_data(plan, values, MOST_OPTIONAL_PATHS - self.spent["paths"])
            except (TranslationError, messages.Refusal) as error:
                return [Outcome(plan, values, error=error)]
            self.spent["paths"] = MOST_OPTIONAL_PATHS
        return [Outcome(plan, values)]

    def _sizes_for(self, plan: Sequence[Decision], neighbour: Outcome) -> Values | None:
        """Best are sizes at which all else that the neighbouring path assumes still holds."""
        decided = [decision.held for decision in reversed(plan) if not decision.is_on_data]
        earlier = neighbour.assumptions[: plan[-1].assumed_before]
        for assumed in (neighbour.assumptions, earlier, [x for x in earlier if x.kind is not Kind.LIMIT]):
            conditions = [*decided, *self.example.sizes.declared(), *(x.condition for x in assumed)]
            if (values := witnesses.find(neighbour.values, conditions)) is not None:
                return values
        return None

    def _has_budget(self) -> bool:
        spent = self.spent
        is_cheap = spent["translated"] < _MOST_TRANSLATED and spent["captured"] < _MOST_CAPTURED
        has_room = spent["paths"] < MOST_OPTIONAL_PATHS and spent["outcomes"] < MOST_PATHS
        return has_room and (is_cheap or spent["programs"] < _FEWEST_OPTIONAL_PATHS)

    def _charge(self, outcome: Outcome) -> None:
        """A side that raises, as that of an assertion does, is no path."""
        self.spent["outcomes"] += outcome.error is not None
        if outcome.program is not None:
            graph = likeness.outline(outcome)
            self.spent.update(outcomes=1, programs=1, captured=len(graph))
            if graph not in self.graphs:
                self.spent.update(paths=1, translated=len(graph))
                self.graphs.add(graph)


def _turned(outcome: Outcome, turn: int) -> list[Decision]:
    return [*outcome.decisions[:turn], outcome.decisions[turn].reversed()]
