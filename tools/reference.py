"""The API reference, as Markdown made from the docstrings."""

from __future__ import annotations

import inspect
import itertools
import re
import textwrap
from collections.abc import Callable
from typing import Any

import onnx_ops
from onnx_ops.targets import Target

_SECTION = re.compile(r"^(\w[\w ]*):\n((?:(?: {4}.*)?\n?)+)", re.MULTILINE)


def _call(name: str, function: Callable[..., Any]) -> str:
    """Without the annotations, which name types that are not public."""
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"


def _section(found: re.Match[str]) -> str:
    title, text = found[1], textwrap.dedent(found[2]).strip()
    if title == "Example":
        return f"```pycon\n{text}\n```\n\n"
    entries = (" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", text))
    items = (re.sub(r"^([\w*., ]+):", r"`\1`:", entry) for entry in entries)
    return f"{title}:\n\n" + "".join(f"- {item}\n" for item in items) + "\n"


def functions(*names: str) -> str:
    def entry(name: str) -> str:
        public = getattr(onnx_ops, name)
        heading = _class(public) if inspect.isclass(public) else _call(name, public)
        return f"### `{name}`\n\n`{heading}`\n\n{_described(public)}"

    return "\n\n".join(map(entry, names))


def fields() -> str:
    return f"### `Target`\n\n{_described(Target)}"


def _class(public: type) -> str:
    return f"class {public.__name__}" + ("" if public.__base__ is object else f"({public.__bases__[0].__name__})")


def _described(public: object) -> str:
    return _SECTION.sub(_section, inspect.getdoc(public) or "").strip()


def operators() -> str:
    """One line for each. The keywords that all of them take are left out."""

    def entry(name: str) -> str:
        function = getattr(onnx_ops, name)
        summary = " ".join(itertools.takewhile(bool, (inspect.getdoc(function) or "").splitlines()))
        call = re.sub(r"(, \*)?, target=None, before=None", "", _call(name, function))
        return f"- `{call}`: {summary}"

    return "\n".join(entry(name) for name in onnx_ops.__all__ if name.startswith("aten_"))
