"""Which results go into one node, so that the terms that they share are computed once.

Reductions join if they read the same rows. Any result joins the program that stores one of its inputs, and takes that
value from there. If nothing else reads it, it is then not stored at all.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from onnxscript import ir

from onnx_ops.formats import programs
from onnx_ops.formats.programs import Term
from onnx_ops.graph import nodes
from onnx_ops.graph.expression import Tensor
from onnx_ops.passes import editing
from onnx_ops.passes.analysis import costs
from onnx_ops.passes.fusion import jobs
from onnx_ops.passes.fusion.jobs import Job, StoredRows, TracedReduction
from onnx_ops.passes.fusion.tracing import Handover
from onnx_ops.passes.rules.rule import Declined, decline_unless

# Beside a reduction, rows are stored in the order of their destinations. That does not pay for narrower ones.
_NARROWEST_STORED = 16


@dataclasses.dataclass(frozen=True, eq=False)
class _Team:
    members: Sequence[Job]  # in the order of the graph

    @functools.cached_property
    def terms(self) -> list[Term]:
        return list(programs.in_order(member.terms for member in self.members))

    @functools.cached_property
    def reads(self) -> set[ir.Value]:
        return {value for x in jobs.tensors_read(self.members) for value in editing.values_in(x)}

    @functools.cached_property
    def shareable(self) -> set[Term]:
        """The terms with a row for each edge, which cost time to read."""
        tables = {operand for x in self.terms if x.word == "gather" for operand in x.operands}
        return {x for x in self.terms if x.word == "gather" or (_has_rows(x) and x not in tables)}

    @property
    def has_a_product(self) -> bool:
        return any(term.word == "matmul" for term in self.terms)


def _has_rows(term: Term) -> bool:
    return isinstance(term.source, Tensor) and term.source.shape[:1] not in ((), (1,))


def teams(members: Sequence[Job], exposed: set[ir.Value], replaced: Mapping[ir.Value, Tensor]) -> list[Sequence[Job]]:
    """The jobs come in the order of the graph. Other nodes read the `exposed` values, and make the `replaced` ones."""
    former = _Former(members, exposed, replaced)
    for member in members:
        former.join_earlier_teams(member)
    return [team.members for team in dict.fromkeys(former.team_of.values())]


class _Former:
    def __init__(self, members: Sequence[Job], exposed: set[ir.Value], replaced: Mapping[ir.Value, Tensor]) -> None:
        self._exposed, self._replaced = exposed, replaced
        self._places = {member.result: place for place, member in enumerate(members)}
        self._earlier: list[_Team] = []
        self.team_of = {member.result: _Team([member]) for member in members}

    def join_earlier_teams(self, member: Job) -> None:
        team = self.team_of[member.result]
        for other in self._earlier[::-1]:
            if _gains(team, other):
                with contextlib.suppress(Declined):
                    team = self._joined(team, other)
                    self._earlier.remove(other)
        self._earlier.append(team)

    def _joined(self, one: _Team, other: _Team) -> _Team:
        members = sorted((*one.members, *other.members), key=lambda member: self._places[member.result])
        outsiders = set(self.team_of.values()) - {one, other}
        team = _Team([x for x in _without_reading_back(members) if self._is_needed(x, outsiders)])
        decline_unless(not self._lead_to(team.reads, {x.result for x in members}), "it would wait for its own result")
        for member in members:
            del self.team_of[member.result]
        self.team_of |= {member.result: team for member in team.members}
        return team

    def _is_needed(self, member: Job, others: Iterable[_Team]) -> bool:
        is_read = member.result in self._exposed or any(member.result in team.reads for team in others)
        return is_read or isinstance(member, TracedReduction)

    def _lead_to(self, values: Iterable[ir.Value], results: set[ir.Value]) -> bool:
        """Whether any of the values will be computed from one of the results."""
        pending, seen = list(values), set()
        while pending:
            if (value := pending.pop()) in results:
                return True
            if value not in seen:
                seen.add(value)
                pending += self._sources(value)
        return False

    def _sources(self, value: ir.Value) -> Iterable[ir.Value]:
        if value in self.team_of:
            return self.team_of[value].reads
        if value in self._replaced:
            return editing.values_in(self._replaced[value])
        node = value.producer()
        return [x for member in (node, *nodes.within(node)) for x in nodes.inputs(member)] if node else []


def _gains(later: _Team, earlier: _Team) -> bool:
    if later.members[0].dtype != earlier.members[0].dtype:
        return False
    origins, is_dense = {term.origin for term in later.terms}, later.has_a_product or earlier.has_a_product
    handed_over = [x for x in earlier.members if isinstance(x, StoredRows) and _origin(x) in origins]
    if any(is_dense or costs.size(store.terms.row) >= _NARROWEST_STORED for store in handed_over):
        return True
    if later.members[-1].node is earlier.members[-1].node:  # the parts of a Split
        return True
    both_reduce = all(any(isinstance(x, TracedReduction) for x in team.members) for team in (later, earlier))
    return both_reduce and not later.shareable.isdisjoint(earlier.shareable)


def _origin(store: StoredRows) -> Handover:
    return Handover(store.result, store.view.axes)


def _without_reading_back(members: Sequence[Job]) -> Iterator[Job]:
    """Where one reads what an earlier one stores, it takes that one's term."""
    stored: dict[object, Term] = {}
    new: dict[Term, Term] = {}
    for member in members:
        for term in (x for x in programs.in_order([member.terms]) if x not in new):
            operands = tuple(new[x] for x in term.operands)
            same = term if operands == term.operands else dataclasses.replace(term, operands=operands)
            new[term] = stored.get(term.origin, same)
        if isinstance(member, StoredRows):
            stored[_origin(member)] = new[member.terms]
        yield dataclasses.replace(member, terms=new[member.terms])
