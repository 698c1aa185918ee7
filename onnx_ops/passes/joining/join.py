"""From a tree of decisions, with a graph at each leaf, to one graph."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence

from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass
from onnxscript import ir

from onnx_ops.errors import require_support
from onnx_ops.graph import nodes
from onnx_ops.passes.joining.calls import Alternatives, Result, Store
from onnx_ops.passes.joining.merging import Merger, Side
from onnx_ops.passes.joining.placing import Placer


@dataclasses.dataclass(frozen=True)
class Turn:
    """One decision, as one path took it."""

    condition: ir.Value
    answer: bool
    place: str
    is_general: bool  # nothing that capture learnt later on this path can have shaped the condition's nodes
    is_on_sizes: bool  # those of the inputs
    is_on_emptiness: bool  # of an input. Its sides share no work, so that the usual one is optimized as a whole


@dataclasses.dataclass(frozen=True)
class PathGraph:
    """Its model has no functions. Two paths have the same turns, up to the one at which they part."""

    model: ir.Model
    turns: Sequence[Turn]


@dataclasses.dataclass(frozen=True)
class _Read:
    turns: Sequence[Turn]
    stages: Sequence[Hashable]
    results: Mapping[ir.Value, Result]
    side: Side


def join(paths: Sequence[PathGraph]) -> None:
    """The model of the first path becomes that of all."""
    store, model = Store(), paths[0].model
    whole = _merged(store, [_read(store, path, 1 << number) for number, path in enumerate(paths)], 0)
    graph, old_nodes, old_outputs = model.graph, list(model.graph), list(model.graph.outputs)
    outputs = Placer(graph, whole.results, whole.paths).outputs()
    graph.outputs[:] = outputs
    for member in (member for node in old_nodes for member in (node, *nodes.within(node))):
        member.resize_inputs(0)
    graph.remove(old_nodes)
    for old, new in zip(old_outputs, outputs, strict=True):
        new.name = old.name if old.producer() else new.name
        new.metadata_props.update(old.metadata_props)
    for path in paths:
        model.opset_imports.update(path.model.opset_imports)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)


def _read(store: Store, path: PathGraph, bit: int) -> _Read:
    """A stage is a decision's line, and how often that has decided before."""
    counts: collections.Counter[str] = collections.Counter()
    stages = []
    for turn in path.turns:
        stages.append((turn.place, counts[turn.place]))
        counts[turn.place] += 1
    ends = {node: stage for turn, stage in zip(path.turns, stages, strict=True) if (node := turn.condition.producer())}
    first_turns = itertools.takewhile(lambda turn: turn.is_on_sizes, path.turns)
    group = tuple(turn.place for turn in first_turns if turn.is_on_emptiness and not turn.answer)
    results = store.read(path.model.graph, bit, ends, group)
    return _Read(path.turns, stages, results, Side(bit, [results[value] for value in path.model.graph.outputs]))


def _merged(store: Store, paths: list[_Read], depth: int) -> Side:
    """For paths that agree in their first `depth` turns."""
    if len(paths) == 1:
        return paths[0].side
    then, otherwise = (
        _merged(store, [path for path in paths if path.turns[depth].answer == answer], depth + 1)
        for answer in (True, False)
    )
    turn, stage = paths[0].turns[depth], paths[0].stages[depth]
    merger = Merger(store, _condition(paths, depth), Alternatives(turn.place), stage, then, otherwise, turn.is_on_sizes)
    return merger.apart() if turn.is_on_emptiness else merger.merged()


def _condition(paths: list[_Read], depth: int) -> Result:
    """What a path takes for granted about a size holds from that size's birth on, so even before the decision."""
    versions = {path.results[path.turns[depth].condition] for path in paths}
    general = [path.results[path.turns[depth].condition] for path in paths if path.turns[depth].is_general]
    cause = "each side of a branch assumes something about the sizes that decide it, at"
    require_support(len(versions) == 1 or general, f"{cause} {paths[0].turns[depth].place}")
    return general[0] if general else versions.pop()
