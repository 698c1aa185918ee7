"""What several Python values have in common. The rest must pass through the graph, as tensors."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import sympy
import torch

from onnx_ops.exporter.capture.control import context, lists
from onnx_ops.exporter.capture.control.context import Unlike
from onnx_ops.exporter.capture.state import ABSENT
from onnx_ops.exporter.torch_private import pytree, symbols, tracer

NUMBERS = {bool: bool, int: int, float: float, torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}
_COMPARED_BY_VALUE = bool, int, float, str, bytes, range, torch.dtype, torch.device
TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclasses.dataclass(frozen=True, eq=False)
class Fixed:
    """Always this very object."""

    value: Any
    is_pinned: bool = False  # others hold it and may change it, so no copy can stand for it


@dataclasses.dataclass(frozen=True, eq=False)
class Number:
    kind: type


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    dtype: torch.dtype
    device: torch.device
    sizes: tuple[Any, ...]  # each is a formula, or None if it varies

    def with_size(self, axis: int, size: Any) -> Array:
        return dataclasses.replace(self, sizes=(*self.sizes[:axis], size, *self.sizes[axis + 1 :]))


@dataclasses.dataclass(frozen=True, eq=False)
class Nest:
    """A container of a fixed structure."""

    kind: type
    structure: Any
    parts: tuple[Form, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Many:
    """A list or a tuple of any length."""

    kind: type
    element: Form


Form = Fixed | Number | Array | Nest | Many


class Outside(Protocol):
    """What was there before a body."""

    def has(self, thing: object) -> bool: ...

    def knows(self, term: Any) -> bool: ...


def array_of(x: torch.Tensor) -> Array:
    return Array(x.dtype, x.device, tuple(map(symbols.term_of, x.shape)))


def opened(container: Any) -> tuple[list[Any], Any]:
    """Its own elements, and its structure. That is a leaf's for anything but a container."""
    if isinstance(container, torch.Size | lists.DynamicList):
        container = tuple(container) if isinstance(container, tuple) else container.plain()
    return pytree.tree_flatten(container, is_leaf=lambda x: x is not container)


def loosened(form: Form) -> Form:
    """One level of a fixed value's structure, if it has any."""
    if not isinstance(form, Fixed) or form.is_pinned:
        return form
    value = form.value
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return array_of(value)
    if type(value) in NUMBERS:
        return Number(NUMBERS[type(value)])
    if isinstance(value, lists.DynamicList | lists.DynamicTuple) and lists.has_a_segment(value):
        return Many(value.plain_type, context.current().stored(value.items).form)
    parts, structure = opened(value)
    kind = list if isinstance(value, lists.DynamicList) else type(value)
    return form if structure.is_leaf() else Nest(kind, structure, tuple(map(Fixed, parts)))


def as_seen_from(outside: Outside, form: Form) -> Form:
    """Without the tensors and symbols that a body made."""
    if isinstance(form, Fixed):
        if outside.has(form.value):
            return Fixed(form.value, is_pinned=isinstance(form.value, list | dict))
        form = form if type(form.value) in _COMPARED_BY_VALUE else loosened(form)
    match form:
        case Array(sizes=sizes):
            return dataclasses.replace(
                form, sizes=tuple(x if x is not None and outside.knows(x) else None for x in sizes)
            )
        case Nest(parts=parts):
            return dataclasses.replace(form, parts=tuple(as_seen_from(outside, x) for x in parts))
        case Many(kind, element):
            return Many(kind, as_seen_from(outside, element))
    return form


def are_same(one: Any, other: Any) -> bool:
    """By their texts, as 0.0 == -0.0."""
    return one is other or (type(one) is type(other) in _COMPARED_BY_VALUE and repr(one) == repr(other))


def common(old: Form, new: Form) -> Form:
    """It is `old` itself, if that holds for the new values too."""
    if isinstance(old, Fixed) and isinstance(new, Fixed) and are_same(old.value, new.value):
        return old
    match loosened(old), loosened(new):
        case Number() as ours, Number() as theirs if ours.kind is theirs.kind:
            return ours
        case Array() as ours, Array() as theirs if described(ours) == described(theirs):
            sizes = tuple(a if _are_equal(a, b) else None for a, b in zip(ours.sizes, theirs.sizes, strict=True))
            return ours if sizes == ours.sizes else dataclasses.replace(ours, sizes=sizes)
        case Nest() as ours, Nest() as theirs if (ours.kind, ours.structure) == (theirs.kind, theirs.structure):
            parts = tuple(map(common, ours.parts, theirs.parts))
            return ours if parts == ours.parts else dataclasses.replace(ours, parts=parts)
        case (Nest() | Many() as ours, Nest() | Many() as theirs) if ours.kind is theirs.kind in (list, tuple):
            element = of_all([*_elements(ours), *_elements(theirs)])
            return ours if isinstance(ours, Many) and element is ours.element else Many(ours.kind, element)
    raise Unlike(unlike(old, new))


def unlike(one: Form, other: Form) -> str:
    return f"is {described(one)} at one time and {described(other)} at another"


def of_all(forms: Iterable[Form]) -> Form:
    return functools.reduce(common, forms)


def _elements(form: Nest | Many) -> Sequence[Form]:
    return form.parts if isinstance(form, Nest) else [form.element]


def _are_equal(one: Any, other: Any) -> bool:
    return (
        one is not None and other is not None and sympy.expand(tracer.simplified(one) - tracer.simplified(other)) == 0
    )


def described(form: Form) -> str:
    match form if isinstance(form, Fixed) and isinstance(form.value, lists.Lazy) else loosened(form):
        case Array(dtype, device, sizes):
            where = "" if device.type == "cpu" else f" on {device}"
            return f"a {len(sizes)}-d {str(dtype).removeprefix('torch.')} tensor{where}"
        case Number(kind) | Nest(kind) | Many(kind):
            return f"a Python {kind.__name__}"
        case Fixed(value) if value is ABSENT:
            return "unassigned"
        case Fixed(value):
            return repr(value) if value is None or isinstance(value, str) else f"some {type(value).__name__}"
    raise AssertionError(form)
