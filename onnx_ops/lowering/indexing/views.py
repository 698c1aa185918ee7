"""Reading a view, and writing one back, with an eye on the reads and writes before it.

PyTorch traces a write through a view as three ops: take the view, write to it, and put it back. Each would copy.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator

from onnx_ops import targets
from onnx_ops.graph import emit, guards, history
from onnx_ops.graph.expression import Dim, Size, Tensor, at_most, exceeds, product, replaced, vector
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.indexing.edits import Cut, Edit, View, are_apart, are_same, is_part_of_an_input, narrowed_first
from onnx_ops.lowering.indexing.layers import may_be_few, read_past_writes
from onnx_ops.lowering.indexing.plan import Plan
from onnx_ops.lowering.indexing.repeats import agreeing, overridden
from onnx_ops.lowering.indexing.write import suits_tuples, write, write_together
from onnx_ops.targets import Strategy, tuning


def viewed(x: Tensor, cut: Cut, read: Callable[[Tensor, int], Tensor], most: Dim = 1) -> Tensor:
    """`read(x, cut.axis)`, which takes this cut, of `most` positions at most.

    It reads past writes to other parts, so that those can be joined.
    """
    if cut.is_whole(x):
        return x
    source = x
    for edit in _edits(x):
        if are_apart(edit.box, cut.box):
            source = edit.plan.data
            continue
        if edit.cut and edit.block is not None and (inner := cut.within(edit.cut)):
            return history.noted(inner.of(edit.block), View(x, cut))
        break

    def further(base: Tensor, axis: int) -> Tensor:
        return viewed(base, dataclasses.replace(cut, axis=axis), read, most)

    early = narrowed_first(source, cut.axis, most, further)
    if early is None:
        early = _read_past_writes(source, cut, most)
    return history.noted(read(source, cut.axis) if early is None else early, View(x, cut, source))


def _read_past_writes(x: Tensor, cut: Cut, most: Dim) -> Tensor | None:
    rows = read_past_writes(Plan(x, {cut.axis: cut.index(x.shape[cut.axis])}, cut.axis), most)
    return emit.reshape(rows, replaced(x.shape, cut.axis)) if rows is not None and cut.drops_axis else rows


def _edits(x: Tensor) -> Iterator[Edit]:
    """The writes that led to `x`, the last one first."""
    for _ in range(tuning().most_edits):
        if not (edit := history.recall(x, Edit)):
            return
        yield edit
        x = edit.plan.data


def written_back(x: Tensor, cut: Cut, view: Tensor) -> Tensor:
    """`x` with this cut replaced by `view`. Running off the end fails at run time."""
    axis, length = cut.axis, x.shape[cut.axis]
    block = emit.reshape(view, replaced(x.shape, axis, cut.count))
    if cut.count == length and (cut.box or not cut.drops_axis):
        return block
    plain = Edit(Plan(x, {axis: cut.index(length)}, axis), block, True, cut.box, cut, block)
    folded = _folded(plain, cut, view)
    is_folded = folded is not None and suits_tuples(folded.plan)
    edit = _in_company(folded if folded and is_folded else plain)
    joins = is_folded or bool(edit.company)

    def together() -> Tensor:
        for bypassed in (view, *(other.plan.data for other in (*edit.company, edit)[1:])):
            guards.adopt(bypassed)
        return write_together([*edit.company, edit])

    can_splice = cut.step == 1 and at_most(0, cut.first) and at_most(cut.first + cut.count, length)
    splice_pays = not (joins and 0 not in edit.plan.shape) and _splice_pays(plain, axis)
    result = cheapest(
        Way(Strategy.WRITE_TOGETHER, together, 0 not in edit.plan.shape, joins),
        Way(Strategy.SPLICE, lambda: _spliced(axis, *_pieces(plain)), can_splice, splice_pays),
        Way(Strategy.INTERLEAVE, lambda: _interleaved(x, cut, block), _is_comb(cut, length), splice_pays),
        Way(Strategy.SLICE_BY_INDEX, lambda: write(plain.plan, block)),
    )
    return history.noted(result, edit)


def _splice_pays(edit: Edit, axis: int) -> bool:
    """Splicing copies the rest twice, which pays when a scatter would crawl through short rows, as on a CPU."""
    x = edit.plan.data
    if at_most(x.numel, tuning().small):
        return True
    crawls = at_most(product(x.shape[axis + 1 :]), tuning().short_row) and targets.current().minds_cpu
    if not crawls or isinstance(x.shape[axis], Size):
        return False
    counts = [cut.count for cut, _ in _pieces(edit)[1]]
    return not exceeds(x.shape[axis], tuning().splice_share * len(counts) * sum(counts))


def _is_comb(cut: Cut, length: Dim) -> bool:
    """Whether it takes one position of every step, all along the axis."""
    return bool(cut.box) and exceeds(cut.step, 1) and exceeds(cut.step, cut.first) and length == cut.count * cut.step


def _interleaved(x: Tensor, cut: Cut, block: Tensor) -> Tensor:
    """With the axis folded into rows of one step, the cut is a column."""
    column = Cut(cut.axis + 1, cut.first)
    folded, block = (emit.reshape(y, replaced(x.shape, cut.axis, cut.count, n)) for y, n in ((x, cut.step), (block, 1)))
    return emit.reshape(_spliced(column.axis, [folded], [(column, block)]), x.shape)


def _folded(outer: Edit, cut: Cut, view: Tensor) -> Edit | None:
    """If `view` is this very cut after a write: that write, as one to the whole."""
    inner = history.recall(view, Edit)
    origin = inner and history.recall(inner.plan.data, View)
    whole = outer.plan.data
    if not (inner and origin and origin.cut == cut and are_same(origin.base, whole)):
        return None
    if cut.drops_axis:
        box = {axis + (axis >= cut.axis): span for axis, span in inner.box.items()}
    else:
        box = {axis: span for axis, span in inner.box.items() if axis != cut.axis}
    return Edit(cut.lifted(inner.plan, whole), agreeing(inner), True, box | cut.box, cut, outer.block)


def _in_company(edit: Edit) -> Edit:
    """The write, with those just before it that can be made at the same time."""
    last = history.recall(edit.plan.data, Edit)
    if last is None or not (suits_tuples(edit.plan) and suits_tuples(last.plan)):
        return edit
    company, overlaps = [], 0
    for other in reversed((*last.company, last)):
        if are_apart(other.box, edit.box):
            company.append(other)
        elif overlaps < tuning().most_overlaps and _are_small_writes_to_a_cache(other, edit):
            company.append(overridden(other, edit))
            overlaps += 1
        else:
            break
    return dataclasses.replace(edit, company=tuple(reversed(company))) if len(company) < tuning().most_edits else edit


def _are_small_writes_to_a_cache(*edits: Edit) -> bool:
    """Only then does joining them spare more than it costs to find where they meet."""
    are_small = all(0 not in edit.plan.shape and may_be_few(edit.plan) for edit in edits)
    return are_small and is_part_of_an_input(edits[0].plan.data)


def _pieces(edit: Edit) -> tuple[list[Tensor], list[tuple[Cut, Tensor]]]:
    """Ever earlier states of a tensor, and the blocks along one axis in which the last differs from the result."""
    assert edit.cut and edit.block is not None
    states, pieces = [edit.plan.data], [(edit.cut, edit.block)]
    hull = edit.cut.box  # most writes lie beyond all the later ones, which spares comparing them with each
    for earlier in _edits(edit.plan.data):
        cut, block = earlier.cut, earlier.block
        if not (cut and block is not None and cut.box and cut.step == 1 and cut.axis == edit.cut.axis):
            break
        if are_apart(cut.box, hull) or all(are_apart(cut.box, later.box) for later, _ in pieces):
            pieces.append((cut, block))
            ends = [end for box in (hull, cut.box) for end in (box[cut.axis].start, box[cut.axis].stop)]
            hull = {cut.axis: range(min(ends), max(ends))}
        elif not any(cut.within(later) for later, _ in pieces):
            break
        states.append(earlier.plan.data)
    return states, pieces


def _spliced(axis: int, states: list[Tensor], pieces: list[tuple[Cut, Tensor]]) -> Tensor:
    for bypassed in states[:-1]:
        guards.adopt(bypassed)
    cuts, blocks = zip(*sorted(pieces, key=lambda piece: piece[0].box[axis].start if piece[0].box else 0), strict=True)
    starts: list[Dim] = [0, *(cut.first + cut.count for cut in cuts)]
    stops: list[Dim] = [*(cut.first for cut in cuts), states[0].shape[axis]]
    gaps = [emit.sliced(states[-1], axis, a, b, b - a) for a, b in zip(starts, stops, strict=True)]
    parts = [x for x in (gaps[0], *itertools.chain(*zip(blocks, gaps[1:], strict=True))) if x.shape[axis] != 0]
    shape = states[0].shape
    if at_most(product(shape[axis:]), 4 * tuning().short_row) and not at_most(product(shape), tuning().small):
        old = emit.split(states[-1], axis, vector(x.shape[axis] for x in parts))  # Slice has a cost for each row
        parts = [x if x in set(blocks) else same for x, same in zip(parts, old, strict=True)]
    return emit.concat(parts or gaps, axis)
