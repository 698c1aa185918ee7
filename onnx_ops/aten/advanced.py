"""Advanced indexing: `x[i, :, mask]`, to read and to assign."""

from __future__ import annotations

from onnx_ops.aten import checks
from onnx_ops.aten.checks import Scalar
from onnx_ops.aten.registry import aten_op
from onnx_ops.errors import require
from onnx_ops.graph import emit, ranges
from onnx_ops.graph.expression import Tensor, broadcast
from onnx_ops.lowering.indexing import masks
from onnx_ops.lowering.indexing.indices import Key, is_mask, key_plan
from onnx_ops.lowering.keys import put, select
from onnx_ops.lowering.reducing.combine import Reduction


@aten_op(
    "index.Tensor",
    "index.Tensor_hacked_twin",
    "_unsafe_index.Tensor",
    "_unsafe_index.Tensor_hacked_twin",
    broadcasts=True,
)
def aten_index(self: Tensor, indices: Key) -> Tensor:
    """`self[indices]`, where None keeps an axis whole.

    Args:
        self: The tensor to read.
        indices: For each leading axis, integer positions, a mask or None.

    Example:
        >>> onnx_ops.aten_index(np.array([[1, 2], [3, 4]]), [None, np.array([-1])]).tolist()
        [[2], [4]]
    """
    return select(self, _in_range(self, indices))


@aten_op(
    "index_put.default",
    "index_put.hacked_twin",
    "_unsafe_index_put.default",
    "_unsafe_index_put.hacked_twin",
    broadcasts=True,
)
def aten_index_put(self: Tensor, indices: Key, values: Tensor, accumulate: bool = False) -> Tensor:
    """A copy of `self` after `self[indices] = values`, or `+=` with every repeat counted.

    Args:
        self, indices: As for `aten_index`.
        values: They broadcast to the shape of `self[indices]`.
        accumulate: Whether to add instead of overwriting.

    Example:
        >>> onnx_ops.aten_index_put(np.array([0, 0]), [np.array([1, 1])], np.array(5), True)
        array([ 0, 10])
    """
    return put(self, _in_range(self, indices), values, Reduction("sum", self.dtype) if accumulate else None)


@aten_op("_unsafe_masked_index.default", broadcasts=True)
def aten_unsafe_masked_index(self: Tensor, mask: Tensor, indices: Key, fill: Scalar) -> Tensor:
    """`self[indices]` where the mask is set, and `fill` elsewhere. There the indices may be out of range.

    Args:
        self, indices: As for `aten_index`, with no masks among the indices.
        mask: It broadcasts to the result.
        fill: A number.

    Example:
        >>> onnx_ops.aten_unsafe_masked_index(np.array([5, 6]), np.array([True, False]), [np.array([1, 9])], 0)
        array([6, 0])
    """
    checks.bool_mask(mask)
    value = checks.scalar(fill, self.dtype)
    if self.numel == 0:
        stand_in = Tensor(
            self.dtype, tuple(1 if i < len(indices) and indices[i] is not None else n for i, n in enumerate(self.shape))
        )
        return emit.expand(value, key_plan(stand_in, indices).shape)
    return masks.fill(select(self, _clamped(self, indices)), ~mask, value)


@aten_op("_unsafe_masked_index_put_accumulate.default", broadcasts=True)
def aten_unsafe_masked_index_put_accumulate(self: Tensor, mask: Tensor, indices: Key, values: Tensor) -> Tensor:
    """Add `values` at `indices` where the mask is set. Elsewhere the indices may be out of range.

    Args:
        self, indices, values: As for `aten_index_put`, with no masks among the indices.
        mask: It broadcasts with the values.

    Example:
        >>> x, mask = np.array([5, 6]), np.array([True, False])
        >>> onnx_ops.aten_unsafe_masked_index_put_accumulate(x, mask, [np.array([1, 9])], np.array(1))
        array([5, 7])
    """
    checks.bool_mask(mask)
    if self.numel == 0:
        return self
    return put(self, _clamped(self, indices), emit.where(~mask, 0, values), Reduction("sum", self.dtype))


def _in_range(self: Tensor, key: Key) -> Key:
    batch = broadcast(*[entry.shape for entry in key if entry is not None and not is_mask(entry)] or [()])
    found, axis = [], 0
    for entry in key:
        if entry is not None and axis < self.rank:
            entry = ranges.checked(entry, self.shape[axis], wraps=True, batch=batch)
        found.append(entry)
        axis += entry.rank if entry is not None and is_mask(entry) else 1
    return found


def _clamped(self: Tensor, key: Key) -> Key:
    require(len(key) <= self.rank, f"too many indices for a tensor of rank {self.rank}")
    for index in (entry for entry in key if entry is not None):
        checks.integer_index(index)
    return [
        None if index is None else emit.where(index < 0 - length, 0, emit.where(index < length, index, length - 1))
        for index, length in zip(key, self.shape, strict=False)
    ]
