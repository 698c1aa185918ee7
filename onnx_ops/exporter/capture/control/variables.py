"""What a body changes in Python, and how each such thing enters and leaves it as tensors."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from onnx_ops.exporter.capture.control import context, forms, lists, packing, sequences
from onnx_ops.exporter.capture.control.columns import Growth
from onnx_ops.exporter.capture.control.context import Length, Unconvertible, Unlike
from onnx_ops.exporter.capture.control.forms import Array, Fixed, Form, Many, Nest, Number, Outside
from onnx_ops.exporter.capture.control.lists import DynamicList, Segment
from onnx_ops.exporter.capture.control.packing import Stored
from onnx_ops.exporter.capture.control.sequences import Items, Known, Updated
from onnx_ops.exporter.capture.state import ABSENT, Slot

_MOST_FORMS = 3  # of one variable


class Retrace(BaseException):
    """A body must be traced again, as this has changed. It has to pass the model's handlers."""

    def __init__(self, cause: object) -> None:
        self.cause = cause


class Port:
    """A loop carries some tensors from step to step, and gathers others by concatenation. A branch returns both."""

    def carried(self) -> list[Array]:
        return []

    def gathered(self) -> list[Growth]:
        return []

    def initial(self) -> list[Tensor]:
        return []

    def enter(self, carried: Iterator[Tensor], index: Length) -> None:
        """At the start of a loop's body."""

    def widen(self) -> bool:
        """At a path's end. Whether it had to change to describe that path too."""
        return False

    def results(self) -> tuple[list[Tensor], list[Tensor]]:
        return [], []

    def finish(self, carried: Iterator[Tensor], gathered: Iterator[Tensor]) -> None:
        """Give Python the op's results."""


class Variable(Port):
    """In a loop it may have several forms, such as None and a tensor. A number then tells which one it has."""

    def __init__(self, slot: Slot, outside: Outside, is_carried: bool, is_read_afterwards: bool = True) -> None:
        self.slot, self._outside, self._is_carried, self._is_read_afterwards = (
            slot,
            outside,
            is_carried,
            is_read_afterwards,
        )
        self.forms: list[Form] = [Fixed(slot.before)] if is_carried else []
        self.is_a_whole_list = False
        self._returned: set[int] = set()

    @property
    def leaves_its_first_form(self) -> bool:
        """For good, in the first step."""
        return len(self.forms) > 1 and 0 not in self._returned

    def carried(self) -> list[Array]:
        return [
            array for form in (*[Number(int)] * (len(self.forms) > 1), *self.forms) for array in packing.arrays_of(form)
        ]

    def _packed(self, choice: int, value: Any) -> list[Tensor]:
        parts = (
            packing.packed(x, value) if place == choice else packing.blank(x) for place, x in enumerate(self.forms)
        )
        return [
            *([packing.as_a_tensor(choice, int)] if len(self.forms) > 1 else []),
            *(x for part in parts for x in part),
        ]

    def _unpack(self, tensors: Iterator[Tensor], holds: Callable[[Any], bool]) -> None:
        choice = next(tensors).item() if len(self.forms) > 1 else None
        parts = [[next(tensors) for _ in packing.arrays_of(form)] for form in self.forms]
        place = next((x for x in range(len(parts) - 1) if holds(choice == x)), -1)
        self.slot.write(packing.unpacked(self.forms[place], iter(parts[place])))

    def initial(self) -> list[Tensor]:
        return self._packed(0, self.slot.before)

    def enter(self, carried: Iterator[Tensor], index: Length) -> None:
        self._unpack(carried, bool)

    def widen(self) -> bool:
        value, before = self.slot.read(), list(self.forms)
        same = (place for place, x in enumerate(before) if isinstance(x, Fixed) and forms.are_same(x.value, value))
        if (choice := next(same, None)) is None:
            choice = self._taking_in(forms.as_seen_from(self._outside, Fixed(value)))
        self._choice = choice
        self._returned.add(choice)
        if not self._is_carried and packing.has_a_flag(self.forms[0]):
            raise Unconvertible(f"`{self.slot.name}` is a bool, on which the branch would only begin again")
        return before != self.forms

    def _taking_in(self, new: Form) -> int:
        for place, form in enumerate(self.forms):
            with contextlib.suppress(Unlike):
                self.forms[place] = forms.common(form, new)
                return place
        if len(self.forms) >= (_MOST_FORMS if self._is_carried else 1):
            raise Unlike(f"`{self.slot.name}` {forms.unlike(self.forms[-1], new)}")
        self.forms.append(new)
        return len(self.forms) - 1

    def results(self) -> tuple[list[Tensor], list[Tensor]]:
        return self._packed(self._choice, self.slot.read()), []

    def finish(self, carried: Iterator[Tensor], gathered: Iterator[Tensor]) -> None:
        own = [next(carried) for _ in self.carried()]
        if self._is_read_afterwards:
            self._unpack(iter(own), context.holds)
        else:
            self.slot.write(ABSENT)


