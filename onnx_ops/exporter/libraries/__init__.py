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

from onnx_ops.exporter.libraries import pyg_lib, torch_cluster, torch_scatter, torchvision
from onnx_ops.exporter.torch_private import patches

StandIn = Callable[..., Any]

_SEARCHES = torch_cluster.OPERATORS | pyg_lib.OPERATORS


@contextlib.contextmanager
def _standing_in(functions: Mapping[tuple[str, str], StandIn], operators: Mapping[str, StandIn]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for (module, name), stand_in in functions.items():
            if hasattr(sys.modules.get(module), name):
                stack.enter_context(patches.redirected(getattr(sys.modules[module], name), stand_in))
        for qualified_name, stand_in in operators.items():
            library, name = qualified_name.split("::")
            if operator := getattr(getattr(torch.ops, library), name, None):
                stack.enter_context(patches.in_place_of_an_operator(operator, stand_in))
        yield


def captured() -> patches.Patch:
    """Within, every stand-in takes the place of its original."""
    return _standing_in(torch_cluster.FUNCTIONS | torchvision.FUNCTIONS, _SEARCHES | torch_scatter.OPERATORS)


def choosing_as_the_file_does() -> patches.Patch:
    """For an eager run. The libraries leave open which neighbours and samples they give, and in which order."""
    return _standing_in(torch_cluster.FUNCTIONS, _SEARCHES)


def public_functions() -> list[Any]:
    """Models often pick one of torch_scatter's by a computed name, which the search of their code cannot follow."""
    return list(filter(inspect.isfunction, getattr(sys.modules.get("torch_scatter"), "__dict__", {}).values()))
