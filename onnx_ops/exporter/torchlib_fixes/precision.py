"""Keeping Python's numbers exact beside float64. torchlib makes each a float32 first, and then converts that."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from onnxscript import ir
from onnxscript.ir.passes.common import InlinePass
from torch.export import ExportedProgram

from onnx_ops.exporter.torch_private import graphs, patches, pytree
from onnx_ops.exporter.translate import arithmetic
from onnx_ops.graph import nodes
from onnx_ops.graph.nodes import attribute, is_op, made_by

DOUBLE = ir.DataType.DOUBLE
_NOT_IN_BFLOAT16 = {*nodes.ELEMENTWISE, "MatMul", "Gemm", "Conv", "Softmax", "ReduceSum", "ReduceMean", "Expand"}
_NOT_IN_BFLOAT16 -= {"Cast", "Identity", "Sign", "IsNaN", "IsInf"}


def has_float64(program: ExportedProgram) -> bool:
    values = pytree.tree_leaves([node.meta.get("val") for node in graphs.nodes(program)])
    return any(isinstance(x, torch.Tensor) and x.dtype in (torch.float64, torch.complex128) for x in values)


def computes_in_bfloat16(model: ir.Model) -> bool:
    """The CPU provider can move and convert such numbers, and little else."""
    found = (node for node in nodes.all_nodes(model.graph) if is_op(node, *_NOT_IN_BFLOAT16))
    return any(x.dtype == ir.DataType.BFLOAT16 for node in found for x in (*nodes.inputs(node), *node.outputs))


def restore_numbers(model: ir.Model) -> None:
    """It must see the model before the optimizer does, which would fold the conversions."""
    InlinePass()(model)
    for node in nodes.all_nodes(model.graph):
        position = 1 if is_op(node, "Pow") else 0
        if not _may_take_float64(node):
            continue
        if exact := arithmetic.in_float64(node.inputs[position]):
            node.replace_input_with(position, exact)
        if (number := _rounded_number(node.inputs[position])) is None:
            continue
        constant = ir.node("Constant", [], {"value": ir.tensor(np.array(number, np.float64))})
        constant.outputs[0].name = f"{node.outputs[0].name}_number"
        assert node.graph is not None
        node.graph.insert_before(node, constant)
        node.replace_input_with(position, constant.outputs[0])


def _may_take_float64(node: ir.Node) -> bool:
    """Whether its number may change its type, and nothing else with it."""
    if is_op(node, "Log"):  # as in `log2`
        return all(is_op(use.node, "CastLike") and use.idx == 0 for use in node.outputs[0].uses())
    if is_op(node, "Pow"):
        return (nodes.inputs(node)[0].dtype or node.outputs[0].dtype) in (DOUBLE, None)
    return is_op(node, "CastLike") or (is_op(node, "Cast") and attribute(node, "to") == DOUBLE)


def _rounded_number(value: ir.Value | None) -> Any:
    """The Python float or floats that a constant stands for. Until it is saved, an attribute holds them exactly."""
    node = made_by(value, "Constant")
    if value is None or node is None:
        return None
    if (number := patches.python_number(value)) is not None:
        return number
    return attribute(node, "value_float", attribute(node, "value_floats"))
