"""Handing long joins to a kernel.

On CUDA, a Concat of unequal parts has the host build and send a table with an entry for each position along its axis.
For a graph's edges and self-loops, that takes longer than the rest of the network.
"""

from __future__ import annotations

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph.expression import at_most
from onnx_ops.kernels import families
from onnx_ops.passes import editing
from onnx_ops.passes.editing import attribute, inputs, is_op, is_typed, leaf, stored


def use_kernels(model: ir.Model) -> None:
    for node in editing.all_nodes(model):
        if not is_op(node, "Concat") or len(node.inputs) != 2 or not is_typed(*node.inputs, *node.outputs):
            continue
        front, back, whole = map(leaf, (*inputs(node), node.outputs[0]))
        axis = attribute(node, "axis") % whole.rank
        is_slow = front.shape[axis] != back.shape[axis] and not at_most(whole.shape[axis], targets.tuning().short_join)
        # The runtime folds a Concat of constants, and only a Concat is known to write an output safely in place.
        is_kept = all(stored(x) is not None for x in inputs(node)) or node.outputs[0].is_graph_output()
        if is_slow and not is_kept and axis in (0, whole.rank - 1) and whole.dtype in families.Join.types:
            editing.replace(
                node.outputs[0],
                editing.emitted(families.Join(whole.dtype, axis > 0).node(front=front, back=back), node),
            )
            editing.prune([node.outputs[0]])
