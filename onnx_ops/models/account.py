"""What the rules did to each node of a model, and why they left the others. `check` and `optimize` both tell it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from onnxscript import ir

from onnx_ops.formats.families import can_reduce, kernel_of
from onnx_ops.graph import nodes
from onnx_ops.passes.analysis import costs
from onnx_ops.passes.rules import rule

_Item = TypeVar("_Item")
Original = dict[ir.Node, str]  # the nodes that a model had before its passes, with the labels that they had then


def original_nodes(graph: ir.Graph) -> Original:
    return {node: nodes.label(node) for node in nodes.all_nodes(graph)}


def rewritten(original: Original) -> dict[ir.Node, str]:
    """Those that a rule replaced, each with that rule's name."""
    return {node: name.replace("_", " ") for node in original if (name := rule.rewritten_by(node))}


def given_to_kernels(original: Original, graph: ir.Graph) -> list[ir.Node]:
    """Those of the standard nodes that the kernels now stand for."""
    origins = {rule.origin(node) for node in nodes.all_nodes(graph) if kernel_of(node)}
    return [node for node in original if node in origins and nodes.is_standard(node)]


def left_by_kernels(original: Original, spent: costs.Costs) -> dict[ir.Node, str]:
    """The nodes at which a program ends, and the costly reductions whose type has no kernel. Each has its reason."""
    ends = {node: reason for node in original if (reason := rule.why_fusion_ends_at(node))}
    reductions = [node for node in original if nodes.reduction_of(node) != "none" and costs.matters([node], spent)]
    types = {node: dtype for node in reductions if (dtype := node.outputs[0].dtype) and not can_reduce(dtype, "sum")}
    return ends | {node: f"no kernel computes on {dtype}" for node, dtype in types.items()}


def reason_for_staying(node: ir.Node) -> str:
    if node.graph is None:
        return "our own translation of it has the same cost"
    return rule.reason_for_leaving(node) or "no rule takes it there"


def lines(original: Original, graph: ir.Graph) -> list[str]:
    done, fused = rewritten(original), set(given_to_kernels(original, graph))
    fates = {node: ("rewrote", f"by the rule {name!r}") for node, name in done.items()}
    fates |= {node: ("rewrote", "for the kernels") for node in done if node in fused}
    left = [node for node in original if node.graph is not None and nodes.is_op(node, *nodes.BY_COORDINATES)]
    fates |= {node: ("left", f"as {reason_for_staying(node)}") for node in left}
    told = []
    for first, *others in grouped(fates, lambda node: (node.op_type, fates[node])):
        verb, cause = fates[first]
        told.append(f"{verb} {first.op_type} {original[first]!r}{and_more(len(others))}, {cause}")
    return told if done else ["found nothing to rewrite", *told]


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def and_more(count: int) -> str:
    return f" and {count} more" if count else ""
