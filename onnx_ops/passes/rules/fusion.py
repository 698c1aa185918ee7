"""Drawing the gather and the product before a reduction into its kernel, so that no row is stored for each term.

The arithmetic stays as it was written. So a kernel takes one factor, the last, and no divisor.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from onnxscript import ir

from onnx_ops.graph import emit, nodes
from onnx_ops.graph.expression import INT64, Dim, Shape, Tensor, cast, padded, product, replaced, vector
from onnx_ops.graph.nodes import attribute, inputs, is_standard, is_typed, made_by
from onnx_ops.kernels.families import Reduce, kernel_of
from onnx_ops.passes.analysis import patterns
from onnx_ops.passes.analysis.inference import dims, leaf
from onnx_ops.passes.rules.rule import decline, decline_unless

_DEEPEST = 8  # of the nodes before a reduction


@dataclasses.dataclass(frozen=True)
class _Terms:
    """`rows[sources] * scale`, where a column of the scale covers an equal part of each flattened row."""

    rows: Tensor
    sources: Tensor | None = None
    scale: Tensor | None = None
    spares_a_tensor: bool = False


@dataclasses.dataclass(frozen=True)
class _Search:
    """For the terms of one kernel, as the slices of some value along `axis`."""

    kernel: Reduce
    axis: int = 0
    depth: int = _DEEPEST
    has_scale: bool = False

    def terms(self, value: ir.Value) -> _Terms:
        """With all that can be seen through drawn in, or else the value's own slices."""
        node, found = value.producer(), None
        if self.depth and node and is_standard(node) and node.op_type in _STEPS and is_typed(*node.inputs):
            found = _STEPS[node.op_type](dataclasses.replace(self, depth=self.depth - 1), node)
        return found or _Terms(emit.moved(leaf(value), self.axis, 0))

    def along(self, axis: int) -> _Search:
        return dataclasses.replace(self, axis=axis)


def fuse(node: ir.Node) -> Tensor:
    kernel = kernel_of(node)
    if not isinstance(kernel, Reduce) or kernel.is_gathered or kernel.is_scaled:
        decline("it is no bare reduction")
    decline_unless(is_typed(*node.inputs, *node.outputs), "a type or a rank is unknown")
    first, keys, rows = inputs(node)
    terms = _Search(kernel).terms(rows)
    needs_no_data = kernel.start == "over" or (kernel.start, kernel.reduction) == ("onto", "sum")
    starts_from_zeros = needs_no_data and patterns.is_zero(first)
    decline_unless(terms.spares_a_tensor or starts_from_zeros, "its rows are neither gathered nor scaled")
    fused = dataclasses.replace(
        kernel,
        start="zeros" if starts_from_zeros else kernel.start,
        is_gathered=terms.sources is not None,
        is_scaled=terms.scale is not None,
    )
    start = _sizes_of(first) if starts_from_zeros else leaf(first)
    given = [start, leaf(keys), terms.rows, terms.sources, terms.scale]
    return fused.call(leaf(node.outputs[0]).shape, [x for x in given if x is not None])


def _sizes_of(zeros: ir.Value) -> Tensor:
    """Those that it was filled to, if they are at hand. That spares nodes, which a small graph feels."""
    node = made_by(zeros, "ConstantOfShape", "Expand")
    if node and is_typed(*node.inputs) and (node.op_type == "ConstantOfShape" or not dims(inputs(node)[0])):
        return Tensor(INT64, (len(dims(zeros)),), value=inputs(node)[-1], holds_sizes=True)
    return vector(leaf(zeros).shape)


def _through_a_copy(search: _Search, node: ir.Node) -> _Terms | None:
    """The kernel itself widens float16."""
    before, after = inputs(node)[0].dtype, node.outputs[0].dtype
    if before == after:
        return search.terms(inputs(node)[0])
    if (before, after) == (ir.DataType.FLOAT16, ir.DataType.FLOAT):
        return dataclasses.replace(search.terms(inputs(node)[0]), spares_a_tensor=True)
    return None


def _through_a_gather(search: _Search, node: ir.Node) -> _Terms | None:
    table, index = map(leaf, inputs(node))
    if attribute(node, "axis", 0) % table.rank != search.axis:
        return None
    takes_rows = index.rank == 1 if node.op_type == "Gather" else _has_single_elements(search.axis, table, index)
    return _Terms(emit.moved(table, search.axis, 0), emit.flatten(index), spares_a_tensor=True) if takes_rows else None


def _has_single_elements(axis: int, *tensors: Tensor) -> bool:
    return all(product(replaced(x.shape, axis)) == 1 for x in tensors)


def _through_a_transpose(search: _Search, node: ir.Node) -> _Terms | None:
    others = nodes.permutation(node, len(dims(node.outputs[0])))
    inner = others.pop(search.axis)
    return search.along(inner).terms(inputs(node)[0]) if others == sorted(others) else None


