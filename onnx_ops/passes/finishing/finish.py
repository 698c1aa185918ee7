"""What `export` and `optimize` both do to a model whose indexing has been lowered."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import guards, nodes, record
from onnx_ops.graph.expression import DOMAIN, Tensor
from onnx_ops.kernels import bodies
from onnx_ops.kernels.families import VERSION, kernel_of
from onnx_ops.passes import editing
from onnx_ops.passes.analysis.inference import inferred, opset
from onnx_ops.passes.finishing import ordering
from onnx_ops.passes.rules import empties, fusion, joins, reshapes, rule

_FIRST_IR_WITH_FUNCTIONS = 8


def finish(model: ir.Model, target: targets.Target, is_ours: bool = False) -> None:
    """A model `is_ours` if it comes straight from the exporter.

    Inference is most of the cost, so each step first looks whether it has anything to do.
    """
    record.start_pass(model.graph)
    with targets.selected(target):
        if is_ours:
            _apply(empties.mend_an_empty_reduction, filter(empties.may_reduce_nothing, nodes.all_nodes(model.graph)))
        if found := reshapes.candidates(model.graph):
            with inferred(model, is_ours):
                _apply(reshapes.write_to_the_input, found)
        if ordering.may_be_needed(model.graph):
            with inferred(model, is_ours):
                ordering.put_reads_first(model.graph)
    if target.has_kernels:
        complete_kernels(model, target, is_ours)


def complete_kernels(model: ir.Model, target: targets.Target, is_ours: bool = False) -> None:
    """Fuse what can be into the kernels' nodes, and give each of those its function."""
    found = [node for node in nodes.all_nodes(model.graph) if kernel_of(node)]
    if not found:
        return
    record.start_pass(model.graph)
    with targets.selected(target), inferred(model, is_ours):
        _apply(fusion.fuse, found)
        if target.minds_gpu:
            _apply(joins.join_by_kernel, [node for node in nodes.all_nodes(model.graph) if nodes.is_op(node, "Concat")])
    for node in nodes.all_nodes(model.graph):
        if (kernel := kernel_of(node)) and node.op_identifier() not in model.functions:
            model.functions[node.op_identifier()] = bodies.function(kernel, target, opset(model))
            model.opset_imports[DOMAIN] = VERSION
            model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)


def _apply(replacement: Callable[[ir.Node], Tensor], found: Iterable[ir.Node]) -> None:
    """These rules keep each input's own checks, so any that their expressions repeat are dropped."""
    unused = []
    for node in found:
        with rule.attempt(node, replacement.__name__), rule.replacing(node), guards.collected():
            old = node.outputs[0]
            editing.replace(old, editing.emitted(replacement(node), node))
            unused.append(old)
    editing.prune(unused)
