"""From Python's values to tensors and back, by their forms. A list has a column for each tensor of its elements."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_ops.exporter import torch_private
from onnx_ops.exporter.capture.control import columns, context, forms, lists, sequences
from onnx_ops.exporter.capture.control.columns import Column, Growth
from onnx_ops.exporter.capture.control.context import Length
from onnx_ops.exporter.capture.control.forms import Array, Fixed, Form, Many, Nest, Number
from onnx_ops.exporter.capture.control.sequences import (
    Chain,
    Items,
    Known,
    Picked,
    Progression,
    Repeated,
    Slices,
    Updated,
)
from onnx_ops.exporter.torch_private import pytree

_CPU = torch.device("cpu")
_COUNTER = Array(torch.int64, _CPU, ())  # the column of elements that have no tensor


def arrays_of(form: Form) -> list[Array]:
    """The forms of the tensors that a value is packed into."""
    match form:
        case Number(kind):
            return [Array(forms.TYPES[kind], _CPU, ())]
        case Array():
            return [form]
        case Nest(parts=parts):
            return [array for part in parts for array in arrays_of(part)]
        case Many(element=element):
            return [growth.form for growth in layout_of(element)]
    return []


def has_a_flag(form: Form) -> bool:
    return (
        form.kind is bool if isinstance(form, Number) else isinstance(form, Nest) and any(map(has_a_flag, form.parts))
    )


def layout_of(element: Form) -> list[Growth]:
    """That of a list."""
    return [growth for array in arrays_of(element) or [_COUNTER] for growth in columns.layout(array)]


def as_a_tensor(number: Any, kind: type) -> Tensor:
    if isinstance(number, float):  # the translation of `full` would round it to float32
        return torch.tensor(number, dtype=torch.float64)
    return torch.full((), number, dtype=forms.TYPES[kind], device=_CPU)


def packed(form: Form, value: Any) -> list[Tensor]:
    match form:
        case Number(kind):
            return [as_a_tensor(value, kind)]
        case Array():
            return [value]
        case Nest(parts=parts):
            return [x for part, held in zip(parts, forms.opened(value)[0], strict=True) for x in packed(part, held)]
        case Many(element=element):
            return stored(lists.items_in(value), element).tensors
    return []


def unpacked(form: Form, tensors: Iterator[Tensor]) -> Any:
    match form:
        case Number(kind):  # `flag is True` would not hold of a symbol
            return bool(next(tensors).item()) if kind is bool else next(tensors).item()
        case Array():
            return context.as_rebuilt(next(tensors))
        case Nest(kind, structure, parts):
            container = pytree.tree_unflatten([unpacked(part, tensors) for part in parts], structure)
            return context.as_rebuilt(torch.Size(container) if kind is torch.Size else container)
        case Many(kind, element):
            dynamic = lists.DynamicList if kind is list else lists.DynamicTuple
            return context.as_rebuilt(dynamic([lists.Segment(Stored(element, tensors))]))
    return form.value


def blank(form: Form) -> list[Tensor]:
    """In place of a value that is never read."""
    templates = [Growth(dataclasses.replace(x, sizes=(0, *(size or 0 for size in x.sizes)))) for x in arrays_of(form)]
    return [empty.new_zeros(empty.shape[1:]) for empty in (template.empty() for template in templates)]


class Stored(Items):
    def __init__(self, form: Form, tensors: Iterable[Tensor]) -> None:
        coming = iter(tensors)
        self.form, self.columns = form, [Column(array, coming) for array in arrays_of(form) or [_COUNTER]]
        self.tensors = [x for column in self.columns for x in column.tensors]
        self.length = self.columns[0].length

    def at(self, position: Length) -> Any:
        return context.as_a_copy(unpacked(self.form, (column.at(position) for column in self.columns)))


def stored(items: Items, form: Form | None = None) -> Stored:
    """In this form, which must hold for all the items. What has no quicker way is collected by a loop."""
    found = _stored_at_once(items, form)
    if found is not None and (form is None or forms.common(found.form, form) is found.form):
        return found
    return context.current().collected((found or items).prepared(), form)


def _stored_at_once(items: Items, form: Form | None) -> Stored | None:
    found = None
    match items:
        case Stored():
            found = items
        case Known(elements):
            found = _of_elements(elements, form or forms.of_all(map(Fixed, elements or [None])))
        case Progression(length, start, step):
            found = Stored(Number(int), [torch.arange(length) * step + start])
        case Slices():
            found = _of_rows(items)
        case Repeated(length, item):
            found = _picked(_of_elements([item], form or Fixed(item)), torch.zeros(length, dtype=torch.int64))
        case Chain(parts):
            found = _of_parts(parts, form)
        case Picked(source, positions):
            found = _picked(stored(source), stored(positions).tensors[0])
        case Updated(source, writes):
            found = _updated(source, stored(writes))
    return found


def _of_rows(rows: Slices) -> Stored:
    x = rows.tensor.movedim(rows.axis, 0) if rows.axis else rows.tensor
    if not rows.as_numbers:
        return Stored(dataclasses.replace(array := forms.array_of(x), sizes=array.sizes[1:]), [x])
    kind = float if x.is_floating_point() else bool if x.dtype == torch.bool else int
    return Stored(Number(kind), [x.to(_CPU, forms.TYPES[kind])])


def _of_elements(elements: Sequence[Any], form: Form) -> Stored:
    if not (arrays := arrays_of(form)):
        return Stored(form, [torch.zeros(len(elements), dtype=torch.int64)])
    rows = [packed(form, element) for element in elements]
    by_column = (columns.of_tensors(array, [row[place] for row in rows]) for place, array in enumerate(arrays))
    return Stored(form, [x for tensors in by_column for x in tensors])


def _of_parts(parts: Sequence[Items], form: Form | None) -> Stored:
    if form is None:
        parts = [part if isinstance(part, Known | Repeated) else stored(part) for part in parts]
        form = forms.of_all(map(element_form, parts))
    by_tensor = zip(*(stored(part, form).tensors for part in parts), strict=True)
    return Stored(form, list(map(columns.concatenated, layout_of(form), by_tensor)))


def element_form(items: Items) -> Form:
    match items:
        case Known(elements):
            return forms.of_all(map(Fixed, elements))
        case Repeated(item=item):
            return Fixed(item)
        case Chain(parts):
            return forms.of_all(map(element_form, parts))
    return stored(items).form


def _picked(source: Stored, positions: Tensor) -> Stored:
    return Stored(source.form, [x for column in source.columns for x in column.picked(positions)])


def _updated(source: Items, writes: Stored) -> Stored:
    """The values follow the old items, and each position then picks one or the other."""
    if isinstance(writes.form, Fixed):  # there is only one
        writes = stored(writes, forms.loosened(writes.form))
    assert isinstance(writes.form, Nest)
    where, what = writes.form.parts
    if not isinstance(where, Number):
        return _updated(source, stored(writes, dataclasses.replace(writes.form, parts=(Number(int), what))))
    values = Stored(what, writes.tensors[1:] or writes.tensors)
    old, new = torch.arange(source.length), torch.arange(writes.length)
    if _holds_only_none(source):
        choices = torch.full_like(old, -1).index_put((writes.tensors[0],), new)
        torch_private.require((choices >= 0).all(), "a list must not keep any None")
        return _picked(values, choices)
    return _picked(stored(sequences.joined(source, values)), old.index_put((writes.tensors[0],), new + source.length))


def _holds_only_none(items: Items) -> bool:
    elements = items.items if isinstance(items, Known) else [items.item] if isinstance(items, Repeated) else [...]
    return all(x is None for x in elements)
