"""Rules for a ScatterND at the NonZero of a mask. Exporters expand a mask of rows, and flatten the updates."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import emit, nodes
from onnx_ops.graph.expression import BOOL, Shape, Tensor, cast, larger, replaced
from onnx_ops.graph.nodes import attribute, inputs, is_typed, made_by
from onnx_ops.lowering import keys
from onnx_ops.lowering.indexing import masks
from onnx_ops.passes.analysis import patterns
from onnx_ops.passes.analysis.inference import Knowledge, dims
from onnx_ops.passes.analysis.patterns import Spread, Tensors
from onnx_ops.passes.rules import selections
from onnx_ops.passes.rules.rule import Lift, decline, decline_unless
from onnx_ops.passes.rules.selections import Selection


def update_through_a_mask(node: ir.Node, knowledge: Knowledge) -> Lift:
    """`x[mask] = f(x[mask])`, with an elementwise `f`."""
    mask, data = _mask_of(node), inputs(node)[0]
    rows = _unflattened(node, knowledge)
    spreading = made_by(rows, "Expand")
    values = inputs(spreading)[0] if spreading else rows
    selected = selections.first_selection(values, _selection).mask
    decline_unless(_is_mask_of_rows(mask, selected), "it writes through another mask than it reads through")
    has_whole_rows = dims(rows)[1:] == dims(data)[len(dims(selected)) :]
    decline_unless(has_whole_rows and dims(rows), "its updates may not be whole rows")
    # A mask that is broadcast at run time selects more rows than were read, so the model fails, unless those are too.
    may_spread = spreading and not patterns.spread(mask).is_exact and not _counts(inputs(spreading)[1], selected)
    decline_unless(not may_spread, "its mask may broadcast")
    return Lift([data], lambda _: selections.updated(Selection(data, selected), values, _selection, _conformed))


def fill_through_a_mask(node: ir.Node, _: Knowledge) -> Lift:
    """`x[mask] = value`, with one value or row for all."""
    mask, updates = _mask_of(node), inputs(node)[2]
    is_repeated = dims(updates)[:1] not in ((), (1,)) and 0 not in patterns.spread(updates).axes
    decline_unless(is_repeated, "its updates differ from place to place")
    return _put(node, mask, updates, len(dims(mask)))


def put_rows_through_a_mask(node: ir.Node, _: Knowledge) -> Lift:
    """`x[mask] = rows`, whose updates are those rows, flattened."""
    mask, (data, _coordinates, updates) = _mask_of(node), inputs(node)
    flattening = made_by(patterns.plain(updates), "Reshape")
    if not (flattening and is_typed(flattening.inputs[0]) and len(dims(updates)) == 1):
        decline("its updates were not flattened")
    rows = inputs(flattening)[0]
    covered = len(dims(data)) - len(dims(rows)) + 1
    picks_rows = 0 < covered < len(dims(data)) and all(axis < covered for axis in patterns.spread(mask).axes)
    decline_unless(picks_rows and dims(rows)[1:] == dims(data)[covered:], "its mask may not pick whole rows")
    _require_rows_to_pay(mask, data)
    return _put(node, mask, rows, covered)


def scatter_through_a_mask(node: ir.Node, knowledge: Knowledge) -> Lift:
    """`x.masked_scatter(mask, source)`, whose updates are the first elements of a source."""
    mask, (data, coordinates, updates) = _mask_of(node), inputs(node)
    decline_unless(len(dims(mask)) == len(dims(data)), "its mask picks whole rows")
    if (supply := _supply(updates, coordinates, knowledge)) is None:
        decline("its updates are not the first elements of a source")
    _require_rows_to_pay(mask, data)
    flags = patterns.spread(mask)

    def lower(tensors: Tensors) -> Tensor:
        x = tensors[data]
        return masks.scatter_in_order(x, _as_mask(flags, tensors, mask, x.shape), tensors[supply])

    return Lift([data, *flags.values, supply, mask], lower)


def put_without_nonzero(node: ir.Node, _: Knowledge) -> Lift:
    """Any other write through a mask, for a target that lacks NonZero."""
    decline_unless(not targets.current().has_nonzero, "the target has NonZero")
    mask = _mask_of(node)
    return _put(node, mask, inputs(node)[2], len(dims(mask)))


def _mask_of(node: ir.Node) -> ir.Value:
    """Along the axes on which it varies, it may be shorter or longer than the data: see `_conformed`."""
    data, coordinates, _ = inputs(node)
    if (mask := patterns.mask(coordinates)) is None:
        decline("its coordinates come from no mask")
    varying = patterns.spread(mask).axes
    pairs = enumerate(zip(dims(mask), dims(data), strict=False))
    fits = len(dims(mask)) <= len(dims(data)) and all(a == b or axis in varying for axis, (a, b) in pairs)
    decline_unless(fits, "its mask may not have the data's shape")
    decline_unless(not made_by(data, "Transpose"), "its data is transposed")
    return mask


def _require_rows_to_pay(mask: ir.Value, data: ir.Value) -> None:
    """A GPU gains too little by moving rows to repay the nodes of `_conformed`."""
    is_same_size = dims(mask) == dims(data)[: len(dims(mask))]
    decline_unless(
        is_same_size or not targets.current().is_for_cuda, "a GPU would lose by fitting its mask to the data"
    )


def _conformed(x: Tensor, shape: Shape) -> Tensor:
    """Coordinates do not mind if a mask differs in size from the data. It is then as if filled up with 0, or cut."""
    for axis, length in enumerate(shape):
        if x.shape[axis] != length:
            filler = emit.full(replaced(x.shape, axis, larger(length - x.shape[axis], 0)), 0, x.dtype)
            x = emit.sliced(emit.concat([x, filler], axis), axis, 0, length, length)
    return x


def _as_mask(flags: Spread, tensors: Tensors, mask: ir.Value, shape: Shape) -> Tensor:
    """For the leading axes of the data that have this shape. It must not vary along any later one."""
    small = cast(flags.compact(tensors, tensors[mask].shape), BOOL)
    small = emit.reshape(small, small.shape[: len(shape)])
    wanted = tuple(length if axis in flags.axes else 1 for axis, length in enumerate(shape))
    return emit.expand(_conformed(small, wanted), shape)


def _put(node: ir.Node, mask: ir.Value, rows: ir.Value, covered: int) -> Lift:
    """`covered` is the number of axes that come before a row."""
    data, flags, source = inputs(node)[0], patterns.spread(mask), patterns.spread(rows)

    def lower(tensors: Tensors) -> Tensor:
        x = tensors[data]
        values = cast(source.aligned(tensors), x.dtype)
        return keys.put(x, [_as_mask(flags, tensors, mask, x.shape[:covered])], values, None)

    return Lift([data, *flags.values, *source.values, mask], lower)


def _selection(value: ir.Value) -> Selection | None:
    node = made_by(value, "GatherND")
    if not node or attribute(node, "batch_dims", 0) or not is_typed(*node.inputs):
        return None
    data, mask = inputs(node)[0], patterns.mask(inputs(node)[1])
    return Selection(data, mask) if mask is not None and len(dims(mask)) <= len(dims(data)) else None


def _is_mask_of_rows(whole: ir.Value, rows: ir.Value) -> bool:
    """Whether the first is the second, but for further axes along which it repeats."""
    ours, theirs = patterns.spread(whole), patterns.spread(rows)
    if not (ours.values and theirs.values and theirs.is_exact) or len(dims(whole)) < len(dims(rows)):
        return False
    repeats_alike = all(dim == dims(whole)[axis] or axis in ours.axes for axis, dim in enumerate(dims(rows)))
    return ours.axes == theirs.axes and repeats_alike and patterns.are_equal(ours.values[0], theirs.values[0])


def _counts(shape: ir.Value, mask: ir.Value) -> bool:
    """Whether a shape starts with the number of elements that are set in a mask."""
    chain = nodes.through(shape, "Concat", "ReduceSum", "Cast", "Reshape", "Identity")
    return any(made_by(x, "ReduceSum") for x in chain) and any(patterns.are_equal(x, mask) for x in chain)


def _unflattened(node: ir.Node, knowledge: Knowledge) -> ir.Value:
    """The tensor whose elements, or whose first ones, the updates are."""
    _, coordinates, updates = inputs(node)
    if (supply := _supply(updates, coordinates, knowledge)) is not None:
        return supply
    return _before_reshaping(updates) if len(dims(updates)) == 1 else updates


def _before_reshaping(value: ir.Value) -> ir.Value:
    flattening = made_by(value, "Reshape")
    return inputs(flattening)[0] if flattening and is_typed(flattening.inputs[0]) else value


def _supply(updates: ir.Value, coordinates: ir.Value, knowledge: Knowledge) -> ir.Value | None:
    """The tensor whose first elements the updates are, as many as there are coordinates."""
    cut = made_by(patterns.plain(updates), "Slice")
    found = patterns.slice_of(cut, knowledge) if cut and is_typed(*inputs(cut)) else None
    if not (cut and found and len(dims(updates)) == 1):
        return None
    start, stop, step = found[1]
    count = knowledge.contents(stop) if isinstance(stop, ir.Value) else None
    has_the_count = count is not None and count.item() == dims(coordinates)[0]
    return _before_reshaping(inputs(cut)[0]) if (start, step) == (0, 1) and has_the_count else None
