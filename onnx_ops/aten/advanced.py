"""Advanced indexing: `x[i, :, mask]`, to read and to assign."""

from __future__ import annotations

import dataclasses

from onnx_ops import targets
from onnx_ops.aten import checks
from onnx_ops.aten.checks import Scalar
from onnx_ops.errors import require
from onnx_ops.lowering import emit, masks, reduce
from onnx_ops.lowering.combine import Reduction
from onnx_ops.lowering.expression import BOOL, INT64, Shape, Tensor, cast, product
from onnx_ops.lowering.indices import Key, is_mask, key_plan, merge_masked_axes, row_mask
from onnx_ops.lowering.plan import Plan
from onnx_ops.lowering.read import read
from onnx_ops.lowering.strategy import Strategy, cheapest
from onnx_ops.lowering.write import fitted, write
from onnx_ops.registry import aten_op


@aten_op("index.Tensor", "index.Tensor_hacked_twin", "_unsafe_index.Tensor", "_unsafe_index.Tensor_hacked_twin")
def aten_index(self: Tensor, indices: Key) -> Tensor:
    """`self[indices]`, where None keeps an axis whole."""
    return select(self, indices)


@aten_op("index_put.default", "index_put.hacked_twin", "_unsafe_index_put.default", "_unsafe_index_put.hacked_twin")
def aten_index_put(self: Tensor, indices: Key, values: Tensor, accumulate: bool = False) -> Tensor:
    """A copy of `self` after `self[indices] = values`, or `+=` with every repeat counted."""
    return _put(self, indices, values, Reduction("sum", self.dtype) if accumulate else None)


@aten_op("_unsafe_masked_index.default")
def aten_unsafe_masked_index(self: Tensor, mask: Tensor, indices: Key, fill: Scalar) -> Tensor:
    """`self[indices]` where the mask is set, and `fill` elsewhere. There the indices may be out of range."""
    checks.bool_mask(mask)
    value = checks.scalar(fill, self.dtype)
    if self.numel == 0:
        stand_in = Tensor(
            self.dtype, tuple(1 if i < len(indices) and indices[i] else n for i, n in enumerate(self.shape))
        )
        return emit.expand(value, key_plan(stand_in, indices).shape)
    return masks.fill(select(self, _clamped(self, indices)), ~mask, value)


@aten_op("_unsafe_masked_index_put_accumulate.default")
def aten_unsafe_masked_index_put_accumulate(self: Tensor, mask: Tensor, indices: Key, values: Tensor) -> Tensor:
    """Add `values` at `indices` where the mask is set. Elsewhere the indices may be out of range."""
    checks.bool_mask(mask)
    if self.numel == 0:
        return self
    return _put(self, _clamped(self, indices), emit.where(~mask, 0, values), Reduction("sum", self.dtype))


def _clamped(self: Tensor, key: Key) -> Key:
    require(len(key) <= self.rank, f"too many indices for a tensor of rank {self.rank}")
    for index in filter(None, key):
        checks.integer_index(index)
    return [
        index and emit.where(index < 0 - length, 0, emit.where(index < length, index, length - 1))
        for index, length in zip(key, self.shape, strict=False)
    ]


def select(self: Tensor, key: Key) -> Tensor:
    plan, shape = _plan(self, key)
    return emit.reshape(read(plan), shape) if len(shape) != 1 else emit.flatten(read(plan))


def _lone_mask(key: Key) -> tuple[int, Tensor] | None:
    """The first axis and the mask, if the key holds one mask and otherwise only None."""
    given = [(axis, entry) for axis, entry in enumerate(key) if entry]
    return given[0] if len(given) == 1 and is_mask(given[0][1]) else None


def _plan(self: Tensor, key: Key) -> tuple[Plan, Shape]:
    """A plan and the shape of `self[key]`. They differ when an expanded mask is read as whole rows."""
    plan = key_plan(self, key)  # also checks the whole mask's shape
    if lone := _lone_mask(key):
        axis, mask = lone
        rows = row_mask(mask)
        plan = key_plan(self, [*key[:axis], rows])
        end = axis + 1 + mask.rank - rows.rank
        return plan, (*plan.shape[:axis], product(plan.shape[axis:end]), *plan.shape[end:])
    return plan, plan.shape


def _put(self: Tensor, key: Key, values: Tensor, reduction: Reduction | None) -> Tensor:
    lone = _lone_mask(key)
    if lone and values.numel == 1 and not reduction:
        values = cast(values, self.dtype)  # PyTorch makes a masked_fill of this, which converts
    checks.same_dtype(self, values)
    view, _ = merge_masked_axes(self, key)
    fill_value = None
    if lone and not reduction:
        axis, mask = lone
        per_element = fitted(values, (*view.shape[:axis], emit.size_of(Tensor(INT64, ())), *view.shape[axis + 1 :]))
        if per_element.shape[axis] == 1:
            shape = per_element.shape
            fill_value = emit.reshape(per_element, (*shape[:axis], *(1,) * mask.rank, *shape[axis + 1 :]))

    def filled() -> Tensor:
        assert lone and fill_value
        mask = emit.placed(cast(lone[1].compact, BOOL), lone[0], self.rank)
        # This mask does not broadcast, so its dynamic sizes are those of the data under other names.
        shape = tuple(1 if dim == 1 else whole for dim, whole in zip(mask.shape, self.shape, strict=True))
        return masks.fill(self, dataclasses.replace(mask, shape=shape), fill_value)

    def by_plan() -> Tensor:
        plan, shape = _plan(self, key)
        rows = values if shape == plan.shape else emit.reshape(emit.expand(fitted(values, shape), shape), plan.shape)
        return emit.reshape(reduce.accumulate(plan, rows, reduction) if reduction else write(plan, rows), self.shape)

    masked = any(map(is_mask, key))
    return cheapest(
        Strategy("put by fill", filled, fill_value is not None),
        Strategy("put by plan", by_plan, targets.current().has_nonzero or not masked),
        Strategy("put by padding", lambda: masks.put_without_nonzero(self, key, values, reduction), masked),
    )
