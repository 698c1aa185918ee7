"""Rules for a ScatterND at the NonZero of a mask."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import emit
from onnx_ops.graph.expression import BOOL, Tensor, cast
from onnx_ops.graph.nodes import inputs, is_typed, made_by
from onnx_ops.lowering import keys
from onnx_ops.lowering.indexing import masks
from onnx_ops.passes.analysis import patterns
from onnx_ops.passes.analysis.inference import Knowledge, dims
from onnx_ops.passes.analysis.patterns import Spread, Tensors
from onnx_ops.passes.rules.rule import Lift, decline, decline_unless


def fill_through_a_mask(node: ir.Node, _: Knowledge) -> Lift:
    """`x[mask] = value`, with one value or row for all."""
    mask, updates = _mask_of(node), inputs(node)[2]
    is_repeated = dims(updates)[:1] not in ((), (1,)) and 0 not in patterns.spread(updates).axes
    decline_unless(is_repeated, "its updates differ from place to place")
    return _put(node, mask)


def scatter_through_a_mask(node: ir.Node, knowledge: Knowledge) -> Lift:
    """`x.masked_scatter(mask, source)`, whose updates are the first elements of a source."""
    mask, (data, coordinates, updates) = _mask_of(node), inputs(node)
    decline_unless(dims(mask) == dims(data), "its mask picks whole rows")
    supply, flags = _supply(updates, coordinates, knowledge), patterns.spread(mask)

    def lower(tensors: Tensors) -> Tensor:
        return masks.scatter_in_order(tensors[data], _as_mask(flags, tensors, mask), tensors[supply])

    return Lift([data, *flags.values, supply, mask], lower)


def put_without_nonzero(node: ir.Node, _: Knowledge) -> Lift:
    """Any other write through a mask, for a target that lacks NonZero."""
    decline_unless(not targets.current().has_nonzero, "the target has NonZero")
    return _put(node, _mask_of(node))


def _mask_of(node: ir.Node) -> ir.Value:
    data, coordinates, _ = inputs(node)
    if (mask := patterns.mask(coordinates)) is None:
        decline("its coordinates come from no mask")
    decline_unless(dims(mask) == dims(data)[: len(dims(mask))], "its mask may not have the data's shape")
    decline_unless(not made_by(data, "Transpose"), "its data is transposed")
    return mask


def _put(node: ir.Node, mask: ir.Value) -> Lift:
    data, _, updates = inputs(node)
    flags, source = patterns.spread(mask), patterns.spread(updates)

    def lower(tensors: Tensors) -> Tensor:
        rows = cast(source.compact(tensors, tensors[updates].shape), tensors[data].dtype)
        return keys.put(tensors[data], [_as_mask(flags, tensors, mask)], rows, None)

    return Lift([data, *flags.values, *source.values, mask, updates], lower)


def _as_mask(flags: Spread, tensors: Tensors, mask: ir.Value) -> Tensor:
    whole = flags.expanded(tensors, mask)
    return emit.expand(cast(whole.compact, BOOL), whole.shape)


def _supply(updates: ir.Value, coordinates: ir.Value, knowledge: Knowledge) -> ir.Value:
    """The tensor whose first elements the updates are, as many as there are coordinates."""
    cut = made_by(patterns.plain(updates), "Slice")
    found = patterns.slice_of(cut, knowledge) if cut and is_typed(*inputs(cut)) else None
    if not (cut and found and len(dims(updates)) == 1):
        decline("its updates are no slice of a vector")
    start, stop, step = found[1]
    count = knowledge.contents(stop) if isinstance(stop, ir.Value) else None
    has_the_count = count is not None and count.item() == dims(coordinates)[0]
    decline_unless((start, step) == (0, 1) and has_the_count, "its updates are not the first of their source")
    flattening = made_by(inputs(cut)[0], "Reshape")
    return inputs(flattening)[0] if flattening and is_typed(flattening.inputs[0]) else inputs(cut)[0]
