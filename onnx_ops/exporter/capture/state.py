"""Putting back what a model's Python changed while it ran, so that no path sees another's changes."""

from __future__ import annotations

import array
import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import itertools
import operator
import random
import threading
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from onnx_ops.exporter import messages
from onnx_ops.exporter.capture import reach
from onnx_ops.exporter.capture.authors import Authors
from onnx_ops.exporter.capture.reach import Reach, Reachable
from onnx_ops.exporter.torch_private import added_attributes, is_fake, pytree
from onnx_ops.exporter.torch_private.symbols import Symbolic

ABSENT = object()
ITERATORS: tuple[type, ...] = types.GeneratorType, itertools.count, type(iter([])), type(iter(())), type(iter(range(0)))
_CACHE = type(functools.cache(abs))


@dataclasses.dataclass(frozen=True)
class Slot:
    """An attribute, a variable or an entry of a dict. It holds `ABSENT` while there is none."""

    holder: Any
    name: Any
    before: Any
    read: Callable[[], Any]
    write: Callable[[Any], object]

    @property
    def key(self) -> Hashable:
        return id(self.holder), self.name

    def undo(self) -> None:
        self.write(self.before)


@dataclasses.dataclass(frozen=True)
class Contents:
    """Those of a container, an array or a generator of random numbers."""

    thing: Any
    name: str
    before: Any
    write: Callable[[Any, Any], object]

    def undo(self) -> None:
        self.write(self.thing, self.before)


_Watch = Callable[[], Sequence[Slot | Contents]]  # it tells what has changed since it was made


class State:
    """That of a model: all that it can reach. See reach.py."""

    def __init__(self, model: Any, *others: Any, shared: Reach | None = None) -> None:
        """For a part of a running model, other threads can know only what is `shared` with the whole."""
        self.reach = Reach(model, *others)
        self.shared = shared or self.reach

    @functools.cached_property
    def authors(self) -> Authors:
        return Authors(self.reach.functions)

    def snapshot(self) -> Snapshot:
        return Snapshot(self)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """See eager.py for tensors' data."""
        snapshot = self.snapshot()
        try:
            yield
        finally:
            snapshot.restore()


