"""Sequences whose length may be a symbol, and whose items are made on demand. None of them ever changes."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onnx_ops.exporter.capture.control import context
from onnx_ops.exporter.capture.control.context import Length
from onnx_ops.exporter.capture.reach import Holder


class Items(Holder):
    length: Length

    def at(self, position: Length) -> Any:
        """From 0 to below the length. For a symbol, the sequence must be `prepared`."""
        raise NotImplementedError

    def prepared(self) -> Items:
        """An equal sequence whose items each take constant time."""
        return self

    def plain(self) -> list[Any]:
        """It fixes the length at the example's."""
        length, items = context.fixed(self.length), self.prepared()
        return [items.at(position) for position in range(length)]

    def from_the_end(self, distance: int) -> Any:
        """At 1 it is the last item."""
        context.require_below(distance - 1, self.length, "list index out of range")
        return self.prepared().at(self.length - distance)


class _NeedsStoring(Items):
    def prepared(self) -> Items:
        return context.current().stored(self)


@dataclasses.dataclass(eq=False)
class Known(_NeedsStoring):
    items: tuple[Any, ...]

    def __post_init__(self) -> None:
        self.length = len(self.items)

    def plain(self) -> list[Any]:
        return list(self.items)


@dataclasses.dataclass(eq=False)
class Computed(Items):
    length: Length
    compute: Callable[[Length], Any]
    all_at_once: Callable[[], Sequence[Any]] | None = None

    def at(self, position: Length) -> Any:
        return context.as_rebuilt(self.compute(position))

    def plain(self) -> list[Any]:
        context.fixed(self.length)
        return list(self.all_at_once()) if self.all_at_once else super().plain()


@dataclasses.dataclass(eq=False)
class Repeated(Items):
    length: Length
    item: Any

    def at(self, position: Length) -> Any:
        return self.item


@dataclasses.dataclass(eq=False)
class Progression(Items):
    """The numbers of a `range`."""

    length: Length
    start: Length = 0
    step: Length = 1
    least: Length | None = None  # a bound that the formula of a descending one does not show

    def at(self, position: Length) -> Any:
        number = self.start + self.step * position
        if self.least is not None and not context.is_static(number):
            context.current().answers.take_for_granted(number >= self.least)
        return number

    @staticmethod
    def of_range(start: Length, stop: Length, step: Length) -> Progression:
        if context.holds(step < 0):
            return Progression(context.not_negative((start - stop - step - 1) // -step), start, step, stop + 1)
        if context.is_empty(step):
            raise ValueError("range() arg 3 must not be zero")
        return Progression(context.not_negative((stop - start + step - 1) // step), start, step)


@dataclasses.dataclass(eq=False)
class Zipped(Items):
    parts: Sequence[Items]

    def __post_init__(self) -> None:
        self.length = functools.reduce(torch.sym_min, (part.length for part in self.parts))

    def at(self, position: Length) -> Any:
        return context.as_rebuilt(tuple(part.at(position) for part in self.parts))

    def prepared(self) -> Items:
        return Zipped([part.prepared() for part in self.parts])

    def plain(self) -> list[Any]:
        return list(zip(*(part.plain() for part in self.parts), strict=False))


@dataclasses.dataclass(eq=False)
class Product(Items):
    """The Cartesian one, whose last part runs fastest."""

    parts: Sequence[Items]

    def __post_init__(self) -> None:
        self.length = math.prod(part.length for part in self.parts)

    def at(self, position: Length) -> Any:
        found = []
        for part in reversed(self.parts):
            length = context.at_least(part.length, 1)  # an empty part leaves no positions
            found.append(part.at(position % length))
            position //= length
        return context.as_rebuilt(tuple(reversed(found)))

    def prepared(self) -> Items:
        return Product([part.prepared() for part in self.parts])

    def plain(self) -> list[Any]:
        return list(itertools.product(*(part.plain() for part in self.parts)))


@dataclasses.dataclass(eq=False)
class Picked(Items):
    """Some of another's items."""

    source: Items
    positions: Items

    def __post_init__(self) -> None:
        self.length = self.positions.length

    def at(self, position: Length) -> Any:
        return self.source.at(self.positions.at(position))

    def prepared(self) -> Items:
        return Picked(self.source.prepared(), self.positions)


@dataclasses.dataclass(eq=False)
class Chain(_NeedsStoring):
    parts: Sequence[Items]

    @property
    def length(self) -> Length:
        return sum(part.length for part in self.parts)

    def plain(self) -> list[Any]:
        return [item for part in self.parts for item in part.plain()]


@dataclasses.dataclass(eq=False)
class Updated(_NeedsStoring):
    """Another's items after assignments. Each of the `writes` is a position and a value, and later ones win."""

    source: Items
    writes: Items

    @property
    def length(self) -> Length:
        return self.source.length


def joined(*parts: Items) -> Items:
    flat = [x for part in parts for x in (part.parts if isinstance(part, Chain) else [part])]
    kept = [part for part in flat if not isinstance(part, Known) or part.items]
    return Chain(kept) if len(kept) > 1 else kept[0] if kept else Known(())


def backwards(items: Items) -> Items:
    return Picked(items, Progression(items.length, items.length - 1, -1, least=0))


def from_position(items: Items, start: Length) -> Items:
    if context.is_static(start) and start == 0:
        return items
    return Picked(items, Progression(context.not_negative(items.length - start), start))


def sliced(items: Items, key: slice) -> Items:
    start, stop, step = (x.item() if isinstance(x, torch.Tensor) else x for x in (key.start, key.stop, key.step))
    if step is not None and context.holds(step < 0):
        start, stop = (None if x is None else -1 - x for x in (start, stop))
        return sliced(backwards(items), slice(start, stop, -step))
    if stop is None and step in (None, 1) and isinstance(start, int | None) and (start or 0) >= 0:
        return from_position(items, start or 0)
    positions = torch.ops.aten.slice.Tensor(torch.arange(items.length), 0, start, stop, step or 1)
    return Picked(items, numbers_in(positions))


@dataclasses.dataclass(eq=False)
class Slices(Items):
    """Those of a tensor, or the numbers in one of a single axis."""

    tensor: torch.Tensor
    axis: int = 0
    as_numbers: bool = False

    def __post_init__(self) -> None:
        self.length = self.tensor.shape[self.axis]

    def at(self, position: Length) -> Any:
        row = self.tensor.select(self.axis, position)
        return row.item() if self.as_numbers else context.as_rebuilt(row)

    def plain(self) -> list[Any]:
        context.fixed(self.length)
        rows = torch.ops.aten.unbind.int(self.tensor, self.axis)
        return [row.item() for row in rows] if self.as_numbers else list(rows)


def numbers_in(vector: torch.Tensor) -> Items:
    return Slices(vector, as_numbers=True)
