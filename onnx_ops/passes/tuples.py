"""Lifting GatherND and ScatterND, with the Transposes around them, to plans."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import emit, history
from onnx_ops.graph.expression import BOOL, Tensor, cast
from onnx_ops.lowering import keys
from onnx_ops.lowering.indexing import indices, masks
from onnx_ops.lowering.indexing.plan import Plan
from onnx_ops.lowering.indexing.read import read
from onnx_ops.lowering.indexing.write import fitted, write
from onnx_ops.lowering.reducing.combine import Reduction
from onnx_ops.lowering.reducing.reduce import accumulate
from onnx_ops.passes import patterns
from onnx_ops.passes.editing import attribute, inputs, is_op, is_typed, made_by
from onnx_ops.passes.inference import Knowledge, dims
from onnx_ops.passes.lift import REDUCTIONS, Lift, aten, bound_values, resolved
from onnx_ops.passes.patterns import WHOLE, Bounds, Tensors

# An axis of the data is labelled `axis`, and an axis of the grid of coordinates `(axis,)`.
Labels = Sequence[Hashable]


class _Indexing:
    """A node's coordinates, as indices of the data before any Transpose."""

    def __init__(self, node: ir.Node, knowledge: Knowledge) -> None:
        given, self.coordinates = inputs(node)[:2]
        self.data, self.order = patterns.untransposed(given)
        is_undone = any(is_op(reader, "Transpose", "Identity") for reader in node.outputs[0].consumers())
        if not is_undone and (len(given.uses()) > 1 if node.op_type == "ScatterND" else self._scrambles(node)):
            self.data, self.order = given, sorted(self.order)
        found = patterns.columns(self.coordinates)
        grid = dims(self.coordinates)[:-1]
        self.columns = dict(sorted(zip(self.order, found, strict=False), key=lambda entry: entry[0]))
        # The slices, which each have an axis of the grid to themselves, or need none.
        self.slices: dict[int, Bounds] = {}
        for axis, column in self.columns.items():
            is_alone = not any(set(column.axes) & set(other.axes) for other in found if other is not column)
            if is_alone and (bounds := patterns.bounds(column, dims(self.data)[axis], knowledge)):
                self.slices[axis] = bounds
        is_covered = all(dim == 1 or any(axis in column.axes for column in found) for axis, dim in enumerate(grid))
        self.is_box = is_covered and len(self.slices) == len(self.columns)
        self.kept = [axis for axis, bounds in self.slices.items() if bounds == WHOLE]
        self.is_plain = self.order == sorted(self.order) and not self.kept

    def _scrambles(self, node: ir.Node) -> bool:
        """Whether a read of the untransposed data would need a Transpose of its result, which may be larger."""
        *grid, depth = dims(inputs(node)[1])
        assert isinstance(depth, int)
        indexed, rest = sorted(self.order[:depth]), self.order[depth:]
        return rest != sorted(rest) or (indexed[0] > 0 and indexed[-1] - indexed[0] + 1 == depth and bool(grid))

    @property
    def values(self) -> list[ir.Value]:
        return [self.data, *(x for column in self.columns.values() for x in column.values), self.coordinates]

    def labels(self, sliced: Sequence[int]) -> Labels:
        """Of the node's updates or result, where the axes of these slices count as the data's."""
        owners = {place: axis for axis in sliced for place in self.columns[axis].axes}
        grid = range(len(dims(self.coordinates)) - 1)
        return [*(owners.get(place, (place,)) for place in grid), *self.order[len(self.columns) :]]

    def plan(self, tensors: Tensors) -> tuple[Plan, Labels]:
        data, grid = tensors[self.data], tensors[self.coordinates].shape[:-1]
        batch = [label for label in self.labels(self.kept) if isinstance(label, tuple)]
        found = {}
        for axis in (axis for axis in self.columns if axis not in self.kept):
            compact = self.columns[axis].compact(tensors, grid)
            found[axis] = emit.reshape(compact, [compact.shape[place] for (place,) in batch])
        if any(grid[place] != 1 and all(x.shape[i] == 1 for x in found.values()) for i, (place,) in enumerate(batch)):
            found[min(found)] = emit.expand(found[min(found)], tuple(grid[place] for (place,) in batch))
        plan = indices.plan_of(data, {axis: indices.integer_index(x, data.shape[axis]) for axis, x in found.items()})
        return plan, [*plan.kept[: plan.position], *batch, *plan.kept[plan.position :]]


def _arranged(x: Tensor, have: Labels, want: Labels) -> Tensor:
    """Axes that only one side has must be of size 1."""
    order = sorted(range(x.rank), key=lambda axis: want.index(have[axis]) if have[axis] in want else -1)
    long = [axis for axis in order if x.shape[axis] != 1]
    moved = x if long == sorted(long) and set(have) != set(want) else emit.transpose(x, order)
    return emit.reshape(moved, [x.shape[have.index(label)] if label in have else 1 for label in want])


def _has_tuples(node: ir.Node) -> bool:
    data, coordinates = map(dims, inputs(node)[:2])
    return bool(coordinates) and isinstance(coordinates[-1], int) and 0 < coordinates[-1] <= len(data)


