"""What the converted code of one capture shares, and the questions that it puts to that capture."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_static_value

from onnx_ops.exporter import messages, torch_private
from onnx_ops.exporter.capture import emptiness, sources
from onnx_ops.exporter.capture.answers import Answers
from onnx_ops.exporter.capture.control import source
from onnx_ops.exporter.capture.control.conversion import Conversion
from onnx_ops.exporter.capture.control.source import Site
from onnx_ops.exporter.capture.decisions import TooManyPaths
from onnx_ops.exporter.capture.reach import Reach
from onnx_ops.exporter.torch_private import frames, symbols

MOST_UNROLLED = 24  # iterations of a fixed count

Length = Any  # an int or a SymInt


class Unconvertible(Exception):
    """Its text completes "the loop cannot be converted, as"."""


class Unlike(Unconvertible):
    """No one ONNX value can stand for two of Python's."""


@dataclasses.dataclass
class Control:
    answers: Answers
    conversion: Conversion
    of_the_model: Reach
    # Lists are stored by loops, and loops store lists. So these two come from packing.py and statements.py.
    stored: Callable[..., Any]
    collected: Callable[..., Any]
    # These two last from one path of the model to the next.
    blocks: list[Site]  # those around the decisions so far
    has_merged: dict[Site, bool]  # by block, at its first branch
    leaves: Sequence[Any] = ()  # the fakes of the model's arguments
    bodies: list[Any] = dataclasses.field(default_factory=list)  # those being traced, from the outermost
    running_plainly: list[Site] = dataclasses.field(default_factory=list)
    regions: list[Any] = dataclasses.field(default_factory=list)
    retyped: list[list[Any]] = dataclasses.field(default_factory=list)
    lists: Sequence[Any] = ()  # among the model's results
    copies: list[tuple[Any, list[Any]]] = dataclasses.field(default_factory=list)  # see `as_a_copy`
    rebuilt: dict[int, Any] = dataclasses.field(default_factory=dict)  # by id: see `as_rebuilt`
    clock: float = 0.0

    def loop_indices(self) -> set[Any]:
        """The symbol for the index of each loop that is being traced."""
        return {symbols.term_of(body.step) for body in self.bodies if body.loop}

    def wants(self, length: Length) -> bool:
        """Whether something of this length is better kept whole than taken apart."""
        if self.conversion.excuse or frames.is_within_control_flow():
            return False
        if not is_static(length):
            self.conversion.used_anything = True
            return True
        is_long = self.conversion.rolls and int(length) > MOST_UNROLLED
        self.conversion.used_a_choice |= is_long
        return is_long


_current: contextvars.ContextVar[Control | None] = contextvars.ContextVar("onnx_ops control", default=None)


def active() -> Control | None:
    """None on any other thread than the one that captures."""
    return _current.get()


def current() -> Control:
    control = _current.get()
    assert control is not None
    return control


@contextlib.contextmanager
def activated(control: Control) -> Iterator[None]:
    token = _current.set(control)
    try:
        yield
    finally:
        _current.reset(token)


def is_static(number: Length) -> bool:
    return has_static_value(number)


def is_empty(length: Length) -> bool:
    """Asked here, it becomes a branch whose empty side a check can stand in for."""
    return bool(length == 0)


def holds(condition: Any) -> bool:
    """Likewise. The answer False must be the usual one."""
    return bool(condition)


def at_least(number: Length, least: int) -> Length:
    """Their maximum, which may make a branch for empty inputs."""
    is_certain = emptiness.allowing_zero(symbols.term_of(number) - least).is_nonnegative
    return number if is_certain else torch.sym_max(number, least)


def not_negative(number: Length) -> Length:
    return at_least(number, 0)


def require_below(small: Length, large: Length, message: str) -> None:
    """A check of which capture learns nothing."""
    if not emptiness.allowing_zero(symbols.term_of(large) - symbols.term_of(small)).is_positive:
        torch_private.require(torch.full((), large - small, dtype=torch.int64) > 0, message)


def as_rebuilt(thing: Any) -> Any:
    """Note that we made this tensor or container, where Python may have had one that another name stands for."""
    if not isinstance(thing, int | float | symbols.Symbolic):
        current().rebuilt[id(thing)] = thing
    return thing


def as_a_copy(item: Any) -> Any:
    """Note that this item of a list was made on demand. A change to a container within it would be lost."""
    if isinstance(item, list | dict):
        current().copies.append((item, _contents(item)))
    for part in _contents(item) if isinstance(item, list | dict | tuple) else ():
        as_a_copy(part)
    return item


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [*container, *container.values()]
    return list((list if isinstance(container, list) else tuple).__iter__(container))


def require_unchanged_copies(first: int = 0) -> None:
    """Of those from this position on, which are then forgotten."""
    copies = current().copies
    contents = [(before, _contents(container)) for container, before in copies[first:]]
    del copies[first:]
    if any(list(map(id, before)) != list(map(id, now)) for before, now in contents):
        raise Unconvertible("it changes a list or a dict that is an item of a list of an unknown length")


def models_frame() -> Any:
    return next(filter(frames.is_the_models, frames.stack()), None)


def is_iterating() -> bool:
    return (frame := models_frame()) is not None and source.is_iterating(frame)


def is_in_converted_code() -> bool:
    return (frame := models_frame()) is not None and current().conversion.has(frame.f_code.co_filename)


def convert_if_iterating() -> None:
    """If the model's code is about to loop, and has not been converted, capture starts afresh."""
    if not is_in_converted_code() and is_iterating():
        current().conversion.want(files=[models_frame().f_code.co_filename])


@contextlib.contextmanager
def running_plainly(site: Site, reason: str = "") -> Iterator[None]:
    """A site that could not be converted. Its decisions are those of whatever is around it."""
    control = current()
    control.running_plainly.append(site)
    try:
        yield
    except TooManyPaths as excess:
        if site.construct is source.Construct.WHILE:
            raise messages.unconvertible_loop(site.place, reason) from None
        raise excess from None
    finally:
        control.running_plainly.pop()


def fixed(length: Length, refusal: tuple[Site, str] | None = None) -> int:
    """The example's value of a length that Python needs as a plain number. The file checks it."""
    if is_static(length):
        return int(length)
    place, reason = (refusal[0].place, refusal[1]) if refusal else (frames.place(), _why_plain())
    if sources.data_symbols(symbols.term_of(length)):
        raise messages.unconvertible_loop(place, reason)
    with current().answers.explaining(messages.not_converted(reason)):
        return int(length)


def _why_plain() -> str:
    frame, conversion = models_frame(), current().conversion
    if conversion.excuse:
        return conversion.excuse
    if frame and not source.of(frame.f_code.co_filename):
        return "its source code is not available"
    return "Python needs all of its items at once"
