"""Handing long joins to a kernel.

On CUDA, a Concat of unequal parts has the host build and send a table with an entry for each position along its axis.
For a graph's edges and self-loops, that takes longer than the rest of the network.
"""

from __future__ import annotations

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.formats.families import Join
from onnx_ops.graph.expression import at_most
from onnx_ops.graph.nodes import attribute, inputs, is_typed, stored
from onnx_ops.passes.analysis.inference import Knowledge, leaf
from onnx_ops.passes.rules.rule import Lift, decline_unless


def join_by_kernel(node: ir.Node, _: Knowledge) -> Lift:
    decline_unless(len(node.inputs) == 2 and is_typed(*node.inputs, *node.outputs), "it has no two typed parts")
    front, back, whole = map(leaf, (*inputs(node), node.outputs[0]))
    axis = attribute(node, "axis") % whole.rank
    decline_unless(whole.dtype in Join.types and axis in (0, whole.rank - 1), "no kernel has its type and axis")
    is_short = at_most(whole.shape[axis], targets.tuning().short_join)
    decline_unless(front.shape[axis] != back.shape[axis] and not is_short, "it is quick already")
    decline_unless(any(stored(x) is None for x in inputs(node)), "the runtime folds it")
    decline_unless(not node.outputs[0].is_graph_output(), "only a Concat is known to write an output safely in place")
    return Lift.to(Join(whole.dtype, along_last=axis > 0).node(front=front, back=back))