def slot_of_elements(held: list[Any], before: list[Any], name: str) -> Slot:
    """A list's contents, as if they were a variable that held a copy."""

    def copy(elements: list[Any]) -> list[Any]:
        return DynamicList(elements) if lists.has_a_segment(elements) else elements

    def write(value: list[Any]) -> None:
        list.__setitem__(
            lists.make_dynamic(held) if lists.has_a_segment(value) else held, slice(None), list.copy(value)
        )

    return Slot(held, name, copy(before), lambda: copy(list.copy(held)), write)


@dataclasses.dataclass(eq=False)
class _Earlier(Items):
    """Within a loop's body: the items that a list had before this step. Only what is asked of them is carried."""

    log: Log
    known_length: Length | None
    last: list[Tensor] | None

    @property
    def length(self) -> Length:
        if self.known_length is None:
            self.log.counts = True
            raise Retrace(self.log)
        return self.known_length

    def from_the_end(self, distance: int) -> Any:
        if distance != 1 or self.log.assigns:
            return self.prepared().from_the_end(distance)
        if self.last is None:
            self.log.keeps_last = True
            self.log.widen_the_last()
            raise Retrace(self.log)
        if self.log.last_form is None:
            raise IndexError("list index out of range")
        if self.log.may_start_empty:
            context.require_below(0, self.length, "list index out of range")
        return packing.unpacked(self.log.last_form, iter(self.last))

    def prepared(self) -> Items:
        self.log.is_read = True
        raise Retrace(self.log)


