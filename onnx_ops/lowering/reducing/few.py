"""Reducing few rows, as those of a molecule, where the number of nodes is all that counts.

This is the one place where ScatterND gets a reduction. Its CPU threads race, but ONNX Runtime starts a second thread
only from 210,000 updated elements. The graph checks that there are far fewer.
"""

from __future__ import annotations

from onnxscript import ir

from onnx_ops.graph import control, emit
from onnx_ops.graph.expression import BOOL, INT64, Dim, Tensor, binary, cast, constant, larger, product, vector
from onnx_ops.lowering.reducing.combine import Reduction
from onnx_ops.lowering.reducing.scatter import scatter_reduce

# No tuning: the answer depends on it.
MOST_ELEMENTS = 2**16


def suits_scatter_nd(data: Tensor, reduction: Reduction) -> bool:
    """On CUDA it reduces nothing but floats. A product may make a NaN, on which it would spin there."""
    return emit.widened("arithmetic", data).dtype == ir.DataType.FLOAT and reduction.name != "prod"


def _are_few(count: Dim, width: Dim) -> Tensor:
    if isinstance(width, int):
        return vector([count]) < MOST_ELEMENTS // larger(width, 1)
    return vector([count * width]) < MOST_ELEMENTS


def if_small(data: Tensor, axis: int, positions: Tensor, rows: Tensor, reduction: Reduction, general: Tensor) -> Tensor:
    """The reduction by few nodes if the tensors turn out small, and otherwise `general`."""
    table, terms = emit.moved(data, axis, 0), emit.moved(rows, axis, 0)
    passes_over_data = reduction.name != "sum" or product(data.shape[:axis]) != 1
    is_small = _are_few(positions.numel + data.shape[axis] * passes_over_data, product(table.shape[1:]))
    small = emit.moved(at_once(table, positions, terms, reduction), 0, axis)
    return control.branch(is_small, small, general, (data, positions))


def at_once(data: Tensor, positions: Tensor, rows: Tensor, reduction: Reduction) -> Tensor:
    """Along the first axis. It may run only where the rows have fewer than `MOST_ELEMENTS`."""
    by_elements = scatter_reduce(data, 0, emit.placed(positions, 0, data.rank), rows, reduction)
    if not suits_scatter_nd(data, reduction):
        return by_elements
    start, terms = emit.widened("arithmetic", data), emit.widened("arithmetic", rows)
    by_rows = cast(_by_rows(start, positions, terms, reduction), data.dtype)
    if reduction.operator == "Add":
        return by_rows
    # A minimum or maximum would drop a NaN on the CPU, and spin on one on CUDA.
    may_hold_nan = emit.unary("IsNaN", emit.grand_total(start) + emit.grand_total(terms), BOOL)
    return control.branch(may_hold_nan, by_elements, by_rows, (rows,))


def _by_rows(data: Tensor, positions: Tensor, rows: Tensor, reduction: Reduction) -> Tensor:
    positions = cast(positions, INT64)
    if isinstance(positions.numel, int):  # the exporter's optimizer drops the reduction over some constant indices
        positions = emit.opaque(positions)
    tuples = emit.placed(positions, 0, 2)

    def scattered(start: Tensor, updates: Tensor) -> Tensor:
        attributes = {"reduction": reduction.scatter_attribute}
        return Tensor(start.dtype, start.shape, "ScatterND", (start, tuples, updates), attributes)

    if not reduction.include_self:
        data = emit.scatter_nd(data, tuples, emit.full(rows.shape, reduction.identity, rows.dtype))
    total = scattered(data, rows)
    if reduction.name != "mean":
        return total
    column = (1,) * (data.rank - 1)
    before = emit.full((data.shape[0], *column), int(reduction.include_self), data.dtype)
    counts = scattered(before, emit.full((positions.numel, *column), 1, data.dtype))
    return total / binary("Max", counts, constant(1, data.dtype))
