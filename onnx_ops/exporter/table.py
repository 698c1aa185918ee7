"""The plugin for `torch.onnx.export`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from onnx_ops import targets
from onnx_ops.errors import TranslationError
from onnx_ops.exporter import strided
from onnx_ops.registry import FUNCTIONS


def translation_table(target: str | targets.Target = "portable") -> dict[Any, Callable[..., Any]]:
    """A new dict for the `custom_translation_table` argument of `torch.onnx.export`.

    `target` is "portable", "cpu", "cuda" or "tensorrt". It changes the speed, never the answer.
    """
    resolved = targets.resolve(target)
    table = {}
    for name, function in FUNCTIONS.items():
        packet, _, overload_name = name.partition(".")
        overload = getattr(getattr(torch.ops.aten, packet), overload_name)
        table[overload] = _entry(overload, function, resolved)
    return table


def _entry(overload: Any, function: Callable[..., Any], target: targets.Target) -> Callable[..., Any]:
    def translate(*args: Any, **kwargs: Any) -> Any:
        try:
            if overload in strided.OPS:
                strided.require_plain_layout(_node_in_translation(overload))
            return function(*args, **kwargs, target=target)
        except TranslationError as error:
            call = re.sub(r"^aten::[\w.]+", overload.name(), str(error))
            raise TranslationError(call + source_line(_node_in_translation(overload))) from None

    translate.__name__ = function.__name__
    return translate


def _node_in_translation(overload: Any) -> torch.fx.Node | None:
    """The exporter does not pass the node along, but one of its frames holds it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        for local in frame.f_locals.values():
            if isinstance(local, torch.fx.Node) and local.target == overload:
                return local
    return None


def source_line(node: torch.fx.Node | None) -> str:
    """Where the user's code made this node, as a suffix for a message."""
    libraries = (str(Path(torch.__file__).parent), str(Path(__file__).parent))
    frames = re.findall(r'File "(.*)", line (\d+), in .*(?:\n +(?!File ")(.*))?', (node and node.stack_trace) or "")
    own = [frame for frame in frames if not frame[0].startswith(libraries)]
    return "\n  at {}:{}: {}".format(*own[-1]) if own else ""
