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
    lacks_kernel: bool = False  # a kernel would have been taken, if the target had them


_logs: contextvars.ContextVar[tuple[list[Choice], ...]] = contextvars.ContextVar("onnx_ops choices", default=())


def cheapest(*ways: Way[Result]) -> Result:
    """Lower in the first way that is valid and fast, or failing that in the last valid one."""
    settings = targets.settings()
    valid = [way for way in ways if way.valid and (settings.has_kernels or not way.strategy.needs_kernels)]
    forced = [way for way in valid if way.strategy in settings.forced]
    taken = (forced or [way for way in valid if way.fast] or valid[-1:])[0]
    lacks_kernel = not settings.has_kernels and any(x.strategy.needs_kernels and x.valid and x.fast for x in ways)
    for log in _logs.get():
        log.append(Choice(taken.strategy, tuple(way.strategy for way in valid), lacks_kernel))
    return taken.lower()


@contextlib.contextmanager
def watched() -> Iterator[list[Choice]]:
    """The choices that are made within, so that an export, a test or a benchmark can see what it ran."""
    log: list[Choice] = []
    token = _logs.set((*_logs.get(), log))
    try:
        yield log
    finally:
        _logs.reset(token)
