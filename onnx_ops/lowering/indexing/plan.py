"""One description of an indexing, shared by every read and write."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from onnx_ops.graph.expression import Dim, Shape, Tensor, broadcast, padded, product


@dataclasses.dataclass(frozen=True)
class Index:
    """Integer positions along one axis."""

    positions: Tensor
    distinct: bool = False  # no position occurs twice
    trusted: bool = False  # every position is in [0, length)
    run_start: Dim | None = None  # the positions count up from this one, which is not negative


@dataclasses.dataclass(frozen=True)
class Plan:
    """`data[indices]`: the indices broadcast to a batch shape, which starts at `position` in the result."""

    data: Tensor
    indices: Mapping[int, Index]  # by axis, ascending
    position: int

    @property
    def first(self) -> int:
        return min(self.indices)

    @property
    def last(self) -> int:
        return max(self.indices)

    @property
    def adjacent(self) -> bool:
        """Whether the indexed axes are neighbours, and the batch takes their place."""
        return self.last - self.first + 1 == len(self.indices) and self.position == self.first

    @property
    def batch(self) -> Shape:
        return broadcast(*(index.positions.shape for index in self.indices.values()))

    @property
    def kept(self) -> list[int]:
        return [axis for axis in range(self.data.rank) if axis not in self.indices]

    @property
    def shape(self) -> Shape:
        kept = tuple(self.data.shape[axis] for axis in self.kept)
        return kept[: self.position] + self.batch + kept[self.position :]

    @property
    def row(self) -> Dim:
        """How many neighbouring elements move together."""
        return product(self.data.shape[self.last + 1 :])

    @property
    def distinct(self) -> bool:
        """Whether it is certain that no element is selected twice."""
        batch = self.batch
        open_axes = {axis for axis, dim in enumerate(batch) if dim != 1}
        for index in self.indices.values():
            shape = padded(index.positions.shape, len(batch))
            if index.distinct and all(dim in (1, whole) for dim, whole in zip(shape, batch, strict=True)):
                open_axes -= {axis for axis, dim in enumerate(shape) if dim != 1}
        return not open_axes

    def result_axis(self, kept_axis: int) -> int:
        order = self.kept.index(kept_axis)
        return order if order < self.position else order + len(self.batch)
