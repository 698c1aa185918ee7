"""Measuring an int64 input on WebGPU, whose Shape would fetch the whole tensor to the host."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph.expression import INT64, Tensor
from onnx_ops.graph.nodes import inputs, is_op, is_typed, settings
from onnx_ops.passes.analysis.inference import Knowledge, leaf
from onnx_ops.passes.rules.rule import Lift


def measures_an_int64_input(node: ir.Node) -> bool:
    if not (is_op(node, "Shape") and targets.current().lacks_many_kernels and is_typed(*node.inputs, *node.outputs)):
        return False
    return inputs(node)[0].is_graph_input() and inputs(node)[0].dtype == INT64


def measure_on_the_device(node: ir.Node, _: Knowledge) -> Lift:
    """It is the same node. When that is emitted, lowering/webgpu.py gives it a substitute."""
    return Lift.to(Tensor(INT64, leaf(node.outputs[0]).shape, "Shape", (leaf(inputs(node)[0]),), settings(node)))
