"""Which values are stored, and so read by a program. The others are computed again by each program that needs them."""

from __future__ import annotations

import dataclasses

from onnxscript import ir

from onnx_ops.formats.families import is_bare_reduction
from onnx_ops.graph.nodes import RESHAPING, is_op
from onnx_ops.passes.analysis.costs import size
from onnx_ops.passes.analysis.inference import dims
from onnx_ops.passes.fusion.operators import computed_operands, is_dear, obstacle
from onnx_ops.passes.fusion.operators.lookups import looks_up

_MOST_NODES = 40  # before one value, so that a program stays within its steps
_VIEWS = ("Split", "Slice", *RESHAPING)  # to store their result would copy what is stored already
_NARROW = 4  # a value is narrow if it is this many times smaller than one that it is computed from


@dataclasses.dataclass(frozen=True)
class Cone:
    """The nodes that lead from stored values to another, and the size of the largest result among them."""

    nodes: frozenset[ir.Node] = frozenset()
    largest: int = 0
    follows_a_kernel: bool = False  # a reduction, or a program that would have grown too long

    @property
    def has_a_lookup(self) -> bool:
        return any(looks_up(node) or node.op_type == "GridSample" for node in self.nodes)


@dataclasses.dataclass(frozen=True)
class Keeping:
    kept: set[ir.Value]
    cones: dict[ir.Value, Cone]  # of each value that a traceable node makes


def keeping(graph: ir.Graph) -> Keeping:
    traceable = {node: None for node in graph if not obstacle(node)}
    ends = _ends(traceable)
    found = Keeping({value for value in ends if ends[value] == [value]}, {})
    by_kernels = {node.outputs[0] for node in graph if is_bare_reduction(node)}
    for node in traceable:
        before = [found.cones[x] for x in computed_operands(node) if x in found.cones and x not in found.kept]
        members = frozenset({node}).union(*(cone.nodes for cone in before))
        follows = not by_kernels.isdisjoint(computed_operands(node)) or any(cone.follows_a_kernel for cone in before)
        for value in node.outputs:
            largest = max([size(dims(value)), *(cone.largest for cone in before)])
            cone = found.cones[value] = Cone(members, largest, follows)
            if len(members) >= _MOST_NODES:
                found.kept.add(value)
                by_kernels.update([value] if follows or cone.has_a_lookup else [])
            elif len(ends[value]) > 1 and _forks(value) and _is_cheaper_to_store(value, cone):
                found.kept.add(value)
    return found


def _is_cheaper_to_store(value: ir.Value, cone: Cone) -> bool:
    """Than to compute twice. That holds for a score, and for what has a row only for each node."""
    return _NARROW * size(dims(value)) <= cone.largest or (cone.follows_a_kernel and not cone.has_a_lookup)


def _readers(value: ir.Value) -> list[tuple[ir.Node, int]]:
    return [use for use in value.uses() if not is_op(use.node, "Shape")]


def _forks(value: ir.Value) -> bool:
    return len({reader for reader, _ in _readers(value)}) > 1


def _dear_values(traceable: dict[ir.Node, None]) -> set[ir.Value]:
    """Those that a product or the like goes into. None is computed twice."""
    found: set[ir.Value] = set()
    for node in traceable:
        if is_dear(node) or not found.isdisjoint(computed_operands(node)):
            found.update(node.outputs)
    return found


def _ends(traceable: dict[ir.Node, None]) -> dict[ir.Value, list[ir.Value]]:
    """For each of their results, up to two of the stored values that it goes into. A stored one has itself."""
    ends: dict[ir.Value, list[ir.Value]] = {}
    dear = _dear_values(traceable)
    for node in reversed(traceable):
        for value in node.outputs:
            found: dict[ir.Value, None] = {}
            is_stored = value.is_graph_output()
            for reader, position in _readers(value):
                if reader in traceable and value in computed_operands(reader):
                    found |= dict.fromkeys(end for result in reader.outputs for end in ends[result])
                elif is_bare_reduction(reader) and position == 2 and reader.graph is node.graph:
                    found[reader.outputs[0]] = None
                else:
                    is_stored = True
            is_stored |= len(found) > 1 and value in dear and not is_op(node, *_VIEWS)
            ends[value] = [value] if is_stored else list(found)[:2]
    return ends
