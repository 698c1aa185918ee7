"""Running TorchScript in Python, as e3nn's modules need. Its own interpreter turns every size into a number."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch


def _item(x: Any) -> Any:
    return x.item() if isinstance(x, torch.Tensor) else x


def _raise(message: str, *_: Any) -> None:
    raise RuntimeError(message)


def _appended(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _code_of(dtype: torch.dtype) -> int:
    return torch.ops.prim.dtype(torch.empty((), dtype=dtype))


_ARITHMETIC = "add", "sub", "mul", "neg", "floordiv", "eq", "ne", "lt", "le", "gt", "ge", "__and__", "__or__"
# For operands that are no tensors.
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{f"aten::{name}": getattr(operator, name) for name in _ARITHMETIC},
    **{"aten::div": operator.truediv, "aten::remainder": operator.mod, "aten::add_": operator.iadd},
    **{"prim::max": torch.sym_max, "prim::min": torch.sym_min},
}
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    **dict.fromkeys(("prim::ListUnpack", "prim::TupleUnpack"), tuple),
    **dict.fromkeys(("prim::TupleIndex", "aten::__getitem__"), operator.getitem),
    **dict.fromkeys(("prim::unchecked_cast", "prim::data"), lambda x: x),
    **dict.fromkeys(("prim::Uninitialized", "aten::warn"), lambda *_: None),
    "prim::RaiseException": _raise,
    "prim::device": lambda x: x.device,
    "prim::dtype": lambda x: _code_of(x.dtype),
    "aten::size": lambda x, *axis: x.size(*axis) if axis else list(x.shape),
    "aten::dim": lambda x: x.ndim,
    "aten::numel": lambda x: x.numel(),
    "aten::len": lambda x: x.shape[0] if isinstance(x, torch.Tensor) else len(x),
    "aten::list": list,
    "aten::append": _appended,
    "aten::_set_item": operator.setitem,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__not__": operator.not_,
    "aten::__range_length": lambda start, stop, step: torch.sym_max(
        (stop - start + step - (1 if step > 0 else -1)) // step, 0
    ),
    "aten::__derive_index": lambda turn, start, step: start + turn * step,
    "aten::format": lambda text, *_: text,
    "aten::Bool": bool,
    "aten::Int": lambda x: torch.sym_int(_item(x)),
    "aten::Float": lambda x: torch.sym_float(_item(x)),
    **dict.fromkeys(("aten::item", "aten::ScalarImplicit", "aten::IntImplicit", "aten::FloatImplicit"), _item),
    "aten::broadcast_shapes": lambda *shapes: list(torch.broadcast_shapes(*shapes)),
}
_STRUCTURAL = "prim::Constant", "prim::GetAttr", "prim::If", "prim::Loop"


def _all_nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _all_nodes(inner)


def call(original: Callable[..., Any], script: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of the call of a scripted function or method. One with a node that we do not know is left to PyTorch."""
    graph = script.inlined_graph
    if not all(x.kind() in (*_STRUCTURAL, *_IN_PYTHON) or x.schema() != "(no schema)" for x in _all_nodes(graph)):
        return original(script, *args, **kwargs)
    given = [script.owner, *args] if isinstance(script, torch.ScriptMethod) else list(args)
    given += [kwargs.get(x.name, x.default_value) for x in script.schema.arguments[len(given) :]]
    return _Frame().run(graph, given)[0]


class _Frame:
    def __init__(self) -> None:
        self._values: dict[int, Any] = {}

    def run(self, block: Any, given: Sequence[Any]) -> list[Any]:
        self._bind(block.inputs(), given)
        for node in block.nodes():
            self._bind(node.outputs(), self._results(node, self._read(node.inputs())))
        return self._read(block.outputs())

    def _bind(self, names: Any, values: Sequence[Any]) -> None:
        self._values.update(zip((name.unique() for name in names), values, strict=False))

    def _read(self, names: Any) -> list[Any]:
        return [self._values[name.unique()] for name in names]

    def _results(self, node: Any, operands: list[Any]) -> Sequence[Any]:
        kind = node.kind()
        if kind == "prim::Constant":
            return [None if node.output().type().kind() == "FunctionType" else node.output().toIValue()]
        if kind == "prim::GetAttr":
            return [operands[0].getattr(node.s("name"))]
        if kind == "prim::If":
            return self.run(list(node.blocks())[0 if operands[0] else 1], [])
        if kind == "prim::Loop":
            return self._loop(next(node.blocks()), *operands)
        result = _function(node, operands)(*operands)
        return result if node.outputsSize() > 1 or kind.endswith("Unpack") else [result]

    def _loop(self, body: Any, most: int, goes_on: bool, *states: Any) -> Sequence[Any]:
        turn, carried = 0, list(states)
        while goes_on and turn < most:
            goes_on, *carried = self.run(body, [turn, *carried])
            turn += 1
        return carried


def _function(node: Any, operands: Sequence[Any]) -> Callable[..., Any]:
    kind = node.kind()
    if kind in _IN_PYTHON:
        return _IN_PYTHON[kind]
    if kind in _ON_NUMBERS and not any(isinstance(x, torch.Tensor) for x in operands) and node.schema().count(",") < 2:
        return (
            (lambda *items: functools.reduce(_ON_NUMBERS[kind], items[0] if len(items) == 1 else items))
            if kind.startswith("prim")
            else _ON_NUMBERS[kind]
        )
    if kind == "aten::slice" and isinstance(operands[0], list):
        return lambda items, *cut: items[slice(*cut)]
    return _operator(node.schema())


@functools.cache
def _operator(text: str) -> Callable[..., Any]:
    schema = torch._C.parse_schema(text)
    library, name = schema.name.split("::")
    overload = getattr(getattr(getattr(torch.ops, library), name), schema.overload_name or "default")

    def call_it(*operands: Any) -> Any:
        pairs = list(zip(schema.arguments, operands, strict=False))
        return overload(
            *(x for own, x in pairs if not own.kwarg_only), **{own.name: x for own, x in pairs if own.kwarg_only}
        )

    return call_it
