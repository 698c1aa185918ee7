"""The table of translations, and the wrapper that lets each be called in every way."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import onnxscript
from onnxscript import evaluator, ir

from onnx_ops import calls, runtime, standalone, targets
from onnx_ops.errors import TranslationError
from onnx_ops.graph import record
from onnx_ops.graph.expression import Tensor

Function = Callable[..., Any]

FUNCTIONS: dict[str, Function] = {}
"""By overload, such as "index.Tensor"."""

_OPSET = onnxscript.values.Opset(standalone.DOMAIN, 1)


class _Traced(onnxscript.TracedOnnxFunction):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:  # aten has a parameter named self too
        return self.func(*args, **kwargs)


def aten_op(*overloads: str) -> Callable[[Callable[..., Tensor]], Function]:
    """Register a lowering, whose signature must mirror aten's. The result also takes `target`."""

    def register(lowering: Callable[..., Tensor]) -> Function:
        @functools.wraps(lowering)
        def function(*args: Any, target: str | targets.Target = "portable", **kwargs: Any) -> Any:
            arguments = calls.bind(lowering, args, kwargs)
            values = [x for x in calls.leaves(arguments) if isinstance(x, ir.Value)]
            if not values:
                model, feed = standalone.model_and_feed(function, arguments, target)
                return runtime.run(runtime.session(model.SerializeToString()), feed)[0]
            result = calls.lower(f"aten::{overloads[0]}", lowering, arguments, target)
            return record.annotate(record.record(result, _sink(values)), result)

        traced = _Traced(_OPSET, function)
        FUNCTIONS.update(dict.fromkeys(overloads, traced))
        return traced

    return register


def _sink(values: list[ir.Value]) -> record.Sink:
    # onnxscript's own evaluators compute eagerly. Any other is a tracer, such as the exporter's.
    if not type(evaluator.default()).__module__.startswith("onnxscript."):
        return record.through_evaluator
    graph, *others = {value.graph for value in values}
    if graph is None or others:
        raise TranslationError("the arguments must belong to one graph: pass those of an outer graph through Identity")
    return record.into_graph(graph, f"{graph.name}_")
