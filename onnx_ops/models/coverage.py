"""Which sides of a model's branches some inputs take. A copy of the model reports that as one more output."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnxscript import ir

from onnx_ops import runtime
from onnx_ops.graph import emit, nodes, record
from onnx_ops.graph.expression import INT64, Tensor, constant
from onnx_ops.models import files
from onnx_ops.models.editable import Editable
from onnx_ops.passes.joining.placing import BRANCH

_SIDES = {"then_branch": "true", "else_branch": "false"}


def untaken(path: Path, feeds: Sequence[Mapping[str, NDArray[Any]]], provider: str, kernels: bool) -> tuple[str, ...]:
    """Only the Ifs that stand for a line of Python count. A line in an unrolled loop has one for each step."""
    proto = files.read(path)
    if not any(entry.key == BRANCH for node in files.nodes(proto) for entry in node.metadata_props):
        return ()
    editable = Editable(proto, path.parent)
    graph = editable.model.graph
    record.start_pass(graph)
    sides = _report_sides(graph, [], [])
    with tempfile.TemporaryDirectory() as folder:
        files.write(editable.serialized(), path.parent, reporting := Path(folder, "model.onnx"))
        session = runtime.session(str(reporting), provider, kernels=kernels)
        counts = sum((runtime.run(session, feed)[-1] for feed in feeds), np.zeros(len(sides)))
    return tuple(dict.fromkeys(side for side, count in zip(sides, counts, strict=True) if not count))


def _holders(graph: ir.Graph) -> list[ir.Node]:
    """The Ifs that count, and the Loops with any."""
    loops = {node for node in graph if nodes.is_op(node, "Loop") and _count_sides(nodes.attribute(node, "body"))}
    return [node for node in graph if BRANCH in node.metadata_props or node in loops]


def _count_sides(graph: ir.Graph) -> int:
    return sum(2 * nodes.is_op(node, "If") + sum(map(_count_sides, nodes.subgraphs(node))) for node in _holders(graph))


def _report_sides(graph: ir.Graph, before: list[int], after: list[int]) -> list[str]:
    """Add an output of counts: `before`, one for each side within this graph, and `after`. Returns those sides."""
    sides, flags = [], [constant(before)]
    for node in _holders(graph):
        is_a_loop = nodes.is_op(node, "Loop")
        own = _report_sides(nodes.attribute(node, "body"), [], []) if is_a_loop else _report_branches(node)
        node.resize_outputs(len(node.outputs) + 1)
        node.outputs[-1].name = f"{node.outputs[0].name}_sides"
        counts = Tensor(INT64, (len(own),), value=node.outputs[-1])
        if is_a_loop:  # it has a row for each step
            counts = Tensor(INT64, (len(own),), "ReduceSum", (counts, constant([0])), {"keepdims": 0})
        sides += own
        flags.append(counts)
    whole = emit.concat([*flags, constant(after)], 0)
    graph.outputs.extend(record.record("sides", [whole], {}, record.into_host([graph.outputs[0]], None)))
    return sides


def _report_branches(node: ir.Node) -> list[str]:
    then, otherwise = (node.attributes[name].as_graph() for name in _SIDES)
    counts = _count_sides(then), _count_sides(otherwise)
    return [
        *(f"the {word} side of {node.metadata_props[BRANCH]}" for word in _SIDES.values()),
        *_report_sides(then, [1, 0], [0] * counts[1]),
        *_report_sides(otherwise, [0, 1] + [0] * counts[0], []),
    ]