def _through_reshaping(search: _Search, node: ir.Node) -> _Terms | None:
    """It keeps the terms if some axis of its input has as many elements before it, and as many after."""
    before, after = leaf(inputs(node)[0]).shape, leaf(node.outputs[0]).shape
    sides = _sides(after, search.axis)
    cannot_be_empty = all(isinstance(side, int) and side for side in sides)
    for axis, count in enumerate(before):
        if _sides(before, axis) == sides and (cannot_be_empty or count == after[search.axis]):
            return search.along(axis).terms(inputs(node)[0])
    return None


def _sides(shape: Shape, axis: int) -> Shape:
    return product(shape[:axis]), product(shape[axis + 1 :])


def _through_an_expand(search: _Search, node: ir.Node) -> _Terms | None:
    """It may repeat a single term, which only a list of destinations makes up for."""
    small, whole = leaf(inputs(node)[0]), leaf(node.outputs[0])
    shape, row = padded(small.shape, whole.rank), replaced(whole.shape, search.axis)
    own_axis = search.axis - (whole.rank - small.rank)
    if not search.kernel.start and shape[search.axis] != whole.shape[search.axis]:
        return None
    if own_axis >= 0 and replaced(shape, search.axis) == row:
        return dataclasses.replace(search.along(own_axis).terms(inputs(node)[0]), spares_a_tensor=True)
    if shape[search.axis] == 1 != whole.shape[search.axis] and isinstance(product(row), int):
        one_term = emit.expand(small, replaced(whole.shape, search.axis, 1))
        return _Terms(emit.moved(one_term, search.axis, 0), spares_a_tensor=True)
    return None


def _through_a_product(search: _Search, node: ir.Node) -> _Terms | None:
    """Either operand may be the rows. One that is gathered is preferred."""
    if search.has_scale:
        return None
    left, right = inputs(node)
    whole = leaf(node.outputs[0]).shape
    ways = [_scaled(search, left, right, whole), _scaled(search, right, left, whole)]
    return max(filter(None, ways), key=lambda terms: terms.sources is not None, default=None)


def _scaled(search: _Search, rows: ir.Value, factor: ir.Value, whole: Shape) -> _Terms | None:
    """The kernel broadcasts only over terms. Along the other axes, every size must be certain."""
    axis, shape = search.axis, leaf(rows).shape
    if len(shape) != len(whole) or replaced(shape, axis) != replaced(whole, axis) or shape[axis] == 1 != whole[axis]:
        return None
    row = replaced(whole, axis)
    if not _fits(factor, axis, row):
        return None
    inner = dataclasses.replace(search, has_scale=True).terms(rows)
    small = cast(leaf(_unexpanded(factor, axis, row, shape[axis])), search.kernel.dtype)
    return dataclasses.replace(inner, scale=_as_a_scale(small, axis, row), spares_a_tensor=True)


def _fits(factor: ir.Value, axis: int, row: Shape) -> bool:
    own = replaced(padded(leaf(factor).shape, len(row) + 1), axis)
    return all(dim in (1, full) for dim, full in zip(own, row, strict=True))


def _unexpanded(factor: ir.Value, axis: int, row: Shape, count: Dim) -> ir.Value:
    """The factor before any Expand that only repeats what the product would."""

    def terms_of(value: ir.Value) -> Dim:
        return padded(leaf(value).shape, len(row) + 1)[axis]

    def decides_a_size(expand: ir.Node) -> bool:
        small, whole = inputs(expand)[0], expand.outputs[0]
        return not (is_typed(small) and _fits(small, axis, row) and terms_of(whole) in (terms_of(small), count))

    return nodes.through(factor, "Expand", unless=decides_a_size)[-1]


def _as_a_scale(factor: Tensor, axis: int, row: Shape) -> Tensor:
    """A matrix with a row for each term, or one for all, and a column for each head."""
    factor = emit.moved(emit.reshape(factor, padded(factor.shape, len(row) + 1)), axis, 0)
    count, *own = factor.shape
    varying = max((place + 1 for place, dim in enumerate(own) if dim != 1), default=0)
    heads = emit.expand(emit.reshape(factor, (count, *own[:varying])), (count, *row[:varying]))
    return emit.reshape(heads, (count, product(row[:varying])))


_STEPS: dict[str, Callable[[_Search, ir.Node], _Terms | None]] = {
    "Identity": _through_a_copy,
    "Cast": _through_a_copy,
    "Gather": _through_a_gather,
    "GatherElements": _through_a_gather,
    "Transpose": _through_a_transpose,
    "Expand": _through_an_expand,
    "Mul": _through_a_product,
    **dict.fromkeys(nodes.RESHAPING, _through_reshaping),
}
