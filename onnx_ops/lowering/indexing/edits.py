"""What a lowering notes about a view or a write, for the lowerings that follow."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping

from onnx_ops.graph import emit
from onnx_ops.graph.expression import Dim, Tensor, as_tensor
from onnx_ops.lowering.indexing.addressing import wrapped
from onnx_ops.lowering.indexing.plan import Index, Plan

# For some axes, a range that is certain to hold all the positions.
Box = Mapping[int, range]


def are_apart(one: Box, other: Box) -> bool:
    return any(one[axis].stop <= other[axis].start or other[axis].stop <= one[axis].start for axis in {*one} & {*other})


@dataclasses.dataclass(frozen=True, eq=False)
class Cut:
    """Evenly spaced positions along an axis. If it drops the axis there is one, which may count from the end."""

    axis: int
    first: Dim
    count: Dim = 1
    step: Dim = 1
    drops_axis: bool = False
    # The arguments that it was made from. They tell equal cuts where the bounds are known only at run time.
    spelling: Hashable = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Cut) or (self.axis, self.drops_axis) != (other.axis, other.drops_axis):
            return False
        same_bounds = (self.first, self.count, self.step) == (other.first, other.count, other.step)
        return same_bounds or (self.spelling is not None and self.spelling == other.spelling)

    @property
    def box(self) -> dict[int, range]:
        first, count, step = self.first, self.count, self.step
        if isinstance(first, int) and isinstance(count, int) and isinstance(step, int) and first >= 0 and count:
            return {self.axis: range(first, first + (count - 1) * step + 1)}
        return {}

    def is_whole(self, x: Tensor) -> bool:
        return not self.drops_axis and self.count == x.shape[self.axis] and self.first == 0

    def within(self, outer: Cut) -> Cut | None:
        """This cut, counted from the start of a solid one that is certain to hold it."""
        ours, theirs = self.box.get(self.axis), outer.box.get(self.axis)
        if ours and theirs and outer.step == 1 and theirs.start <= ours.start and ours.stop <= theirs.stop:
            return dataclasses.replace(self, first=ours.start - theirs.start)
        return None

    def index(self, length: Dim) -> Index:
        if self.drops_axis and not self.box:
            return Index(wrapped(emit.flatten(as_tensor(self.first)), length))
        positions = emit.iota(self.count, self.step, start=self.first)
        return Index(positions, distinct=True, run_start=self.first if self.step == 1 else None)


@dataclasses.dataclass(frozen=True)
class View:
    base: Tensor
    cut: Cut


@dataclasses.dataclass(frozen=True, eq=False)
class Edit:
    """A tensor is `plan.data` with these values written. If a `cut` holds the write, `block` is all of that cut."""

    plan: Plan
    values: Tensor
    repeats_agree: bool = False
    box: Box = dataclasses.field(default_factory=dict)
    cut: Cut | None = None
    block: Tensor | None = None
    # Its coordinates and rows by their depth. Each write of a chain uses them, and they are to be emitted once.
    tuples: dict[int, tuple[Tensor, Tensor]] = dataclasses.field(default_factory=dict)
