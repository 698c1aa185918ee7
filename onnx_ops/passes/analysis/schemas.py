"""What ONNX's own inference says of one standard node."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import onnx
from numpy.typing import NDArray
from onnxscript import ir

from onnx_ops.graph.nodes import inputs

_ERRORS = onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError


@dataclasses.dataclass(frozen=True)
class Found:
    """Of one output. Each size is a number, a name, or None."""

    type: ir.TypeProtocol | None = None
    dims: Sequence[int | str | None] | None = None


class Schemas:
    """A large model repeats itself, and asking ONNX takes longer than all the rest. So the answers are kept."""

    def __init__(self) -> None:
        self._answers: dict[str, list[Found]] = {}

    def outputs(self, node: ir.Node, opset: int, arrays: Sequence[NDArray[Any] | None]) -> list[Found]:
        """`arrays` holds the contents of each given input, where they are known. If ONNX cannot tell, it is empty."""
        operands = [x and (x.type, x.shape) for x in node.inputs]
        settings = [(name, repr(found.value)) for name, found in node.attributes.items()]
        data = [x if x is None else x.tobytes() for x in arrays]
        key = repr((node.op_type, opset, [bool(x.name) for x in node.outputs], operands, settings, data))
        if key not in self._answers:
            self._answers[key] = _ask(node, opset, arrays)
        return self._answers[key]


def _ask(node: ir.Node, opset: int, arrays: Sequence[NDArray[Any] | None]) -> list[Found]:
    names = [str(value.name) for value in inputs(node)]
    types = {name: ir.serde.serialize_value(value).type for name, value in zip(names, inputs(node), strict=True)}
    data = {name: onnx.numpy_helper.from_array(x) for name, x in zip(names, arrays, strict=True) if x is not None}
    try:
        schema = onnx.defs.get_schema(node.op_type, opset)
        found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
    except _ERRORS:
        return []
    return [_read(found.get(value.name or "", onnx.TypeProto())) for value in node.outputs]


def _read(proto: onnx.TypeProto) -> Found:
    if not proto.tensor_type.elem_type:  # only tensors are followed
        return Found()
    shape = ir.serde.deserialize_type_proto_for_shape(proto)
    dims = None if shape is None else [x if isinstance(x, int) else x.value for x in shape]
    return Found(ir.serde.deserialize_type_proto_for_type(proto), dims)
