"""Rules for the nodes by which the old exporter allows for ranks and sizes, where the file implies those.

Such nodes copy their tensors, and hide from the other rules what those are.
"""

from __future__ import annotations

from onnxscript import ir

from onnx_ops.graph import nodes, record
from onnx_ops.graph.nodes import inputs
from onnx_ops.passes.analysis.inference import Knowledge
from onnx_ops.passes.rules.rule import Lift, decline, decline_unless


def take_the_certain_branch(node: ir.Node, knowledge: Knowledge) -> Lift:
    """An If on a rank or a size. The branch's nodes move out, before it."""
    if (branch := knowledge.certain_branch(node)) is None:
        decline("either branch may be taken")
    decline_unless(nodes.stored(node.inputs[0]) is None, "the runtime folds it")
    results = list(branch.outputs)
    is_plain = not branch.initializers and all(x.producer() for x in results)
    decline_unless(is_plain and len(set(results)) == len(node.outputs), "its branch has weights, or odd outputs")
    assert node.graph is not None
    moved, prefix = list(branch), record.into_host([], node).prefix
    branch.outputs.clear()
    branch.remove(moved)
    for inner in moved:  # a branch may use names that the graph uses later
        inner.name = inner.name and prefix + inner.name
        for value in inner.outputs:
            value.name = value.name and prefix + value.name
    node.graph.insert_before(node, moved)
    return Lift.bypassing(results)


def drop_a_slice_of_everything(node: ir.Node, knowledge: Knowledge) -> Lift:
    """As it cuts a scatter's updates to the shape of its index."""
    decline_unless(knowledge.takes_everything(node), "it may cut something off")
    decline_unless(not node.outputs[0].is_graph_output(), "it makes an output")
    return Lift.bypassing(inputs(node)[:1])
