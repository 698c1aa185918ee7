"""Turning the markers of graph/ranges.py into checks, such that no node on a GPU is given a bad index.

A node that reads an index waits for its check. But all checks are decided together, so a node from which some check is
computed cannot wait. It gets the index clamped instead, which changes nothing in a run that does not fail.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.formats.families import Within
from onnx_ops.graph import emit, guards, nodes, ranges, record
from onnx_ops.graph.expression import DOMAIN, INT64, Dim, Size, Tensor, as_tensor, at_most, binary, constant, vector
from onnx_ops.graph.nodes import attribute, inputs, is_op, is_typed
from onnx_ops.passes import editing
from onnx_ops.passes.analysis import sharing
from onnx_ops.passes.analysis.inference import Knowledge, dims, inferred, leaf
from onnx_ops.passes.checks import roots, syncs, waiting
from onnx_ops.passes.checks.invariants import Invariants
from onnx_ops.passes.checks.roots import Root

ASSERTION = "onnx_ops::check"  # starts the name of a check that the model's code asked for


def is_a_marker(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, ranges.MARKER)


def mark(model: ir.Model, among: Sequence[ir.Node]) -> None:
    """Give those that index one axis by data the markers that their lowerings would."""
    found = [x for x in among if x.graph is not None and is_op(x, "Gather", "GatherElements", "ScatterElements")]
    if not (found and targets.current().minds_gpu and targets.settings().has_checks):
        return
    with inferred(model) as knowledge:
        for node in (x for x in found if is_typed(*x.inputs) and dims(inputs(x)[0])):
            data, index = inputs(node)[:2]
            if not _is_on_host(index, knowledge):
                needed = ranges.Range(leaf(data).shape[attribute(node, "axis", 0)], wraps=True)
                editing.emitted(ranges.marker(leaf(index), needed, node.op_type), node)


def _is_on_host(index: ir.Value, knowledge: Knowledge) -> bool:
    maker = index.producer()
    return nodes.stored(index) is not None or (maker is not None and knowledge.is_on_host(maker))


def complete(model: ir.Model, is_ours: bool) -> None:
    """Afterwards the model has no marker. A model `is_ours` if it comes straight from the exporter."""
    graphs = [x for x in (model.graph, *model.graph.subgraphs()) if any(map(is_a_marker, x)) or syncs.may_merge(x)]
    if not graphs:
        return
    record.start_pass(model.graph)
    with inferred(model, is_ours) as knowledge:
        if is_ours and any(map(nodes.is_a_python_loop, nodes.all_nodes(model.graph))):
            _drop_what_loops_keep_true(model.graph, knowledge)
        for graph in graphs:
            others = [x for x in graph if nodes.is_a_check(x) and not knowledge.is_on_host(x)]
            markers = list(filter(is_a_marker, graph))
            of_indices = _replace(graph, markers, others, knowledge) if markers else []
            syncs.merge(others + of_indices)
            # The model's own assertion about an index says more than our check of it.
            syncs.put_after(of_indices, [x for x in others if (x.name or "").startswith(ASSERTION)])
        model.graph.sort()
    if not any(node.domain == DOMAIN for node in nodes.all_nodes(model.graph)) and not model.functions:
        model.opset_imports.pop(DOMAIN, None)


def _drop_what_loops_keep_true(main: ir.Graph, knowledge: Knowledge) -> None:
    invariants = Invariants(main)
    for marker in filter(is_a_marker, nodes.all_nodes(main)):
        index, length, _ = used = inputs(marker)
        if (limit := invariants.limit(index)) is None:
            continue
        known = knowledge.integers(length)
        if attribute(marker, "has_high") and not (known and limit <= known[0]):
            marker.attributes["has_low"] = ir.AttrInt64("has_low", 0)
        else:
            assert marker.graph is not None
            editing.replace(marker.outputs[0], editing.emitted(constant([0]), marker))
            marker.graph.remove(marker, safe=True)
            editing.prune(used)


@dataclasses.dataclass(frozen=True, eq=False)
class _Check:
    root: Root
    node: ir.Node  # the one that fails
    zero: ir.Value
    is_on_host: bool


def _replace(
    graph: ir.Graph, markers: Sequence[ir.Node], others: Sequence[ir.Node], knowledge: Knowledge
) -> list[ir.Node]:
    """The `others` are the checks that read the device's data already. Returns the new ones that do."""
    readers = {node: top for top in graph for node in (top, *nodes.within(top)) if node not in markers}
    checks = [_emitted(root, knowledge) for root in roots.of(markers, knowledge)]
    on_device = [check for check in checks if not check.is_on_host]
    shield = _Shield(
        readers, nodes.ancestors(x for node in (*others, *(x.node for x in on_device)) for x in inputs(node))
    )
    for check in on_device if targets.current().minds_gpu else ():
        shield.add(check)
    waited_for = shield.apply()
    rest = [check for check in checks if check not in waited_for]
    _make_writes_in_place_wait(graph, rest)
    unused = [x for marker in markers for x in inputs(marker)]
    for check in checks:
        is_kept = check in waited_for or any(marker.outputs[0].uses() for marker in check.root.markers)
        for marker in check.root.markers:
            editing.bypass(marker.outputs[0], check.zero)
            graph.remove(marker, safe=True)
        if not is_kept:
            waiting.tie_to_the_results(graph, check.zero)
    editing.prune(unused)
    return [check.node for check in on_device]


