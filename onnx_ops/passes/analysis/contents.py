"""The contents of small tensors of integers, such as shapes. Each element is a number, a size's name, or None."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnxscript import ir

from onnx_ops.graph.nodes import RESHAPING, attribute, inputs

Element = int | str | None
Contents = NDArray[Any]
_LARGEST_OPERAND = 2**15  # so that no result overflows, even in int32


def numbers(contents: Contents | None) -> list[int] | None:
    """The elements, if all are known."""
    is_known = contents is not None and all(isinstance(x, int) for x in contents.flat)
    return list(contents.flat) if contents is not None and is_known else None


def evaluated(node: ir.Node, operands: Sequence[Contents]) -> Any:
    """A standard node's result, in any shape, or None. It raises what NumPy does for a node that would fail."""
    if node.op_type in _ELEMENTWISE:
        return np.frompyfunc(_ELEMENTWISE[node.op_type], len(operands), 1)(*operands)
    return _MOVING[node.op_type](node, operands) if node.op_type in _MOVING else None


def _kept(node: ir.Node, operands: Sequence[Contents]) -> Contents | None:
    return operands[0] if inputs(node)[0].dtype == node.outputs[0].dtype else None


def _joined(node: ir.Node, operands: Sequence[Contents]) -> Contents:
    return np.concatenate(operands, attribute(node, "axis"))


def _gathered(node: ir.Node, operands: Sequence[Contents]) -> Contents | None:
    positions = numbers(operands[1])
    return None if positions is None else operands[0].take(positions, attribute(node, "axis", 0))


def _sliced(node: ir.Node, operands: Sequence[Contents]) -> Contents | None:
    start, stop = numbers(operands[1]), numbers(operands[2])
    has_steps = len(node.inputs) > 4 and node.inputs[4] is not None
    goes_by_one = not has_steps or numbers(operands[-1]) == [1]
    return operands[0][start[0] : stop[0]] if operands[0].ndim == 1 and start and stop and goes_by_one else None


def _on_small_numbers(function: Callable[[int, int], int]) -> Callable[[Element, Element], Element]:
    def applied(a: Element, b: Element) -> Element:
        if isinstance(a, int) and isinstance(b, int) and max(abs(a), abs(b)) <= _LARGEST_OPERAND:
            return function(a, b)
        return None

    return applied


def _equal(a: Element, b: Element) -> bool | None:
    if a is None or b is None:
        return None
    if a == b or (isinstance(a, int) and isinstance(b, int)):
        return a == b
    is_negative = any(isinstance(x, int) and x < 0 for x in (a, b))
    return False if is_negative else None  # no size is


def _chosen(condition: Element, then: Element, otherwise: Element) -> Element:
    if condition is None:
        return None
    return then if condition else otherwise


_MOVING: dict[str, Callable[[ir.Node, Sequence[Contents]], Contents | None]] = {
    **dict.fromkeys(("Identity", "Cast", *RESHAPING), _kept),
    "Concat": _joined,
    "Gather": _gathered,
    "Slice": _sliced,
}
_ELEMENTWISE: dict[str, Callable[..., Element]] = {
    "Add": _on_small_numbers(operator.add),
    "Sub": _on_small_numbers(operator.sub),
    "Mul": _on_small_numbers(operator.mul),
    "Equal": _equal,
    "Where": _chosen,
}
