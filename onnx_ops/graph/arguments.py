"""Turn the graph values that a function is called with into tensors, noting how they were computed."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from onnxscript import ir

from onnx_ops.errors import require
from onnx_ops.graph import emit
from onnx_ops.graph.expression import BOOL, INT32, INT64, Dim, Size, Tensor, binary, measure, padded

# Operators that an optimizer may remove, leaving their input in their place.
_REMOVABLE = frozenset(
    {"Identity", "Cast", "CastLike", "Reshape", "Expand", "Tile", "Slice", "Concat", "Squeeze", "Unsqueeze"}
    | {"Add", "Sub", "Mul", "Div", "Transpose"}
)


def tensors(values: Sequence[ir.Value]) -> dict[ir.Value, Tensor]:
    sizes: dict[str, Size] = {}
    # Plain values go first: measuring a size on an Expand would keep that Expand in the graph.
    order = sorted(values, key=lambda value: _broadcast_source(value) is not None)
    return {value: _tensor(value, sizes) for value in order}


def _tensor(value: ir.Value, sizes: dict[str, Size]) -> Tensor:
    require(value.dtype is not None and value.shape is not None, f"the type and rank of {value.name!r} must be known")
    assert value.dtype is not None and value.shape is not None
    negated = value.dtype == BOOL and _may_become(value, "Not")
    leaf = Tensor(value.dtype, (), value=value, lifted=_is_literal(value), negated=negated)
    source = _broadcast_source(value)
    small = source and _tensor(source[1], sizes).compact
    small = small and emit.reshape(small, padded(small.shape, len(value.shape)))
    shape: list[Dim] = []
    for axis, dim in enumerate(value.shape):
        if isinstance(dim, int):
            shape.append(dim)
            continue
        length = measure(leaf, axis)
        if source and small and small.shape[axis] == 1:
            # Both Expand's shape and Tile's repeats then hold the length. They align on the last axis.
            back = axis - len(value.shape)
            length = emit.sliced(Tensor(INT64, (0,), value=source[0].inputs[1]), 0, back, back + 1 or emit.END, 1)
        shape.append(sizes.setdefault(dim.value, Size(dim.value, length)) if dim.value else Size.fresh(length))
    tensor = dataclasses.replace(leaf, shape=tuple(shape))
    if small and all(dim in (1, whole) for dim, whole in zip(small.shape, shape, strict=True)):
        return dataclasses.replace(tensor, unexpanded=small)
    if tensor.rank == 1 and tensor.dtype in (INT32, INT64) and _may_become(value, "Range"):
        # ONNX Runtime fuses Range and Gather into a Slice, which misreads negative bounds and checks none.
        return binary("Max", tensor, tensor)
    return tensor


def _broadcast_source(value: ir.Value) -> tuple[ir.Node, ir.Value] | None:
    """The Expand or Tile that made `value`, and the value of known shape that it enlarged."""
    node = value.producer()
    while node and node.domain == "" and node.op_type in ("Identity", "Cast") and node.inputs[0]:
        if node.inputs[0].dtype != value.dtype:
            return None
        node = node.inputs[0].producer()
    if not node or node.domain != "" or node.op_type not in ("Expand", "Tile"):
        return None
    small = node.inputs[0]
    padding = small and small.producer()
    if small and small.shape is None and padding and padding.op_type == "Expand" and _is_all_ones(padding.inputs[1]):
        small = padding.inputs[0]  # how torchlib's `repeat` raises the rank
    return (node, small) if small and small.shape is not None and small.dtype is not None else None


def _is_literal(value: ir.Value) -> bool:
    while (node := value.producer()) and node.op_type in ("Identity", "Cast", "Expand") and node.inputs[0]:
        value = node.inputs[0]
    return ir.convenience.get_const_tensor(value) is not None or "lifted_tensor" in (value.name or "")


def _is_all_ones(value: ir.Value | None) -> bool:
    known = ir.convenience.get_const_tensor(value) if value else None
    return known is not None and bool((known.numpy() == 1).all())


def _may_become(value: ir.Value, operator: str) -> bool:
    pending, seen = [value], set()
    while pending:
        node = pending.pop().producer()
        if node and node.op_type == operator:
            return True
        if node and node.op_type in _REMOVABLE and node not in seen:
            seen.add(node)
            pending.extend(x for x in node.inputs if x)
    return False
