"""A function as a model or as a reusable ONNX function, with no PyTorch involved."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnxscript import ir

from onnx_ops.aten import calls
from onnx_ops.graph import internals
from onnx_ops.graph.expression import DOMAIN
from onnx_ops.graph.record import OPSET
from onnx_ops.targets import Chosen

_IR_VERSION = 8  # the one that came with opset 18


def to_model(function: Callable[..., Any], *args: Any, target: Chosen = "portable", **kwargs: Any) -> onnx.ModelProto:
    """A model of one call of `function`. Its output is named `output`, or `output_0` and so on if it has several.

    Args:
        function: One of the `aten_` functions.
        *args, **kwargs: Its arguments. Give each tensor as an onnxscript type, such as `FLOAT["n", 4]`, or as an
            example array. It becomes an input named after its parameter: `indices_1` is the second of `indices`.
        target: "portable", "cpu", "cuda", "tensorrt" or "webgpu". It affects speed, and not results.

    Example:
        >>> from onnxscript import FLOAT, INT64
        >>> model = onnx_ops.to_model(onnx_ops.aten_index_select, FLOAT["n", 4], 0, INT64["k"])
        >>> [entry.name for entry in model.graph.input]
        ['self', 'index']
    """
    return model_and_feed(function, calls.bind(function, args, kwargs), target)[0]


def to_function(
    function: Callable[..., Any], *args: Any, name: str | None = None, target: Chosen = "portable", **kwargs: Any
) -> onnx.FunctionProto:
    """A function in the domain "onnx_ops" for arguments like these.

    Args:
        function, *args, target, **kwargs: As for `to_model`.
        name: That of the ONNX function. The default is that of `function`.

    Example:
        >>> from onnxscript import FLOAT, INT64
        >>> onnx_ops.to_function(onnx_ops.aten_take, FLOAT["n"], INT64["k"], name="Take").name
        'Take'
    """
    graph, _ = _trace(function, calls.bind(function, args, kwargs), target)
    return ir.serde.serialize_function(ir.Function(DOMAIN, name or function.__name__, graph=graph, attributes=[]))


def model_and_feed(
    function: Callable[..., Any], arguments: calls.Arguments, target: Chosen
) -> tuple[onnx.ModelProto, dict[str, NDArray[Any]]]:
    graph, feed = _trace(function, arguments, target)
    return ir.serde.serialize_model(ir.Model(graph, ir_version=_IR_VERSION, producer_name=DOMAIN)), feed


def _trace(
    function: Callable[..., Any], arguments: calls.Arguments, target: Chosen
) -> tuple[ir.Graph, dict[str, NDArray[Any]]]:
    graph = ir.Graph([], [], nodes=[], name=function.__name__, opset_imports={"": OPSET})
    feed = {}
    # A NumPy scalar is a 0-d tensor where the parameter is a tensor, and a plain number elsewhere.
    arguments = {
        name: calls.mapped(_as_array, {name: x})[name] if name in calls.tensor_parameters(function) else x
        for name, x in arguments.items()
    }

    def declared(name: str, x: Any) -> Any:
        if isinstance(x, np.ndarray):
            feed[name] = x
            dtype, shape = ir.DataType.from_numpy(x.dtype), x.shape
        elif annotated := internals.declared_type(x):
            dtype, shape = annotated
        else:
            return x
        graph.inputs.append(ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape)))
        return graph.inputs[-1]

    symbolic = calls.mapped(declared, arguments)
    if not graph.inputs:
        raise TypeError(f"{function.__name__} takes tensors as NumPy arrays, onnxscript types or graph values")
    result = function(**symbolic, target=target)
    graph.outputs.extend(result if isinstance(result, tuple) else [result])
    for position, output in enumerate(graph.outputs):
        output.name = f"output_{position}" if isinstance(result, tuple) else "output"
    return graph, feed


def _as_array(_: str, x: Any) -> Any:
    return np.asarray(x) if isinstance(x, np.generic) else x
