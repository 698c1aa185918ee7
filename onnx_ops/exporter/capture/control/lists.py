"""What the model's code holds in place of a list, a tuple, a range or an iterator of an unknown length.

Whatever such an object cannot do with a symbol, it does with the example's length, which the file then checks.
"""

from __future__ import annotations

import ctypes
import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onnx_ops.exporter.capture.control import context, sequences
from onnx_ops.exporter.capture.control.context import Length, Unconvertible
from onnx_ops.exporter.capture.control.conversion import NeedsConversion
from onnx_ops.exporter.capture.control.sequences import Items, Known, Progression, Slices, Updated
from onnx_ops.exporter.capture.reach import Holder
from onnx_ops.exporter.torch_private import is_fake


@dataclasses.dataclass(eq=False)
class Segment(Holder):
    """One element of a list, which stands for any number of them."""

    items: Items

    @classmethod
    def __torch_function__(cls, func: Any, *_: Any, **__: Any) -> Any:
        """Only with this does `torch.stack` take its list as far as our rule."""
        raise Unconvertible(f"{func.__name__} cannot take a list of an unknown length")


def from_elements(elements: Iterable[Any]) -> Items:
    parts: list[Items] = []
    for is_a_segment, group in itertools.groupby(elements, lambda x: type(x) is Segment):
        members = tuple(group)
        parts += [x.items for x in members] if is_a_segment else [Known(members)]
    return sequences.joined(*parts)


def as_elements(items: Items) -> list[Any]:
    parts = items.parts if isinstance(items, sequences.Chain) else [items]
    return [x for part in parts for x in (part.items if isinstance(part, Known) else [Segment(part)])]


class Lazy(Holder):
    __slots__ = ()
    plain_type: Any = list

    @property
    def items(self) -> Items:
        raise NotImplementedError

    def plain(self) -> Any:
        return self.plain_type(self.items.plain())

    def __iter__(self) -> Iterator[Any]:
        if is_lazy(self):
            context.convert_if_iterating()
        return watching(self.plain(), Watch.over(self))

    def __reversed__(self) -> Iterator[Any]:
        return watching(reversed(self.plain()), Watch.over(self, is_forward=False))

    def __len__(self) -> int:
        return context.fixed(self.items.length)

    def symbolic_length(self) -> Length:
        return self.items.length

    def __bool__(self) -> bool:
        has_an_item = any(type(x) is not Segment for x in as_elements(self.items))
        return has_an_item or not context.is_empty(self.items.length)

    def __getitem__(self, key: Any) -> Any:
        items = self.items
        bounds = (key.start, key.stop, key.step) if isinstance(key, slice) else (key,)
        if isinstance(items, Known) and all(isinstance(x, int | None) for x in bounds):
            return self.plain()[key]
        if isinstance(key, slice):
            return self.like(sequences.sliced(items, key))
        return _item(items, key.item() if isinstance(key, torch.Tensor) else key)

    def like(self, items: Items) -> Any:
        return self.__class__(as_elements(items))  # type: ignore[call-arg]

    def __add__(self, other: Any) -> Any:
        return (
            self.like(sequences.joined(self.items, items_in(other)))
            if isinstance(other, self.plain_type)
            else NotImplemented
        )

    def __radd__(self, other: Any) -> Any:
        return (
            self.like(sequences.joined(items_in(other), self.items))
            if isinstance(other, self.plain_type)
            else NotImplemented
        )

    def __repr__(self) -> str:
        return f"<a {self.plain_type.__name__} of a dynamic length>"


def _by_the_plain_one(name: str) -> Any:
    return lambda self, *args: getattr(self.plain(), name)(*map(plain, args))


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "contains", "hash", "mul", "rmul", "reduce_ex"):
    setattr(Lazy, f"__{_name}__", _by_the_plain_one(f"__{_name}__"))
for _name in ("count", "index"):
    setattr(Lazy, _name, _by_the_plain_one(_name))


def _from_the_end(elements: list[Any], distance: int) -> Any:
    """Within a body it must not copy the whole list, which would take quadratic time."""
    if not has_a_segment(elements[-distance:]):
        return elements[-distance]
    *earlier, last = elements
    if type(last) is not Segment:
        return _from_the_end(earlier, distance - 1)
    if earlier and (distance > 1 or not context.current().bodies):
        return from_elements(elements).from_the_end(distance)
    return (
        _from_the_end(earlier, 1)
        if earlier and context.is_empty(last.items.length)
        else last.items.from_the_end(distance)
    )


def _item(items: Items, index: Length) -> Any:
    if context.is_static(index):
        index, elements = int(index), as_elements(items)
        if index < 0:
            return _from_the_end(elements, -index)
        if not has_a_segment(elements[: index + 1]):
            return elements[index]
    elif statically_known_true(index == items.length - 1):
        return _item(items, -1)
    elif not statically_known_true(index >= 0):
        position = torch.full((), index, dtype=torch.int64)
        index = torch.where(position < 0, position + items.length, position).item()
        context.require_below(-1, index, "list index out of range")
    context.require_below(index, items.length, "list index out of range")
    return items.prepared().at(index)


