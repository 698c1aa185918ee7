"""From the outcomes of all captures to the paths that the file will hold.

A decision becomes an If where both of its sides give a program, and those differ. Where one side gives none, the
other assumes its own answer.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from onnx_ops.exporter import formulas, messages
from onnx_ops.exporter.assumptions import Assumption, Kind
from onnx_ops.exporter.capture import likeness
from onnx_ops.exporter.capture.answers import RAISES
from onnx_ops.exporter.capture.decisions import Decision, Outcome, Topic
from onnx_ops.exporter.torch_private import pytree
from onnx_ops.targets import Target


@dataclasses.dataclass(eq=False)
class Path:
    """One that ends in a result. Of its decisions, the `forks` have another such path on their other side."""

    outcome: Outcome
    assumptions: list[Assumption]
    forks: list[Decision] = dataclasses.field(default_factory=list)
    compared: frozenset[Any] = frozenset()

    @property
    def program(self) -> ExportedProgram:
        assert self.outcome.program is not None
        return self.outcome.program


@dataclasses.dataclass(frozen=True)
class _Gap:
    """A side of a decision that gives no program."""

    kind: Kind
    reason: str = ""


def paths_of(outcomes: Sequence[Outcome], target: Target) -> list[Path]:
    """They keep the order of their outcomes."""
    found = _Tree(outcomes, target).pruned(list(outcomes), 0)
    assert not isinstance(found, _Gap)
    return sorted(found, key=lambda path: outcomes.index(path.outcome))


@dataclasses.dataclass
class _Tree:
    outcomes: Sequence[Outcome]
    target: Target

    def pruned(self, outcomes: list[Outcome], depth: int) -> list[Path] | _Gap:
        """For outcomes that agree in their first `depth` decisions. The side of the first of them is the main one."""
        first = outcomes[0]
        if len(first.decisions) == depth:
            return [Path(first, list(first.assumptions), compared=first.compared)] if first.program else _gap(first)
        decision = first.decisions[depth]
        main = self.pruned([x for x in outcomes if x.decisions[depth].answer == decision.answer], depth + 1)
        try:
            other = self.pruned([x for x in outcomes if x.decisions[depth].answer != decision.answer], depth + 1)
        except messages.Refusal:
            if decision.topic is Topic.DATA:
                raise
            other = _Gap(Kind.LIMIT)
        if isinstance(main, _Gap):
            main, other = other, main
        if isinstance(main, _Gap):
            assert isinstance(other, _Gap)
            return max(main, other, key=lambda gap: gap.kind is Kind.LIMIT)
        if not isinstance(other, _Gap):
            if _absorbs(main, other, depth):
                return main
            other = self._obstacle_to_an_if(main[0], other[0], decision) or other
        return _assuming(main, other, depth) if isinstance(other, _Gap) else _forked(main + other, depth)

    def _obstacle_to_an_if(self, one: Path, other: Path, decision: Decision) -> _Gap | None:
        ours, theirs = _results(one.outcome), _results(other.outcome)
        if decision.topic is not Topic.DATA:
            can_fork = ours == theirs and self.target.has_if and decision.topic is not Topic.EMPTINESS_IN_AN_OP
            return None if can_fork else _Gap(Kind.LIMIT)
        if ours != theirs:
            raise messages.unlike_results(decision.place, ours, theirs)
        if not self.target.has_if:
            raise messages.lacking_if(decision.place, self.target.name)
        return None


def _gap(outcome: Outcome) -> _Gap:
    error = outcome.error
    if error is None:
        return _Gap(Kind.REQUIREMENT if outcome.is_unreachable else Kind.LIMIT)
    is_empty = 0 in outcome.values.values()  # no other sizes lead here, and an op rejects these
    if messages.is_deliberate(error) or (is_empty and not messages.is_captures_own(error)):
        return _Gap(Kind.REQUIREMENT, RAISES + messages.ending_of(error))
    return _Gap(Kind.LIMIT, messages.left_out(error))


def _assuming(paths: list[Path], gap: _Gap, depth: int) -> list[Path]:
    for path in paths:
        decision = path.outcome.decisions[depth]
        path.assumptions.insert(
            decision.assumed_before, Assumption(decision.held, gap.kind, decision.place, gap.reason)
        )
    return paths


def _forked(paths: list[Path], depth: int) -> list[Path]:
    for path in paths:
        path.forks.insert(0, path.outcome.decisions[depth])
    return paths


def _absorbs(main: list[Path], other: list[Path], depth: int) -> bool:
    """If the other side computes the same, let the main one stand for both."""
    decision = main[0].outcome.decisions[depth]
    at = {x: 0 for x, size in other[0].outcome.values.items() if not size} if decision.is_on_emptiness else {}
    main, other = (sorted(side, key=lambda path: [fork.answer for fork in path.forks]) for side in (main, other))
    if len(main) != len(other) or not all(_are_same(*pair, at) for pair in zip(main, other, strict=True)):
        return False
    for ours, theirs in zip(main, other, strict=True):
        _take_over(ours, theirs, decision, at)
    return True


def _are_same(one: Path, other: Path, at: dict[Any, int]) -> bool:
    def described(path: Path) -> Any:
        on_data = {formulas.substituted(x.condition, at) for x in path.assumptions if x.is_on_data}
        return [fork.held for fork in path.forks], on_data, likeness.outline(path.outcome, at)

    return described(one) == described(other)


def _take_over(ours: Path, theirs: Path, decision: Decision, at: dict[Any, int]) -> None:
    """What only one side assumes of the inputs' sizes has to hold only where that side is taken."""
    ours.compared |= theirs.compared
    shared = {x.condition for x in ours.assumptions} & {x.condition for x in theirs.assumptions}

    def unless(elsewhere: Any, assumption: Assumption) -> Assumption:
        if assumption.condition in shared or assumption.is_on_data or decision.is_on_data:
            return assumption
        kind = Kind.REQUIREMENT if assumption.kind is Kind.MERGE else assumption.kind
        return dataclasses.replace(assumption, condition=sympy.Or(elsewhere, assumption.condition), kind=kind)

    own = [x for x in theirs.assumptions if x.condition not in shared and not x.is_on_data and not _fixes(x, at)]
    # Our program was captured under our merges, which thus stay as they are.
    ours.assumptions = [
        x if x.kind is Kind.MERGE or at else unless(formulas.negated(decision.held), x) for x in ours.assumptions
    ]
    ours.assumptions += [unless(decision.held, x) for x in own]


def _fixes(assumption: Assumption, at: dict[Any, int]) -> bool:
    return any(assumption.condition == sympy.Eq(variable, size) for variable, size in at.items())


def _results(outcome: Outcome) -> str:
    """Their structure, with the type and rank of each tensor."""
    program = outcome.program
    assert program is not None

    def described(result: Any) -> str:
        value = result.meta["val"] if isinstance(result, torch.fx.Node) else result
        if isinstance(value, torch.Tensor):
            return f"{value.ndim}-d {str(value.dtype).removeprefix('torch.')}"
        return type(value).__name__ if isinstance(result, torch.fx.Node) else repr(value)

    leaves = [described(result) for result in program.graph.output_node().args[0]]
    for listed in outcome.lists:
        leaves[listed.position] = f"a list along axis {listed.axis or 0} of a {leaves[listed.position]}"
    return f"{pytree.tree_unflatten(leaves, program.call_spec.out_spec)}".replace("'", "")
