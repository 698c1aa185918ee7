"""A number from data that picks one of Python's objects, as in `self.experts[e]`. Each value gets a path of the body.

Nothing says how many objects there are. So the values from 0 are tried, in ever larger sets, until the last one raises.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from onnx_ops.exporter.capture import sources
from onnx_ops.exporter.capture.control import context, source
from onnx_ops.exporter.capture.control.context import Unconvertible
from onnx_ops.exporter.torch_private import frames, patches, symbols

_FEWEST, _MOST = 4, 512
_ABSURD = 2**30  # if this value does not raise, the number picks no object
_INDEXING_MODULES = "torch.nn.modules.container"
_PASSING_ON = {__name__, f"{__package__}.session", patches.__name__}
_PASSING_A_TENSOR_ON = {f"{__package__}.operators", "torch._tensor", "torch.overrides"}


@dataclasses.dataclass
class _Tried:
    count: int = _FEWEST
    is_probing: bool | None = None  # True while it tries only the absurd value
    worked: set[int] = dataclasses.field(default_factory=set)


class Choices:
    """Those of one body."""

    def __init__(self) -> None:
        self._by_place: dict[str, _Tried] = {}

    def start_path(self) -> None:
        self._taken: list[tuple[_Tried, int]] = []
        self._known: dict[Any, int] = {}

    def value_of(self, number: torch.SymInt) -> int:
        if (term := symbols.term_of(number)) in self._known:
            return self._known[term]
        tried = self._by_place.setdefault(frames.place(), _Tried())
        if tried.is_probing:
            self._taken.append((tried, _ABSURD))
            return _ABSURD
        context.current().answers.require(
            (term >= 0) & (term < tried.count), "an index must pick one of the model's objects"
        )
        low, high = 0, tried.count
        while high - low > 1:  # by halves, as Ifs cannot be nested deeply
            middle = (low + high) // 2
            low, high = (middle, high) if number >= middle else (low, middle)
        context.current().answers.settle(term, low)
        self._taken.append((tried, low))
        self._known[term] = low
        return low

    def note_success(self) -> None:
        for tried, value in self._taken:
            tried.worked.add(value)

    def note_failure(self) -> bool:
        """Whether a choice may be why the path raised."""
        return bool(self._taken)

    @property
    def room(self) -> int:
        """For further paths."""
        return sum(tried.count for tried in self._by_place.values())

    @property
    def can_widen(self) -> bool:
        return any(x.is_probing or (not x.worked and x.count < 4 * _FEWEST) for x in self._by_place.values())

    def widen(self) -> bool:
        """After all paths. Whether more values must be tried."""
        short = [
            x
            for x in self._by_place.values()
            if x.is_probing or x.count - 1 in x.worked or (not x.worked and self.can_widen)
        ]
        for tried in short:
            if tried.count >= _MOST or _ABSURD in tried.worked:
                raise Unconvertible("Python needs the value of a number that changes from step to step")
            tried.is_probing = tried.is_probing is None
            tried.count = tried.count if tried.is_probing else 2 * tried.count + 1
        return bool(short)


def _is_asked_by_the_model(of_a_tensor: bool) -> bool:
    """Whether it converts the number itself, and does more than report it."""
    if (control := context.active()) is None or not control.bodies:
        return False
    for frame in frames.stack():
        module = frames.module_of(frame)
        passes_it_on = of_a_tensor and (module in _PASSING_A_TENSOR_ON or frame.f_code.co_name == "__torch_function__")
        if not (passes_it_on or module in _PASSING_ON):
            return module == _INDEXING_MODULES or (frames.is_the_models(frame) and not source.is_reporting(frame))
    return False


def require_no_text() -> None:
    """That of a fake tensor is the same at every step."""
    if _is_asked_by_the_model(of_a_tensor=True):
        raise Unconvertible("it makes a text of a tensor")


def plain_number(number: Any) -> int | None:
    """The value on this path of a symbol or a tensor that Python asks for. None leaves the question to PyTorch."""
    if not _is_asked_by_the_model(isinstance(number, torch.Tensor)):
        return None
    if isinstance(number, torch.Tensor):
        if number.is_floating_point() or number.dtype == torch.bool or number.numel() != 1:
            raise Unconvertible("it makes a text of a tensor")
        number = number.item()
    if isinstance(number, int) or not sources.data_symbols(symbols.term_of(number)):
        return number if isinstance(number, int) else None
    bodies = context.current().bodies
    if not isinstance(number, torch.SymInt) or not any(body.loop and body.loop.is_needed for body in bodies):
        raise Unconvertible("Python needs the value of a number that changes from step to step")
    return bodies[-1].choices.value_of(number)
