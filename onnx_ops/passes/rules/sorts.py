"""The rule for a TopK that is too long for the target."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.aten import checks
from onnx_ops.aten.ordering import top_by_sorting
from onnx_ops.graph.expression import Tensor
from onnx_ops.graph.nodes import attribute, inputs
from onnx_ops.passes.analysis import faults
from onnx_ops.passes.analysis.inference import Knowledge
from onnx_ops.passes.analysis.patterns import Tensors
from onnx_ops.passes.rules.rule import Lift, decline_unless


def sort_in_runs(node: ir.Node, knowledge: Knowledge) -> Lift:
    decline_unless(faults.is_too_long(node, targets.current(), knowledge), "the target can take it")
    data, known = inputs(node)[0], knowledge.integers(node.inputs[1])

    def lower(tensors: Tensors) -> tuple[Tensor, Tensor]:
        x = tensors[data]
        axis = checks.axis_of(attribute(node, "axis", -1), x)
        return top_by_sorting(x, known[0] if known else x.shape[axis], axis, bool(attribute(node, "largest", 1)))

    return Lift([data], lower)
