"""The ops that take a mask."""

from __future__ import annotations

from onnx_ops.aten import checks
from onnx_ops.aten.checks import Scalar
from onnx_ops.aten.registry import aten_op
from onnx_ops.graph import emit
from onnx_ops.graph.expression import Tensor, broadcast
from onnx_ops.lowering.indexing import masks
from onnx_ops.lowering.keys import select


@aten_op("masked_fill.Scalar", "masked_fill.Tensor", broadcasts=True)
def aten_masked_fill(self: Tensor, mask: Tensor, value: Scalar) -> Tensor:
    """`value` where the mask is set, and `self` elsewhere.

    Args:
        self, mask: A tensor and a bool tensor, which broadcast together.
        value: A number or a 0-d tensor.

    Example:
        >>> onnx_ops.aten_masked_fill(np.array([5, 6]), np.array([True, False]), 0)
        array([0, 6])
    """
    checks.bool_mask(mask)
    return masks.fill(self, mask, checks.scalar(value, self.dtype))


@aten_op("masked_select.default", broadcasts=True)
def aten_masked_select(self: Tensor, mask: Tensor) -> Tensor:
    """The elements where the mask is set, as a 1-d tensor.

    Args:
        self, mask: A tensor and a bool tensor, which broadcast together.

    Example:
        >>> onnx_ops.aten_masked_select(np.array([5, 6]), np.array([True, False]))
        array([5])
    """
    self, mask = _broadcast(self, mask)
    return select(self, [mask])


@aten_op("masked_scatter.default", broadcasts=True)
def aten_masked_scatter(self: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`self` with successive elements of `source` where the mask is set.

    Args:
        self, mask: A tensor and a bool tensor, which broadcast together.
        source: At least as many elements as the mask selects.

    Example:
        >>> onnx_ops.aten_masked_scatter(np.array([0, 0, 0]), np.array([True, False, True]), np.array([5, 6]))
        array([5, 0, 6])
    """
    checks.same_dtype(self, source)
    return masks.scatter_in_order(*_broadcast(self, mask), source)


@aten_op("nonzero.default")
def aten_nonzero(self: Tensor) -> Tensor:
    """The coordinates of the non-zero elements, one row for each.

    Args:
        self: A tensor of any type.

    Example:
        >>> onnx_ops.aten_nonzero(np.array([[0, 3], [4, 0]])).tolist()
        [[0, 1], [1, 0]]
    """
    # Runtimes disagree on NonZero of a 0-d tensor.
    found = emit.transpose(emit.nonzero(checks.at_least_1d(self)), (1, 0))
    return emit.cropped(found, (found.shape[0], self.rank))


@aten_op("_is_all_true.default")
def is_all_true(self: Tensor) -> Tensor:
    """What `torch._check_tensor_all` leaves in a graph. The exporter drops the assertion that reads it."""
    checks.bool_mask(self)
    return emit.reshape(emit.none_set(~self), ())


def _broadcast(self: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    checks.bool_mask(mask)
    shape = broadcast(self.shape, mask.shape)
    return emit.expand(self, shape), emit.expand(mask, shape)
