"""Python's `is`, which cannot be overloaded and so is rewritten in all of a model's code.

A symbol stands for True or False. And one object may come out of a Loop, an If or a list of an unknown length as two.
"""

from __future__ import annotations

from typing import Any

import torch

from onnx_ops.exporter.capture.control import context
from onnx_ops.exporter.capture.control.context import Unconvertible


def is_same(*operands: Any) -> bool:
    """As in `query is key is value`."""
    return all(map(_are_one, operands, operands[1:]))


def _are_one(left: Any, right: Any) -> bool:
    if left is right or (control := context.active()) is None:
        return left is right
    if all(type(x) in (bool, torch.SymBool) for x in (left, right)):
        return context.holds(left) is context.holds(right)
    if (id(left) in control.rebuilt or id(right) in control.rebuilt) and _are_alike(left, right):
        control.answers.raised(error := Unconvertible("it compares tensors or containers with `is`"))
        raise error
    return False


def _are_alike(left: Any, right: Any) -> bool:
    if isinstance(left, torch.Tensor) and isinstance(right, torch.Tensor):
        return (left.dtype, left.ndim) == (right.dtype, right.ndim)
    return type(left) is type(right) or any(isinstance(left, x) and isinstance(right, x) for x in (list, tuple))