def _emitted(root: Root, knowledge: Knowledge) -> _Check:
    first, known = root.markers[0], nodes.stored(root.value)
    index = leaf(root.value) if is_typed(root.value) else Tensor(root.value.dtype or INT64, (), value=root.value)
    if known is not None and known.size and not root.range.rows_that_wrap:
        index = constant([known.min(), known.max()], index.dtype)
    is_on_host = _is_on_host(root.value, knowledge)
    has_a_kernel = (
        targets.settings().has_kernels
        and not is_on_host
        and not at_most(index.numel, max(Within.FEWEST_NUMBERS, len(root.range.rows_that_wrap) + 1))
    )
    holds = _by_kernel(root.range, index) if has_a_kernel else root.range.holds_of(index)
    zero = guards.zero_if(holds, ranges.cause(root.range))
    with record.watched() as made:
        value = editing.emitted(zero, first, attribute(first, "caller"))
    return _Check(root, next(filter(nodes.is_a_check, made)), value, is_on_host)


def _by_kernel(needed: ranges.Range, index: Tensor) -> Tensor:
    """It takes one pass, where standard operators take five."""
    rows = [dataclasses.replace(needed, wraps=wraps) for wraps in needed.rows_that_wrap] or [needed]
    lows = [row.limits(index)[0] if needed.has_low else -emit.END - 1 for row in rows]
    high = needed.limits(index)[1] if needed.has_high else emit.END
    return Within(index.dtype).node(limits=vector([*lows, high]), numbers=index)


def _make_writes_in_place_wait(graph: ir.Graph, checks: Sequence[_Check]) -> None:
    """No other node does lasting harm, if a check on the host fails after it."""
    writers = [writer for _, _, writer in sharing.updates(graph)] if checks else []
    earlier = nodes.ancestors(check.zero for check in checks) if writers else set()
    for writer in (x for x in writers if x not in earlier):
        position = 1 if is_op(writer, "TensorScatter") else 2
        if is_typed(updates := inputs(writer)[position]):
            writer.replace_input_with(position, waiting.after(updates, [check.zero for check in checks], writer))


class _Shield:
    """Puts a wait or a clamp between each index and its readers."""

    def __init__(self, readers: dict[ir.Node, ir.Node], deciding: set[ir.Node]) -> None:
        """`readers` maps each node to itself, or to the If or Loop that holds it. Checks need the `deciding` ones."""
        self._readers, self._deciding = readers, deciding
        self._measuring: set[ir.Node] = set()  # those that the limits so far need
        self._uses: dict[tuple[ir.Node, int], list[_Check]] = {}

    def add(self, check: _Check) -> None:
        limits = (x.vector for x in (check.root.range.length, check.root.range.count) if isinstance(x, Size))
        self._measuring |= nodes.ancestors(x for limit in limits for x in editing.values_in(limit))
        for use in self._uses_of(check.root.value):
            self._uses.setdefault(use, []).append(check)

    def _uses_of(self, value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
        """A node that a limit needs is left as it is. If it passes the index on, its own readers count."""
        for node, position in value.uses() if is_typed(value) else ():
            if node not in self._readers or is_op(node, "Shape", "Size"):
                continue
            if self._readers[node] not in self._measuring:
                yield node, position
            elif not position and (roots.keeps_every_element(node) or is_op(node, *roots.SELECTING)):
                yield from (use for result in node.outputs for use in self._uses_of(result))

    def apply(self) -> set[_Check]:
        """Returns the checks that some node now waits for."""
        made: dict[tuple[ir.Value, bool, tuple[_Check, ...]], ir.Value] = {}
        for (node, position), checks in self._uses.items():
            index, top = node.inputs[position], self._readers[node]
            assert index is not None
            key = index, top in self._deciding, tuple(checks)
            if key not in made:
                zeros = [check.zero for check in checks]
                made[key] = _clamped(index, checks, top) if key[1] else waiting.after(index, zeros, top)
            node.replace_input_with(position, made[key])
        return {check for _, is_clamped, checks in made if not is_clamped for check in checks}


def _clamped(value: ir.Value, checks: Sequence[_Check], before: ir.Node) -> ir.Value:
    index = leaf(value)
    for needed in (check.root.range for check in checks):
        low, high = needed.bounds(index)[0], needed.limits(index)[1]
        index = binary("Max", index, low) if needed.has_low else index
        index = binary("Min", index, as_tensor(_unless_empty(high, index), index.dtype)) if needed.has_high else index
    return editing.like(value, editing.emitted(index, before))


def _unless_empty(high: Dim, index: Tensor) -> Dim:
    """No position is valid along an empty axis. The host knows that in time."""
    if isinstance(high, int) and high >= 0:
        return high
    holds = (vector([high]) > -1) | vector([index.numel]).equals(0)
    return emit.size_of(vector([high]) + guards.zero_if(holds, "an index is out of range for size 0"))
