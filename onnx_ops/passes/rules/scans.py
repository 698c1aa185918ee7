"""Handing long cumulative sums to a kernel. On CUDA, each thread of a CumSum adds up all that comes before it."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.formats.families import Scan
from onnx_ops.graph import emit
from onnx_ops.graph.expression import at_most
from onnx_ops.graph.nodes import attribute, inputs, is_op, is_typed, stored
from onnx_ops.passes.analysis.inference import Knowledge, leaf
from onnx_ops.passes.rules.rule import Lift, decline, decline_unless


def may_gain(node: ir.Node) -> bool:
    return is_op(node, "CumSum") and targets.settings().has_kernels and targets.current().minds_gpu


def scan_by_kernel(node: ir.Node, knowledge: Knowledge) -> Lift:
    decline_unless(is_typed(*node.inputs, *node.outputs), "a type or a rank is unknown")
    x, axes = leaf(inputs(node)[0]), knowledge.integers(node.inputs[1])
    if not (axes and x.rank and x.dtype in Scan.types) or attribute(node, "exclusive") or attribute(node, "reverse"):
        decline("no kernel has its type and direction")
    axis = axes[0] % x.rank
    decline_unless(not at_most(x.shape[axis], targets.tuning().short_scan), "it is quick already")
    decline_unless(stored(node.inputs[0]) is None and not knowledge.is_on_host(node), "it does not run on a GPU")
    along_last = emit.moved(x, axis, x.rank - 1)
    totals = emit.reshape(Scan(x.dtype).node(terms=emit.lines(along_last)), along_last.shape)
    return Lift.to(emit.moved(totals, x.rank - 1, axis))
