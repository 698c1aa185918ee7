"""Merging the results of the two sides of one decision.

`f(a)` on one side and `f(b)` on the other become `f(choice of a and b)`. That is right for any pairing of equal work.
Pairing the calls that stem from the same line is what makes the graph grow with the code, and not with the paths.
"""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Hashable, Sequence
from typing import Any

from onnxscript import ir

from onnx_ops.graph.nodes import SCATTERS, is_op
from onnx_ops.passes.joining.calls import Alternatives, Call, Paths, Result, Store, in_order

_MOST_DIFFERENCES = 4


@dataclasses.dataclass
class Side:
    paths: Paths
    results: list[Result]
    merged: dict[Call, Call] = dataclasses.field(default_factory=dict)  # what stands for each of its own calls

    def current(self, result: Result | None) -> Result | None:
        return result and Result(self.merged.get(result.call, result.call), result.position)


@dataclasses.dataclass
class Merger:
    store: Store
    condition: Result
    choice: Alternatives
    stage: Hashable
    then: Side
    otherwise: Side
    is_on_sizes: bool

    def merged(self) -> Side:
        ours, theirs = self._own_calls(self.then, self.otherwise), self._own_calls(self.otherwise, self.then)
        matcher = difflib.SequenceMatcher(
            None, list(map(_likeness, ours)), list(map(_likeness, theirs)), autojunk=False
        )
        stretches = matcher.get_opcodes()
        if self.is_on_sizes and not _is_worth_merging(stretches, ours):
            return self.apart()
        for kind, start, stop, their_start, their_stop in stretches:
            if kind == "equal":
                for one, other in zip(ours[start:stop], theirs[their_start:their_stop], strict=True):
                    self._pair(one, other)
            else:
                self._keep_apart(self.then, ours[start:stop])
                self._keep_apart(self.otherwise, theirs[their_start:their_stop])
        return self.apart()

    def apart(self) -> Side:
        """With a choice for each result that has not been merged."""
        pairs = zip(
            map(self.then.current, self.then.results), map(self.otherwise.current, self.otherwise.results), strict=True
        )
        results = [self._either(*pair) for pair in pairs]
        return Side(self.then.paths | self.otherwise.paths, [result for result in results if result])

    @staticmethod
    def _own_calls(side: Side, other: Side) -> list[Call]:
        """Those that the other side does not make too, perhaps only to leave their results unused."""
        theirs = set(in_order(other.results))
        calls = in_order(side.results)
        return [x for x in calls if not x.is_given and x not in theirs and x.paths & other.paths != other.paths]

    def _keep_apart(self, side: Side, calls: Sequence[Call]) -> None:
        for call in calls:
            operands = tuple(map(side.current, call.operands))
            if operands != call.operands:
                sets = {name: getattr(call, name) & side.paths for name in ("paths", "true_on", "false_on")}
                side.merged[call] = self.store.kept(dataclasses.replace(call, operands=operands, **sets))

    def _pair(self, one: Call, other: Call) -> None:
        pairs = list(
            zip(map(self.then.current, one.operands), map(self.otherwise.current, other.operands), strict=True)
        )
        can_choose = all(a == b or (a and b and a.form.agrees_with(b.form)) for a, b in pairs)
        if one.is_random or not can_choose:
            self._keep_apart(self.then, [one])
            self._keep_apart(self.otherwise, [other])
            return
        both = dataclasses.replace(
            one,
            operands=tuple(self._either(*pair) for pair in pairs),
            forms=[ours & theirs for ours, theirs in zip(one.forms, other.forms, strict=True)],
            paths=self._united(one.paths, other.paths),
            true_on=self._united(one.true_on, other.true_on),
            false_on=self._united(one.false_on, other.false_on),
        )
        self.then.merged[one] = self.otherwise.merged[other] = self.store.kept(both)

    def _either(self, one: Result | None, other: Result | None) -> Result | None:
        if one is None or other is None or one == other:
            return one
        paths = self._united(one.call.paths, other.call.paths)
        operands, forms = (self.condition, one, other), [one.form & other.form]
        call = Call(self.choice, operands, self.choice, forms, self.stage, paths, self.then.paths, self.otherwise.paths)
        return Result(self.store.kept(call))

    def _united(self, ours: Paths, theirs: Paths) -> Paths:
        return ours & self.then.paths | theirs & self.otherwise.paths


def _is_worth_merging(stretches: Sequence[tuple[Any, ...]], calls: Sequence[Call]) -> bool:
    """After a branch on sizes, every shape may differ. An If for each would be slower than one around all that follows.

    But a scatter stays outside if it can, where it may write into the buffer of a cache.
    """
    has_scatters = any(isinstance(call.model, ir.Node) and is_op(call.model, *SCATTERS) for call in calls)
    return has_scatters or sum(kind != "equal" for kind, *_ in stretches) <= _MOST_DIFFERENCES


def _likeness(call: Call) -> Hashable:
    """Weights and constants must be the same: to choose between two would copy them, and hide them from the runtime."""
    is_a_choice = isinstance(call.model, Alternatives)
    given = tuple(
        x if x and x.call.is_given and not is_a_choice and not _is_an_input(x) else None for x in call.operands
    )
    return call.work, call.origin, given


def _is_an_input(result: Result) -> bool:
    return isinstance(result.call.model, ir.Value) and result.call.model.is_graph_input()
