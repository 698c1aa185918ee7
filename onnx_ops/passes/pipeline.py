"""The passes of `export` and `optimize`, in order.

A pass takes a model, and whether that comes straight from the exporter, so that its shapes can be believed. It changes
the model in place, for the target that is selected.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.formats.families import kernel_of
from onnx_ops.graph import nodes, record
from onnx_ops.passes.analysis.inference import inferred
from onnx_ops.passes.checks import indices, waiting
from onnx_ops.passes.finishing import loops, ordering
from onnx_ops.passes.finishing.functions import Functions
from onnx_ops.passes.fusion.fuse import fuse
from onnx_ops.passes.rewriting import Rules, for_indexing
from onnx_ops.passes.rules import (
    activations,
    detours,
    einsums,
    elements,
    empties,
    fixed_shapes,
    joins,
    linears,
    masks,
    measures,
    neighbourhoods,
    reshapes,
    scales,
    scans,
    sorts,
    tuples,
    views,
)
from onnx_ops.passes.rules.rule import Rule, on

Pass = Callable[[ir.Model, bool], None]

_DETOURS = [Rule(on("If"), detours.take_the_certain_branch), Rule(on("Slice"), detours.drop_a_slice_of_everything)]
# These must find the reads before a write as the file has them.
_UPDATES = for_indexing("ScatterND", masks.update_through_a_mask)
# For each operator, the most general rule comes last.
_INDEXING = [
    *for_indexing("GatherND", tuples.read_by_tuples),
    *for_indexing(
        "ScatterND",
        masks.fill_through_a_mask,
        masks.put_rows_through_a_mask,
        masks.scatter_through_a_mask,
        masks.put_without_nonzero,
        tuples.write_a_box,
        tuples.write_by_tuples,
    ),
    *for_indexing("ScatterND", tuples.reduce_by_tuples, reduces=True),
    *for_indexing("GatherElements", elements.read_whole_rows),
    *for_indexing("ScatterElements", elements.write_one_slice, elements.write_elements),
    *for_indexing("ScatterElements", elements.reduce_elements, reduces=True),
    *for_indexing("Slice", views.take_a_slice),
    *for_indexing("Gather", views.select, views.read_rows_of_a_layer),
    *for_indexing("TopK", sorts.sort_in_runs),
]
# They change the answer to PyTorch's, so only `export` may use them.
_AS_IN_PYTORCH = [
    [Rule(empties.has_a_negative_axis, empties.count_axes_from_the_front)],
    [Rule(empties.may_reduce_nothing, empties.fix_an_empty_reduction)],
    [Rule(scales.scales_a_product, scales.keep_from_the_product)],
]
_WORTH_FUSING = on("Gather", "GatherElements", "GridSample", "Softplus")


def _only(rule: Rule, needs_shapes: bool = True) -> Pass:
    """The shapes are inferred anew for it, as those of the nodes that earlier rules made are not known."""
    return Rules([[rule]], needs_shapes)


def _remove_unwanted_checks(model: ir.Model, _: bool) -> None:
    if not targets.settings().wants_checks:
        waiting.remove_checks(model.graph)


def _put_reads_first(model: ir.Model, is_ours: bool) -> None:
    if ordering.may_be_needed(model.graph):
        record.start_pass(model.graph)
        with inferred(model, is_ours):
            ordering.put_reads_first(model.graph)


def complete_kernels(model: ir.Model, is_ours: bool) -> None:
    """Fuse what can be into custom ops, and give each of those its fallback function."""
    if not (targets.settings().has_kernels and _has(model, lambda node: kernel_of(node) or _WORTH_FUSING(node))):
        return
    record.start_pass(model.graph)
    functions = Functions(model, targets.settings())
    with inferred(model, is_ours) as knowledge:
        fuse(model.graph, knowledge, functions.name_of)
    if targets.current().minds_gpu and _has(model, kernel_of):
        _only(Rule(on("Concat"), joins.join_by_kernel))(model, is_ours)
    functions.add_missing()


def _has(model: ir.Model, matches: Callable[[ir.Node], object]) -> bool:
    return any(map(matches, nodes.all_nodes(model.graph)))


def checking_indices(original: Sequence[ir.Node]) -> list[Pass]:
    """Those of the nodes that were lowered again, and of the original ones that were left."""
    return [lambda model, _: indices.mark(model, original), indices.complete]


BEFORE_OPTIMIZING: list[Pass] = [_remove_unwanted_checks]
LOWERING: list[Pass] = [Rules([_DETOURS, _UPDATES, _INDEXING])]
LOWERING_FOREIGN_NODES: list[Pass] = [Rules([_DETOURS, _UPDATES, _INDEXING], marks_indices=True)]
FINISHING: list[Pass] = [
    _only(Rule(reshapes.may_restore_an_inputs_shape, reshapes.write_to_the_input)),
    _only(Rule(neighbourhoods.may_read_neighbours, neighbourhoods.flatten_to_edges)),
    _only(Rule(einsums.is_an_einsum, einsums.write_out)),
    _only(Rule(linears.may_read_gathered_rows, linears.move_to_the_nodes)),
    _only(Rule(activations.may_be_a_threshold, activations.drop_the_threshold)),
    _only(Rule(fixed_shapes.is_reshaped_again, fixed_shapes.state_the_shape)),
    _put_reads_first,
    _only(Rule(scans.may_gain, scans.scan_by_kernel)),
    complete_kernels,
    _only(Rule(on("Softplus"), activations.expand_softplus)),
]
AFTER_EXPORT: list[Pass] = [
    indices.complete,
    Rules(_AS_IN_PYTORCH, needs_shapes=False),
    *FINISHING,
    loops.speed_up_steps,
    _only(Rule(measures.measures_an_int64_input, measures.measure_on_the_device), needs_shapes=False),
    _only(Rule(activations.has_its_tail_magnified, activations.expand_sigmoid), needs_shapes=False),
]
