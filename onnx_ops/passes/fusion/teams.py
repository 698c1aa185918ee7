"""Which reductions go into one node, so that the terms that they share are computed once."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterator, Mapping

from onnxscript import ir

from onnx_ops.formats import programs
from onnx_ops.formats.programs import Term
from onnx_ops.graph import nodes
from onnx_ops.graph.expression import Tensor
from onnx_ops.passes.fusion.jobs import TracedReduction

_OWN_STEPS = 3  # of each reduction: itself, its start and its index


@dataclasses.dataclass
class _Team:
    """Its level is the most teams on any way to its inputs. So none of those can need its results."""

    level: int
    members: list[TracedReduction] = dataclasses.field(default_factory=list)

    def has_room_for(self, member: TracedReduction) -> bool:
        terms = programs.in_order(x.terms for x in (*self.members, member))
        count = len(self.members) + 1
        return count <= programs.MOST_RESULTS and len(list(terms)) + _OWN_STEPS * count <= programs.MOST_STEPS


def teams(graph: ir.Graph, reductions: Mapping[ir.Node, TracedReduction]) -> list[list[TracedReduction]]:
    levels: dict[ir.Value, int] = collections.defaultdict(int)
    by_term: dict[Term, list[_Team]] = collections.defaultdict(list)
    found: list[_Team] = []
    for node in graph:
        level = max((levels[x] for member in (node, *nodes.within(node)) for x in nodes.inputs(member)), default=0)
        if member := reductions.get(node):
            shared = list(_shareable(member.terms)) if member.kernel.start else []
            others = (team for term in shared for team in by_term[term])
            team = next((x for x in others if _may_join(member, x, levels) and x.has_room_for(member)), None)
            if team is None:
                found.append(team := _Team(level))
            team.members.append(member)
            for term in shared:
                by_term[term].append(team)
            level = team.level + 1
        levels.update(dict.fromkeys(node.outputs, level))
    return [team.members for team in found]


def _may_join(member: TracedReduction, team: _Team, levels: Mapping[ir.Value, int]) -> bool:
    start, *others = nodes.inputs(member.node)
    is_chained = member.is_a_plain_sum and any(start is other.result for other in team.members)
    return all(levels[x] <= team.level for x in others) and (is_chained or levels[start] <= team.level)


def _shareable(term: Term) -> Iterator[Term]:
    """Those with a row for each edge, which cost time to read or to compute."""
    terms = list(programs.in_order([term]))
    tables = {operand for x in terms if x.word == "gather" for operand in x.operands}
    for x in terms:
        has_rows = isinstance(x.source, Tensor) and x.source.shape[:1] not in ((), (1,))
        if x.word == "gather" or (has_rows and x not in tables):
            yield x
