"""Putting back what a model's Python changed while it was captured, so that no path sees another's changes."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onnx_ops.exporter import messages

_Undo = Callable[[], object]
_OPAQUE = (torch.Tensor, type, types.ModuleType, str, bytes, int, float)


@contextlib.contextmanager
def restored(model: torch.nn.Module) -> Iterator[None]:
    """It covers the containers and attributes that the model leads to, and its functions' closures and globals."""
    undoings = list(_undoings(model))
    try:
        yield
    finally:
        for undo in undoings:
            undo()


def _undoings(model: torch.nn.Module) -> Iterator[_Undo]:
    pending: list[Any] = [model]
    seen: dict[int, Any] = {}
    while pending:
        thing = pending.pop()
        if id(thing) in seen or isinstance(thing, _OPAQUE):
            continue
        seen[id(thing)] = thing
        if isinstance(thing, types.FunctionType):
            yield from _of_a_function(thing, pending)
        elif isinstance(thing, dict | list | set | collections.deque):
            yield functools.partial(_refill, thing, contents := _contents(thing))
            pending += contents
        else:
            pending += _parts(thing)


def _parts(thing: Any) -> list[Any]:
    if isinstance(thing, tuple):
        return list(thing)
    if isinstance(thing, types.MethodType):
        return [thing.__self__, thing.__func__]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, torch.nn.Module):
        return [vars(thing), type(thing).forward]
    # What belongs to Python or to torch, such as a logger or a graph, is not the model's state.
    is_own = type(thing).__module__.partition(".")[0] not in (*sys.stdlib_module_names, "torch")
    return [vars(thing)] if hasattr(thing, "__dict__") and (is_own or isinstance(thing, types.SimpleNamespace)) else []


def _of_a_function(function: types.FunctionType, pending: list[Any]) -> Iterator[_Undo]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            yield functools.partial(setattr, cell, "cell_contents", cell.cell_contents)
            pending.append(cell.cell_contents)
    if messages.is_users_own(function.__code__.co_filename):
        named = {
            name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__
        }
        yield functools.partial(function.__globals__.update, named)
        pending += named.values()


def _contents(container: Any) -> list[Any]:
    return [x for pair in container.items() for x in pair] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    now = _contents(container)
    if len(now) == len(contents) and all(a is b for a, b in zip(now, contents, strict=True)):
        return
    container.clear()
    if isinstance(container, dict):
        container.update(zip(contents[::2], contents[1::2], strict=True))
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
