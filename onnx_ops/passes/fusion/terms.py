"""Building terms. Axes are counted within a row here, from 0.

A transpose is put off: each function works on the row as it lies, and transposes its result. So the transposes around a
convolution or a sampled map cancel, and nothing is moved.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

from onnx_ops.formats import programs
from onnx_ops.formats.programs import Term
from onnx_ops.graph.expression import Shape, Tensor, broadcast, replaced
from onnx_ops.passes.fusion import axes
from onnx_ops.passes.rules.rule import decline_unless


def as_it_lies(term: Term) -> tuple[Term, list[int]]:
    """The term before a last transpose, and the order of that."""
    if term.word != "transpose":
        return term, list(range(len(term.row)))
    return short_if(term.operands[0], term.is_short), [axis - 1 for axis in term.numbers]


def short_if(term: Term, is_short: bool) -> Term:
    return term if is_short == term.is_short else dataclasses.replace(term, is_short=is_short)


def transposed(term: Term, order: Sequence[int]) -> Term:
    row = tuple(term.row[axis] for axis in order)
    inner, earlier = as_it_lies(term)
    order = [earlier[axis] for axis in order]
    long = [axis for axis in order if inner.row[axis] != 1]
    if long == sorted(long):
        return _plainly_reshaped(inner, row)
    return Term("transpose", (inner,), tuple(axis + 1 for axis in order), row, is_short=term.is_short)


def moved(term: Term, source: int, destination: int) -> Term:
    order = [axis for axis in range(len(term.row)) if axis != source]
    return transposed(term, [*order[:destination], source, *order[destination:]])


def reshaped(term: Term, row: Shape) -> Term:
    if term.word != "transpose" or term.row == row:
        return _plainly_reshaped(term, row)
    inner, order = as_it_lies(term)
    lying = [axis for axis in axes.inverse(order) if term.row[axis] != 1]
    runs = axes.runs(term.row, row)
    if not all(run.before and axes.is_a_stretch(run.before, lying) for run in runs):
        return _plainly_reshaped(term, row)
    units = [axis for axis, dim in enumerate(row) if dim == 1]
    new = units + [axis for run in sorted(runs, key=lambda run: lying.index(run.before[0])) for axis in run.after]
    return transposed(_plainly_reshaped(inner, tuple(row[axis] for axis in new)), axes.inverse(new))


def _plainly_reshaped(term: Term, row: Shape) -> Term:
    if term.row == row:
        return term
    if term.word == "reshape" and _can_copy(term.operands[0].row, row):
        return _plainly_reshaped(short_if(term.operands[0], term.is_short), row)
    decline_unless(_can_copy(term.row, row), "a size is unknown")
    decline_unless(len(row) < programs.MOST_AXES, "its rows have too many axes")
    numbers = tuple(dim if isinstance(dim, int) else -1 - term.row.index(dim) for dim in row)
    return Term("reshape", (term,), numbers, row, is_short=term.is_short)


def _can_copy(before: Shape, after: Shape) -> bool:
    return all(dim in before or isinstance(dim, int) for dim in after) and 0 not in after


def applied(function: str, *operands: Term | float) -> Term:
    terms = [x if isinstance(x, Term) else programs.number(x) for x in operands]
    row = broadcast(*(term.row for term in terms))
    orders = {tuple(as_it_lies(term)[1]) for term in terms if term.row == row}
    order = list(orders.pop() if len(orders) == 1 else range(len(row)))
    if order == sorted(order):
        return Term(function, tuple(terms), row=row)
    lying = tuple(transposed(term, axes.inverse(order)) if term.row else term for term in terms)
    return transposed(Term(function, lying, row=broadcast(*(term.row for term in lying))), order)


def _along(term: Term, axis: int, make: Callable[[Term, int], Term]) -> Term:
    inner, order = as_it_lies(term)
    return transposed(short_if(make(inner, order[axis]), term.is_short), order)


def folded(word: str, term: Term, along: Sequence[int]) -> Term:
    """Its "sum", "amax" or "amin". The axes stay, with size 1."""

    def fold(inner: Term, axis: int) -> Term:
        return Term(word, (inner,), (axis + 1,), replaced(inner.row, axis, 1))

    return functools.reduce(lambda total, axis: _along(total, axis, fold), sorted(along, reverse=True), term)


def sliced(term: Term, axis: int, start: int, stop: int) -> Term:
    def cut(inner: Term, axis: int) -> Term:
        return Term("slice", (inner,), (axis + 1, start, stop), replaced(inner.row, axis, stop - start))

    return _along(term, axis, cut)


def joined(parts: Sequence[Term], axis: int, checks: tuple[Tensor, ...] = ()) -> Term:
    order = next((as_it_lies(part)[1] for part in parts if part.word == "transpose"), as_it_lies(parts[0])[1])
    own_axis = order[axis]

    def join(front: Term, back: Term) -> Term:
        length = front.row[own_axis] + back.row[own_axis]
        return Term("join", (front, back), (own_axis + 1,), replaced(front.row, own_axis, length), checks=checks)

    return transposed(functools.reduce(join, (transposed(part, axes.inverse(order)) for part in parts)), order)


def multiplied(term: Term, matrix: Term, axis: int) -> Term:
    """The product along one axis of a row. The matrix has a row for each element on that axis."""
    depth, columns = matrix.row
    if 1 in (depth, columns):  # as in an outer product and in a gate
        factor = reshaped(matrix, replaced((1,) * len(term.row), axis, depth * columns))
        products = applied("mul", term, factor)
        return products if depth == 1 else folded("sum", products, [axis])

    def multiply(inner: Term, axis: int) -> Term:
        last = len(inner.row) - 1
        rows = moved(inner, axis, last)
        return moved(Term("matmul", (rows, matrix), row=(*rows.row[:-1], columns)), last, axis)

    return _along(term, axis, multiply)
