"""What `export` and `optimize` both do to a model whose indexing has been lowered."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import guards, nodes, record
from onnx_ops.graph.expression import Tensor
from onnx_ops.graph.nodes import is_op
from onnx_ops.kernels.families import kernel_of
from onnx_ops.passes import editing
from onnx_ops.passes.analysis.inference import inferred
from onnx_ops.passes.finishing import ordering
from onnx_ops.passes.finishing.functions import Functions
from onnx_ops.passes.fusion.fuse import fuse
from onnx_ops.passes.rules import activations, empties, fixed_shapes, joins, linears, reshapes, rule, scales

_WORTH_FUSING = ("Gather", "GatherElements", "Softplus")


def finish(model: ir.Model, target: targets.Target, is_ours: bool = False) -> None:
    """A model `is_ours` if it comes straight from the exporter.

    Inference is most of the cost, so each step first looks whether it has anything to do.
    """
    record.start_pass(model.graph)

    def apply_inferred(replacement: Callable[[ir.Node], Tensor], found: list[ir.Node]) -> None:
        if found:
            with inferred(model, is_ours):
                _apply(replacement, found)

    with targets.selected(target):
        if is_ours:
            _apply(empties.mend_an_empty_reduction, _found(model, empties.may_reduce_nothing))
            _apply(scales.keep_from_the_product, _found(model, scales.scales_a_product))
        apply_inferred(reshapes.write_to_the_input, reshapes.candidates(model.graph))
        apply_inferred(linears.move_to_the_nodes, _found(model, linears.may_read_gathered_rows))
        apply_inferred(activations.drop_the_threshold, _found(model, activations.may_be_a_threshold))
        apply_inferred(fixed_shapes.state_the_shape, fixed_shapes.candidates(model.graph))
        if ordering.may_be_needed(model.graph):
            with inferred(model, is_ours):
                ordering.put_reads_first(model.graph)
        if target.has_kernels:
            complete_kernels(model, target, is_ours)
        if is_ours:
            _apply(activations.spell_sigmoid, _found(model, activations.has_its_tail_magnified))
        apply_inferred(activations.spell_softplus, _found(model, lambda node: is_op(node, "Softplus")))


def complete_kernels(model: ir.Model, target: targets.Target, is_ours: bool = False) -> None:
    """Fuse what can be into the kernels' nodes, and give each of those its function."""
    if not any(kernel_of(node) or is_op(node, *_WORTH_FUSING) for node in nodes.all_nodes(model.graph)):
        return
    record.start_pass(model.graph)
    functions = Functions(model, target)
    with targets.selected(target), inferred(model, is_ours) as knowledge:
        fuse(model.graph, knowledge, functions.name_of)
        if target.minds_gpu and _found(model, kernel_of):
            _apply(joins.join_by_kernel, _found(model, lambda node: is_op(node, "Concat")))
    functions.add_missing()


def _found(model: ir.Model, is_candidate: Callable[[ir.Node], object]) -> list[ir.Node]:
    return [node for node in nodes.all_nodes(model.graph) if is_candidate(node)]


def _apply(replacement: Callable[[ir.Node], Tensor], found: Iterable[ir.Node]) -> None:
    """These rules keep each input's own checks, so any that their expressions repeat are dropped."""
    unused = []
    for node in found:
        name = replacement.__name__
        with rule.attempt(node, name), rule.replacing(node, name), guards.collected():
            old = node.outputs[0]
            editing.replace(old, editing.emitted(replacement(node), node))
            unused.append(old)
    editing.prune(unused)
