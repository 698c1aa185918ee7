"""Telling from a model's code whether a change can be its own. Any other change is that of another thread."""

from __future__ import annotations

import collections
import dis
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

from onnx_ops.exporter import bytecode
from onnx_ops.exporter.capture.reach import Reachable

_ASSIGNING = {f"{verb}_{place}" for verb in ("STORE", "DELETE") for place in ("ATTR", "GLOBAL", "DEREF")}
_ASSIGNING_ANY_NAME = {"setattr", "delattr", "__setattr__", "vars", "__dict__", "globals", "exec", "cached_property"}
_ASSIGNING_ANY_NAME |= {"train", "eval", "to", "cpu", "cuda", "float", "half", "double"}  # of a module
_LOADING = "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_FAST"
_READING_METHODS = {"get", "items", "keys", "values", "copy", "index", "count"}
_READING = {"GET_ITER", "CONTAINS_OP", "IS_OP", "POP_TOP", "TO_BOOL", "UNPACK_SEQUENCE", "FORMAT_VALUE"}
_READING_FUNCTIONS = {"len", "sum", "list", "tuple", "sorted", "bool", "min", "max", "isinstance"}
# torch.nn.Module writes to these on the model's behalf.
_OF_A_MODULE = "_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "_forward", "_backward"


class Authors:
    def __init__(self, functions: Iterable[FunctionType]) -> None:
        self._users: dict[Any, list[CodeType]] = collections.defaultdict(list)  # by name
        for code in (code for function in functions for code in bytecode.with_inner(function.__code__)):
            strings = [x for x in code.co_consts if isinstance(x, str)]
            for name in {*code.co_names, *code.co_freevars, *code.co_cellvars, *code.co_varnames, *strings}:
                self._users[name].append(code)

    def _uses(self, name: Any) -> Iterator[tuple[Sequence[dis.Instruction], int]]:
        for steps in map(bytecode.instructions, self._users.get(name, ())):
            yield from ((steps, place) for place, step in enumerate(steps) if step.argval == name)

    def may_assign(self, name: Any) -> bool:
        """Of an attribute, a global or a variable of a closure."""
        is_assigned = (steps[place].opname in _ASSIGNING for steps, place in self._uses(name))
        return not self._users.keys().isdisjoint(_ASSIGNING_ANY_NAME) or any(is_assigned)

    def may_change(self, found: Reachable) -> bool:
        """The contents of a container."""
        if not found.labels or any(label.startswith(_OF_A_MODULE) for label in found.labels):
            return True
        is_a_container = isinstance(found.thing, dict | list | set) and not hasattr(found.thing, "__missing__")
        reading_is_harmless = is_a_container and not found.is_an_element
        return any(
            not (reading_is_harmless and _is_only_read(*use)) for label in found.labels for use in self._uses(label)
        )


def _is_only_read(steps: Sequence[dis.Instruction], place: int) -> bool:
    """Whether what this instruction loads is at once tested, measured, iterated over or indexed."""
    if not steps[place].opname.startswith(_LOADING):
        return steps[place].opname != "LOAD_CONST"  # a string may name it for `getattr`
    following, *later = steps[place + 1 : place + 3]
    if following.opname in _READING or following.opname.startswith("POP_JUMP"):
        return True
    if following.opname in ("LOAD_METHOD", "LOAD_ATTR"):
        return following.argval in _READING_METHODS
    if "CALL" in following.opname:
        start = next(start for start in range(place, -1, -1) if steps[start].opname != "LOAD_ATTR")
        previous = steps[start - 1]
        return previous.opname == "LOAD_GLOBAL" and previous.argval in _READING_FUNCTIONS
    return following.opname.startswith("LOAD_") and any(x.opname == "BINARY_SUBSCR" or x.argrepr == "[]" for x in later)
