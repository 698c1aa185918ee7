"""What `export` does about other libraries, in one module each. It never imports them.

A module may have `OPERATORS`, the stand-ins for compiled operators by their names, and `FUNCTIONS`, those for Python
functions by their modules and names. A stand-in is written in PyTorch.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from onnx_ops.exporter import torch_private
from onnx_ops.exporter.libraries import pyg_lib, torch_cluster, torch_scatter, torchvision
from onnx_ops.exporter.torch_private import patches

StandIn = Callable[..., Any]

_SEARCHES = torch_cluster.OPERATORS | pyg_lib.OPERATORS


class _StandingIn(TorchFunctionMode):
    def __init__(self, operators: Mapping[str, StandIn]) -> None:
        super().__init__()
        self._operators = operators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._operators.get(torch_private.operator_name(func), func)(*args, **(kwargs or {}))


@contextlib.contextmanager
def _with_operators(operators: Mapping[str, StandIn]) -> Iterator[None]:
    names = (name.split("::") for name in operators)
    is_needed = any(hasattr(getattr(torch.ops, library), name) for library, name in names)
    with _StandingIn(operators) if is_needed else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _with_functions(functions: Mapping[tuple[str, str], StandIn]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for (module, name), stand_in in functions.items():
            if hasattr(sys.modules.get(module), name):
                stack.enter_context(patches.redirected(getattr(sys.modules[module], name), stand_in))
        yield


def public_functions() -> list[Any]:
    """Models often pick one of torch_scatter's by a computed name, which the search of their code cannot follow."""
    return list(filter(inspect.isfunction, getattr(sys.modules.get("torch_scatter"), "__dict__", {}).values()))


def with_functions_captured() -> patches.Patch:
    return _with_functions(torch_cluster.FUNCTIONS | torchvision.FUNCTIONS)


def with_operators_captured() -> patches.Patch:
    return _with_operators(_SEARCHES | torch_scatter.OPERATORS)


@contextlib.contextmanager
def choosing_as_the_file_does() -> Iterator[None]:
    """For an eager run. The libraries leave open which neighbours and samples they give, and in which order."""
    with _with_functions(torch_cluster.FUNCTIONS), _with_operators(_SEARCHES):
        yield