class Snapshot:
    """What the model cannot have written is another thread's work, and does not count as a change."""

    def __init__(self, state: State) -> None:
        self._state, self._is_alone = state, threading.active_count() == 1
        self._watches = [(what, watch) for what, watches in self._all() for watch in watches]

    def _changes(self) -> list[tuple[str, Slot | Contents]]:
        self._is_alone &= threading.active_count() == 1
        return [(what, change) for what, watch in self._watches for change in watch()]

    def changes(self) -> Iterator[Slot | Contents]:
        """A dict's come entry by entry. A cache has none that matter."""
        for _, change in self._changes():
            if isinstance(change, Contents) and isinstance(held := change.thing, dict):
                before = dict(zip(change.before[::2], change.before[1::2], strict=True))
                yield from _slots(held, before, lambda held=held: held, functools.partial(_put, held))  # type: ignore[misc]
            elif not (isinstance(change, Contents) and isinstance(change.thing, _CACHE)):
                yield change

    def changed_dicts(self) -> Iterator[tuple[dict[Any, Any], str, list[Any]]]:
        """Each with its name, and the keys that it had."""
        for _, change in self._changes():
            if isinstance(change, Contents) and isinstance(change.thing, dict):
                yield change.thing, change.name, change.before[::2]

    def restore(self) -> None:
        failures = [(what, error) for what, change in self._changes() if (error := _failure_of(change.undo))]
        if failures:
            raise messages.lasting_change(*failures[0])

    def _all(self) -> Iterator[tuple[str, Iterable[_Watch]]]:
        found_by = self._state.reach
        for found in found_by.found.values():
            if not issubclass(type(found.thing), type | types.ModuleType):
                name = min(found.labels, default="it")
                yield name, [*self._of_attributes(found.thing), *self._of_contents(found, name)]
        for scope in found_by.scopes.values():
            is_a_class = isinstance(scope, type)
            yield scope.__name__, [self._of_a_class(scope) if is_a_class else self._of_globals(vars(scope))]
        for names in {id(x.__globals__): x.__globals__ for x in found_by.functions}.values():
            yield "a global", [self._of_globals(names)]

    def _is_private(self, thing: Any) -> bool:
        return self._is_alone or (thing is not None and id(thing) not in self._state.shared.found)

    def _of_names(
        self, owner: Any, holder: Any, read: Callable[[], Mapping[Any, Any]], write: Callable[[Any, Any], object]
    ) -> _Watch:
        before = dict(read())

        def watch() -> list[Slot]:
            changed = _slots(holder, before, read, write)
            return [x for x in changed if self._is_private(owner) or self._state.authors.may_assign(x.name)]

        return watch

    def _of_globals(self, names: dict[str, Any]) -> _Watch:
        """Only those that the model names, and no modules: an import adds one to its package."""

        def read() -> dict[str, Any]:
            used = {name: names[name] for name in names.keys() & self._state.reach.names}
            return {name: x for name, x in used.items() if not issubclass(type(x), types.ModuleType)}

        return self._of_names(None, names, read, functools.partial(_put, names))

    def _of_a_class(self, cls: type) -> _Watch:
        def write(name: str, value: Any) -> None:
            type.__delattr__(cls, name) if value is ABSENT else type.__setattr__(cls, name, value)

        return self._of_names(None, cls, lambda: vars(cls), write)

    def _of_attributes(self, thing: Any) -> Iterator[_Watch]:
        if (attributes := reach.attributes_of(thing)) is not None:
            yield self._of_names(thing, attributes, lambda: attributes, functools.partial(_put, attributes))
        if is_fake(thing):
            own = vars(thing)
            yield self._of_names(thing, own, lambda: added_attributes(thing), functools.partial(_put, own))
        if slots := {slot.__name__: slot for slot in reach.slots_of(thing)}:
            yield self._of_names(
                thing,
                thing,
                lambda: _filled({name: functools.partial(slot.__get__, thing) for name, slot in slots.items()}),
                lambda name, x: slots[name].__delete__(thing) if x is ABSENT else slots[name].__set__(thing, x),
            )
        if type(thing) is types.FunctionType and thing.__closure__:
            yield from map(functools.partial(self._of_a_cell, thing), thing.__code__.co_freevars, thing.__closure__)

    def _of_a_cell(self, function: Any, name: str, cell: types.CellType) -> _Watch:
        return self._of_names(function, cell, lambda: {name: contents(cell)}, lambda _, x: fill(cell, x))

    def _of_contents(self, found: Reachable, name: str) -> Iterator[_Watch]:
        kind = next((kind for kind in _KINDS if issubclass(type(found.thing), kind)), None)
        if kind is None:
            return
        read, are_same, write = _KINDS[kind]
        before = read(found.thing)

        def watch() -> list[Contents]:
            if are_same(before, read(found.thing)):
                return []
            is_ours = self._is_private(found.thing) or self._state.authors.may_change(found)
            return [Contents(found.thing, name, before, write)] * is_ours

        yield watch


def contents(cell: types.CellType) -> Any:
    return _filled({"": lambda: cell.cell_contents}).get("", ABSENT)


def fill(cell: types.CellType, value: Any) -> None:
    if value is ABSENT:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _slots(
    holder: Any, before: Mapping[Any, Any], read: Callable[[], Mapping[Any, Any]], write: Callable[[Any, Any], object]
) -> list[Slot]:
    """Those that have changed."""

    def slot(name: Any) -> Slot:
        return Slot(
            holder, name, before.get(name, ABSENT), lambda: read().get(name, ABSENT), functools.partial(write, name)
        )

    return list(map(slot, _changed(before, read())))


def _failure_of(undo: Callable[[], object]) -> Exception | None:
    try:
        undo()
    except Exception as error:  # a container of the model's may refuse in any way
        return error
    return None


def _changed(before: Mapping[Any, Any], after: Mapping[Any, Any]) -> list[Any]:
    if _are_identical([*before, *before.values()], [*after, *after.values()]):
        return []
    return [
        name for name in dict.fromkeys((*before, *after)) if before.get(name, ABSENT) is not after.get(name, ABSENT)
    ]


def _put(names: dict[Any, Any], name: Any, value: Any) -> None:
    names.pop(name, None) if value is ABSENT else names.update({name: value})


