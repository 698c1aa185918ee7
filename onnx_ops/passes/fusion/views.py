"""Seeing a tensor as one row for each edge."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from onnxscript import ir

from onnx_ops.graph import emit
from onnx_ops.graph.expression import Dim, Shape, Size, Tensor, product, replaced
from onnx_ops.passes.analysis.inference import leaf
from onnx_ops.passes.fusion.axes import Run, runs
from onnx_ops.passes.rules.rule import decline, decline_unless


@dataclasses.dataclass(frozen=True)
class Grouping:
    """A flattened axis, on which neighbouring positions belong to one edge. They make the first axis of its row."""

    size: int
    length: Dim  # of the axis
    count: Dim  # of the groups on it


@dataclasses.dataclass(frozen=True)
class EdgeView:
    """Some axes count the edges, in this order. The others make a row, in their own order."""

    axes: tuple[int, ...]
    # A program broadcasts only one row over all edges. So with several such axes, or with `picks`, each tensor is
    # spread to these sizes of theirs by an index.
    grid: Shape | None = None
    picks: ir.Value | None = None  # the edges are only these of the grid's
    grouping: Grouping | None = None  # of the last of the axes, which then are the leading ones

    @staticmethod
    def of(
        shape: Shape, axes: Iterable[int], picks: ir.Value | None = None, grouping: Grouping | None = None
    ) -> EdgeView:
        view = EdgeView(tuple(axes), None, picks, grouping)
        return dataclasses.replace(view, grid=view.counts(shape)) if len(view.axes) > 1 or picks else view

    @property
    def is_plain(self) -> bool:
        return self.picks is None and self.grouping is None

    def _ungrouped(self, shape: Shape) -> Shape:
        """With the flattened axis as two."""
        if self.grouping is None:
            return shape
        axis = self.axes[-1]
        decline_unless(shape[axis] in (1, self.grouping.length), "an operand may be broadcast")
        return replaced(shape, axis, *((1, 1) if shape[axis] == 1 else (self.grouping.count, self.grouping.size)))

    def counts(self, shape: Shape) -> Shape:
        return tuple(self._ungrouped(shape)[axis] for axis in self.axes)

    def others(self, rank: int) -> list[int]:
        """The axes of a tensor that belong to the row."""
        return [axis for axis in range(rank) if axis not in self.axes]

    def row(self, shape: Shape) -> Shape:
        whole = self._ungrouped(shape)
        return tuple(whole[axis] for axis in self.others(len(whole)))

    def row_axis(self, axis: int) -> int:
        decline_unless(axis not in self.axes, "it works across edges")
        return len(self.others(axis)) + (self.grouping is not None)

    def renumbered(self, new_axis: Callable[[int], int]) -> EdgeView:
        """For another tensor, which has the same axes in other places."""
        axes = tuple(map(new_axis, self.axes))
        decline_unless(self.grouping is None or axes == self.axes, "it mixes edges and rows")
        return dataclasses.replace(self, axes=axes)

    def before_dropping(self, dropped: Sequence[int], rank: int) -> EdgeView:
        return self.renumbered([axis for axis in range(rank) if axis not in dropped].__getitem__)

    def is_repeated(self, shape: Shape) -> bool:
        """Whether a tensor of this shape is certain to serve several edges with one row."""
        grid = self.grid or (None,)
        return any(own == 1 != whole for own, whole in zip(self.counts(shape), grid, strict=True))

    def fills(self, shape: Shape) -> bool:
        return self.grid is None or self.counts(shape) == self.grid

    def rows(self, x: Tensor, spread: bool = False) -> Tensor:
        """`x` with one axis for its edges, in front. If asked, it is first `spread` over the grid."""
        counts, row = self.counts(x.shape), self.row(x.shape)
        in_order = emit.permuted(x, [*self.axes, *self.others(x.rank)])
        if spread and self.grid is not None and counts != self.grid:
            in_order, counts = emit.expand(emit.reshape(in_order, (*counts, *row)), (*self.grid, *row)), self.grid
        return emit.reshape(in_order, (product(counts), *row))

    def tensor(self, rows: Tensor, shape: Shape) -> Tensor:
        """The reverse of `rows`."""
        order = [*self.axes, *self.others(len(shape))]
        in_order = emit.reshape(rows, [shape[axis] for axis in order])
        return emit.permuted(in_order, [order.index(axis) for axis in range(len(shape))])

    def for_each_edge(self, numbers: Tensor) -> Tensor:
        """Integers that have only the edges' axes, as a list."""
        listed = emit.flatten(numbers if self.grid is None else emit.expand(numbers, self.grid))
        return listed if self.picks is None else emit.lookup(listed, emit.flatten(leaf(self.picks)))

    def before_reshaping(self, before: Shape, after: Shape) -> EdgeView:
        counts, whole = self.counts(after), self._ungrouped(after)
        edges = [axis for axis in self.axes if whole[axis] != 1]
        found = [run for run in runs(before, whole) if not set(edges).isdisjoint(run.after)]
        decline_unless(found and all(run.before for run in found), "it mixes edges and rows")
        found.sort(key=lambda run: min(edges.index(axis) for axis in run.after if axis in edges))
        axes = tuple(axis for run in found for axis in run.before)
        own = [axis for run in found for axis in run.after]
        decline_unless(own[: len(edges)] == edges, "it mixes edges and rows")
        grouping = _grouping(before, whole, axes, found[-1], own[len(edges) :]) if own != edges else None
        inner = EdgeView.of(before, axes, self.picks, grouping)
        if self.fills(after):
            return inner
        is_one_to_one = len(axes) == len(counts) and all(len(run.before) == 1 for run in found)
        decline_unless(is_one_to_one, "its result is broadcast")
        return dataclasses.replace(inner, grid=self.grid)


def _grouping(before: Shape, after: Shape, axes: tuple[int, ...], last: Run, surplus: list[int]) -> Grouping:
    """For a run whose one axis becomes some that count edges, and a `surplus` that belong to the row."""
    size, length = product(after[axis] for axis in surplus), before[axes[-1]]
    is_leading = axes == tuple(range(len(axes))) and len(last.before) == 1 and set(surplus) < set(last.after)
    if not (is_leading and isinstance(size, int) and size):
        decline("it mixes edges and rows")
    count, named = length // size, product(after[axis] for axis in last.after if axis not in surplus)
    return Grouping(
        size, length, Size(named.name, count.vector) if isinstance(count, Size) and isinstance(named, Size) else count
    )
