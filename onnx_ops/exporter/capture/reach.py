"""Finding the functions that a model may run, and the objects that those may read or change.

The search starts at the model. It follows all that an object holds, but of classes and modules only the names that
some function found so far uses.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import dataclasses
import functools
import queue
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from onnx_ops.exporter import bytecode
from onnx_ops.exporter.torch_private import frames, is_fake


class Holder:
    """An object of ours that the model's code holds in place of one of Python's."""

    __slots__ = ()


_PLAIN = str, bytes, int, float, complex, bool, type(None), torch.dtype, torch.device
_NOT_THE_MODELS = {*sys.stdlib_module_names, "torch", "numpy", "sympy", "onnx_ops"}
# Objects of those packages that do hold a model's state.
_HOLDERS = torch.nn.Module, torch.Tensor, types.SimpleNamespace, argparse.Namespace, threading.local, Holder
_HOLDERS += collections.UserDict, collections.UserList, collections.ChainMap, queue.Queue  # type: ignore[assignment]
_MAKING = {"__init__", "__new__", "__post_init__"}
_NEVER_RUN = {"__init_subclass__", "__repr__", "__getstate__", "__setstate__", "__deepcopy__", "__reduce__"}


@dataclasses.dataclass
class Reachable:
    thing: Any
    labels: set[str]  # the names under which it is held, or the container that holds it
    is_an_element: bool = False


def is_the_models(scope: Any) -> bool:
    """Of a class or a module."""
    return _is_the_models_module(
        str(vars(scope).get("__module__" if isinstance(scope, type) else "__name__", "builtins"))
    )


@functools.cache
def _is_the_models_module(name: str) -> bool:
    if name.partition(".")[0] not in _NOT_THE_MODELS:
        return True
    file = getattr(sys.modules.get(name), "__file__", None)  # a user's module may bear the name of one of Python's
    return bool(file) and name.partition(".")[0] != "numpy" and not frames.is_machinery(str(file))


def attributes_of(thing: Any) -> dict[str, Any] | None:
    """Read past any `__getattribute__`, which might change something."""
    if not is_fake(thing) and (is_the_models(type(thing)) or isinstance(thing, _HOLDERS) or callable(thing)):
        with contextlib.suppress(AttributeError, TypeError):
            attributes = object.__getattribute__(thing, "__dict__")
            return attributes if isinstance(attributes, dict) else None
    return None


def slots_of(thing: Any) -> list[types.MemberDescriptorType]:
    classes = (cls for cls in type(thing).__mro__ if "__slots__" in vars(cls) and is_the_models(cls))
    return [x for cls in classes for x in vars(cls).values() if isinstance(x, types.MemberDescriptorType)]


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    """Of globals, attributes and closures. A string may be one too, as for `getattr`.

    The names that pytest adds to an `assert` are no identifiers, and would lead to all of pytest.
    """
    parts = [(*x.co_names, *x.co_freevars, *x.co_consts) for x in bytecode.with_inner(code)]
    return frozenset(name for part in parts for name in part if isinstance(name, str) and name.isidentifier())


class Reach:
    def __init__(self, *roots: Any) -> None:
        self.found: dict[int, Reachable] = {}
        self.functions: list[types.FunctionType] = []  # the model's own, and those of its libraries
        self.scopes: dict[int, Any] = {}  # likewise, classes and modules
        self.names = {"forward"}
        self._pending = [Reachable(root, set()) for root in roots]
        followed: set[tuple[int, str]] = set()
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for scope in list(self.scopes.values()):
                wanted = [name for name in list(vars(scope)) if self._may_be_used(scope, name)]
                self._hold((name, vars(scope)[name]) for name in wanted if (id(scope), name) not in followed)
                followed.update((id(scope), name) for name in wanted)

    def _may_be_used(self, scope: Any, name: str) -> bool:
        if not (isinstance(scope, type) and name.startswith("__") and name.endswith("__")):
            return name in self.names and not name.endswith("__")
        is_named = id(scope) in self.found  # only then can the model make an instance
        return is_named if name in _MAKING else name not in _NEVER_RUN and callable(vars(scope)[name])

    def _hold(self, named: Iterable[tuple[Any, Any]]) -> None:
        self._pending += [Reachable(thing, {str(name)}) for name, thing in named if type(thing) not in _PLAIN]

    def _visit(self, entry: Reachable) -> None:
        thing = entry.thing
        if known := self.found.get(id(thing)):
            known.labels |= entry.labels
            return
        self.found[id(thing)] = entry
        kind = type(thing)  # `isinstance` would ask a proxy for its `__class__`
        if issubclass(kind, type | types.ModuleType):
            self._enter(thing.__mro__ if issubclass(kind, type) else [thing])
            return
        if kind is types.FunctionType:
            self._visit_function(thing)
        self._enter(kind.__mro__)
        self._hold(list((attributes_of(thing) or {}).items()))
        for slot in slots_of(thing):
            with contextlib.suppress(AttributeError):  # it is empty
                self._hold([(slot.__name__, slot.__get__(thing))])
        parts = [part for part in _parts(thing) if type(part) not in _PLAIN]
        self._pending += [Reachable(part, set(entry.labels), is_an_element=True) for part in parts]

    def _enter(self, scopes: Iterable[Any]) -> None:
        self.scopes.update(
            {id(scope): scope for scope in scopes if id(scope) not in self.scopes and is_the_models(scope)}
        )

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is empty
                self._hold([(name, cell.cell_contents)])
        if frames.is_machinery(code.co_filename) or str(function.__module__).startswith("numpy"):
            return
        self.functions.append(function)
        names = names_in(code)
        self.names |= names
        defaults = zip(
            reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False
        )
        arguments = dict(defaults) | (function.__kwdefaults__ or {})
        self.names |= arguments.keys()
        self._hold(arguments.items())
        used = [(name, function.__globals__[name]) for name in names & function.__globals__.keys() if name[-2:] != "__"]
        self._hold((name, x) for name, x in used if _is_near(x, function))
        self._enter(module for module in _imported_by(function) if _is_near(module, function))


def _is_near(thing: Any, function: types.FunctionType) -> bool:
    """The search ends at what a module without tensors takes from another library, such as a client for downloads."""
    if not issubclass(type(thing), type | types.FunctionType | types.ModuleType):
        return True
    home = thing.__name__ if issubclass(type(thing), types.ModuleType) else thing.__module__
    ours, theirs = (str(name).partition(".")[0] for name in (function.__module__, home))
    scopes = function.__globals__, getattr(sys.modules.get(str(home)), "__dict__", {})
    return (
        ours == theirs or not function.__globals__.get("__package__") or any("torch" in x or "nn" in x for x in scopes)
    )


def _parts(thing: Any) -> list[Any]:
    kind = type(thing)
    if issubclass(kind, dict):
        return list(dict.values(thing))
    for container in (list, tuple, set, frozenset, collections.deque):
        if issubclass(kind, container):
            return list(container.__iter__(thing))
    fields = next((names for wrapper, names in _WRAPPERS.items() if issubclass(kind, wrapper)), ())
    return [getattr(thing, name) for name in fields]


_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


def _imported_by(function: types.FunctionType) -> Iterator[types.ModuleType]:
    """Within its body, and already loaded. A relative import may start from any package above."""
    package = str(function.__globals__.get("__package__") or "").split(".")
    prefixes = [".".join([*package[:depth], ""]) for depth in range(len(package) + 1)]
    for name in (name for code in bytecode.with_inner(function.__code__) for name in code.co_names):
        if name not in function.__globals__:
            yield from (sys.modules[prefix + name] for prefix in prefixes if sys.modules.get(prefix + name))
