"""Writing work on long neighbourhoods as work on a list of edges, as for attention over a paged KV cache.

A program holds a whole neighbourhood at a time. Where that is too large, each neighbour becomes an edge of its own, and
a sum over the neighbours becomes a reduction to their owner.
"""

from __future__ import annotations

import dataclasses
import string

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.formats import programs
from onnx_ops.formats.families import DOUBLE, FLOAT, Reduce
from onnx_ops.graph import emit
from onnx_ops.graph.expression import Shape, Tensor, at_most, broadcast, cast, product
from onnx_ops.graph.nodes import attribute, inputs, is_op, is_typed, made_by
from onnx_ops.passes import editing
from onnx_ops.passes.analysis import costs, lookups, patterns
from onnx_ops.passes.analysis.inference import Knowledge, dims, leaf
from onnx_ops.passes.rules.einsums import Factor, subscripts_of
from onnx_ops.passes.rules.rule import Lift, decline, decline_unless

_MOST_QUERIES = 8  # that share a neighbourhood. With more, a matrix product repays the gather.
_POOLING = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "amax", "ReduceMin": "amin"}
_LETTERS = string.ascii_lowercase


@dataclasses.dataclass(frozen=True)
class _Contraction:
    """As an Einsum would say it."""

    operands: list[ir.Value]
    subscripts: list[str]
    wanted: str
    reduction: str = "sum"


def may_read_neighbours(node: ir.Node) -> bool:
    if is_op(node, "Where"):
        return (extreme := made_by(node.inputs[2], "ReduceMax", "ReduceMin")) is not None and may_read_neighbours(
            extreme
        )
    is_candidate = is_op(node, "MatMul", "Einsum", *_POOLING) and targets.settings().has_kernels
    return is_candidate and any(map(lookups.way_from_a_gather, _operands(node)))


def _operands(node: ir.Node) -> list[ir.Value]:
    if not is_op(node, *_POOLING):
        return inputs(node)
    factors = made_by(node.inputs[0], "Mul") if node.op_type == "ReduceSum" else None
    return inputs(factors) if factors else inputs(node)[:1]


def flatten_to_edges(node: ir.Node, knowledge: Knowledge) -> Lift:
    if node.op_type == "Where":
        extreme = patterns.extreme_that_keeps_nan(node, knowledge)
        node = made_by(extreme, *_POOLING) or decline("it is no extreme")
    elif any(patterns.extreme_that_keeps_nan(x, knowledge) for x in node.outputs[0].consumers()):
        decline("the node that keeps its NaN stands for it")
    decline_unless(is_typed(*_operands(node), *node.inputs, *node.outputs), "a type or a rank is unknown")
    result, work = leaf(node.outputs[0]), _as_a_contraction(node, knowledge)
    decline_unless(result.dtype in (FLOAT, DOUBLE, ir.DataType.FLOAT16), "it multiplies no floats")
    factors = [
        Factor(leaf(x), letters).without_unit_axes() for x, letters in zip(work.operands, work.subscripts, strict=True)
    ]
    for place, operand in enumerate(work.operands):
        if lookup := _long_lookup(operand, knowledge):
            others = factors[:place] + factors[place + 1 :]
            edges = _Neighbours(lookup, work.subscripts[place], others, work.wanted)
            return Lift.to(cast(edges.contracted(work.reduction).arranged(work.wanted), result.dtype))
    decline("its neighbourhoods are short")


def _as_a_contraction(node: ir.Node, knowledge: Knowledge) -> _Contraction:
    operands = _operands(node)
    ranks = [len(dims(x)) for x in operands]
    if node.op_type == "Einsum":
        decline_unless(len(operands) == 2, "it has more than two operands")
        return _Contraction(operands, *subscripts_of(attribute(node, "equation"), ranks))
    if node.op_type == "MatMul":
        decline_unless(min(ranks) > 1, "it multiplies by a vector")
        return _Contraction(operands, *subscripts_of("...mk,...kn->...mn", ranks))
    letters, axes = _LETTERS[: max(ranks)], patterns.reduced_axes(node, knowledge)
    if not axes:
        decline("its axes are unknown")
    # A letter that no operand has stands for an axis of size 1.
    unit = string.ascii_uppercase if attribute(node, "keepdims", 1) else [""] * len(letters)
    wanted = "".join(unit[axis] if axis in axes else letter for axis, letter in enumerate(letters))
    return _Contraction(operands, [letters[len(letters) - rank :] for rank in ranks], wanted, _POOLING[node.op_type])


