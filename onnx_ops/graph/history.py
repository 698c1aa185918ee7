"""Facts that one lowering leaves on its result, and a later one finds on its argument."""

from __future__ import annotations

import dataclasses
from typing import TypeVar

from onnxscript import ir

from onnx_ops.graph.expression import History, Tensor
from onnx_ops.graph.nodes import all_nodes, through, unwrapped

Fact = TypeVar("Fact")
_KEY = "onnx_ops.history"


def noted(x: Tensor, fact: object) -> Tensor:
    """`x` with a fact, in place of any other of its class."""
    past = x.history or History((), x.shape)
    facts = (*(known for known in past.facts if type(known) is not type(fact)), fact)
    return dataclasses.replace(x, history=dataclasses.replace(past, facts=facts))


def guarded(x: Tensor) -> Tensor:
    """`x`, whose shape is to be read off its value, so that the checks on that are not lost."""
    return dataclasses.replace(x, history=x.history and dataclasses.replace(x.history, is_guarded=True))


def recall(x: Tensor, kind: type[Fact]) -> Fact | None:
    return next((fact for fact in x.history.facts if isinstance(fact, kind)), None) if x.history else None


def store(value: ir.Value, x: Tensor, checks: tuple[Tensor, ...] = ()) -> None:
    """Keep the history of `x` with the value that was made for it, under these checks."""
    if x.history:
        value.meta[_KEY] = dataclasses.replace(x.history, checks=tuple(dict.fromkeys(x.history.checks + checks)))


def forget(graph: ir.Graph) -> None:
    """What was stored refers to nodes that a pass may since have removed."""
    for value in (x for node in all_nodes(graph) for x in node.outputs):
        value.meta.pop(_KEY, None)


def load(value: ir.Value) -> History | None:
    return next((x.meta[_KEY] for x in through(value, "Identity") if _KEY in x.meta), None)


def are_same(one: Tensor, other: Tensor) -> bool:
    """Whether two arguments, perhaps of different calls, are one value."""
    ours, theirs = (unwrapped(x.value) if x.value else x for x in (one, other))
    return ours is theirs
