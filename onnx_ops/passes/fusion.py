"""Drawing the gather and the products before a reduction into its kernel, so that no row is stored for each term."""

from __future__ import annotations

import dataclasses

import numpy as np
from onnxscript import ir

from onnx_ops.graph import emit
from onnx_ops.graph.expression import (
    Tensor,
    cast,
    constant,
    padded,
    product,
    replaced,
    vector,
)
from onnx_ops.kernels.families import Reduce, kernel_of
from onnx_ops.passes import editing
from onnx_ops.passes.editing import RESHAPING, attribute, inputs, is_typed, leaf, made_by, stored

_DEEPEST = 8  # of nodes before a reduction. Each product has two sides to try


@dataclasses.dataclass(frozen=True)
class _Terms:
    """`rows[sources] * scale`, where a column of the scale covers an equal part of each flattened row."""

    rows: Tensor
    sources: Tensor | None = None
    scale: Tensor | None = None


def fuse(model: ir.Model) -> None:
    unused = []
    for node in editing.all_nodes(model):
        name = (k if isinstance(k := kernel_of(node), Reduce) else None) if kernel_of(node) else None
        if not name or name.is_gathered or name.is_scaled or not is_typed(*node.inputs, *node.outputs):
            continue
        first, keys, rows = inputs(node)
        start, terms = leaf(first), _terms(rows, 0, name, _DEEPEST)
        if (name.start == "over" or (name.start, name.reduction) == ("onto", "sum")) and _is_zero(first):
            name, start = (
                dataclasses.replace(name, start="zeros"),
                (leaf(inputs(z)[-1]) if (z := made_by(first, "Expand", "ConstantOfShape")) else vector(start.shape)),
            )
        is_spared = terms.rows.dtype != rows.dtype or (made_by(rows, "Expand") and terms.rows.op != "Expand")
        if terms.sources or terms.scale or start.value is not first or (is_spared and terms.rows.value is not rows):
            fused = dataclasses.replace(
                n := dataclasses.replace(name, is_gathered=bool(terms.sources), is_scaled=bool(terms.scale)).node(
                    leaf(node.outputs[0]).shape,
                    data=start,
                    keys=leaf(keys),
                    rows=terms.rows,
                    sources=terms.sources,
                    scale=terms.scale,
                ),
                inputs=(start, *n.inputs[1:]),
            )
            editing.replace(node.outputs[0], editing.emitted(fused, node))
            unused.append(node.outputs[0])
    editing.prune(unused)


def _is_zero(value: ir.Value) -> bool:
    while node := made_by(value, "Expand", "Cast", "CastLike", "Identity", "Transpose", *RESHAPING):
        value = inputs(node)[0]
    if node := made_by(value, "ConstantOfShape"):
        return "value" not in node.attributes or not any(attribute(node, "value").tobytes())
    array = stored(value)
    return array is not None and not np.ascontiguousarray(array).view(np.uint8).any()


def _terms(value: ir.Value, axis: int, name: Reduce, depth: int) -> _Terms:
    """The slices of `value` along `axis`, as terms."""
    whole, node = leaf(value), value.producer()
    found = _seen_through(node, whole, axis, name, depth - 1) if node and depth and is_typed(*inputs(node)) else None
    return found or _Terms(emit.moved(whole, axis, 0))


def _seen_through(node: ir.Node, whole: Tensor, axis: int, name: Reduce, depth: int) -> _Terms | None:
    operands = inputs(node)
    if not operands or node.domain:
        return None
    first = leaf(operands[0])
    is_widened = (first.dtype, whole.dtype) == (ir.DataType.FLOAT16, ir.DataType.FLOAT)
    if node.op_type == "Identity" or (node.op_type == "Cast" and (is_widened or first.dtype == whole.dtype)):
        return _terms(operands[0], axis, name, depth)
    if node.op_type in ("Gather", "GatherElements") and attribute(node, "axis", 0) % first.rank == axis:
        index = leaf(operands[1])
        if index.rank == 1 if node.op_type == "Gather" else product(replaced(first.shape, axis)) == 1:
            return _Terms(emit.moved(first, axis, 0), emit.flatten(index))
    if node.op_type == "Transpose":
        order = editing.permutation(node, whole.rank)
        inner = order.pop(axis)
        return _terms(operands[0], inner, name, depth) if order == sorted(order) else None
    if node.op_type in (*RESHAPING, "Expand"):
        sides = [product(whole.shape[:axis]), product(whole.shape[axis + 1 :])]
        for inner in range(first.rank) if 0 not in sides else ():
            same_rows = sides == [product(first.shape[:inner]), product(first.shape[inner + 1 :])]
            # An Expand may repeat a single term, which only a count of targets makes up for.
            if same_rows and (node.op_type != "Expand" or (name.start and first.rank - inner == whole.rank - axis)):
                return _terms(operands[0], inner, name, depth)
    is_repeat = node.op_type == "Expand" and padded(first.shape, whole.rank)[axis] == 1
    if is_repeat and name.start and isinstance(product(replaced(whole.shape, axis)), int):
        return _Terms(emit.moved(emit.expand(first, replaced(whole.shape, axis, 1)), axis, 0))
    if node.op_type in ("Mul", "Div"):
        sides_to_try = [operands, operands[::-1]] if node.op_type == "Mul" else [operands]
        ways = [_scaled(rows, factor, node.op_type == "Div", whole, axis, name, depth) for rows, factor in sides_to_try]
        return max(filter(None, ways), key=lambda terms: terms.sources is not None, default=None)
    return None


def _scaled(
    rows: ir.Value, factor: ir.Value, divides: bool, whole: Tensor, axis: int, name: Reduce, depth: int
) -> _Terms | None:
    shape = leaf(rows).shape
    if len(shape) != whole.rank or any(dim == 1 != full for dim, full in zip(shape, whole.shape, strict=True)):
        return None
    while (node := made_by(factor, "Expand")) and is_typed(node.inputs[0]):
        factor = inputs(node)[0]
    small = cast(leaf(factor), name.dtype)
    small = emit.moved(emit.reshape(small, padded(small.shape, whole.rank)), axis, 0)
    varying = max(other + 1 for other, dim in enumerate(small.shape) if dim != 1 or not other)
    small = emit.reshape(small, small.shape[:varying])
    if varying > 2:  # an axis before the last may be broadcast
        small = emit.expand(small, (small.shape[0], *replaced(shape, axis)[: varying - 1]))
    scale = emit.reshape(small, (small.shape[0], product(small.shape[1:])))
    inner = _terms(rows, axis, name, depth)
    is_full = scale.shape[0] != 1 and scale.shape[1] != 1 and varying == whole.rank
    if is_full and (divides or inner.scale):  # that would store a row for each term after all
        return None
    if inner.scale and 1 not in (scale.shape[1], inner.scale.shape[1]) and scale.shape[1] != inner.scale.shape[1]:
        inner = _Terms(emit.moved(leaf(rows), axis, 0))
    if divides:
        scale = (inner.scale or constant([[1]], name.dtype)) / scale
    elif inner.scale:
        scale = inner.scale * scale
    return dataclasses.replace(inner, scale=scale)
