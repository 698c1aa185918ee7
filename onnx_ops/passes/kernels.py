"""Completing a model that has kernel nodes: each gets a function, whose body is the standard lowering.

Older versions of ONNX Runtime tell functions apart by their names alone. So a name says all that its body depends on.
"""

from __future__ import annotations

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import record
from onnx_ops.graph.expression import DOMAIN
from onnx_ops.kernels import bodies
from onnx_ops.kernels.families import VERSION, kernel_of
from onnx_ops.passes import editing, fusion, joins
from onnx_ops.passes.inference import inferred

_FIRST_IR_WITH_FUNCTIONS = 8


def complete(model: ir.Model, target: targets.Target) -> None:
    if not any(map(kernel_of, editing.all_nodes(model))):
        return
    record.start_pass(model.graph)
    with targets.selected(target), inferred(model):
        fusion.fuse(model)
        if target.minds_gpu:
            joins.use_kernels(model)
    for node in editing.all_nodes(model):
        if (kernel := kernel_of(node)) and node.op_identifier() not in model.functions:
            model.functions[node.op_identifier()] = bodies.function(kernel, target, editing.opset(model))
            model.opset_imports[DOMAIN] = VERSION
            model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)
