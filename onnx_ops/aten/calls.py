"""One call of a lowering: binding its arguments, checking them, recording the result, and naming it in errors."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnxscript import ir

from onnx_ops import targets
from onnx_ops.errors import TranslationError, require, require_support
from onnx_ops.graph import arguments as graph_values
from onnx_ops.graph import guards, history, internals, ranges, record
from onnx_ops.graph.expression import Tensor, ancestors, constant, exceeds
from onnx_ops.lowering import webgpu

Arguments = Mapping[str, Any]
Lowering = Callable[..., Tensor | tuple[Tensor, ...]]

_T = ir.DataType
_UNSUPPORTED = frozenset({_T.COMPLEX64, _T.COMPLEX128, _T.STRING})
# By annotation: whether the parameter is a list, whether None may stand for a tensor, and how to say so.
_TENSOR_PARAMETERS: dict[Any, tuple[bool, bool, str]] = {
    Tensor: (False, False, "a tensor"),
    Tensor | None: (False, True, "a tensor or None"),
    Sequence[Tensor]: (True, False, "a list of tensors"),
    Sequence[Tensor | None]: (True, True, "a list of tensors and None"),
}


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


@functools.cache
def tensor_parameters(function: Callable[..., Any]) -> dict[str, tuple[bool, bool, str]]:
    """The parameters that take nothing but tensors. One with no annotation takes a tensor."""
    function = inspect.unwrap(function)
    hints = dict.fromkeys(inspect.signature(function).parameters, Tensor) | typing.get_type_hints(function)
    return {name: _TENSOR_PARAMETERS[hint] for name, hint in hints.items() if hint in _TENSOR_PARAMETERS}


@dataclasses.dataclass(frozen=True)
class Op:
    name: str
    lowering: Lowering
    broadcasts: bool = False  # its tensors may differ in size where one has size 1

    def emit(
        self,
        arguments: Arguments,
        target: targets.Chosen,
        origin: graph_values.Origin | None = None,
        before: ir.Node | None = None,
    ) -> ir.Value | tuple[ir.Value, ...]:
        """Add the nodes for a call on graph values. Arrays among the arguments become constants."""
        values, traced = [x for x in leaves(arguments) if isinstance(x, ir.Value)], internals.is_tracing()
        origin = origin or (graph_values.Traced() if traced else graph_values.Origin())
        with (
            targets.selected(target),
            guards.collected() as zeros,
            ranges.collected(self.name, origin.range_policy) as markers,
        ):
            try:
                tensors = graph_values.tensors(values, origin, self.broadcasts)
                arguments = mapped(functools.partial(_converted, tensors), arguments)
                _check_types(self.lowering, arguments)
                result = self.lowering(**arguments)
                results = result if isinstance(result, tuple) else (result,)
                _check_sizes(results)
                sink = record.into_tracer() if traced and not before else record.into_host(values, before)
                checks = tuple(zeros.values())
                waiting = guards.threaded(results, checks, origin.recorded or ())
                rewrite = webgpu.rewriter([x.dtype for x in leaves(arguments) if isinstance(x, Tensor)])
                made = record.record(self.name, [*markers, *results], waiting, sink, origin.recorded, rewrite)
                outputs = made[len(markers) :]
            except TranslationError as error:
                call = ", ".join(f"{name}={argument!r}" for name, argument in arguments.items())
                raise type(error)(f"{self.name}({call}): {error}") from None
        if origin.recorded is not None:
            history.store(outputs[0], results[0], checks)
        return tuple(outputs) if isinstance(result, tuple) else outputs[0]


def _converted(tensors: Mapping[ir.Value, Tensor], _: str, x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return constant(x, ir.DataType.from_numpy(x.dtype))
    return tensors[x] if isinstance(x, ir.Value) else x.item() if isinstance(x, np.generic) else x


def _check_types(lowering: Lowering, arguments: Arguments) -> None:
    for name, (is_list, optional, description) in tensor_parameters(lowering).items():
        if name in arguments:
            given = arguments[name] if isinstance(arguments[name], list) else [arguments[name]]
            fits = all(isinstance(x, Tensor) or (optional and x is None) for x in given)
            require(fits and is_list == isinstance(arguments[name], list), f"{name} must be {description}")
    target = targets.current()
    for tensor in leaves(arguments):
        if isinstance(tensor, Tensor):
            require(tensor.dtype not in _UNSUPPORTED, f"{tensor} is not a real number type")
            require_support(
                tensor.dtype not in target.missing_types, f"target {target.name!r} lacks the type of {tensor}"
            )


def _check_sizes(results: Sequence[Tensor]) -> None:
    target = targets.current()
    if not target.size_limit:
        return
    axes, elements = target.size_limit
    for tensor in ancestors(results):
        fits = tensor.rank <= axes and not exceeds(tensor.numel, elements)
        require_support(
            fits, f"it needs a {tensor}, but target {target.name!r} allows {axes} axes and {elements} elements"
        )
