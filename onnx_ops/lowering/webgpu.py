"""Substitutes for the nodes that WebGPU would leave to the CPU.

A substitute reads its node's own inputs, and never what they were made from: a check may be waiting in any of them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from onnxscript import ir

from onnx_ops import targets
from onnx_ops.errors import require_support
from onnx_ops.graph import emit
from onnx_ops.graph.expression import (
    BOOL,
    INT32,
    INT64,
    Shape,
    Tensor,
    ancestors,
    binary,
    cast,
    constant,
    is_size,
    is_static,
    larger,
    product,
    vector,
)
from onnx_ops.graph.record import Rewrite
from onnx_ops.lowering.indexing.counts import compacted
from onnx_ops.targets import gaps


def rewriter(types: Sequence[ir.DataType]) -> Rewrite | None:
    """For a call on tensors of these types, of which the first is the data's. None for any other target."""
    # An op on narrower integers may take its other arguments as int64 numbers, not as positions.
    has_int64_data = INT64 in types and types[0].is_integer()
    return (
        functools.partial(_substitute, has_int64_data=has_int64_data) if targets.current().lacks_many_kernels else None
    )


def _substitute(node: Tensor, has_int64_data: bool) -> Tensor | None:
    """An equal tensor that is a step nearer to running on the GPU, or None if there is none.

    Positions and counts fit in 32 bits. The user's own int64 data may not, and so is never narrowed.
    """
    if _holds_a_long_number(node):
        require_support(
            not has_int64_data or is_size(node), "target 'webgpu' has no 64-bit arithmetic: convert to int32 first"
        )
        return _clamped(node)
    dtype = _data(node).dtype if node.inputs else None
    if not gaps.lacks("webgpu", node.op, "none", dtype):
        return None
    if node.op in _SUBSTITUTES:
        return _SUBSTITUTES[node.op](node)
    fits = dtype == BOOL or (dtype == INT64 and not (has_int64_data and _may_carry_an_argument(node)))
    return _in_int32(node) if fits and not gaps.lacks("webgpu", node.op, "none", INT32) else None


def _data(node: Tensor) -> Tensor:
    return _operands(node)[node.op == "Where"]


def _operands(node: Tensor) -> list[Tensor]:
    return [x for x in node.inputs if x is not None]


def _may_carry_an_argument(node: Tensor) -> bool:
    def passes_values_on(x: Tensor) -> bool:
        return x.dtype == INT64 and x.op not in ("CumSum", "Range", "Shape")  # we total nothing but counts

    return any(x.dtype == INT64 and x.value is not None for x in ancestors([node], passes_values_on))


