"""Sorting a list of edges once, for all the layers that reduce over it. Each would otherwise bucket the edges anew."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.formats import programs
from onnx_ops.formats.families import Sort
from onnx_ops.formats.programs import Term
from onnx_ops.graph import emit, guards
from onnx_ops.graph.expression import INT32, Dim, Tensor, at_most, binary, cast, may_match, structure, vector
from onnx_ops.graph.nodes import inputs
from onnx_ops.passes.checks import waiting
from onnx_ops.passes.fusion.jobs import Job, TracedReduction

_ROWS_IN_A_BUCKET = 256  # The CPU's kernel needs no finer order, and a coarse one takes the sort fewer passes.

Team = Sequence[Job]
Indexer = Callable[[ir.Value], Term]  # which gives the term of a list of positions


def with_sorted_edges(teams: Sequence[Team], index_of: Indexer) -> list[Team]:
    """The sort is stable, so each destination gets its terms in the same order as before."""
    sharing = collections.defaultdict(list)
    for place, team in enumerate(teams):
        if (keys := _only_destinations(team, index_of)) is not None:
            sharing[structure(keys)].append((place, keys))
    found = list(teams)
    for group in (x for x in sharing.values() if len(x) >= targets.tuning().layers_that_repay_a_sort):
        sorter = _Sorter(group[0][1], index_of)
        for place, _ in group:
            found[place] = sorter.reordered(teams[place])
    return found


def _only_destinations(team: Team, index_of: Indexer) -> Tensor | None:
    """A team that stores rows must keep their order."""
    if any(term.word == "indices" for term in programs.in_order(member.terms for member in team)):
        return None
    lists = [programs.listed(_destinations(x, index_of)) for x in team if isinstance(x, TracedReduction)]
    is_alike = len(lists) == len(team) and len(set(map(structure, lists))) == 1
    return lists[0] if is_alike and not at_most(lists[0].numel, targets.tuning().few_reduced) else None


def _destinations(member: TracedReduction, index_of: Indexer) -> Term:
    """They often wait for a check of the layer's own sizes. The program waits for that in their place."""
    keys, zeros = waiting.before_waiting(inputs(member.node)[1])
    return dataclasses.replace(index_of(keys), checks=tuple(zeros))


class _Sorter:
    def __init__(self, keys: Tensor, index_of: Indexer) -> None:
        self._edges, self._index_of = keys.numel, index_of
        # Any order is right, so it does no harm if a bad key changes as it is narrowed.
        narrowed = cast(keys, INT32)
        line = emit.placed(narrowed if targets.current().minds_gpu else narrowed / _ROWS_IN_A_BUCKET, 1, 2)
        self._order = emit.reshape(Sort(INT32, descending=False).node(keys=line), keys.shape)
        self._orders: dict[Dim, Tensor] = {keys.numel: self._order}  # for an input with so many rows
        self._sorted: dict[Hashable, Tensor] = {}

    def reordered(self, team: Team) -> Team:
        new: dict[Term, Term] = {}
        for term in programs.in_order(member.terms for member in team):
            tables = term.operands[:1] if term.word in ("gather", "sample") else ()
            operands = *tables, *(new[x] for x in term.operands[len(tables) :])
            new[term] = dataclasses.replace(term, operands=operands) if operands else self._source(term)
        return [
            dataclasses.replace(
                member, keys=self._source(_destinations(member, self._index_of)), terms=new[member.terms]
            )
            for member in team
            if isinstance(member, TracedReduction)
        ]

    def _source(self, term: Term) -> Term:
        """A table comes here too, and its result goes unused."""
        if not isinstance(term.source, Tensor) or not term.source.rank:
            return term
        count = term.source.shape[-1 if term.word == "index" else 0]
        if count == 1 or not may_match((count,), (self._edges,)):
            return term
        with guards.collected() as zeros:
            guards.ensure_broadcasts((count,), (self._edges,), "an operand must have one row, or one for each edge")
        order = self._orders.setdefault(count, binary("Min", self._order, vector([count - 1])))
        if term.word == "input":
            found = programs.gathered(term.source, programs.index(order))
        else:
            listed = programs.listed(term)
            found = programs.index(self._sorted.setdefault(structure(listed), emit.lookup(listed, order)))
        return dataclasses.replace(found, row=term.row, checks=(*term.checks, *zeros.values()))