class DynamicTuple(Lazy, tuple[Any, ...]):
    __slots__ = ()
    plain_type = tuple

    @property
    def items(self) -> Items:
        return from_elements(tuple.__iter__(self))


class DynamicList(Lazy, list[Any]):
    """Its only state is its elements, so that a plain list can become one."""

    __slots__ = ()

    @property
    def items(self) -> Items:
        return from_elements(list.__iter__(self))

    def assign(self, items: Items) -> None:
        list.__setitem__(self, slice(None), as_elements(items))

    def __setitem__(self, key: Any, value: Any) -> None:
        items, key = self.items, key.item() if isinstance(key, torch.Tensor) else key
        if isinstance(key, slice) or (isinstance(items, Known) and isinstance(key, int)):
            self.assign(Known(tuple(items.plain())))
            list.__setitem__(self, key, plain(value) if isinstance(key, slice) else value)
        else:
            source, earlier = (items.source, items.writes) if isinstance(items, Updated) else (items, Known(()))
            self.assign(Updated(source, sequences.joined(earlier, Known(((key, value),)))))

    def extend(self, other: Iterable[Any]) -> None:
        if isinstance(other, Cursor):
            other.append_to(self)
        else:
            list.extend(self, as_elements(items_in(other)))

    def __iadd__(self, other: Iterable[Any]) -> DynamicList:  # type: ignore[misc]
        self.extend(other)
        return self

    def insert(self, index: Any, value: Any) -> None:
        self.assign(sequences.joined(items_in(self[:index] if index else ()), Known((value,)), items_in(self[index:])))

    def pop(self, index: Any = -1) -> Any:
        elements = list.copy(self)
        if index == -1 and elements and type(elements[-1]) is Segment:
            last = self[-1]
            self.assign(sequences.sliced(self.items, slice(-1)))
            return last
        if index != -1:
            self.assign(Known(tuple(self.plain())))
        return list.pop(self, index)

    def reverse(self) -> None:
        self.assign(items_in(self[::-1]))

    def copy(self) -> DynamicList:
        return self.like(self.items)


def _after_fixing_the_length(name: str) -> Any:
    def change(self: DynamicList, *args: Any, **kwargs: Any) -> Any:
        self.assign(Known(tuple(self.plain())))
        return getattr(list, name)(self, *args, **kwargs)

    return change


for _name in ("sort", "remove", "__delitem__", "__imul__"):
    setattr(DynamicList, _name, _after_fixing_the_length(_name))


def _set_type(thing: list[Any], kind: type) -> None:
    """Python allows no assignment to a list's `__class__`, though these two types have one layout.

    Nothing else would reach every holder of the list, such as the frame that passed it as an argument.
    """
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kind))  # an instance holds its type
    ctypes.c_void_p.from_address(id(thing) + object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)).value = id(kind)


assert (DynamicList.__basicsize__, DynamicList.__dictoffset__, DynamicList.__weakrefoffset__) == (
    list.__basicsize__,
    0,
    0,
)


def make_dynamic(thing: list[Any]) -> DynamicList:
    if type(thing) is list:
        _set_type(thing, DynamicList)
        context.current().retyped.append(thing)
    if not isinstance(thing, DynamicList):
        raise Unconvertible(f"it changes a {type(thing).__name__}")
    return thing


def make_plain_again(retyped: list[list[Any]], all_of_them: bool = False) -> None:
    for thing in (x for x in retyped if all_of_them or not has_a_segment(x)):
        _set_type(thing, list)
    retyped[:] = [x for x in retyped if type(x) is not list]


def has_a_segment(elements: Any) -> bool:
    return any(type(x) is Segment for x in (list if isinstance(elements, list) else tuple).__iter__(elements))


class DynamicRange(Lazy):
    plain_type = tuple

    def __init__(self, start: Length, stop: Length, step: Length) -> None:
        self.start, self.stop, self.step = start, stop, step
        self._numbers = Progression.of_range(start, stop, step)

    @property
    def items(self) -> Items:
        return self._numbers

    def like(self, items: Items) -> Any:
        return DynamicTuple(as_elements(items))


@dataclasses.dataclass(frozen=True)
class Watch:
    """Our iterators run over a list's items as they were at the start. Python's would see each change to the list."""

    held: list[Any]
    elements: list[Any]
    is_forward: bool

    @staticmethod
    def over(*iterables: Any, is_forward: bool = True) -> list[Watch]:
        own = [Watch(x, list.copy(x), is_forward) for x in iterables if isinstance(x, list)]
        return own + [watch for x in iterables if isinstance(x, Cursor) for watch in x.watches]

    def renewed(self) -> Watch:
        return dataclasses.replace(self, elements=list.copy(self.held))

    def require_no_change(self, visited: Length | None = None) -> None:
        """But for assignments to the position that was just `visited`."""
        now = list.copy(self.held)
        may_assign = self.is_forward and visited is not None
        if not (are_identical(self.elements, now) or (may_assign and _only_assigns(self.elements, now, visited))):
            raise Unconvertible("it changes the list that it runs over")


