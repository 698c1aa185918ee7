"""A function's arguments: binding them, visiting them, and naming them in errors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from onnxscript import ir

from onnx_ops import targets
from onnx_ops.errors import TranslationError, require
from onnx_ops.graph import arguments as graph_values
from onnx_ops.graph.expression import Tensor, constant, exceeds

Arguments = Mapping[str, Any]

_T = ir.DataType
_UNSUPPORTED = frozenset({_T.COMPLEX64, _T.COMPLEX128, _T.STRING})


def bind(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    return inspect.signature(function).bind(*args, **kwargs).arguments


def leaves(arguments: Arguments) -> Iterator[Any]:
    for argument in arguments.values():
        yield from argument if isinstance(argument, list | tuple) else [argument]


def mapped(change: Callable[[str, Any], Any], arguments: Arguments) -> Arguments:
    """Apply `change(name, leaf)` to every argument. Those in lists are named `indices_0` and so on."""
    return {
        name: [change(f"{name}_{i}", x) for i, x in enumerate(argument)]
        if isinstance(argument, list | tuple)
        else change(name, argument)
        for name, argument in arguments.items()
    }


def lower(op: str, lowering: Callable[..., Tensor], arguments: Arguments, target: str | targets.Target) -> Tensor:
    """The expression for a call on graph values. Arrays among the arguments become constants."""
    with targets.selected(target):
        try:
            tensors = graph_values.tensors([x for x in leaves(arguments) if isinstance(x, ir.Value)])

            def converted(_: str, x: Any) -> Any:
                if isinstance(x, np.ndarray):
                    return constant(x, ir.DataType.from_numpy(x.dtype))
                return tensors[x] if isinstance(x, ir.Value) else x.item() if isinstance(x, np.generic) else x

            arguments = mapped(converted, arguments)
            _check_types(lowering, arguments)
            result = lowering(**arguments)
            _check_sizes(result)
            return result
        except TranslationError as error:
            call = ", ".join(f"{name}={argument!r}" for name, argument in arguments.items())
            raise TranslationError(f"{op}({call}): {error}") from None


def _check_types(lowering: Callable[..., Tensor], arguments: Arguments) -> None:
    for name, argument in arguments.items():
        if lowering.__annotations__[name] == "Tensor":
            require(isinstance(argument, Tensor), f"{name} must be a tensor")
        if lowering.__annotations__[name] == "Key":
            is_key = isinstance(argument, list) and all(x is None or isinstance(x, Tensor) for x in argument)
            require(is_key, f"{name} must be a list of tensors and None")
    target = targets.current()
    for tensor in leaves(arguments):
        if isinstance(tensor, Tensor):
            require(tensor.dtype not in _UNSUPPORTED, f"{tensor} is not a real number type")
            require(tensor.dtype not in target.missing_types, f"target {target.name!r} lacks the type of {tensor}")


def _check_sizes(result: Tensor) -> None:
    target = targets.current()
    if not target.size_limit:
        return
    axes, elements = target.size_limit
    pending, seen = [result], {result}
    while pending:
        tensor = pending.pop()
        fits = tensor.rank <= axes and not exceeds(tensor.numel, elements)
        require(fits, f"it needs a {tensor}, but target {target.name!r} allows {axes} axes and {elements} elements")
        inputs = set(filter(None, tensor.inputs)) - seen
        seen |= inputs
        pending += inputs
