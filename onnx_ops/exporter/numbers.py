"""`len`, `int` and `float` that keep a number from data symbolic. Python's own insist on a plain one.

They stand in only within the modules that were seen to need them, and only while a model is captured.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch


def _len(thing: Any) -> Any:
    return thing.shape[0] if isinstance(thing, torch.Tensor) and thing.ndim else len(thing)


class _StandIn(type):
    """For `isinstance` and `==`, such a class passes for the one that it derives from."""

    def __instancecheck__(cls, thing: Any) -> bool:
        return isinstance(thing, (*cls.__bases__, torch.SymInt if int in cls.__bases__ else torch.SymFloat))

    def __eq__(cls, other: object) -> bool:
        return other is cls or other in cls.__bases__

    def __hash__(cls) -> int:
        return hash(cls.__bases__[0])


class _Int(int, metaclass=_StandIn):
    def __new__(cls, x: Any = 0, *args: Any, **kwargs: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x.long().item()
        return torch.sym_int(x) if isinstance(x, torch.SymInt | torch.SymFloat) else int(x, *args, **kwargs)


class _Float(float, metaclass=_StandIn):
    def __new__(cls, x: Any = 0.0) -> Any:
        if isinstance(x, torch.Tensor):
            return (x if x.is_floating_point() else x.double()).item()
        return torch.sym_float(x) if isinstance(x, torch.SymInt | torch.SymFloat) else float(x)


_STAND_INS = {"len": _len, "int": _Int, "float": _Float}


@dataclasses.dataclass
class Numbers:
    modules: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)  # their globals, by identity

    def note(self, frame: FrameType | None) -> None:
        """This frame wanted a plain number."""
        if frame is not None and not _STAND_INS.keys().isdisjoint(frame.f_code.co_names):
            self.modules[id(frame.f_globals)] = frame.f_globals

    @contextlib.contextmanager
    def kept_symbolic(self) -> Iterator[None]:
        added = [(names, name) for names in self.modules.values() for name in _STAND_INS if name not in names]
        for names, name in added:
            names[name] = _STAND_INS[name]
        try:
            yield
        finally:
            for names, name in added:
                del names[name]
