"""From the markers in a graph to the fewest tensors whose checks imply them all."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence

from onnxscript import ir

from onnx_ops.graph.expression import INT32, INT64, Dim, Size, Tensor, measure
from onnx_ops.graph.nodes import RESHAPING, attribute, inputs, is_op, is_typed, made_by
from onnx_ops.graph.ranges import Range
from onnx_ops.passes.analysis import patterns
from onnx_ops.passes.analysis.inference import Knowledge, dims, leaf

SELECTING = ("Gather", "GatherElements", "Slice", "Split", "Expand")  # each result is an element of the first input
_REARRANGING = ("Identity", "Transpose", *RESHAPING)


@dataclasses.dataclass(frozen=True)
class Root:
    """An index, before its views, with the range that it must keep to."""

    value: ir.Value
    range: Range
    markers: tuple[ir.Node, ...]  # that it stands for

    @property
    def key(self) -> Hashable:
        return self.value, self.range.length, self.range.count


def of(markers: Sequence[ir.Node], knowledge: Knowledge) -> list[Root]:
    """In the order of their first markers."""
    sizes = _Measurer(markers[0].graph, knowledge)
    roots = _united([Root(_before_views(inputs(x)[0]), sizes.range_of(x), (x,)) for x in markers])
    while (fewer := _united(_as_wholes(roots, knowledge))) != roots:
        roots = fewer
    return _with_rows_together(roots, knowledge)


def keeps_every_element(node: ir.Node) -> bool:
    """Whether its result holds just the numbers that its first input does."""
    if is_op(node, "Cast"):
        return (inputs(node)[0].dtype, node.outputs[0].dtype) in ((INT32, INT64), (INT64, INT64), (INT32, INT32))
    return is_op(node, *_REARRANGING) or (is_op(node, "Max") and len(set(node.inputs)) == 1)


def _before_views(value: ir.Value) -> ir.Value:
    """It also looks past the wait for another check, which stays where it is."""
    chain = [value]
    while (node := chain[-1].producer()) and keeps_every_element(node):
        chain.append(inputs(node)[0])
    return next(x for x in reversed(chain) if is_typed(x) or x is value)


def _united(roots: Sequence[Root]) -> list[Root]:
    found: dict[Hashable, Root] = {}
    for root in roots:
        found[root.key] = _both(found[root.key], root) if root.key in found else root
    return list(found.values())


def _both(one: Root, other: Root) -> Root:
    ranges = one.range, other.range
    stricter = dataclasses.replace(
        one.range,
        wraps=all(x.wraps for x in ranges),
        has_low=any(x.has_low for x in ranges),
        has_high=any(x.has_high for x in ranges),
    )
    return Root(one.value, stricter, one.markers + other.markers)


def _as_wholes(roots: Sequence[Root], knowledge: Knowledge) -> list[Root]:
    """If each row of a tensor must keep to one range, as in a list of edges, then the tensor must."""
    parts = {root: _as_a_part(root.value, knowledge) for root in roots}
    places = collections.defaultdict(set)
    for root, part in parts.items():
        if part:
            places[part.whole, part.count, root.range].add(part.place)

    def lifted(root: Root) -> Root:
        part = parts[root]
        is_covered = part and len(places[part.whole, part.count, root.range]) == part.count
        return dataclasses.replace(root, value=_before_views(inputs(part.node)[0])) if part and is_covered else root

    return list(map(lifted, roots))


def _with_rows_together(roots: Sequence[Root], knowledge: Knowledge) -> list[Root]:
    """The rows of a tensor also share a check if they differ only in whether they may be negative."""
    rows: dict[Hashable, dict[int, Root]] = collections.defaultdict(dict)
    parts = {root: part for root in roots if (part := _as_a_part(root.value, knowledge)) and part.axis == 0}
    for root, part in parts.items():
        rows[part.whole, root.range.length, root.range.count][part.place] = root
    found = {root: root for root in roots}
    for group in rows.values():
        members = [group[place] for place in sorted(group)]
        if len(members) == (part := parts[members[0]]).count > 1:
            together = functools.reduce(_both, members)
            wrapping = tuple(x.range.wraps for x in members) if any(x.range.wraps for x in members) else ()
            whole = Root(
                inputs(part.node)[0], dataclasses.replace(together.range, rows_that_wrap=wrapping), together.markers
            )
            found |= dict.fromkeys(members, whole)
    return list(dict.fromkeys(found.values()))


@dataclasses.dataclass(frozen=True)
class _Part:
    node: ir.Node  # that cuts it out
    whole: Hashable  # the same for all parts that together make a tensor
    axis: int | None  # along which each part has one position
    place: int
    count: int


def _as_a_part(value: ir.Value, knowledge: Knowledge) -> _Part | None:
    if (node := made_by(value, "Split")) and is_typed(node.inputs[0]):
        whole = inputs(node)[0]
        axis = attribute(node, "axis", 0) % len(dims(whole))
        is_by_single_positions = all(is_typed(x) and dims(x)[axis] == 1 for x in node.outputs)
        return _Part(node, node, axis if is_by_single_positions else None, node.outputs.index(value), len(node.outputs))
    node = made_by(value, "Gather", "Slice")
    if node is None or not is_typed(*inputs(node), value):
        return None
    axis, place = _single_position(node, knowledge) or (0, None)
    whole = inputs(node)[0]
    length = dims(whole)[axis]
    if not (isinstance(place, int) and isinstance(length, int) and -length <= place < length):
        return None
    return _Part(node, (whole, axis % len(dims(whole))), axis % len(dims(whole)), place % length, length)


def _single_position(node: ir.Node, knowledge: Knowledge) -> tuple[int, int | ir.Value] | None:
    """The axis and the position, if a Gather or a Slice takes just one."""
    if node.op_type == "Gather":
        positions = knowledge.integers(node.inputs[1])
        return (attribute(node, "axis", 0), positions[0]) if positions and len(positions) == 1 else None
    found = patterns.slice_of(node, knowledge)
    is_single = found and dims(node.outputs[0])[found[0]] == 1 and found[1].step == 1
    return (found[0], found[1].start) if found and is_single else None


class _Measurer:
    """A size is measured where it first occurs, so that its check need not wait for the layers in between."""

    def __init__(self, graph: ir.Graph | None, knowledge: Knowledge) -> None:
        assert graph is not None
        self._knowledge, self._unseen = knowledge, iter(graph)
        self._first: dict[Hashable, Size] = {}
        self._note(graph.inputs)

    def _note(self, values: Iterable[ir.Value]) -> None:
        for value in filter(is_typed, values):
            for axis, name in enumerate(dims(value)):
                if isinstance(name, str) and name not in self._first:
                    self._first[name] = Size(name, measure(leaf(value), axis))

    def range_of(self, marker: ir.Node) -> Range:
        """For the markers in their order. A later node may wait for the check, and so cannot give it a size."""
        for node in itertools.takewhile(lambda x: x is not marker, self._unseen):
            self._note(node.outputs)
        length, count = map(self._size, inputs(marker)[1:])
        wraps, has_low, has_high = (bool(attribute(marker, name)) for name in ("wraps", "has_low", "has_high"))
        return Range(length, wraps, count, has_low, has_high)

    def _size(self, value: ir.Value) -> Dim:
        held = self._knowledge.contents(value)
        known = None if held is None else held.item()
        if isinstance(known, int):
            return known
        measured = Size.fresh(Tensor(INT64, (1,), value=value, holds_sizes=True))
        return self._first.setdefault(known or value, measured)
