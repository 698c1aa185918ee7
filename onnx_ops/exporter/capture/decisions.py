"""The decisions that make up a path through a model's Python, and what came of capturing one."""

from __future__ import annotations

import collections
import dataclasses
import enum
import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch.export import ExportedProgram

from onnx_ops.exporter import formulas
from onnx_ops.exporter.assumptions import Assumption
from onnx_ops.exporter.sizes import Values
from onnx_ops.exporter.torch_private.symbols import Ranges

MOST_PATHS = 128


class Topic(enum.Enum):
    """What a decision is about. For all but the first, a check can take the place of one side."""

    DATA = enum.auto()
    SHAPE_FROM_DATA = enum.auto()  # asked by a rewrite of ours, as for `squeeze`
    SIZES = enum.auto()  # of the inputs
    # Capture takes every dynamic size for positive, so whether one is 0 must be asked apart.
    EMPTINESS = enum.auto()
    EMPTINESS_IN_AN_OP = enum.auto()  # too common to be worth an If, which would enclose the whole model


@dataclasses.dataclass
class Decision:
    topic: Topic
    condition: Any
    answer: bool
    place: str
    assumed_before: int = 0  # how many of its path's assumptions
    after: str | None = None  # the name of the last node before it, if that is known
    is_general: bool = True  # capture learnt nothing afterwards about the sizes that there were by then

    @property
    def held(self) -> Any:
        return self.condition if self.answer else formulas.negated(self.condition)

    @property
    def is_on_data(self) -> bool:
        return self.topic in (Topic.DATA, Topic.SHAPE_FROM_DATA)

    @property
    def is_on_emptiness(self) -> bool:
        return self.topic in (Topic.EMPTINESS, Topic.EMPTINESS_IN_AN_OP)

    def reversed(self) -> Decision:
        return dataclasses.replace(self, answer=not self.answer)


@dataclasses.dataclass(frozen=True)
class ListResult:
    """An output of a program that stands for a list of an unknown length."""

    position: int
    axis: int | None  # along which its items are concatenated. None if they are stacked
    has_numbers: bool  # in place of tensors
    is_a_sequence: bool  # a flat list of numbers stays a tensor


@dataclasses.dataclass(eq=False)
class Outcome:
    """Of one path: a program, or an error. With neither, it was not captured."""

    decisions: Sequence[Decision]
    values: Values  # the sizes at which it was captured
    program: ExportedProgram | None = None
    error: Exception | None = None
    assumptions: Sequence[Assumption] = ()
    variables: Mapping[Any, Any] = dataclasses.field(default_factory=dict)  # by capture's symbols
    compared: frozenset[Any] = frozenset()  # the variables and symbols that the model's Python compared
    asked_by_ops: Mapping[Any, bool] = dataclasses.field(default_factory=dict)  # conditions on data, with the answers
    added_by_decomposition: dict[Any, Assumption] = dataclasses.field(default_factory=dict)
    outlines: dict[Any, str] = dataclasses.field(default_factory=dict)  # see likeness.py
    regions: Sequence[Any] = ()  # its converted loops and branches
    lists: Sequence[ListResult] = ()
    facts: Any = None  # of a path of a body: what capture knew at its end
    is_optional: bool = False  # the export can do without it
    is_unreachable: bool = False  # no sizes were found that lead here


class TooManyPaths(BaseException):
    """It must pass the handlers of the model and of the exporter."""

    def __init__(self, decisions: Sequence[Decision]) -> None:
        places = (decision.place for decision in reversed(decisions) if decision.is_on_data)
        self.place = collections.Counter(places).most_common(1)[0][0]


def narrowed(ranges: Ranges, relation: Any, answer: bool) -> dict[Any, tuple[Any, Any]]:
    """What a comparison of one integer with a number leaves of that integer's range."""
    symbols = list(relation.free_symbols)
    if not (relation.is_Relational and len(symbols) == 1 and symbols[0] in ranges):
        return {}
    (symbol,) = symbols
    offset, rest = (relation.lhs - relation.rhs).as_independent(symbol, as_Add=True)
    factor = rest / symbol
    if not (factor.is_Integer and offset.is_Integer):
        return {}
    # The answer is the same for all integers below the root, and for all above it.
    root, (low, high) = -offset / factor, ranges[symbol]
    below, above = math.ceil(root) - 1, math.floor(root) + 1
    parts = {below: (low, min(high, below)), above: (max(low, above), high)}
    parts |= {root: (max(low, root), min(high, root))} if root.is_Integer else {}
    left = [(a, b) for sample, (a, b) in parts.items() if a <= b and bool(relation.subs(symbol, sample)) == answer]
    return {symbol: (min(a for a, _ in left), max(b for _, b in left))} if left else {}


def ranges_after(ranges: Ranges, decisions: Sequence[Decision]) -> dict[Any, tuple[Any, Any]]:
    found = dict(ranges)
    for decision in decisions:
        found |= narrowed(found, decision.condition, decision.answer)
    return found
