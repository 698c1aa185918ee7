"""What a lowering notes about a view or a write, for the lowerings that follow."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping

from onnx_ops.graph import emit, history, nodes
from onnx_ops.graph.expression import Dim, Tensor, as_tensor, at_most, replaced
from onnx_ops.lowering.indexing import addressing
from onnx_ops.lowering.indexing.addressing import wrapped
from onnx_ops.lowering.indexing.plan import Index, Plan
from onnx_ops.targets import tuning

# For some axes, a range that is certain to hold all the positions.
Box = Mapping[int, range]


def are_apart(one: Box, other: Box) -> bool:
    for axis, ours in one.items():
        if axis in other and (ours.stop <= other[axis].start or other[axis].stop <= ours.start):
            return True
    return False


@dataclasses.dataclass(frozen=True, eq=False)
class Cut:
    """Evenly spaced positions along an axis. If it drops the axis there is one, which may count from the end."""

    axis: int
    first: Dim
    count: Dim = 1
    step: Dim = 1
    drops_axis: bool = False
    # The arguments that it was made from. They tell equal cuts where the bounds are known only at run time.
    as_written: Hashable = None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Cut) or (self.axis, self.drops_axis) != (other.axis, other.drops_axis):
            return False
        same_bounds = (self.first, self.count, self.step) == (other.first, other.count, other.step)
        return same_bounds or (self.as_written is not None and self.as_written == other.as_written)

    @functools.cached_property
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

    def of(self, x: Tensor) -> Tensor:
        if not self.drops_axis:
            return emit.sliced(x, self.axis, self.first, self.first + self.count * self.step, self.count, self.step)
        if x.shape[self.axis] == 1:
            return emit.reshape(x, replaced(x.shape, self.axis))
        return emit.gather(x, self.axis, as_tensor(self.first))

    def index(self, length: Dim) -> Index:
        if self.drops_axis and not self.box:
            return Index(wrapped(emit.flatten(as_tensor(self.first)), length))
        positions = emit.iota(self.count, self.step, start=self.first)
        return Index(positions, distinct=True, run_start=self.first if self.step == 1 else None)

    def lifted(self, plan: Plan, whole: Tensor) -> Plan:
        """A plan on this cut of `whole`, as one that selects the same from `whole` itself."""
        columns = addressing.columns(plan, max(plan.last + 1, self.axis + (not self.drops_axis)))
        if self.drops_axis:
            columns.insert(self.axis, Index(wrapped(as_tensor(self.first), whole.shape[self.axis])))
        else:
            offsets = addressing.scaled(columns[self.axis], plan.data.shape, self.axis, self.step)
            columns[self.axis] = Index(offsets + self.first)
        return Plan(whole, dict(enumerate(columns)), 0)


@dataclasses.dataclass(frozen=True)
class View:
    """A tensor is this cut of `base`. If it was read from a `source`, that is `base` or an earlier state of it."""

    base: Tensor
    cut: Cut
    source: Tensor | None = None


def are_same(one: Tensor, other: Tensor) -> bool:
    """PyTorch takes a view anew when it puts another back into it."""
    ours, theirs = history.recall(one, View), history.recall(other, View)
    is_same_view = ours and theirs and ours.cut == theirs.cut and are_same(ours.base, theirs.base)
    return bool(is_same_view) or history.are_same(one, other)


def narrowed_first(x: Tensor, axis: int, count: Dim, read: Callable[[Tensor, int], Tensor]) -> Tensor | None:
    """If `x` is a large view of which `read` takes few positions: the view of that read, which copies far less."""
    view = history.recall(x, View)
    if not (view and view.source is not None and view.cut.box) or (x.history and x.history.checks):
        return None
    source, cut, length = view.source, view.cut, x.shape[axis]
    own_axis = axis + (cut.drops_axis and axis >= cut.axis)
    room = (length if isinstance(length, int) else tuning().small) * cut.count
    outer = source.shape[cut.axis]
    is_few = isinstance(count, int) and isinstance(outer, int) and at_most(tuning().sparse_share * count * outer, room)
    if own_axis == cut.axis or not is_few or at_most(x.numel, tuning().small):
        return None
    part = read(source, own_axis)
    return dataclasses.replace(cut, axis=cut.axis + (part.rank - source.rank) * (own_axis < cut.axis)).of(part)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Edit:
    """A tensor is `plan.data` with these values written. If a `cut` holds the write, `block` is all of that cut."""

    plan: Plan
    values: Tensor
    repeats_agree: bool = False
    box: Box = dataclasses.field(default_factory=dict)
    cut: Cut | None = None
    block: Tensor | None = None
    company: tuple[Edit, ...] = ()  # the writes just before it that can be made along with it, in order
    # The coordinates and rows of some writes that end with this one, by those and their depth. Each later write
    # of a chain uses them, and they are to be emitted once.
    tuples: dict[tuple[tuple[Edit, ...], int], tuple[Tensor, Tensor]] = dataclasses.field(default_factory=dict)


def is_part_of_an_input(x: Tensor) -> bool:
    """Whether it is a large input of the graph, or came from one by views and writes, as a cache's layer does."""
    if at_most(x.numel, tuning().small):
        return False
    for _ in range(tuning().most_edits):
        view, edit = history.recall(x, View), history.recall(x, Edit)
        if view:
            x = view.base if view.source is None else view.source
        elif edit:
            x = (*edit.company, edit)[0].plan.data
        else:
            return x.value is not None and nodes.unwrapped(x.value).producer() is None
    return False