class Log(Port):
    """A list to which a body only appends, or in which it only assigns. That takes linear time."""

    def __init__(self, slot: Slot, outside: Outside, is_in_a_loop: bool, form: Form | None = None) -> None:
        self.slot, self._outside, self._is_in_a_loop = slot, outside, is_in_a_loop
        self._list, self._before = lists.make_dynamic(slot.holder), lists.items_in(slot.before)
        self._start = list.copy(slot.before)
        self._form = form
        self._counts_seen: set[int | None] = set()  # of the items that a path adds
        self.last_form: Form | None = None
        self.assigns = self.counts = self.keeps_last = self.is_read = False

    @property
    def may_start_empty(self) -> bool:
        return all(type(x) is Segment for x in list.copy(self.slot.before))

    @property
    def _per_step(self) -> int | None:
        return 0 if self.assigns else next(iter(self._counts_seen)) if len(self._counts_seen) == 1 else None

    @property
    def _state(self) -> list[Form]:
        count = [Number(int)] * (self.counts and self._per_step is None)
        return [*count, *([self.last_form] if self.last_form else [])]

    def carried(self) -> list[Array]:
        return [array for form in self._state for array in packing.arrays_of(form)]

    def gathered(self) -> list[Growth]:
        return packing.layout_of(self._form) if self._form else []

    def initial(self) -> list[Tensor]:
        count = [packing.as_a_tensor(self._before.length, int)] if self.counts and self._per_step is None else []
        if self.last_form is None:
            return count
        is_empty = self.may_start_empty and context.is_empty(self._before.length)
        return count + (
            packing.blank(self.last_form) if is_empty else packing.packed(self.last_form, self.slot.before[-1])
        )

    def enter(self, carried: Iterator[Tensor], index: Length) -> None:
        length = None
        if self.counts:
            length = next(carried).item() if self._per_step is None else self._before.length + self._per_step * index
            context.current().answers.take_for_granted(length >= 0)
        last = [next(carried) for _ in packing.arrays_of(self.last_form)] if self.last_form else []
        self._earlier = _Earlier(self, length, last if self.keeps_last else None)
        self._list.assign(self._earlier)
        self._start = list.copy(self._list)

    def _added(self) -> Items | None:
        """None if the path did something else to the list."""
        now, start = list.copy(self._list), self._start
        items, first = self._list.items, lists.from_elements(start)
        if isinstance(items, Updated) and _are_alike(
            items.source, first.source if isinstance(first, Updated) else first
        ):
            is_first = not self.assigns and self._form is None and not isinstance(first, Updated)
            self.assigns |= is_first
            return items.writes if self.assigns else None
        if not lists.are_identical(now[: len(start)], start) or (self.assigns and len(now) > len(start)):
            return None
        return lists.from_elements(now[len(start) :])

    def widen(self) -> bool:
        before = self._form, self.last_form, self._per_step if self.counts else None
        if (added := self._added()) is None:
            self.is_read = True
            raise Retrace(self)
        self._counts_seen.add(int(added.length) if context.is_static(added.length) else None)
        try:
            if not isinstance(added, Known) or added.items:
                new = forms.as_seen_from(self._outside, packing.element_form(added))
                self._form = forms.common(self._form, new) if self._form else new
            if self.keeps_last:
                self.widen_the_last()
        except Unlike as error:
            raise Unconvertible(f"an item of `{self.slot.name}` {error}") from None
        return before != (self._form, self.last_form, self._per_step if self.counts else None)

    def widen_the_last(self) -> None:
        known = [form for form in (self.last_form, self._form) if form]
        if self.last_form is None and list.copy(self.slot.before):
            known.append(forms.as_seen_from(self._outside, Fixed(self.slot.before[-1])))
        self.last_form = forms.of_all(known) if known else None

    def results(self) -> tuple[list[Tensor], list[Tensor]]:
        added = self._added()
        assert added is not None
        carried = [packing.as_a_tensor(self._list.items.length, int)] if self.counts and self._per_step is None else []
        if self.last_form:
            has_none = not DynamicList(lists.as_elements(added))
            carried += self._earlier.last or [] if has_none else packing.packed(self.last_form, self._list[-1])
        return carried, packing.stored(added, self._form).tensors if self._form else []

    def finish(self, carried: Iterator[Tensor], gathered: Iterator[Tensor]) -> None:
        for _ in self.carried():
            next(carried)
        added = Stored(self._form, gathered) if self._form else Known(())
        if self.assigns:
            earlier = self._before
            source, writes = (earlier.source, earlier.writes) if isinstance(earlier, Updated) else (earlier, Known(()))
            whole: Items = Updated(source, sequences.joined(writes, added))
        else:
            whole = sequences.joined(self._before, added)
        self._list.assign(whole)

    def as_a_variable(self) -> Variable:
        """For a body that reads the list. Each step then copies it."""
        variable = Variable(self.slot, self._outside, self._is_in_a_loop)
        variable.is_a_whole_list = True
        if self._form and self._is_in_a_loop:
            element = self._form.parts[1] if self.assigns and isinstance(self._form, Nest) else self._form
            variable.forms = [forms.common(Many(list, element), Fixed(self.slot.before))]
        return variable


def _are_alike(one: Items, other: Items) -> bool:
    return lists.are_identical(lists.as_elements(one), lists.as_elements(other))


def has_another_structure(slot: Slot) -> bool:
    """Of a list: whether its elements no longer pair up with those that it had."""
    before, now = list.copy(slot.before), list.copy(slot.holder)
    return len(before) != len(now) or lists.has_a_segment(before) or lists.has_a_segment(now)
