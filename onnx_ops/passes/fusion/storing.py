"""Whether a program should compute a value that is stored, and which of its axes count the edges."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from onnxscript import ir

from onnx_ops.formats import programs
from onnx_ops.formats.programs import Term
from onnx_ops.graph.expression import BOOL, Shape, Tensor, ancestors
from onnx_ops.graph.nodes import RESHAPING, inputs, is_op
from onnx_ops.passes import editing
from onnx_ops.passes.analysis import costs
from onnx_ops.passes.analysis.inference import dims, leaf
from onnx_ops.passes.fusion.jobs import StoredRows
from onnx_ops.passes.fusion.keeping import Cone
from onnx_ops.passes.fusion.tracing import Tracer
from onnx_ops.passes.fusion.views import EdgeView
from onnx_ops.passes.rules.rule import Declined, decline_unless

_DEEPEST_GRID = 3  # axes that count edges
_WIDEST_CACHED = 2**12  # a wider one leaves the first-level cache
_SHORT_ROW, _MANY_ROWS = 8, 2**14
_FREE = (*programs.INPUTS, "gather", "reshape", "transpose")  # the steps that are no work to save
_FOLDS = ("sum", "amax", "amin", "matmul")


def store(value: ir.Value, cone: Cone, tracer: Tracer) -> StoredRows:
    """The cheapest way of those that save work."""
    decline_unless(value.dtype != BOOL and dims(value), "it has no rows of numbers")
    has_softplus = any(node.op_type == "Softplus" for node in cone.nodes)
    may_gain = cone.has_a_lookup or has_softplus or cone.follows_a_kernel or _spreads_short_rows(cone)
    ways = _ways(value, cone, tracer) if may_gain else ()
    worthwhile = [
        way for way in ways if _saves_work(way, cone, tracer) and _widest_row(way) <= programs.WIDEST_FUSED_ROW
    ]
    decline_unless(worthwhile, "a program would save it no work")
    return min(worthwhile, key=_cost)


def _spreads_short_rows(cone: Cone) -> bool:
    """As in an outer product of small tensors. The runtime's broadcast then starts anew every few elements."""
    for node in (node for node in cone.nodes if is_op(node, "Mul") and len(dims(node.outputs[0])) > 2):
        *others, last = dims(node.outputs[0])
        is_spread = any(dims(x)[-1:] == (1,) and costs.size(dims(x)) > 1 for x in inputs(node))
        if is_spread and isinstance(last, int) and 1 < last <= _SHORT_ROW and costs.size(others) >= _MANY_ROWS:
            return True
    return False


def _ways(value: ir.Value, cone: Cone, tracer: Tracer) -> Iterator[StoredRows]:
    """Leading axes may count the edges. With channels first, so may all axes but one."""
    measurable = editing.shape_from_inputs(value)
    shape = measurable or leaf(value).shape
    rank = len(shape)
    deepest = min(rank, _DEEPEST_GRID if measurable else 1)
    choices = [list(range(depth)) for depth in range(max(rank - programs.MOST_AXES + 1, 1), deepest + 1)]
    if measurable and rank > 2 and any(is_op(node, "Conv", "GridSample", "Transpose") for node in cone.nodes):
        choices += [[axis for axis in range(rank) if axis != channels] for channels in range(1, rank - 1)]
    for axes in choices:
        view = EdgeView.of(shape, axes)
        with contextlib.suppress(Declined):
            term = tracer.opened(value, view)
            decline_unless(not term.is_short, "one row may stand for all its edges")
            yield StoredRows(value, tracer.dtype, term, view, shape)


def _saves_work(way: StoredRows, cone: Cone, tracer: Tracer) -> bool:
    """Work on gathered rows does. So do Softplus, and several passes over the result of a kernel."""
    terms = list(programs.in_order([way.terms]))
    words = [term.word for term in terms]
    folds = any(word in _FOLDS for word in words)
    if "sample" in words or not _leads(way.view):  # the transposes around it must be repaid
        return folds and ("sample" in words or not tracer.lookups.isdisjoint(terms))
    if way.view.axes == (0,) and _spreads_short_rows(cone):
        return True
    computes_on_a_gather = not tracer.lookups.isdisjoint(terms) and not set(words) <= {*_FREE, "expand"}
    operators = sum(not is_op(node, "Identity", *RESHAPING) for node in cone.nodes)
    passes = min(operators, sum(word not in (*_FREE, "half") for word in words))
    return computes_on_a_gather or "softplus" in words or (cone.follows_a_kernel and passes > 1)


def _leads(view: EdgeView) -> bool:
    return view.axes == tuple(range(len(view.axes)))


def _widest_row(way: StoredRows) -> int:
    terms = list(programs.in_order([way.terms]))
    counts = {term.row[0] for term in terms if term.word == "indices"}

    def width(row: Shape) -> int:
        return math.prod(costs.neighbours([dim]) if dim in counts else costs.size([dim]) for dim in row)

    read_in_place = {term.operands[1] for term in terms if term.word == "matmul"} | _tables(terms)
    return max(width(term.row) for term in terms if term not in read_in_place or term.word not in ("input", "gather"))


def _tables(terms: list[Term]) -> set[Term]:
    return {term.operands[0] for term in terms if term.word in ("gather", "sample")}


def _cost(way: StoredRows) -> float:
    """In elements that go through memory, beyond those that every way reads and writes."""
    terms, edges = list(programs.in_order([way.terms])), costs.size(way.view.counts(way.shape))
    tables = _tables(terms)
    total = 0.0 if _leads(way.view) else 2 * costs.size(way.shape)
    for term in terms:
        if isinstance(term.source, Tensor):
            copies = [x for x in ancestors([term.source]) if x.op in ("Transpose", "Expand")]
            total += costs.size(term.source.shape) * (2 * len(copies) + (term not in tables))
        elif term.word == "transpose" or (term.word == "gather" and term.operands[1].word == "indices"):
            total += edges * costs.size(term.row) / 8
    return total + edges * max(_widest_row(way) - _WIDEST_CACHED, 0) / 8
