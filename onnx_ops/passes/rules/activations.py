"""Rules for Softplus."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import emit
from onnx_ops.graph.expression import Tensor, at_most
from onnx_ops.graph.nodes import inputs, is_op, is_typed, made_by, stored
from onnx_ops.lowering.activations import softplus
from onnx_ops.passes.analysis.inference import leaf
from onnx_ops.passes.rules.rule import decline, decline_unless

# From these on, Softplus rounds to its own operand.
_THRESHOLDS = {ir.DataType.FLOAT16: 17, ir.DataType.FLOAT: 17, ir.DataType.DOUBLE: 37}


def may_be_a_threshold(node: ir.Node) -> bool:
    return is_op(node, "Where") and made_by(node.inputs[2], "Softplus") is not None


def drop_the_threshold(node: ir.Node) -> Tensor:
    """Exporters write `Where(x > 20, x, Softplus(x))`, and on a CPU that Where is slow."""
    condition, x, smooth = inputs(node)
    comparison, activation = made_by(condition, "Greater"), smooth.producer()
    if comparison is None or activation is None or not is_typed(x):
        decline("it is no threshold")
    decline_unless(comparison.inputs[0] is x and activation.inputs[0] is x, "it chooses between different operands")
    threshold, least = stored(comparison.inputs[1]), _THRESHOLDS.get(leaf(x).dtype)
    is_idle = threshold is not None and not threshold.ndim and least and threshold >= least
    decline_unless(is_idle, "its threshold may change the answer")
    return emit.unary("Softplus", leaf(x))


def spell_softplus(node: ir.Node) -> Tensor:
    decline_unless(is_typed(*node.inputs), "a type or a rank is unknown")
    x, target = leaf(inputs(node)[0]), targets.current()
    decline_unless(x.dtype in _THRESHOLDS, f"we translate no {x.dtype}")
    is_slow = target.minds_cpu and not at_most(x.numel, target.tuning.small)
    decline_unless(is_slow or x.dtype == ir.DataType.DOUBLE, "it is quick already")
    return softplus(x)
