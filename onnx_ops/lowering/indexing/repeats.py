"""Which value counts where several are written to one element: within a write, or by one write after another."""

from __future__ import annotations

import dataclasses
import functools
import operator

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import emit
from onnx_ops.graph.expression import INT32, INT64, Dim, Tensor, at_most, cast, product
from onnx_ops.lowering.choice import Way, cheapest
from onnx_ops.lowering.indexing import addressing
from onnx_ops.lowering.indexing.edits import Edit
from onnx_ops.lowering.indexing.plan import Plan
from onnx_ops.targets import Strategy, tuning


def agreeing(edit: Edit) -> Tensor:
    """A write's values in full, such that the order of writing them cannot matter."""
    values = emit.expand(edit.values, edit.plan.shape)
    return values if edit.repeats_agree or product(edit.plan.batch) == 1 else _last_values(edit.plan, values)


def _last_values(plan: Plan, values: Tensor) -> Tensor:
    """Give every repeat of an index the value of the last."""
    offsets, length = addressing.batch_offsets(plan)
    shape = (*plan.shape[: plan.position], emit.flatten(offsets).numel, *plan.shape[plan.position + offsets.rank :])
    return emit.gather(emit.reshape(values, shape), plan.position, last_writers(offsets, length))


def last_writers(offsets: Tensor, length: Dim) -> Tensor:
    """For each offset, the flat position of its last repeat. On a GPU it is some one repeat, the same for all."""
    flat = emit.flatten(offsets)

    def by_comparing() -> Tensor:
        places = emit.modulo(cast(flat, INT64), length)
        return emit.reshape(_match_by_comparing(places, places, 0), offsets.shape)

    is_few = flat.numel != 0 and at_most(flat.numel, tuning().tuple_cost)
    return cheapest(
        Way(Strategy.LAST_BY_COMPARING, by_comparing, is_few, not at_most(length, tuning().small)),
        Way(Strategy.LAST_BY_TABLE, lambda: _match_by_table(offsets, flat, length, 0)),
    )


# These number the `offered` offsets from `first` on, and give each `wanted` one the number of its last match, or 0.


def _match_by_comparing(wanted: Tensor, offered: Tensor, first: int) -> Tensor:
    matches = cast(emit.placed(wanted, 0, 2).equals(offered), ir.DataType.FLOAT)
    numbers = cast(emit.iota(offered.numel, start=first), matches.dtype)
    return cast(emit.reduced("ReduceMax", matches * numbers, 1), INT64)


def _match_by_table(wanted: Tensor, offered: Tensor, length: Dim, first: int) -> Tensor:
    dtype = INT32 if at_most(offered.numel, 2**31 - 2) or not targets.current().has_64_bits else INT64
    numbers = emit.iota(offered.numel, dtype=dtype, start=first)
    return emit.lookup(emit.scatter_elements(emit.full((length,), 0, dtype), 0, offered, numbers), wanted)


def patched(plan: Plan, contents: Tensor, later: Edit) -> Tensor:
    """What the plan selects after a write to its data, given the `contents` that it selects before."""
    depth, shape = max(plan.last, later.plan.last) + 1, plan.data.shape
    wanted, offered = _row_numbers(plan, depth), _row_numbers(later.plan, depth)
    count, written = wanted.numel, offered.numel
    is_cheap = at_most(written, tuning().long_row) or at_most(count * written, tuning().block)
    match = cheapest(
        Way(Strategy.LAST_BY_COMPARING, lambda: _match_by_comparing(wanted, offered, 1), is_cheap and count != 0),
        Way(Strategy.LAST_BY_TABLE, lambda: cast(_match_by_table(wanted, offered, product(shape[:depth]), 1), INT64)),
    )
    old, new = emit.reshape(contents, (count, *shape[depth:])), emit.reshape(agreeing(later), (written, *shape[depth:]))
    origins = emit.where(match > 0, match + (count - 1), emit.iota(count))
    return emit.reshape(emit.gather(emit.concat([old, new], 0), 0, origins), plan.shape)


def overridden(edit: Edit, later: Edit) -> Edit:
    """The write with the values of a later one wherever they meet, so that both can be made at once."""
    return dataclasses.replace(edit, values=patched(edit.plan, agreeing(edit), later), repeats_agree=True, tuples={})


def _row_numbers(plan: Plan, depth: int) -> Tensor:
    """Of each row that the plan selects, where the first `depth` axes of the data count the rows."""
    shape, grid = plan.data.shape, addressing.grid(plan, depth)
    terms = [
        addressing.checked(column, shape[axis]) * product(shape[axis + 1 : depth])
        for axis, column in enumerate(addressing.columns(plan, depth))
    ]
    return emit.reshape(emit.expand(functools.reduce(operator.add, terms), grid), (product(grid),))