def gather_nd(node: ir.Node, knowledge: Knowledge) -> Lift | None:
    if attribute(node, "batch_dims", 0) or not _has_tuples(node):
        return None
    indexing = _Indexing(node, knowledge)
    has_kernel = emit.has_kernel("GatherND", Tensor(indexing.data.dtype or BOOL, ()))
    if len(indexing.kept) == len(indexing.columns) or (indexing.is_plain and len(indexing.columns) > 1 and has_kernel):
        return None

    def lower(tensors: Tensors) -> Tensor:
        plan, labels = indexing.plan(tensors)
        return _arranged(read(plan), labels, indexing.labels(indexing.kept))

    return Lift(indexing.values, lower)


def scatter_nd(node: ir.Node, knowledge: Knowledge) -> Lift | None:
    name = attribute(node, "reduction", "none")
    if name not in ("none", *REDUCTIONS) or not _has_tuples(node):
        return None
    if name == "none" and (masked := _through_a_mask(node, knowledge)):
        return masked
    indexing, target = _Indexing(node, knowledge), targets.current()
    updates, order = patterns.untransposed(inputs(node)[2])
    source, is_box = patterns.spread(updates), indexing.is_box and name == "none"
    is_refused = "reduction" in node.attributes and not target.has_reducing_scatter
    gains = name != "none" or is_box or not indexing.is_plain or is_refused or history.load(indexing.data)
    if not gains or (len(indexing.kept) == len(indexing.columns) and not is_box):
        return None

    def values(tensors: Tensors, sliced: Sequence[int], want: Labels) -> Tensor:
        labels = indexing.labels(sliced)
        compact = cast(source.compact(tensors, tensors[updates].shape), tensors[updates].dtype)
        return _arranged(compact, [labels[order.index(axis)] for axis in range(len(order))], want)

    def lower(tensors: Tensors) -> Tensor:
        data = tensors[indexing.data]
        if is_box:
            cuts = [(axis, *resolved(bounds, tensors)) for axis, bounds in indexing.slices.items() if bounds != WHOLE]
            return _box_written(data, cuts, values(tensors, list(indexing.slices), range(data.rank)))
        plan, labels = indexing.plan(tensors)
        if name == "none":  # the specification forbids repeats
            return write(plan, values(tensors, indexing.kept, labels), repeats_agree=True)
        return accumulate(plan, values(tensors, indexing.kept, labels), Reduction(REDUCTIONS[name], data.dtype))

    limits = [x for bounds in indexing.slices.values() for x in bound_values(bounds)]
    return Lift([*indexing.values, *source.values, *limits, updates], lower, indexing.order)


def _box_written(data: Tensor, cuts: Sequence[tuple[object, ...]], values: Tensor) -> Tensor:
    """As PyTorch spells it: take each view in turn, and put each back."""
    if not cuts:
        return emit.expand(fitted(values, data.shape), data.shape)
    view = _box_written(aten("slice.Tensor", data, *cuts[0]), cuts[1:], values)
    return aten("slice_scatter.default", data, view, *cuts[0])


def _through_a_mask(node: ir.Node, knowledge: Knowledge) -> Lift | None:
    data, coordinates, updates = inputs(node)
    mask = patterns.mask(coordinates)
    if mask is None or dims(mask) != dims(data)[: len(dims(mask))] or made_by(data, "Transpose"):
        return None
    flags, source, target = patterns.spread(mask), patterns.spread(updates), targets.current()
    values = [data, *flags.values, *source.values, mask, updates]

    def put(tensors: Tensors) -> Tensor:
        x = tensors[data]
        rows = cast(source.compact(tensors, tensors[updates].shape), x.dtype)
        return keys.put(x, [_as_mask(flags.expanded(tensors, mask))], rows, None)

    if 0 not in source.axes and dims(updates)[0] != 1:
        return Lift(values, put)
    if (supply := _cut_to_count(updates, coordinates, knowledge)) and dims(mask) == dims(data):
        return Lift(
            [data, *flags.values, supply, mask],
            lambda tensors: masks.scatter_in_order(
                tensors[data], _as_mask(flags.expanded(tensors, mask)), tensors[supply]
            ),
        )
    return None if target.has_nonzero else Lift(values, put)


def _as_mask(x: Tensor) -> Tensor:
    return emit.expand(cast(x.compact, BOOL), x.shape)


def _cut_to_count(updates: ir.Value, coordinates: ir.Value, knowledge: Knowledge) -> ir.Value | None:
    """The tensor whose first elements the updates are, if they are as many as the coordinates."""
    node = made_by(patterns.plain(updates), "Slice")
    found = patterns.slice_bounds(node, knowledge) if node and is_typed(*inputs(node)) else None
    if not (node and found and len(dims(updates)) == 1):
        return None
    (start, stop, step), supply = found[1], inputs(node)[0]
    count = knowledge.contents(stop) if isinstance(stop, ir.Value) else None
    if (start, step) != (0, 1) or count is None or count.item() != dims(coordinates)[0]:
        return None
    flattening = made_by(supply, "Reshape")
    return inputs(flattening)[0] if flattening and is_typed(flattening.inputs[0]) else supply
