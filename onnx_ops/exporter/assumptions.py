"""What a captured program takes for granted about sizes and values, and so what its file must check."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

import sympy

from onnx_ops.exporter.torch_private import symbols


class Kind(enum.Enum):
    REQUIREMENT = enum.auto()  # where it does not hold, PyTorch raises too
    LIMIT = enum.auto()  # PyTorch may give an answer where the file cannot
    # An op needs two sizes to be equal or to broadcast, and capture uses one for both. Its ONNX node tests that too, so
    # a check is needed only if something reads the size.
    MERGE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Assumption:
    """A condition, over the variables of the inputs' sizes (see sizes.py) and capture's symbols for data."""

    condition: Any
    kind: Kind
    place: str = ""  # the line of the model that caused it
    reason: str = ""  # why the other case fails, if there is more to say than the condition

    @property
    def is_on_data(self) -> bool:
        return any(map(symbols.is_from_data, self.condition.free_symbols))


def equates_two_sizes(condition: Any) -> bool:
    return isinstance(condition, sympy.Eq) and all(side.is_Symbol for side in condition.args)
