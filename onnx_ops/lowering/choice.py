"""Choosing among the ways to lower one operation."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from onnx_ops import targets
from onnx_ops.targets import Strategy

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class Way(Generic[Result]):
    strategy: Strategy
    lower: Callable[[], Result]
    valid: bool = True
    fast: bool = True


@dataclasses.dataclass(frozen=True)
class Choice:
    taken: Strategy
    valid: tuple[Strategy, ...]


_choices: contextvars.ContextVar[list[Choice] | None] = contextvars.ContextVar("onnx_ops choices", default=None)


def cheapest(*ways: Way[Result]) -> Result:
    """Lower in the first way that is valid and fast, or failing that in the last valid one."""
    valid = [way for way in ways if way.valid]
    forced = [way for way in valid if way.strategy in targets.current().forced]
    taken = (forced or [way for way in valid if way.fast] or valid[-1:])[0]
    if (log := _choices.get()) is not None:
        log.append(Choice(taken.strategy, tuple(way.strategy for way in valid)))
    return taken.lower()


@contextlib.contextmanager
def watched() -> Iterator[list[Choice]]:
    """The choices that are made within, so that a test or a benchmark can see what it ran."""
    log: list[Choice] = []
    token = _choices.set(log)
    try:
        yield log
    finally:
        _choices.reset(token)
