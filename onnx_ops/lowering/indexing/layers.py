"""Reading a few rows of a cache's layer without making the layer, which would copy it.

The rows come from the cache as it was, and are then patched with what was written since. So the writes can still be
made together at the end, in place.
"""

from __future__ import annotations

import dataclasses

from onnx_ops import targets
from onnx_ops.graph import emit, guards, history
from onnx_ops.graph.expression import Dim, Tensor, at_most, exceeds, is_static, product
from onnx_ops.lowering.indexing import addressing
from onnx_ops.lowering.indexing.edits import Edit, View, is_part_of_an_input
from onnx_ops.lowering.indexing.plan import Index, Plan
from onnx_ops.lowering.indexing.repeats import patched
from onnx_ops.targets import tuning


def tuples_pay(data: Tensor) -> bool:
    """GatherND lacks some types, and on CUDA it waits for the device to check its indices."""
    return emit.has_kernel("GatherND", data) and not (targets.current().is_captured and is_static(data))


def may_be_few(plan: Plan, most: Dim | None = None) -> bool:
    """Whether it may select a small share of a layer. `most` is a limit on its number of positions."""
    count = product(plan.batch) if most is None else most
    has_long_rows = not at_most(plan.row, tuning().tuple_cost // 8)
    if not (isinstance(count, int) or has_long_rows):
        return False
    share = tuning().sparse_share if has_long_rows else tuning().tuple_cost
    return not exceeds(share * count, product(plan.data.shape[axis] for axis in plan.indices))


def is_layer(x: Tensor) -> bool:
    """Whether it is a view of a large input, with a few writes since at most."""
    return _writes_since_the_view(x) is not None and is_part_of_an_input(x)


def read_past_writes(plan: Plan, most: Dim | None = None) -> Tensor | None:
    """None unless the plan selects few rows of a layer."""
    if 0 in plan.shape or not (may_be_few(plan, most) and is_layer(plan.data)):
        return None
    is_surely_few = isinstance(product(plan.batch) if most is None else most, int)
    return _read(plan) if is_surely_few or _writes_since_the_view(plan.data) else None


def _writes_since_the_view(x: Tensor) -> int | None:
    for count in range(tuning().most_overlaps + 1):
        view, edit = history.recall(x, View), history.recall(x, Edit)
        if view and view.source is not None:
            return count
        if not edit or 0 in edit.plan.shape:
            break
        x = edit.plan.data
    return None


def _read(plan: Plan) -> Tensor:
    x = plan.data
    if _writes_since_the_view(x) is None:
        return _read_directly(plan)
    guards.adopt(x)
    view, edit = history.recall(x, View), history.recall(x, Edit)
    if view and view.source is not None:
        return _read(view.cut.lifted(plan, view.source))
    assert edit
    return patched(plan, _read(dataclasses.replace(plan, data=edit.plan.data)), edit)


def _read_directly(plan: Plan) -> Tensor:
    """With no table as long as an axis."""
    if tuples_pay(plan.data):
        return emit.gather_nd(plan.data, addressing.coordinates(plan, plan.last + 1), plan.shape)
    shape = plan.data.shape
    checked = {axis: Index(addressing.checked(x, shape[axis]), trusted=True) for axis, x in plan.indices.items()}
    return emit.gather(*addressing.linearized(dataclasses.replace(plan, indices=checked)))
