"""Saying where an export failed in the user's code, and what to change there."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from onnx_ops.exporter import internals

_MACHINERY = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent.parent}/", "<")

_BRANCH = """it branches on a value that is known only when the model runs.
Compute both sides and choose with torch.where, or use torch.cond. A test that only skips empty work, such as
`if mask.any():`, can simply go. If the answer is always the same, say so first with torch._check."""
_NUMBER = """it needs a Python number from a value that is known only when the model runs.
Keep the value as a tensor, or read it with .item(), which can be traced where int() and range() cannot.
Replace a loop over data by one operation on all of it, such as index_add, or by torch.while_loop."""


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, then what it was raised from."""
    yield error
    yield from causes(error.__cause__) if error.__cause__ else ()


def source_line(node: torch.fx.Node) -> str:
    """Where the user's code made this node, as a suffix for a message."""
    frames = re.findall(r'File "(.*)", line (\d+), in .*(?:\n +(?!File ")(.*))?', node.stack_trace or "")
    return _lines([frame for frame in frames if not frame[0].startswith(_MACHINERY)][-1:])


def _lines(frames: Sequence[tuple[str, object, object]]) -> str:
    return "".join("\n  at {}:{}: {}".format(*frame) for frame in frames)


def capture_failure(error: BaseException) -> Exception:
    """A few lines for a program that could not be captured. The full trace stays as the cause."""
    stack = [frame for cause in causes(error) for frame in traceback.extract_tb(cause.__traceback__)]
    frames = [(x.filename, x.lineno, x.line) for x in stack if not x.filename.startswith(_MACHINERY)]
    # The failing line may be a library's, so the last line of the user's own comes with it.
    own = [frame for frame in frames if not re.search(r"(site|dist)-packages|/lib/python\d", frame[0])]
    libraries = [frame for frame in frames if not frame[0].endswith("contextlib.py")]
    where = _lines(list(dict.fromkeys([*own[-1:], *libraries[-1:]])))
    *_, root = causes(error)
    if not isinstance(root, GuardOnDataDependentSymNode):
        return internals.CaptureError(f"cannot capture the model: {type(root).__name__}: {root}{where}")
    first, advice = (_BRANCH if root.cond.is_Boolean or root.cond.is_Relational else _NUMBER).split("\n", 1)
    return internals.CaptureError(f"cannot capture the model: {first}{where}\n{advice}")


def missing_translations(found: Sequence[tuple[torch.fx.Node, str]]) -> Exception:
    lines = dict.fromkeys(
        f"{node.target}{' of complex tensors' if 'complex' in reason else ''}{source_line(node)}"
        for node, reason in found
    )
    advice = "Spell them with other ops, or give each an entry in custom_translation_table."
    return internals.ConversionError("\n".join(["these ops have no ONNX translation:", *lines, advice]))
