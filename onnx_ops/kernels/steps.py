"""Each step of an EdgeProgram in standard operators. native/src/program/ has the same for the library.

The tensors here carry no shapes, as a body must serve inputs of every size.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from onnxscript import ir

from onnx_ops.formats.programs import Program, Step
from onnx_ops.graph.expression import BOOL, INT64, Tensor, cast, constant, measure
from onnx_ops.lowering.activations import sigmoid, softplus


@dataclasses.dataclass(frozen=True)
class _Word:
    format: int  # that added it
    compute: Callable[..., Tensor]  # from a step's operands and numbers
    needs_rank: bool = False  # that of the step's value, as a keyword


def computed(step: Step, operands: list[Tensor], rank: int) -> Tensor:
    """For any step that is neither an input nor a result."""
    word = _WORDS[step.word]
    return word.compute(*operands, *step.numbers, **({"rank": rank} if word.needs_rank else {}))


def format_of(program: Program) -> int:
    """The oldest that can express it."""
    results = [step.word for step in program.steps if step.is_result]
    has_neighbours = any(step.word == "indices" for step in program.steps)
    whole = 3 if has_neighbours or ("store" in results and len(results) > 1) else 2
    return max([whole, *(_WORDS[step.word].format for step in program.steps if step.word in _WORDS)])


def _node(op: str, *operands: Tensor, **attributes: Any) -> Tensor:
    return Tensor(operands[0].dtype, (), op, operands, attributes)


def _unless_a_reciprocal(factor: Tensor) -> Tensor:
    """ONNX Runtime makes `y / x` of `1 / x * y`, and can then fail to load. A Sum of one term is a copy."""
    numerator = factor.inputs[0] if factor.op == "Div" else None
    may_be_one = numerator is not None and numerator.op in ("Cast", "Reshape", "Expand", "Slice")
    return _node("Sum", factor) if may_be_one else factor


def _reshape(x: Tensor, *sizes: int) -> Tensor:
    if all(size > 0 or size == -axis for axis, size in enumerate(sizes, start=1)):
        return _node("Reshape", x, constant([0, *(max(size, 0) for size in sizes)]))
    parts = [measure(x, 0), *(constant([size]) if size > 0 else measure(x, -size) for size in sizes)]
    return _node("Reshape", x, Tensor(INT64, (), "Concat", tuple(parts), {"axis": 0}), allowzero=1)


def _slice(x: Tensor, axis: int, start: int, stop: int) -> Tensor:
    return _node("Slice", x, constant([start]), constant([stop]), constant([axis]), constant([1]))


def _where(condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
    before = condition.inputs[0] if condition.op == "Cast" else None
    flags = before if before is not None and before.dtype == BOOL else cast(condition, BOOL)
    return Tensor(then.dtype, (), "Where", (flags, then, otherwise))


def _elu(x: Tensor) -> Tensor:
    """Older runtimes lack it in float64. The hyperbolic tangent keeps the digits that `exp(x) - 1` would lose."""
    if x.dtype != ir.DataType.DOUBLE:
        return _node("Elu", x)
    tangent = _node("Tanh", x * 0.5)
    return _where(x < 0, tangent * 2.0 / (constant(1, x.dtype) - tangent), x)


def _leaky_relu(x: Tensor, slope: Tensor) -> Tensor:
    """ONNX Runtime's PRelu can make NaN of an infinity."""
    return _where(x > 0, x, x * slope)


def _operator(op: str) -> Callable[..., Tensor]:
    return functools.partial(_node, op)


def _comparison(op: str) -> Callable[..., Tensor]:
    return lambda a, b: cast(Tensor(BOOL, (), op, (a, b)), a.dtype)


def _extreme(op: str, x: Tensor, axis: int) -> Tensor:
    """ONNX Runtime skips a NaN. Only a NaN makes a sum of magnitudes one."""
    total = _node("ReduceSum", _node("Abs", x), constant([axis]), keepdims=1)
    return _where(Tensor(BOOL, (), "IsNaN", (total,)), total, _node(op, x, constant([axis]), keepdims=1))


