"""Seeing a tensor as one row for each edge."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from onnxscript import ir

from onnx_ops.graph import emit
from onnx_ops.graph.expression import Shape, Tensor, product
from onnx_ops.passes.analysis.inference import leaf
from onnx_ops.passes.fusion.axes import is_a_stretch, runs
from onnx_ops.passes.rules.rule import decline, decline_unless


@dataclasses.dataclass(frozen=True)
class EdgeView:
    """Some axes count the edges, in this order. The others make a row, in their own order."""

    axes: tuple[int, ...]
    # A program broadcasts only one row over all edges. So with several such axes, or with `picks`, each tensor is
    # spread to these sizes of theirs by an index.
    grid: Shape | None = None
    picks: ir.Value | None = None  # the edges are only these of the grid's
    group: int = 1  # so many neighbouring positions on axis 0 belong to one edge, and make the first axis of its row

    @staticmethod
    def of(shape: Shape, axes: Iterable[int], picks: ir.Value | None = None, group: int = 1) -> EdgeView:
        view = EdgeView(tuple(axes), None, picks, group)
        has_grid = len(view.axes) > 1 or picks or group > 1
        return dataclasses.replace(view, grid=view.counts(shape)) if has_grid else view

    @property
    def is_plain(self) -> bool:
        return self.picks is None and self.group == 1

    def counts(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in self.axes)

    def others(self, rank: int) -> list[int]:
        """The axes of a tensor that belong to the row."""
        return [axis for axis in range(rank) if axis not in self.axes]

    def row(self, shape: Shape) -> Shape:
        grouped = (1 if shape[0] == 1 else self.group,) if self.group > 1 else ()
        return (*grouped, *(shape[axis] for axis in self.others(len(shape))))

    def row_axis(self, axis: int) -> int:
        decline_unless(axis not in self.axes, "it works across edges")
        return len(self.others(axis)) + (self.group > 1)

    def renumbered(self, new_axis: Callable[[int], int]) -> EdgeView:
        """For another tensor, which has the same axes in other places."""
        axes = tuple(map(new_axis, self.axes))
        decline_unless(self.group == 1 or axes == self.axes, "it mixes edges and rows")
        return dataclasses.replace(self, axes=axes)

    def before_dropping(self, dropped: Sequence[int], rank: int) -> EdgeView:
        return self.renumbered([axis for axis in range(rank) if axis not in dropped].__getitem__)

    def is_repeated(self, shape: Shape) -> bool:
        """Whether a tensor of this shape is certain to serve several edges with one row."""
        grid = self.grid or (None,)
        return any(own == 1 != whole for own, whole in zip(self.counts(shape), grid, strict=True))

    def fills(self, shape: Shape) -> bool:
        return self.grid is None or self.counts(shape) == self.grid

    def rows(self, x: Tensor) -> Tensor:
        """`x` with one axis for its edges, in front."""
        count = product(self.counts(x.shape))
        in_order = emit.permuted(x, [*self.axes, *self.others(x.rank)])
        return emit.reshape(in_order, (1 if count == 1 else count // self.group, *self.row(x.shape)))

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
        decline_unless(self.fills(after), "its result is broadcast")
        if self.group > 1:
            after = (after[0] // self.group, self.group, *after[1:])
        edges = [axis for axis in self.axes if after[axis] != 1]
        found = [run for run in runs(before, after) if not set(edges).isdisjoint(run.after)]
        if found and all(run.before and is_a_stretch(run.after, edges) for run in found):
            found.sort(key=lambda run: edges.index(run.after[0]))
            return EdgeView.of(before, (axis for run in found for axis in run.before), self.picks)
        if len(found) == 1 and found[0].before == [0] and found[0].after[: len(edges)] == edges and not self.picks:
            group = product(after[axis] for axis in found[0].after[len(edges) :])
            if isinstance(group, int) and group:
                return EdgeView.of(before, [0], group=group)
        decline("it mixes edges and rows")
