"""Seeing a tensor as one row for each edge."""

from __future__ import annotations

import dataclasses

from onnxscript import ir

from onnx_ops.graph import emit
from onnx_ops.graph.expression import Shape, Tensor, product
from onnx_ops.passes.analysis.inference import leaf
from onnx_ops.passes.rules.rule import decline, decline_unless


@dataclasses.dataclass(frozen=True)
class EdgeView:
    """The axes from `first` up to `last` count the edges, and the others make a row."""

    first: int
    last: int
    # A program broadcasts only one row over all edges. So with several such axes, or with `picks`, each tensor is
    # spread to these sizes of theirs by an index.
    grid: Shape | None = None
    picks: ir.Value | None = None  # the edges are only these of the grid's

    @staticmethod
    def of(shape: Shape, first: int, last: int, picks: ir.Value | None = None) -> EdgeView:
        return EdgeView(first, last, shape[first:last] if last - first > 1 or picks else None, picks)

    def counts(self, shape: Shape) -> Shape:
        return shape[self.first : self.last]

    def row(self, shape: Shape) -> Shape:
        return shape[: self.first] + shape[self.last :]

    def row_axis(self, axis: int) -> int:
        """Its number in a program, where axis 0 counts the edges."""
        decline_unless(not self.first <= axis < self.last, "it works across edges")
        return axis + 1 if axis < self.first else axis - self.last + self.first + 1

    def shifted(self, by: int) -> EdgeView:
        return dataclasses.replace(self, first=self.first + by, last=self.last + by)

    def is_repeated(self, shape: Shape) -> bool:
        """Whether a tensor of this shape is certain to serve several edges with one row."""
        grid = self.grid or (None,)
        return any(own == 1 != whole for own, whole in zip(self.counts(shape), grid, strict=True))

    def fills(self, shape: Shape) -> bool:
        return self.grid is None or self.counts(shape) == self.grid

    def rows(self, x: Tensor) -> Tensor:
        """`x` with one axis for its edges, in front."""
        merged = (*x.shape[: self.first], product(self.counts(x.shape)), *x.shape[self.last :])
        return emit.moved(emit.reshape(x, merged), self.first, 0)

    def for_each_edge(self, numbers: Tensor) -> Tensor:
        """Integers that have only the edges' axes, as a list."""
        listed = emit.flatten(numbers if self.grid is None else emit.expand(numbers, self.grid))
        return listed if self.picks is None else emit.lookup(listed, emit.flatten(leaf(self.picks)))

    def before_reshaping(self, before: Shape, after: Shape) -> EdgeView:
        """The fewest axes of the input that have as many elements before them as ours, and as many after."""
        decline_unless(self.fills(after), "its result is broadcast")
        sides = product(after[: self.first]), product(after[self.last :])
        cannot_be_empty = all(isinstance(side, int) and side for side in sides)
        for length in range(1, len(before) + 1):
            for first in range(len(before) - length + 1):
                view = EdgeView.of(before, first, first + length, self.picks)
                is_as_long = cannot_be_empty or product(view.counts(before)) == product(self.counts(after))
                if is_as_long and sides == (product(before[:first]), product(before[view.last :])):
                    return view
        decline("it mixes edges and rows")
