"""Making the steps of a converted Python loop cheaper on the CPU."""

from __future__ import annotations

import collections
from collections.abc import Container, Sequence

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import control, emit, nodes, record
from onnx_ops.graph.expression import BOOL, INT64, Tensor, at_most, padded
from onnx_ops.graph.nodes import inputs, is_op, is_typed, stored
from onnx_ops.passes import editing
from onnx_ops.passes.analysis import patterns
from onnx_ops.passes.analysis.inference import Knowledge, inferred, leaf

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


def speed_up_steps(model: ir.Model, is_ours: bool) -> None:
    loops = list(filter(nodes.is_a_python_loop, nodes.all_nodes(model.graph)))
    if not (loops and targets.current().minds_cpu):
        return
    members = list(dict.fromkeys(node for loop in loops for node in nodes.within(loop)))
    record.start_pass(model.graph)
    with inferred(model, is_ours) as knowledge:
        for node in (x for x in members if is_op(x, *_ARITHMETIC) and is_typed(*x.inputs, *x.outputs)):
            _expand_a_short_row(node)
        corrections = collections.defaultdict(list)
        for node in (x for x in members if is_op(x, "Where") and is_typed(*x.inputs, *x.outputs)):
            if (data := _corrected_for_nan(node, knowledge)) is not None:
                corrections[node.graph, data].append(node)
        for (_, data), found in corrections.items():
            _correct_only_if_needed(data, found)
        model.graph.sort()


def _expand_a_short_row(node: ir.Node) -> None:
    """As in `points - centre`. ONNX Runtime broadcasts row by row, and an Expand copies ever larger blocks."""
    result, tuning = leaf(node.outputs[0]), targets.tuning()
    if result.rank < 2 or not at_most(result.shape[-1], tuning.short_row) or at_most(result.numel, tuning.small):
        return
    for position, (row, whole) in enumerate((inputs(node), inputs(node)[::-1])):
        *_, rows, width = padded(leaf(row).shape, 2)
        is_repeated = rows == 1 and width != 1 and result.shape[-2] != 1
        if is_repeated and stored(row) is None and padded(leaf(whole).shape, 2)[-2] == result.shape[-2]:
            sizes = Tensor(INT64, (2,), "Shape", (leaf(whole),), {"start": -2})
            expanded = Tensor(result.dtype, (*leaf(row).shape[:-2], *result.shape[-2:]), "Expand", (leaf(row), sizes))
            node.replace_input_with(position, editing.emitted(expanded, node))
            return


def _corrected_for_nan(choice: ir.Node, knowledge: Knowledge) -> ir.Value | None:
    """The tensor whose extreme, or position of that, a Where passes on unless the tensor holds a NaN."""
    plain = patterns.extreme_that_keeps_nan(choice, knowledge) or patterns.position_that_prefers_nan(choice)
    maker = plain and plain.producer()
    return inputs(maker)[0] if maker else None


def _correct_only_if_needed(data: ir.Value, choices: Sequence[ir.Node]) -> None:
    """One sum shows that there is no NaN. Outside a Loop, an If would prevent the capture of a CUDA graph."""
    plain, results = [inputs(x)[2] for x in choices], [x.outputs[0] for x in choices]
    corrected = tuple(_computed_again(x, {data, *plain}) for x in results)
    may_hold_nan = emit.unary("IsNaN", emit.grand_total(leaf(data)), BOOL)
    chosen = control.branches(may_hold_nan, corrected, tuple(map(leaf, plain)), ())
    for old, new in zip(results, editing.all_emitted(chosen, choices[0]), strict=True):
        editing.replace(old, new)
    editing.prune(results)


def _computed_again(value: ir.Value, given: Container[ir.Value]) -> Tensor:
    node = value.producer()
    if node is None or value in given or stored(value) is not None:
        return leaf(value)
    operands = tuple(_computed_again(x, given) for x in inputs(node))
    return Tensor(leaf(value).dtype, leaf(value).shape, node.op_type, operands, nodes.settings(node))