def _filled(readers: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
    """A slot or a closure's cell raises while it is empty."""
    values = {}
    for name, read in readers.items():
        with contextlib.suppress(AttributeError, ValueError):
            values[name] = read()
    return values


def _are_identical(before: list[Any], after: list[Any]) -> bool:
    return len(before) == len(after) and all(map(operator.is_, before, after))


def _items(mapping: dict[Any, Any]) -> list[Any]:
    base = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    return list(itertools.chain.from_iterable(list(base.items(mapping))))


def _refill_mapping(mapping: dict[Any, Any], items: list[Any]) -> None:
    """By the methods of the base class: a Counter's `update` would add, and another's may refuse."""
    base: Any = collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
    base.clear(mapping)
    for key, value in zip(items[::2], items[1::2], strict=True):
        base.__setitem__(mapping, key, value)


def _container(base: Any, fill: Any) -> tuple[Any, Any, Any]:
    def refill(container: Any, contents: list[Any]) -> None:
        base.clear(container)
        fill(container, contents)

    return lambda container: list(base.__iter__(container)), _are_identical, refill


def _assign_all(sequence: Any, contents: Any) -> None:
    sequence[... if isinstance(sequence, np.ndarray) else slice(None)] = contents


def _copy_if_writable(numbers: Any) -> Any:
    return numbers.copy() if numbers.flags.writeable and not isinstance(numbers, np.memmap) else None


def _have_equal_bytes(before: Any, after: Any) -> bool:
    return before is None or after is None or before.tobytes() == after.tobytes()


def _handles(tensor: torch.Tensor) -> list[Any]:
    """What can be assigned to a tensor, besides its attributes."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return [tensor.data, tensor.requires_grad, tensor.grad] if is_plain and tensor.is_leaf else []


def _have_same_handles(before: list[Any], after: list[Any]) -> bool:
    if not (before and after):
        return True
    layouts = [(x.data_ptr(), x.shape, x.dtype) for x in (before[0], after[0])]
    return layouts[0] == layouts[1] and _are_identical(before[1:], after[1:])


def _set_handles(tensor: torch.Tensor, handles: list[Any]) -> None:
    tensor.data, tensor.requires_grad, tensor.grad = handles


def _empty_if_faked(cache: Any, _: Any) -> None:
    """Any other entry stays, as its function may be meant to run only once."""
    held = pytree.tree_leaves([x for x in gc.get_referents(cache) if x is not vars(cache)])
    if any(is_fake(x) or isinstance(x, Symbolic) for x in held):
        cache.cache_clear()


def _position(iterator: Any) -> Any:
    frame = getattr(iterator, "gi_frame", None)
    variables = frame and (frame.f_lasti, [id(x) for x in frame.f_locals.values()])
    return variables, repr(iterator), operator.length_hint(iterator)


def _cannot_rewind(*_: Any) -> None:
    raise TypeError("an iterator cannot be rewound")


# By class: how to read an object's contents, how to compare two readings, and how to put one back.
_KINDS: dict[Any, tuple[Callable[[Any], Any], Callable[[Any, Any], bool], Callable[[Any, Any], object]]] = {
    dict: (_items, _are_identical, _refill_mapping),
    list: _container(list, list.extend),
    set: _container(set, set.update),
    collections.deque: _container(collections.deque, collections.deque.extend),
    torch.Tensor: (_handles, _have_same_handles, _set_handles),
    np.ndarray: (_copy_if_writable, _have_equal_bytes, _assign_all),
    (bytearray, array.array): (copy.copy, operator.eq, _assign_all),
    random.Random: (random.Random.getstate, operator.eq, random.Random.setstate),
    torch.Generator: (torch.Generator.get_state, torch.equal, torch.Generator.set_state),
    np.random.RandomState: (
        np.random.RandomState.get_state,
        lambda a, b: repr(a) == repr(b),
        np.random.RandomState.set_state,
    ),
    np.random.Generator: (
        lambda x: x.bit_generator.state,
        operator.eq,
        lambda x, state: setattr(x.bit_generator, "state", state),
    ),
    _CACHE: (lambda cache: cache.cache_info().misses, operator.eq, _empty_if_faked),
    ITERATORS: (_position, operator.eq, _cannot_rewind),
}
