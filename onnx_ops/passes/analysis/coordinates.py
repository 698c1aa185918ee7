"""The coordinates of a GatherND or a ScatterND, as indices of its data before any Transpose.

To follow axes from the node's layout to a plan's, each gets a label: an axis of the data is `axis`, and one of the
grid of coordinates is `(axis,)`.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from onnxscript import ir

from onnx_ops.graph import emit, ranges
from onnx_ops.graph.expression import Tensor, broadcast
from onnx_ops.graph.nodes import inputs, is_op
from onnx_ops.lowering.indexing import indices
from onnx_ops.lowering.indexing.plan import Plan
from onnx_ops.passes.analysis import patterns
from onnx_ops.passes.analysis.inference import Knowledge, dims
from onnx_ops.passes.analysis.patterns import WHOLE, Span, Spread, Tensors

Labels = Sequence[Hashable]


class Indexing:
    def __init__(self, node: ir.Node, knowledge: Knowledge) -> None:
        self.coordinates = inputs(node)[1]
        self.data, self.order = _untransposed_data(node)
        by_axis = zip(self.order, patterns.columns(self.coordinates), strict=False)
        self.columns: dict[int, Spread] = dict(sorted(by_axis, key=lambda entry: entry[0]))
        spans = {axis: self._span(axis, knowledge) for axis in self.columns}
        self.slices: dict[int, Span] = {axis: span for axis, span in spans.items() if span}
        self.kept = [axis for axis, span in self.slices.items() if span == WHOLE]

    def _span(self, axis: int, knowledge: Knowledge) -> Span | None:
        """A slice has an axis of the grid to itself, or needs none."""
        column = self.columns[axis]
        others = {place for other in self.columns.values() if other is not column for place in other.axes}
        return patterns.span(column, dims(self.data)[axis], knowledge) if others.isdisjoint(column.axes) else None

    @property
    def is_box(self) -> bool:
        """Whether it is a slice along every axis, and names no element twice."""
        varying = {place for column in self.columns.values() for place in column.axes}
        repeats = any(dim != 1 and place not in varying for place, dim in enumerate(dims(self.coordinates)[:-1]))
        return len(self.slices) == len(self.columns) and not repeats

    @property
    def is_plain(self) -> bool:
        """Whether the node does it directly: with no Transpose, and no index that only counts along its axis."""
        return self.order == sorted(self.order) and not self.kept

    @property
    def has_an_index(self) -> bool:
        return len(self.kept) < len(self.columns)

    @property
    def values(self) -> list[ir.Value]:
        return [self.data, *(x for column in self.columns.values() for x in column.values), self.coordinates]

    def labels(self, sliced: Sequence[int]) -> Labels:
        """Of the node's updates or result, where the axes of these slices count as the data's."""
        owners = {place: axis for axis in sliced for place in self.columns[axis].axes}
        grid = range(len(dims(self.coordinates)) - 1)
        return [*(owners.get(place, (place,)) for place in grid), *self.order[len(self.columns) :]]

    def plan(self, tensors: Tensors) -> tuple[Plan, Labels]:
        """The plan, and the labels of its result."""
        data = tensors[self.data]
        batch = [label for label in self.labels(self.kept) if isinstance(label, tuple)]
        positions = self._positions(tensors, [place for (place,) in batch])
        whole = broadcast(*(x.shape for x in positions.values()))
        in_range = {axis: ranges.checked(x, data.shape[axis], wraps=True, batch=whole) for axis, x in positions.items()}
        plan = indices.plan_of(data, {axis: indices.integer_index(x, data.shape[axis]) for axis, x in in_range.items()})
        return plan, [*plan.kept[: plan.position], *batch, *plan.kept[plan.position :]]

    def _positions(self, tensors: Tensors, places: list[int]) -> dict[int, Tensor]:
        """For each indexed axis. Together they broadcast to these axes of the grid."""
        grid, found = tensors[self.coordinates].shape[:-1], {}
        for axis in (axis for axis in self.columns if axis not in self.kept):
            compact = self.columns[axis].compact(tensors, grid)
            found[axis] = emit.reshape(compact, [compact.shape[place] for place in places])
        batch = tuple(grid[place] for place in places)
        falls_short = any(dim != 1 and all(x.shape[i] == 1 for x in found.values()) for i, dim in enumerate(batch))
        if falls_short:
            found[min(found)] = emit.expand(found[min(found)], batch)
        return found


def _untransposed_data(node: ir.Node) -> tuple[ir.Value, list[int]]:
    """The data before its Transposes, unless going without them would need a further one."""
    given = inputs(node)[0]
    data, order = patterns.untransposed(given)
    is_undone = any(is_op(reader, "Transpose", "Identity") for reader in node.outputs[0].consumers())
    needs_one = len(given.uses()) > 1 if node.op_type == "ScatterND" else _scrambles(node, order)
    return (given, sorted(order)) if needs_one and not is_undone else (data, order)


def _scrambles(read: ir.Node, order: list[int]) -> bool:
    """Whether a read of the untransposed data would need a Transpose of its result, which may be larger."""
    *grid, depth = dims(inputs(read)[1])
    assert isinstance(depth, int)
    indexed, rest = sorted(order[:depth]), order[depth:]
    are_neighbours = indexed[-1] - indexed[0] + 1 == depth
    batch_goes_inside = bool(grid) and are_neighbours and indexed[0] > 0
    return rest != sorted(rest) or batch_goes_inside


def arranged(x: Tensor, have: Labels, want: Labels) -> Tensor:
    """`x` with its axes in another order. Those that only one side has must be of size 1."""
    order = sorted(range(x.rank), key=lambda axis: want.index(have[axis]) if have[axis] in want else -1)
    long = [axis for axis in order if x.shape[axis] != 1]
    a_reshape_does_it = long == sorted(long) and set(have) != set(want)
    moved = x if a_reshape_does_it else emit.transpose(x, order)
    return emit.reshape(moved, [x.shape[have.index(label)] if label in have else 1 for label in want])
