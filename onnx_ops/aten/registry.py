"""The table of translations, and the wrapper that lets each be called in every way."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import onnxscript
from onnxscript import ir
from onnxscript.tensor import Tensor as EagerTensor

from onnx_ops import runtime, targets
from onnx_ops.aten import calls, standalone
from onnx_ops.graph import internals
from onnx_ops.graph.expression import DOMAIN

Function = Callable[..., Any]

OPS: dict[str, calls.Op] = {}
FUNCTIONS: dict[str, Function] = {}
"""Both go by overload, such as "index.Tensor"."""

_OPSET = onnxscript.values.Opset(DOMAIN, 1)
_SHARED_KEYWORDS = """
    Keywords of every function:
        target: "portable", "cpu", "cuda", "tensorrt" or "webgpu". The default is that of the `export` in
            progress, with its kernels, or else "portable".
        before: For graph values, the node before which the new ones go. The default is the graph's end.
"""


def aten_op(*overloads: str, broadcasts: bool = False) -> Callable[[calls.Lowering], Function]:
    """Register a lowering, whose signature must mirror aten's. The result also takes `target` and `before`."""

    def register(lowering: calls.Lowering) -> Function:
        op = calls.Op(f"aten::{overloads[0]}", lowering, broadcasts)

        @functools.wraps(lowering)
        def function(
            *args: Any, target: targets.Chosen | None = None, before: ir.Node | None = None, **kwargs: Any
        ) -> Any:
            arguments = calls.bind(lowering, args, kwargs)
            if any(isinstance(x, ir.Value) for x in calls.leaves(arguments)):
                return op.emit(arguments, target or targets.settings(), before=before)
            return _computed(function, arguments, target or "portable")

        function.__doc__ = f"{inspect.getdoc(lowering)}\n\n{inspect.cleandoc(_SHARED_KEYWORDS)}"
        traced = internals.TracedFunction(_OPSET, function)
        vars(traced)["__signature__"] = _with_shared_keywords(inspect.signature(lowering))
        OPS.update(dict.fromkeys(overloads, op))
        FUNCTIONS.update(dict.fromkeys(overloads, traced))
        return traced

    return register


def _computed(function: Function, arguments: calls.Arguments, target: targets.Chosen) -> Any:
    """At once, on arrays or on OnnxScript's eager tensors. The results are of the same kind."""
    is_eager = any(isinstance(x, EagerTensor) for x in calls.leaves(arguments))
    arrays = calls.mapped(lambda _, x: x.value if isinstance(x, EagerTensor) else x, arguments)
    model, feed = standalone.model_and_feed(function, arrays, target)
    results = [EagerTensor(x) if is_eager else x for x in runtime.run(runtime.session(model.SerializeToString()), feed)]
    return results[0] if len(results) == 1 else tuple(results)


def _with_shared_keywords(signature: inspect.Signature) -> inspect.Signature:
    keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)
    shared = (
        keyword("target", default=None, annotation="str | Target | None"),
        keyword("before", default=None, annotation="ir.Node | None"),
    )
    return signature.replace(parameters=[*signature.parameters.values(), *shared])
