"""Branches and loops."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.errors import require_support
from onnx_ops.graph import emit
from onnx_ops.graph.expression import (
    BOOL,
    INT64,
    Body,
    Branch,
    Dim,
    Shape,
    Size,
    Tensor,
    as_tensor,
    at_most,
    cast,
    constant,
    is_size,
    larger,
    measure,
    replaced,
)
from onnx_ops.targets import tuning

Tensors = tuple[Tensor, ...]
Advance = Callable[..., Tensors]

_BITS_WITHOUT_A_LOOP = 30  # WebGPU has no buffer of more than 2**32 bytes


def branches(condition: Tensor, then: Tensors, otherwise: Tensors, operands: Tensors) -> Tensors:
    """Compute only one side. Their `operands` are computed once, before: on a GPU, twice may differ."""
    condition = condition if condition.rank == 1 and is_size(condition) else emit.reshape(condition, ())
    sides = {"then_branch": Branch(operands, then), "else_branch": Branch(operands, otherwise)}
    results = emit.outputs(Tensor(BOOL, (), "If", (condition,), sides), then)

    def shape(result: Tensor, other: Tensor) -> Shape:
        pairs = enumerate(zip(result.shape, other.shape, strict=True))
        return tuple(a if a == b else Size.fresh(measure(result, axis)) for axis, (a, b) in pairs)

    return tuple(dataclasses.replace(x, shape=shape(x, other)) for x, other in zip(results, otherwise, strict=True))


def branch(condition: Tensor, then: Tensor, otherwise: Tensor, operands: Tensors) -> Tensor:
    return dataclasses.replace(branches(condition, (then,), (otherwise,), operands)[0], shape=then.shape)


def repeat(trips: Dim, states: Tensors, advance: Advance) -> Tensors:
    """Apply `advance(step, *states)`, `trips` times. A few are written out, as a Loop waits for the device."""
    if not (isinstance(trips, int) and at_most(trips, tuning().most_unrolled)):
        return _loop(trips, states, advance)
    for step in range(trips):
        states = advance(constant(step), *states)
    return states


def doubling(bound: Dim, states: Tensors, advance: Advance) -> Tensors:
    """Apply `advance(power, *states)` for each power of two below `bound`. One more step must do no harm."""
    if isinstance(bound, int):
        trips: Dim = max(bound - 1, 0).bit_length()
    elif not targets.current().has_loop:
        trips = _BITS_WITHOUT_A_LOOP
    else:
        logarithm = emit.unary("Log", cast(as_tensor(larger(2 * bound - 1, 1)), ir.DataType.FLOAT))
        trips = emit.size_of(logarithm * (1.0001 / math.log(2)))

    def doubled(_: Tensor, power: Tensor, *states: Tensor) -> Tensors:
        twice = constant(2 * power.attributes["value"]) if power.op == "Constant" else power + power
        return twice, *advance(power, *states)

    return repeat(trips, (constant(1), *states), doubled)[1:]


def concat_loop(trips: Dim, piece: Callable[[Tensor], Tensor], axis: int, shape: Shape, dtype: ir.DataType) -> Tensor:
    """The concatenation of `piece(step)` over all steps, whose lengths along `axis` may differ."""
    seed = Tensor(dtype, (), "SequenceConstruct", (emit.full(replaced(shape, axis, 0), 0, dtype),))
    (pieces,) = _loop(trips, (seed,), lambda step, done: (Tensor(dtype, (), "SequenceInsert", (done, piece(step))),))
    return Tensor(dtype, shape, "ConcatFromSequence", (pieces,), {"axis": axis})


def _loop(trips: Dim, initial: Sequence[Tensor], advance: Advance) -> Tensors:
    require_support(targets.current().has_loop, f"it needs a Loop, which target {targets.current().name!r} lacks")
    step, states = Tensor(INT64, ()), tuple(Tensor(x.dtype, x.shape) for x in initial)
    body = Body(step, states, advance(step, *states), carries_sequence=initial[0].op == "SequenceConstruct")
    inputs = (as_tensor(trips), constant(True, BOOL), *initial)
    return emit.outputs(Tensor(BOOL, (), "Loop", inputs, {"body": body}), initial)
