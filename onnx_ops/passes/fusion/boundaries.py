"""Saying where each program ends, and why."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxscript import ir

from onnx_ops.formats import programs
from onnx_ops.graph.nodes import RESHAPING, inputs, is_op, is_standard, stored
from onnx_ops.passes.fusion.jobs import Job, StoredRows
from onnx_ops.passes.fusion.operators import obstacle
from onnx_ops.passes.fusion.tracing import Handover
from onnx_ops.passes.rules import rule


def note(members: Sequence[Job]) -> None:
    """On the standard nodes that hand a row for each edge to this program, or take one from it."""
    for node, reason in (*_before(members), *_after(members)):
        does_work = not is_op(node, "Shape", "Constant", *RESHAPING) and any(stored(x) is None for x in inputs(node))
        if reason and is_standard(node) and does_work:
            rule.note_end_of_fusion(node, reason)


def _before(members: Sequence[Job]) -> Iterator[tuple[ir.Node, str | None]]:
    for term in programs.in_order(member.terms for member in members):
        if isinstance(term.origin, Handover) and (node := term.origin.value.producer()):
            yield node, obstacle(node) or term.origin.reason


def _after(members: Sequence[Job]) -> Iterator[tuple[ir.Node, str | None]]:
    for member in members:
        words = {term.word for term in programs.in_order([member.terms])}
        if isinstance(member, StoredRows) and "gather" in words and "indices" not in words:
            yield from ((reader, obstacle(reader)) for reader in member.result.consumers())
