"""Rules for the nodes by which the old exporter allows for ranks and sizes, where the file implies those."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops.graph import nodes, record
from onnx_ops.graph.nodes import inputs, is_op, made_by
from onnx_ops.passes import editing
from onnx_ops.passes.analysis.inference import Knowledge
from onnx_ops.passes.rules import rule
from onnx_ops.passes.rules.rule import decline, decline_unless


def remove_all(graph: ir.Graph, knowledge: Knowledge) -> None:
    """They copy their tensors, and hide from the other rules what those are."""
    unused: list[ir.Value] = []
    for node in nodes.all_nodes(graph):
        if is_op(node, *_RULES):
            shortcut = _RULES[node.op_type]
            with rule.attempt(node, shortcut.__name__), rule.replacing(node, shortcut.__name__):
                for old, new in zip(node.outputs, shortcut(node, knowledge), strict=True):
                    _bypass(old, new)
                unused += node.outputs
    editing.prune(unused)


def take_the_certain_branch(node: ir.Node, knowledge: Knowledge) -> list[ir.Value]:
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
    return results


def drop_a_slice_of_everything(node: ir.Node, knowledge: Knowledge) -> list[ir.Value]:
    """As it cuts a scatter's updates to the shape of its index."""
    decline_unless(knowledge.takes_everything(node), "it may cut something off")
    decline_unless(not node.outputs[0].is_graph_output(), "it makes an output")
    return inputs(node)[:1]


def _bypass(old: ir.Value, new: ir.Value) -> None:
    """An output of the graph must keep its name, and a node that makes it."""
    if old.is_graph_output():
        editing.replace(old, new)
        return
    ir.convenience.replace_all_uses_with(old, nodes.unwrapped(new))
    if made_by(new, "Identity"):
        editing.prune([new])


_RULES = {"If": take_the_certain_branch, "Slice": drop_a_slice_of_everything}
