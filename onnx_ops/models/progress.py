"""Telling a user who waits how far a long task has come."""

from __future__ import annotations

import sys
import time
from typing import TypeVar

_Result = TypeVar("_Result")
SECONDS_BETWEEN_LINES = 3.0


class Progress:
    """It writes a line to stderr every few seconds, and so nothing for a short task."""

    def __init__(self, step: str, total: int) -> None:
        self._step, self._total, self._done, self._last = step, total, 0, time.monotonic()

    def after(self, result: _Result) -> _Result:
        """Count the step that gave this result."""
        self._done += 1
        if time.monotonic() - self._last >= SECONDS_BETWEEN_LINES:
            print(f"{self._step} {self._done} of {self._total}", file=sys.stderr, flush=True)
            self._last = time.monotonic()
        return result