def _matmul(rows: Tensor, matrix: Tensor, rank: int) -> Tensor:
    if rank == 2:
        return _node("Squeeze", _node("MatMul", _node("Unsqueeze", rows, constant([1])), matrix), constant([1]))
    return _node("MatMul", rows, _node("Unsqueeze", matrix, constant(range(1, rank - 2))) if rank > 3 else matrix)


def _neighbours(
    coordinate: Tensor, length: Tensor, aligns_corners: int, repeats_border: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For the pixels on either side along one axis: whether each is inside, its position or else 0, and its weight."""
    zero, half, one = (constant([number], coordinate.dtype) for number in (0, 0.5, 1))
    size, shifted = cast(length, coordinate.dtype), _node("Add", coordinate, one)
    last = size - one
    place = (
        _node("Mul", shifted, last * half) if aligns_corners else _node("Sub", _node("Mul", shifted, size * half), half)
    )
    if repeats_border:
        place = _where(place > 0, _where(place < last, place, last), zero)
    first = _node("Floor", place)
    beyond = _node("Sub", place, first)
    for position, weight in ((first, _node("Sub", one, beyond)), (_node("Add", first, one), beyond)):
        is_inside = (position > -1) & (position < size)
        yield is_inside, cast(_where(is_inside, position, zero), INT64), weight


def _sample(maps: Tensor, chosen: Tensor, points: Tensor, *manner: int, rank: int) -> Tensor:
    height, width, pixels = measure(maps, 1), measure(maps, 2), _node("Flatten", maps, axis=3)
    first_row = _node("Unsqueeze", cast(chosen, INT64) * height, constant(range(1, rank)))
    across = list(_neighbours(_slice(points, rank - 1, 0, 1), width, *manner))
    terms = []
    for has_row, row, row_weight in _neighbours(_slice(points, rank - 1, 1, 2), height, *manner):
        for has_column, column, column_weight in across:
            places = _node("Squeeze", (first_row + row) * width + column, constant([rank - 1]))
            found = _where(has_row & has_column, _node("Gather", pixels, places), constant(0, maps.dtype))
            terms.append(_node("Mul", found, _node("Mul", row_weight, column_weight)))
    return _node("Sum", *terms)


_WORDS = {
    **{op.lower(): _Word(2, _operator(op)) for op in ("Neg", "Abs", "Sqrt", "Exp", "Log", "Erf", "Tanh", "Relu")},
    **{op.lower(): _Word(2, _operator(op)) for op in ("Add", "Sub", "Div", "Pow", "Max", "Min", "Gather")},
    "sin": _Word(3, _operator("Sin")),
    "cos": _Word(3, _operator("Cos")),
    "mul": _Word(2, lambda a, b: _node("Mul", _unless_a_reciprocal(a), _unless_a_reciprocal(b))),
    "less": _Word(2, _comparison("Less")),
    "less_or_equal": _Word(2, _comparison("LessOrEqual")),
    "equal": _Word(2, _comparison("Equal")),
    "sigmoid": _Word(2, sigmoid),
    "softplus": _Word(2, softplus),
    "elu": _Word(2, _elu),
    "leaky_relu": _Word(2, _leaky_relu),
    "half": _Word(2, lambda x: cast(cast(x, ir.DataType.FLOAT16), x.dtype)),
    "where": _Word(2, _where),
    "sample": _Word(3, _sample, needs_rank=True),
    "reshape": _Word(2, _reshape),
    "expand": _Word(2, lambda x, *sizes: _node("Expand", x, constant([1, *sizes]))),
    "transpose": _Word(3, lambda x, *axes: _node("Transpose", x, perm=(0, *axes))),
    "slice": _Word(2, _slice),
    "join": _Word(2, lambda front, back, axis: _node("Concat", front, back, axis=axis)),
    "sum": _Word(2, lambda x, axis: _node("ReduceSum", x, constant([axis]), keepdims=1)),
    "amax": _Word(3, functools.partial(_extreme, "ReduceMax")),
    "amin": _Word(3, functools.partial(_extreme, "ReduceMin")),
    "matmul": _Word(3, _matmul, needs_rank=True),
}