def _long_lookup(operand: ir.Value, knowledge: Knowledge) -> lookups.Lookup | None:
    way = lookups.way_from_a_gather(operand)
    gather = way[0].producer() if way and is_typed(*way) else None
    if gather is None or not is_typed(*gather.inputs) or len(dims(inputs(gather)[1])) < 2:
        return None
    table, index = map(leaf, inputs(gather))
    neighbourhood = costs.neighbours(index.shape[1:]) * costs.size(table.shape[1:])
    # Otherwise the gathered rows would be stored all the same, only to be measured.
    is_measurable = all(editing.shape_from_inputs(value) is not None for value in way)
    return lookups.along(way, knowledge) if neighbourhood > programs.WIDEST_FUSED_ROW and is_measurable else None


class _Neighbours:
    """One for each row that is looked up. Those that go into the same elements of the result follow each other."""

    def __init__(self, lookup: lookups.Lookup, letters: str, others: list[Factor], wanted: str) -> None:
        self._lookup, self._feature, self._wanted = lookup, letters[lookup.axis], wanted
        self._other = others[0] if others else None
        self._places = places = Factor(lookup.places, letters).without_unit_axes()
        self._kept, self._summed = places.among(wanted), places.besides(wanted)
        self._letters = self._kept + self._summed
        self._queries = self._other.besides(self._letters + self._feature) if self._other else ""
        self._grid = broadcast(*(factor.sizes(self._letters) for factor in (places, *others)))
        decline_unless(
            len(set(letters)) == len(letters) and set(self._queries) <= set(wanted), "it is no plain product"
        )
        decline_unless(self._feature not in wanted or self._summed, "it sums nothing")
        decline_unless(self._feature in wanted or not self._summed, "it sums over both neighbours and features")

    def contracted(self, reduction: str) -> Factor:
        places = emit.flatten(emit.expand(self._places.arranged(self._letters), self._grid))
        rows = self._lookup.convert(emit.gather(self._lookup.table, 0, places))
        dtype = DOUBLE if rows.dtype == DOUBLE else FLOAT
        terms = emit.reshape(cast(rows, dtype), (places.numel, 1, self._lookup.width))
        queries = self._other.sizes(self._queries) if self._other else ()
        if self._other:
            decline_unless(at_most(product(queries), _MOST_QUERIES), "a matrix product repays the gather")
            terms = terms * cast(self._rows_of(self._other, places.shape), dtype)
        if self._feature not in self._wanted:
            decline_unless(self._other and reduction == "sum", "it reduces each row by itself")
            scores = Factor(terms, "EQF").summed("F").tensor
            return Factor(emit.reshape(scores, (*self._grid, *queries)), self._letters + self._queries)
        owners = self._grid[: len(self._kept)]
        totals = emit.reshape(self._reduced(terms, reduction), (*owners, *queries, self._lookup.width))
        return Factor(totals, self._kept + self._queries + self._feature)

    def _rows_of(self, factor: Factor, edges: Shape) -> Tensor:
        """As [edges, queries, features]."""
        decline_unless(len(set(factor.letters)) == len(factor.letters), "it takes a diagonal")
        own, row = factor.sizes(self._letters), (product(factor.sizes(self._queries)), *factor.sizes(self._feature))
        rows = factor.arranged(self._letters + self._queries + self._feature, (product(own), *row))
        if own == self._grid:
            return emit.relabeled(rows, (*edges, *row))
        return emit.gather(rows, 0, self._numbers(own, edges))

    def _numbers(self, sizes: Shape, edges: Shape) -> Tensor:
        """For each edge, its place in a tensor of these sizes that is broadcast over the edges."""
        return emit.reshape(emit.expand(emit.reshape(emit.iota(product(sizes)), sizes), self._grid), edges)

    def _reduced(self, terms: Tensor, reduction: str) -> Tensor:
        owners, count = self._grid[: len(self._kept)], product(self._grid[len(self._kept) :])
        decline_unless(reduction == "sum" or (isinstance(count, int) and count), "it may have no neighbours")
        keys = self._numbers((*owners, *[1] * len(self._summed)), terms.shape[:1])
        zeros = emit.full((product(owners), *terms.shape[1:]), 0, terms.dtype)
        start = "onto" if reduction == "sum" else "over"
        return Reduce(terms.dtype, reduction, start).node(data=zeros, keys=keys, rows=terms)
