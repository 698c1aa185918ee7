"""Rules for matrix products: with weights that all edges share, or with a small matrix for each."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.formats import programs
from onnx_ops.formats.programs import Term
from onnx_ops.graph import emit
from onnx_ops.graph.expression import Shape, Tensor, product
from onnx_ops.graph.nodes import attribute, inputs, is_pointwise_convolution, made_by
from onnx_ops.passes.analysis.costs import size
from onnx_ops.passes.analysis.inference import dims, leaf
from onnx_ops.passes.fusion import terms
from onnx_ops.passes.fusion.terms import applied
from onnx_ops.passes.fusion.tracing import Tracer, maker, rounded
from onnx_ops.passes.fusion.views import EdgeView
from onnx_ops.passes.rules.rule import decline_unless

_MOST_COLUMNS = 512  # that the threads of a block keep in their registers on a GPU
_MOST_OWN_PRODUCTS = 2**15  # for an edge that computes its own matrix. Beyond that, it is rather attention.


def obstacle(node: ir.Node) -> str | None:
    if node.op_type == "Conv" and not (is_pointwise_convolution(node) and attribute(node, "group", 1) == 1):
        return "it is no plain 1 x 1 convolution"
    if attribute(node, "transA", 0):
        return "it works across edges"
    depth, columns = _matrix_of(node)
    if not (isinstance(depth, int) and isinstance(columns, int) and depth * columns):
        return "the size of its matrix is unknown"
    # What a program saves grows with the rows that are read and written, and what it loses with the products.
    is_wide = depth * columns > targets.tuning().widest_fused_product * (depth + columns) or columns > _MOST_COLUMNS
    left, right = map(dims, inputs(node)[:2])
    is_own = node.op_type == "MatMul" and min(len(left), len(right)) > 2 and not made_by(node.inputs[1], "Gather")
    if is_wide or (is_own and size(left[-2:]) * columns > _MOST_OWN_PRODUCTS):
        return "the runtime's own product is faster for a matrix this large"
    if targets.current().minds_gpu and node.outputs[0].dtype == ir.DataType.FLOAT16:
        return "the runtime's own product is faster in float16"
    return None


def _matrix_of(node: ir.Node) -> Shape:
    """The terms of each sum, and the sums of each row."""
    left, right = (leaf(x).shape for x in inputs(node)[:2])
    if node.op_type == "Conv" or attribute(node, "transB", 0):
        return right[1], right[0]
    if _is_shared(left, right):
        return left[::-1]
    return right[-2:] if len(right) > 1 else (*right, 1)


def _is_shared(left: Shape, right: Shape) -> bool:
    """Whether the left operand of a MatMul is the matrix, which multiplies each of a batch."""
    return len(left) == 2 < len(right)


def _weights(matrix: Tensor) -> Term:
    return programs.given(emit.placed(matrix, 1, 3))


def _linear(tracer: Tracer, x: ir.Value, matrix: Tensor, axis: int, view: EdgeView) -> Term:
    own_axis, rows = view.row_axis(axis), tracer.operand(x, view)
    return terms.short_if(terms.multiplied(rows, _weights(matrix), own_axis), rows.is_short)


def _gemm(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    node = maker(value)
    x, weight, *bias = inputs(node)
    matrix = emit.swapped(leaf(weight), 0, 1) if attribute(node, "transB", 0) else leaf(weight)
    products = _linear(tracer, x, matrix, 1, view)
    term = _scaled(products, attribute(node, "alpha", 1))
    if bias and attribute(node, "beta", 1):
        term = applied("add", term, _scaled(tracer.operand(bias[0], view, 2), attribute(node, "beta", 1)))
    return terms.short_if(rounded(term, value), products.is_short)


def _scaled(term: Term, factor: float) -> Term:
    return term if factor == 1 else applied("mul", term, factor)


def _convolution(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    x, weight, *bias = inputs(maker(value))
    matrix = emit.swapped(emit.reshape(leaf(weight), leaf(weight).shape[:2]), 0, 1)
    term = products = _linear(tracer, x, matrix, 1, view)
    if bias:
        term = applied("add", term, tracer.input(emit.placed(leaf(bias[0]), 1, len(dims(value))), view))
    return terms.short_if(rounded(term, value), products.is_short)


def _matmul(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    left, right = inputs(maker(value))
    a, b, rank = leaf(left), leaf(right), len(dims(value))
    decline_unless(a.rank > 1, "its left operand is a vector")
    if b.rank == 1:
        term = terms.reshaped(_linear(tracer, left, emit.placed(b, 0, 2), rank, view), view.row(leaf(value).shape))
    elif b.rank <= a.rank and product(b.shape[:-2]) == 1:
        term = _linear(tracer, left, emit.reshape(b, b.shape[-2:]), rank - 1, view)
    elif _is_shared(a.shape, b.shape):
        term = _linear(tracer, right, emit.swapped(a, 0, 1), rank - 2, view)
    else:
        term = _by_own_matrices(tracer, left, right, view, rank)
    return rounded(term, value)


def _by_own_matrices(tracer: Tracer, left: ir.Value, right: ir.Value, view: EdgeView, rank: int) -> Term:
    decline_unless(max(view.axes) < rank - 2, "it works across edges")
    a, b = (tracer.operand(x, view, rank) for x in (left, right))
    last = len(a.row) - 1
    if product(b.row[:-2]) == 1 and b.row[-1] != 1:
        term = terms.multiplied(a, terms.reshaped(b, b.row[-2:]), last)
    elif product(a.row[:-2]) == 1 and b.row[-1] != 1:
        term = terms.multiplied(b, terms.moved(terms.reshaped(a, a.row[-2:]), 0, 1), last - 1)
    else:  # a matrix for each head, or a column
        pairs = applied("mul", terms.reshaped(a, (*a.row, 1)), terms.reshaped(b, (*b.row[:-2], 1, *b.row[-2:])))
        term = terms.reshaped(terms.folded("sum", pairs, [last]), (*pairs.row[:-2], b.row[-1]))
    return terms.short_if(term, a.is_short or b.is_short)


RULES = {"Gemm": _gemm, "Conv": _convolution, "MatMul": _matmul}
