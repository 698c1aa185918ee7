"""Rules for Softplus and Sigmoid."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import emit
from onnx_ops.graph.expression import at_most
from onnx_ops.graph.nodes import RESHAPING, inputs, is_op, is_typed, made_by, stored
from onnx_ops.lowering.activations import sigmoid, softplus
from onnx_ops.passes.analysis.inference import Knowledge, leaf
from onnx_ops.passes.rules.rule import Lift, decline, decline_unless

# From these on, Softplus rounds to its own operand.
_THRESHOLDS = {ir.DataType.FLOAT16: 17, ir.DataType.FLOAT: 17, ir.DataType.DOUBLE: 37}
_KEEPING_SMALL = ("Add", "Mul", "Clip", "Max", "Cast", "Slice", "Gather", "Transpose", "ReduceSum", *RESHAPING)
_MOST_STEPS_BETWEEN = 4


def may_be_a_threshold(node: ir.Node) -> bool:
    return is_op(node, "Where") and made_by(node.inputs[2], "Softplus") is not None


def drop_the_threshold(node: ir.Node, _: Knowledge) -> Lift:
    """Exporters write `Where(x > 20, x, Softplus(x))`, and on a CPU that Where is slow."""
    condition, x, smooth = inputs(node)
    comparison, activation = made_by(condition, "Greater"), smooth.producer()
    if comparison is None or activation is None or not is_typed(x):
        decline("it is no threshold")
    decline_unless(comparison.inputs[0] is x and activation.inputs[0] is x, "it chooses between different operands")
    threshold, least = stored(comparison.inputs[1]), _THRESHOLDS.get(leaf(x).dtype)
    is_idle = threshold is not None and not threshold.ndim and least and threshold >= least
    decline_unless(is_idle, "its threshold may change the answer")
    return Lift.to(emit.unary("Softplus", leaf(x)))


def has_its_tail_magnified(node: ir.Node) -> bool:
    """Whether a Sigmoid goes into a logarithm, a root or a divisor, where an error of 1e-7 is no longer small."""
    if not is_op(node, "Sigmoid") or not is_typed(*node.inputs):
        return False
    uses = list(node.outputs[0].uses())
    for _ in range(_MOST_STEPS_BETWEEN):
        if any(
            is_op(reader, "Log", "Sqrt", "Reciprocal") or (is_op(reader, "Div") and place) for reader, place in uses
        ):
            return True
        uses = [use for reader, _ in uses if is_op(reader, *_KEEPING_SMALL) for use in reader.outputs[0].uses()]
    return False


def expand_sigmoid(node: ir.Node, _: Knowledge) -> Lift:
    return Lift.to(sigmoid(leaf(inputs(node)[0])))


def expand_softplus(node: ir.Node, _: Knowledge) -> Lift:
    decline_unless(is_typed(*node.inputs), "a type or a rank is unknown")
    x, target = leaf(inputs(node)[0]), targets.current()
    decline_unless(x.dtype in _THRESHOLDS, f"we translate no {x.dtype}")
    is_slow = target.minds_cpu and not at_most(x.numel, target.tuning.small)
    decline_unless(is_slow or x.dtype == ir.DataType.DOUBLE, "it is quick already")
    return Lift.to(softplus(x))
