"""The target and the options of the translation in progress."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import TypeAlias

from onnx_ops.targets.strategy import Strategy
from onnx_ops.targets.target import TARGETS, Target
from onnx_ops.targets.tunings import Tuning


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that a lowering may go by, beside its arguments."""

    target: Target
    _: dataclasses.KW_ONLY
    has_kernels: bool = False
    wants_checks: bool = True
    opset: int = 18
    # `optimize` sets it for a node with no fault to fix, which must not become several scatters.
    spares_scatters: bool = False
    # Strategies to take wherever they are valid, so that each can be tested and measured.
    forced: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        object.__setattr__(self, "forced", frozenset(map(Strategy, self.forced)))

    @property
    def has_checks(self) -> bool:
        return self.target.can_fail and self.wants_checks


Chosen: TypeAlias = str | Target | Settings  # what a `target` argument takes

_DEFAULT = Settings(TARGETS["portable"])
_current = contextvars.ContextVar("onnx_ops settings", default=_DEFAULT)


def resolve(target: Chosen, kernels: bool = False, checks: bool = True) -> Settings:
    if not isinstance(target, Target | Settings) and target not in TARGETS:
        raise ValueError(f"unknown target {target!r}: choose from {', '.join(TARGETS)}")
    given = TARGETS[target] if isinstance(target, str) else target
    found = given if isinstance(given, Settings) else Settings(given)
    if kernels and not found.target.can_have_kernels:
        raise ValueError(
            f"the kernels are for ONNX Runtime on a CPU or CUDA, not for target {found.target.name!r}: "
            "leave one of them out"
        )
    found = dataclasses.replace(found, has_kernels=True) if kernels else found
    return found if checks else dataclasses.replace(found, wants_checks=False)


def settings() -> Settings:
    return _current.get()


def current() -> Target:
    return settings().target


def tuning() -> Tuning:
    return current().tuning


@contextlib.contextmanager
def selected(target: Chosen) -> Iterator[None]:
    token = _current.set(resolve(target))
    try:
        yield
    finally:
        _current.reset(token)
