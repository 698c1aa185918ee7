"""What a rule is: a function of one node that returns what to put in its place, or declines with a reason."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from onnxscript import ir

from onnx_ops.aten.registry import OPS
from onnx_ops.errors import TranslationError
from onnx_ops.graph import nodes, record
from onnx_ops.graph.expression import Tensor
from onnx_ops.passes.analysis.inference import Knowledge
from onnx_ops.passes.analysis.patterns import Tensors

# ONNX's names for them, and aten's.
REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}

_REASON, _ORIGIN, _RULE = "onnx_ops.reason", "onnx_ops.origin", "onnx_ops.rule"
_END = "onnx_ops.end_of_fusion"
_log = logging.getLogger("onnx_ops")


class Declined(Exception):
    """The rule does not apply. The text completes "the node is left, as"."""


def decline(reason: str) -> NoReturn:
    raise Declined(reason)


def decline_unless(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


@dataclasses.dataclass(frozen=True)
class Lift:
    """The node's result is `lower` of the tensors of these values, transposed into `order` if there is one."""

    values: Sequence[ir.Value]
    lower: Callable[[Tensors], Tensor | tuple[Tensor, ...]]
    order: Sequence[int] = ()
    absorbed: int = 0  # how many scatters before the node it stands for too

    @staticmethod
    def to(*results: Tensor) -> Lift:
        """A finished expression for each output. It gets no run-time checks, so it must keep those of its inputs."""
        return Lift((), lambda _: results)

    @staticmethod
    def bypassing(values: Sequence[ir.Value]) -> Lift:
        """These existing values take the place of the outputs."""
        return Lift.to(*(Tensor(ir.DataType.UNDEFINED, (), value=value) for value in values))


Rewrite = Callable[[ir.Node, Knowledge], Lift]


@dataclasses.dataclass(frozen=True)
class Rule:
    matches: Callable[[ir.Node], object]  # a quick first test, which needs no inferred shapes
    rewrite: Rewrite


def on(*operators: str) -> Callable[[ir.Node], bool]:
    return lambda node: nodes.is_op(node, *operators)


@contextlib.contextmanager
def attempt(node: ir.Node, name: str) -> Iterator[None]:
    """If the rule within declines, or the target cannot express what it asks, the node keeps the reason."""
    try:
        yield
    except (Declined, TranslationError) as reason:
        note_reason(node, str(reason))
        _log.debug("%s leaves %s %r, as %s", name, node.op_type, nodes.label(node), reason)


def note_reason(node: ir.Node, reason: str) -> None:
    node.meta[_REASON] = reason


def reason_for_leaving(node: ir.Node) -> str | None:
    """That of the last rule that was tried, which is the most general."""
    return node.meta.get(_REASON)


def note_end_of_fusion(node: ir.Node, reason: str) -> None:
    origin(node).meta[_END] = reason
    _log.info("fusion ends at %s %r, as %s", node.op_type, nodes.label(node), reason)


def why_fusion_ends_at(node: ir.Node) -> str | None:
    """For a node of the original model."""
    return node.meta.get(_END)


@contextlib.contextmanager
def replacing(node: ir.Node, name: str) -> Iterator[list[ir.Node]]:
    """By the rule of this name. The list gathers the nodes emitted within, which get this one's origin."""
    with record.watched() as made:
        yield made
    for new in made:
        new.meta[_ORIGIN] = origin(node)
    node.meta[_RULE] = name


def rewritten_by(node: ir.Node) -> str | None:
    return node.meta.get(_RULE)


def origin(node: ir.Node) -> ir.Node:
    """The node of the original model that this one stands for."""
    return node.meta.get(_ORIGIN, node)


def aten(overload: str, *args: object, **kwargs: object) -> Tensor:
    result = OPS[overload].lowering(*args, **kwargs)
    assert isinstance(result, Tensor)
    return result


def values_among(limits: Sequence[int | ir.Value | None]) -> list[ir.Value]:
    return [x for x in limits if isinstance(x, ir.Value)]


def resolved(limits: Sequence[int | ir.Value | None], tensors: Tensors) -> list[Tensor | int | None]:
    return [tensors[x] if isinstance(x, ir.Value) else x for x in limits]
