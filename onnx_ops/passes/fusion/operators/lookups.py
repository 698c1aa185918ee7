"""Rules for the operators that read a table or a map at positions which differ from edge to edge."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops.formats import programs
from onnx_ops.formats.programs import Term
from onnx_ops.graph import emit, nodes
from onnx_ops.graph.expression import product, replaced
from onnx_ops.graph.nodes import RESHAPING, attribute, inputs, is_typed, made_by, stored
from onnx_ops.passes.analysis.inference import dims, leaf
from onnx_ops.passes.fusion import terms
from onnx_ops.passes.fusion.operators import moves
from onnx_ops.passes.fusion.tracing import Tracer, maker
from onnx_ops.passes.fusion.views import EdgeView
from onnx_ops.passes.rules.rule import decline_unless


def looks_up(node: ir.Node) -> bool:
    """Whether a traceable node is a gather by an index, which the runtime could not fold."""
    is_gather = node.op_type in ("Gather", "GatherElements") and bool(dims(inputs(node)[1]))
    return is_gather and any(stored(x) is None for x in inputs(node))


def _gather(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    node = maker(value)
    source, positions = inputs(node)
    table, index = leaf(source), leaf(positions)
    if not index.rank:
        return moves.selected(tracer, value, view)
    axis = attribute(node, "axis", 0) % table.rank
    decline_unless(looks_up(node), "the runtime folds it")
    decline_unless(all(axis <= own < axis + index.rank for own in view.axes), "it gathers along another axis")
    index_view, row = view.renumbered(lambda own: own - axis), view.row(leaf(value).shape)
    neighbours = index_view.row(index.shape)
    if axis == 0 and view.grid is None and product(neighbours) == 1 and _is_lone_outer_product(source):
        return terms.reshaped(tracer.opened(source, EdgeView.of(table.shape, [0], positions)), row)
    decline_unless(table.rank + (product(neighbours) != 1) <= programs.MOST_AXES, "its rows have too many axes")
    term = programs.gathered(emit.moved(table, axis, 0), tracer.index(positions, index_view))
    tracer.lookups.add(term)
    # The axes that the table has before the gathered one also come first in the result.
    count = len(neighbours)
    order = [*range(count, count + axis), *range(count), *range(count + axis, len(row))]
    return terms.transposed(terms.reshaped(term, (*neighbours, *replaced(table.shape, axis))), order)


def _gather_elements(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    node = maker(value)
    table, index = map(leaf, inputs(node))
    decline_unless(looks_up(node), "the runtime folds it")
    has_single_elements = all(product(x.shape[1:]) == 1 for x in (table, index))
    is_along_the_edges = attribute(node, "axis", 0) % table.rank == 0 and view.axes == (0,)
    decline_unless(has_single_elements and is_along_the_edges, "it gathers no whole rows")
    term = programs.gathered(table, tracer.index(inputs(node)[1], view))
    tracer.lookups.add(term)
    return terms.reshaped(term, view.row(index.shape))


def _is_lone_outer_product(table: ir.Value) -> bool:
    """Whether a table is a product that is larger than its factors, which only one gather reads."""
    chain = nodes.through(table, *RESHAPING)
    node = made_by(chain[-1], "Mul")
    if node is None or not is_typed(*node.inputs, *chain) or not all(_has_one_reader(x) for x in chain):
        return False
    whole = dims(chain[-1])
    return all(
        any(own == 1 != full for own, full in zip(dims(x)[::-1], whole[::-1], strict=False)) for x in inputs(node)
    )


def _has_one_reader(value: ir.Value) -> bool:
    return not value.is_graph_output() and sum(not nodes.is_op(x.node, "Shape") for x in value.uses()) == 1


def _grid_sample(tracer: Tracer, value: ir.Value, view: EdgeView) -> Term:
    node, shape = maker(value), leaf(value).shape
    maps, grid = map(leaf, inputs(node))
    padding = attribute(node, "padding_mode", "zeros")
    is_bilinear = maps.rank == 4 and attribute(node, "mode", "linear") in ("linear", "bilinear")
    decline_unless(is_bilinear and padding in ("zeros", "border"), "it is not bilinear, or reflects at the border")
    decline_unless(maps.dtype == tracer.dtype, "its maps have another type")
    has_one_map_each = 0 in view.axes or maps.shape[0] == 1
    decline_unless(has_one_map_each and 1 not in view.axes, "it samples along another axis")
    decline_unless(view.is_plain and view.fills(shape), "its result is broadcast")
    grid_view = view.renumbered(lambda axis: max(axis - 1, 0))
    decline_unless(grid_view.fills(grid.shape), "its grid may be broadcast")
    points = tracer.operand(inputs(node)[1], grid_view)
    decline_unless(not points.is_short, "its grid is repeated")
    numbers = emit.reshape(emit.iota(maps.shape[0]), [maps.shape[0] if axis == 0 else 1 for axis in view.axes])
    chosen = programs.index(emit.flatten(emit.expand(numbers, grid_view.counts(grid.shape))))
    operands = programs.given(emit.permuted(maps, [0, 2, 3, 1])), chosen, points
    manner = attribute(node, "align_corners", 0), int(padding == "border")
    term = Term("sample", operands, manner, (*points.row[:-1], maps.shape[1]))
    return terms.moved(term, len(term.row) - 1, view.row_axis(1))


RULES = {"Gather": _gather, "GatherElements": _gather_elements, "GridSample": _grid_sample}
