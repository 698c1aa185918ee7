"""The parts of onnxscript that it does not promise to keep. tests/graph/test_internals.py pins each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnxscript
from onnxscript import evaluator, ir, onnx_types, opset18

from onnx_ops.graph.expression import OWN


class TracedFunction(onnxscript.TracedOnnxFunction):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:  # aten has a parameter named self too
        return self.func(*args, **kwargs)


def is_tracing() -> bool:
    """Whether a tracer, such as the exporter's, collects the nodes. onnxscript's own evaluators compute eagerly."""
    return not isinstance(evaluator.default(), evaluator.ORTEvaluator | evaluator.OnnxReferenceRuntimeEvaluator)


def trace(op: str, inputs: Sequence[ir.Value | None], attributes: dict[str, Any], output_count: int) -> ir.Node:
    """Hand a node to the current tracer."""
    if op.startswith(OWN) or op == "TensorScatter":  # opset 18 has no schema for these, so a stand-in is altered
        altered = trace("Concat", inputs, {"axis": 0}, output_count)
        altered.domain, _, altered.op_type = op.rpartition("::")
        altered.version = None
        altered.attributes.clear()
        altered.attributes.update({found.name: found for found in ir.convenience.convert_attributes(attributes)})
        return altered
    operator = opset18[op]
    if op == "Loop":  # by name, as the exporter misreads a variadic input that follows other inputs
        outputs = operator(M=inputs[0], cond=inputs[1], v_initial=inputs[2:], **attributes)
    elif op == "Split":  # the exporter counts its outputs by an attribute, which is removed below
        outputs = operator(*inputs, **attributes, num_outputs=output_count)
    else:
        outputs = operator(*inputs, **attributes)
    node = (outputs if isinstance(outputs, ir.Value) else outputs[0]).producer()
    assert node is not None
    node.resize_outputs(output_count)  # the exporter gives a variadic output one value
    # The exporter writes out defaults, and TensorRT refuses even reduction="none".
    for name in set(node.attributes) - set(attributes):
        del node.attributes[name]
    return node


def declared_type(x: Any) -> tuple[ir.DataType, tuple[Any, ...]] | None:
    """The element type and shape of an annotation such as `FLOAT["n", 4]`, or None for anything else."""
    if not (isinstance(x, type) and issubclass(x, onnx_types.TensorType)):
        return None
    return x.dtype, () if x.shape is None else x.shape if isinstance(x.shape, tuple) else (x.shape,)


def annotation(dtype: ir.DataType, shape: tuple[Any, ...]) -> Any:
    """The reverse of `declared_type`."""
    scalar_type: Any = onnx_types.tensor_type_registry[dtype]
    return scalar_type[shape] if shape else scalar_type