def are_identical(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(_is_same_element, one, other))


def _is_same_element(one: Any, other: Any) -> bool:
    return one.items is other.items if type(one) is type(other) is Segment else one is other


def _only_assigns(before: list[Any], now: list[Any], position: Length) -> bool:
    old, new = from_elements(before), from_elements(now)
    if not isinstance(new, Updated):
        is_plain = context.is_static(position) and not has_a_segment(before + now)
        return is_plain and are_identical(
            *([x if place != position else None for place, x in enumerate(side)] for side in (before, now))
        )
    source, earlier = (old.source, as_elements(old.writes)) if isinstance(old, Updated) else (old, [])
    writes = as_elements(new.writes)[len(earlier) :]
    return are_identical(as_elements(source), as_elements(new.source)) and all(
        type(write) is tuple and statically_known_true(write[0] == position) for write in writes
    )


def watching(items: Iterable[Any], watches: list[Watch], first: Length = 0) -> Iterator[Any]:
    """For a loop that Python runs itself. If it meets a change, capture starts afresh with plain lists."""

    def checked(current: list[Watch]) -> Iterator[Any]:
        try:
            for watch in current:
                watch.require_no_change()
            for position, item in enumerate(items):
                yield item
                for watch in current:
                    watch.require_no_change(first + position)
                current = [watch.renewed() for watch in current]
        except Unconvertible as error:
            context.current().conversion.give_up(str(error))
            raise NeedsConversion from None

    return checked(watches) if watches else iter(items)


class Cursor(Holder):
    """An iterator. A loop carries its position as it would any number."""

    def __init__(self, items: Items, watches: Sequence[Watch] = ()) -> None:
        self.items, self.position, self.watches = items, 0, list(watches)

    def rest(self) -> Items:
        return sequences.from_position(self.items, self._use_up())

    def _use_up(self) -> Length:
        """Its position. Afterwards it cannot tell how far it was taken."""
        position, self.position = self._position(), None  # type: ignore[assignment]
        return position

    def _position(self) -> Length:
        if self.position is None:
            raise Unconvertible("an iterator is used within or after a loop over it")
        for watch in self.watches:
            watch.require_no_change()
        return self.position

    def append_to(self, target: list[Any]) -> None:
        list.extend(target, as_elements(self.rest()))

    def is_lazy(self) -> bool:
        is_static = context.is_static(self.items.length) and context.is_static(self.position or 0)
        return not is_static or context.current().wants(self.items.length)

    def plain(self) -> Iterator[Any]:
        return watching(self.rest().plain(), self.watches)

    def __iter__(self) -> Iterator[Any]:
        context.convert_if_iterating()
        return self.plain()

    def __next__(self) -> Any:
        if context.holds((position := self._position()) >= self.items.length):
            raise StopIteration
        self.position += 1
        return self.items.prepared().at(position)


def has_rows(thing: Any) -> bool:
    """Whether it is a tensor to iterate over. A global or a plain attribute stays a real one during capture."""
    is_a_tensor = is_fake(thing) or type(thing) in (torch.Tensor, torch.nn.Parameter)
    return is_a_tensor and thing.ndim > 0 and thing.layout == torch.strided


def is_lazy(thing: Any) -> bool:
    """Whether a loop over it should be converted."""
    if (control := context.active()) is None:
        return False
    if isinstance(thing, DynamicList | DynamicTuple):
        return has_a_segment(thing)
    if isinstance(thing, Cursor):
        return thing.is_lazy()
    if has_rows(thing):
        return control.wants(thing.shape[0])
    return isinstance(thing, DynamicRange) or (type(thing) is range and control.wants(len(thing)))


def can_be_lazy(thing: Any) -> bool:
    return isinstance(thing, Lazy | Cursor | range) or has_rows(thing)


def items_in(thing: Iterable[Any]) -> Items:
    """An iterator is used up."""
    if isinstance(thing, Lazy):
        return thing.items
    if isinstance(thing, Cursor):
        return thing.rest()
    if isinstance(thing, range):
        return Progression(len(thing), thing.start, thing.step, thing[-1] if thing else None)
    return Slices(thing) if has_rows(thing) else Known(tuple(thing))  # type: ignore[arg-type]


def plain(thing: Any) -> Any:
    return thing.plain() if isinstance(thing, Lazy) else thing


def plain_iterable(thing: Any) -> Any:
    """One that does not ask for a conversion."""
    if not is_lazy(thing) or type(thing) is range:
        return thing
    return thing.plain() if isinstance(thing, Cursor) else watching(items_in(thing).plain(), Watch.over(thing))


def as_an_index(number: Any) -> Length:
    if is_fake(number) and not number.is_floating_point() and number.numel() == 1:
        return number.long().item()
    return number if isinstance(number, torch.SymInt) else operator.index(number)