def _nearest_in_32_bits(numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.array(numbers.clip(-(2**31), 2**31 - 1))


def _is_long(x: Tensor) -> bool:
    is_stored = x.dtype == INT64 and x.op in ("Constant", "ConstantOfShape")
    return is_stored and not np.array_equal(x.attributes["value"], _nearest_in_32_bits(x.attributes["value"]))


def _holds_a_long_number(node: Tensor) -> bool:
    """The GPU would keep its low 32 bits, and so read the largest int64 as -1. A Slice's bounds stay on the host."""
    return node.op != "Slice" and any(map(_is_long, _operands(node)))


def _clamped(node: Tensor) -> Tensor:
    def clamp(x: Tensor | None) -> Tensor | None:
        if x is None or not _is_long(x):
            return x
        return dataclasses.replace(x, attributes={"value": _nearest_in_32_bits(x.attributes["value"])})

    return dataclasses.replace(node, inputs=tuple(map(clamp, node.inputs)))


def _in_int32(node: Tensor) -> Tensor:
    operands = _operands(node)
    values = range(len(operands)) if node.op == "Concat" else (0, 2) if node.op.startswith("Scatter") else (0,)
    inputs = tuple(cast(x, INT32) if position in values else x for position, x in enumerate(operands))
    return cast(dataclasses.replace(node, dtype=INT32, inputs=inputs), node.dtype)


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    """Unlike `emit.reshape`, it does not look past `x`."""
    return Tensor(x.dtype, shape, "Reshape", (x, vector(shape)), {"allowzero": 1})


def _true_count(node: Tensor) -> Tensor:
    left, right = (cast(x, INT32) for x in _operands(node))
    return left + right


def _modulo(node: Tensor) -> Tensor:
    """Our divisors are positive."""
    x, divisor = _operands(node)
    quotient = x / divisor
    if x.numel == 1:  # the runtime takes 1 / n * n for n / n, also in integers
        quotient = binary("Max", quotient, quotient)
    rest = x - quotient * divisor
    return rest + cast(rest < 0, x.dtype) * divisor


def _filled(node: Tensor) -> Tensor | None:
    """The runtime computes one of a known shape as it loads the model."""
    value = constant(node.attributes["value"][0], node.dtype)
    return None if is_static(node) else Tensor(node.dtype, node.shape, "Expand", (value, *node.inputs))


def _slice(node: Tensor) -> Tensor | None:
    x, start, _, axes, step = _operands(node)
    if x.holds_sizes:  # which are on the host
        return None
    axis = int(axes.attributes["value"][0])
    first = emit.where(start < 0, binary("Max", start + x.shape[axis], 0), start)
    return emit.gather(x, axis, emit.iota(node.shape[axis]) * step + first)


def _gather_elements(node: Tensor) -> Tensor:
    (x, index), axis = _operands(node), node.attributes["axis"]
    if x.rank == 1:
        return emit.gather(x, 0, index)
    index = cast(index, INT64)
    offsets = emit.where(index < 0, index + x.shape[axis], index) * product(x.shape[axis + 1 :])
    for other in range(x.rank):
        if other != axis:
            offsets += emit.aligned(emit.strided(index.shape[other], product(x.shape[other + 1 :])), other, x.rank)
    return emit.gather(_reshaped(x, (x.numel,)), 0, offsets)


def _transpose(node: Tensor) -> Tensor:
    """By looking up where each element came from. The runtime would cancel a Cast on each side."""
    x = _data(node)
    places = _reshaped(emit.iota(x.numel, dtype=INT32), x.shape)
    return emit.gather(_reshaped(x, (x.numel,)), 0, emit.transpose(places, node.attributes["perm"]))


def _nonzero(node: Tensor) -> Tensor:
    """Only the count goes to the host."""
    x = _data(node)
    mask = _reshaped(x, (x.numel,))
    count = emit.total(mask)
    offsets = _reshaped(emit.cropped(compacted(mask, x.numel), (count,)), (1, count))
    if x.rank <= 1:
        return offsets
    strides = [larger(product(x.shape[axis + 1 :]), 1) for axis in range(x.rank)]
    rows = [emit.modulo(offsets / stride, length) for stride, length in zip(strides, x.shape, strict=True)]
    return emit.concat(rows, 0)


def _shape(node: Tensor) -> Tensor:
    """The runtime would drop a Cast that only a Shape reads."""
    narrow = cast(_data(node), INT32)
    return dataclasses.replace(node, inputs=(binary("Max", narrow, narrow),))


def _size(node: Tensor) -> Tensor:
    """We ask it only of tensors whose last axis holds all their elements."""
    return emit.gather(Tensor(INT64, (1,), "Shape", node.inputs, {"start": -1}), 0, constant(0))


_SUBSTITUTES: dict[str, Callable[[Tensor], Tensor | None]] = {
    "Or": lambda node: _true_count(node) > 0,
    "Xor": lambda node: _true_count(node).equals(1),
    "IsNaN": lambda node: ~(emit.unary("Abs", _data(node)) > -1),
    "Squeeze": lambda node: _reshaped(_data(node), node.shape),
    "Mod": _modulo,
    "ConstantOfShape": _filled,
    "Slice": _slice,
    "GatherElements": _gather_elements,
    "Transpose": _transpose,
    "Shape": _shape,
    "NonZero": _nonzero,
    "Size": _size,
}
