"""Rules for GatherND and ScatterND, with the Transposes around them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import emit, history
from onnx_ops.graph.expression import Tensor, at_most, cast, exceeds, product
from onnx_ops.graph.nodes import attribute, inputs, reduction_of
from onnx_ops.lowering.indexing.layers import read_past_writes
from onnx_ops.lowering.indexing.plan import Plan
from onnx_ops.lowering.indexing.read import is_a_neighbourhood, read
from onnx_ops.lowering.indexing.write import fitted, write
from onnx_ops.lowering.reducing.combine import Reduction
from onnx_ops.lowering.reducing.reduce import accumulate
from onnx_ops.passes.analysis import patterns
from onnx_ops.passes.analysis.coordinates import Indexing, Labels, arranged
from onnx_ops.passes.analysis.inference import Knowledge, dims, leaf
from onnx_ops.passes.analysis.patterns import WHOLE, Spread, Tensors
from onnx_ops.passes.rules.rule import REDUCTIONS, Lift, aten, decline_unless, resolved, values_among
from onnx_ops.targets import tuning


def read_by_tuples(node: ir.Node, knowledge: Knowledge) -> Lift:
    """A GatherND, as a read along the data's original axes."""
    decline_unless(not attribute(node, "batch_dims", 0), "it has batch axes")
    indexing = _indexing(node, knowledge)
    decline_unless(indexing.has_an_index, "it reads everything")
    is_as_ours = indexing.is_plain and len(indexing.columns) > 1 and emit.has_kernel("GatherND", leaf(indexing.data))

    def lower(tensors: Tensors) -> Tensor:
        plan, labels = indexing.plan(tensors)
        gains = read_past_writes(plan) is not None or is_a_neighbourhood(plan)
        decline_unless(not is_as_ours or gains, "it is a plain read already")
        return arranged(read(plan), labels, indexing.labels(indexing.kept))

    return Lift(indexing.values, lower)


def write_a_box(node: ir.Node, knowledge: Knowledge) -> Lift:
    """A ScatterND over a grid of ranges, as a write of slices."""
    decline_unless(reduction_of(node) == "none", "it reduces")
    scatter = _Scatter.of(node, knowledge)
    slices = scatter.indexing.slices
    decline_unless(scatter.indexing.is_box, "its coordinates are no grid of ranges")

    def lower(tensors: Tensors) -> Tensor:
        data = tensors[scatter.indexing.data]
        cuts = [(axis, *resolved(span, tensors)) for axis, span in slices.items() if span != WHOLE]
        return _box_written(data, cuts, scatter.arranged_updates(tensors, list(slices), range(data.rank)))

    return Lift(scatter.values, lower, scatter.indexing.order)


def _box_written(data: Tensor, cuts: Sequence[tuple[object, ...]], values: Tensor) -> Tensor:
    """As PyTorch traces it: take each view in turn, and put each back."""
    if not cuts:
        return emit.expand(fitted(values, data.shape), data.shape)
    view = _box_written(aten("slice.Tensor", data, *cuts[0]), cuts[1:], values)
    return aten("slice_scatter.default", data, view, *cuts[0])


def write_by_tuples(node: ir.Node, knowledge: Knowledge) -> Lift:
    """A plain ScatterND, as a write along the data's original axes."""
    scatter = _Scatter.of(node, knowledge)
    indexing = scatter.indexing
    decline_unless(indexing.has_an_index, "it writes everything")
    is_refused = "reduction" in node.attributes and not targets.current().has_reducing_scatter
    follows_a_view_or_write = history.load(indexing.data) is not None
    decline_unless(not indexing.is_plain or is_refused or follows_a_view_or_write, "it is a plain write already")

    def lower(tensors: Tensors) -> Tensor:
        plan, labels = indexing.plan(tensors)
        is_free = not (is_refused or follows_a_view_or_write)
        decline_unless(not (is_free and _transposing_pays(plan, node)), "it writes too much to gain by fewer copies")
        values = scatter.arranged_updates(tensors, indexing.kept, labels)
        return write(plan, values, repeats_agree=True)  # the specification forbids repeats

    return Lift(scatter.values, lower, indexing.order)


def _transposing_pays(plan: Plan, scatter: ir.Node) -> bool:
    """Whether the file's Transposes turn many single elements into rows, which a CPU writes far faster."""
    data, coordinates = map(leaf, inputs(scatter)[:2])
    depth = coordinates.shape[-1]
    makes_rows = isinstance(depth, int) and exceeds(product(data.shape[depth:]), plan.row)
    has_short_rows = at_most(plan.row, tuning().short_row)
    indexed = product(plan.data.shape[axis] for axis in plan.indices)
    count = product(plan.batch)
    is_few = at_most(2 * tuning().sparse_share * count, indexed) or at_most(count, tuning().few_written)
    return targets.current().minds_cpu and makes_rows and has_short_rows and not is_few


def reduce_by_tuples(node: ir.Node, knowledge: Knowledge) -> Lift:
    """A reducing ScatterND, as a reduction that cannot race."""
    scatter = _Scatter.of(node, knowledge)
    indexing = scatter.indexing
    if not indexing.has_an_index:  # a plan needs one, so the first axis is not kept whole
        del indexing.kept[0]

    def lower(tensors: Tensors) -> Tensor:
        plan, labels = indexing.plan(tensors)
        reduction = Reduction(REDUCTIONS[reduction_of(node)], plan.data.dtype)
        return accumulate(plan, scatter.arranged_updates(tensors, indexing.kept, labels), reduction)

    return Lift(scatter.values, lower, indexing.order)


def _indexing(node: ir.Node, knowledge: Knowledge) -> Indexing:
    data, coordinates = map(dims, inputs(node)[:2])
    depth = coordinates[-1] if coordinates else None
    decline_unless(isinstance(depth, int) and 0 < depth <= len(data), "its tuples have no known, valid length")
    return Indexing(node, knowledge)


@dataclasses.dataclass(frozen=True)
class _Scatter:
    indexing: Indexing
    updates: ir.Value  # before their Transposes
    order: list[int]  # in which those put them
    source: Spread  # of the updates

    @staticmethod
    def of(node: ir.Node, knowledge: Knowledge) -> _Scatter:
        indexing = _indexing(node, knowledge)
        updates, order = patterns.untransposed(inputs(node)[2])
        decline_unless(len(order) == len(indexing.labels(())), "its updates have the wrong rank")
        return _Scatter(indexing, updates, order, patterns.spread(updates))

    @property
    def values(self) -> list[ir.Value]:
        limits = [x for span in self.indexing.slices.values() for x in values_among(span)]
        return [*self.indexing.values, *self.source.values, *limits, self.updates]

    def arranged_updates(self, tensors: Tensors, sliced: Sequence[int], want: Labels) -> Tensor:
        labels, like = self.indexing.labels(sliced), tensors[self.updates]
        have = [labels[self.order.index(axis)] for axis in range(len(self.order))]
        return arranged(cast(self.source.compact(tensors, like.shape), like.dtype), have, want)
