"""The shape of a node's result, from those of its inputs.

Inference asks this with sizes that are only names, and pruning with sizes that it can measure. Where an expression
has the rule already, as for a broadcast or a Gather, it is taken from there.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from onnxscript import ir

from onnx_ops.errors import TranslationError
from onnx_ops.formats.families import Kernel, kernel_of
from onnx_ops.graph import emit, nodes
from onnx_ops.graph.expression import (
    Dim,
    Shape,
    Size,
    Tensor,
    broadcast,
    if_less,
    larger,
    product,
    smaller,
    static_part,
)
from onnx_ops.graph.nodes import attribute, inputs, is_standard, is_typed, stored

Partial = Sequence[Dim | None]  # None is a size of which a rule knows nothing


@dataclasses.dataclass(frozen=True)
class Operation:
    node: ir.Node
    tensor: Callable[[ir.Value], Tensor]  # of a typed input
    sizes: Callable[[ir.Value], Shape | None]  # that an input holds
    known: Sequence[int | None] | None  # of the result, from elsewhere

    def operand(self, position: int) -> Tensor:
        return self.tensor(inputs(self.node)[position])

    def asked(self, position: int) -> Shape | None:
        return self.sizes(inputs(self.node)[position])


def of_result(call: Operation) -> Partial | None:
    """None if there is no rule, or if the node would fail."""
    kernel = kernel_of(call.node)
    rule = _RULES.get(call.node.op_type) if is_standard(call.node) else None
    try:
        if kernel:
            return _of_kernel(call, kernel)
        return rule(call) if rule and is_typed(*inputs(call.node)) else None
    except (TranslationError, IndexError, ZeroDivisionError):  # such as for an axis that the input lacks
        return None


def _of_kernel(call: Operation, kernel: Kernel) -> Partial | None:
    given = dict(zip(kernel.inputs, call.node.inputs, strict=False))
    shapes = {}
    for name in kernel.inputs:
        value = given.get(name)
        if value is not None and is_typed(value):
            shapes[name] = call.sizes(value) if name == "shape" else call.tensor(value).shape
    try:
        return kernel.result_shape({name: shape for name, shape in shapes.items() if shape is not None})
    except KeyError:  # it needs a shape that is unknown
        return None


def _broadcast(call: Operation) -> Partial:
    return broadcast(*(call.tensor(x).shape for x in inputs(call.node)))


def _as_the_data(call: Operation) -> Partial:
    return call.operand(0).shape


def _as_the_index(call: Operation) -> Partial:
    return call.operand(1).shape


def _gathered(call: Operation) -> Partial:
    data = call.operand(0)
    return emit.gather(data, range(data.rank)[attribute(call.node, "axis", 0)], call.operand(1)).shape


def _transposed(call: Operation) -> Partial:
    data = call.operand(0)
    return emit.transpose(data, nodes.permutation(call.node, data.rank)).shape


def _sliced(call: Operation) -> Partial | None:
    axes = stored(call.node.inputs[3]) if len(call.node.inputs) > 3 else None
    if axes is None:
        return None
    data = call.operand(0)
    cut = {range(data.rank)[axis] for axis in axes.ravel().tolist()}
    return [_sliced_length(call, dim) if axis in cut else dim for axis, dim in enumerate(data.shape)]


def _sliced_length(call: Operation, length: Dim) -> Dim | None:
    """For a Slice of numbers along one axis, in steps of 1."""
    starts, stops, steps = call.asked(1), call.asked(2), stored(call.node.inputs[4]) if call.node.inputs[4:] else 1
    if not (starts and stops and len(starts) == 1 and steps == 1 and call.operand(0).dtype.is_floating_point()):
        return None
    start, stop = (if_less(x, 0, larger(length + x, 0), smaller(x, length)) for x in (*starts, *stops))
    return larger(stop - start, 0)


def _convolved(call: Operation) -> Partial | None:
    data, weight = call.operand(0), call.operand(1)
    return (data.shape[0], weight.shape[0], *data.shape[2:]) if nodes.is_pointwise_convolution(call.node) else None


def _contracted(call: Operation) -> Partial | None:
    """For an Einsum that names every axis."""
    given, arrow, wanted = attribute(call.node, "equation").replace(" ", "").partition("->")
    if not arrow or "." in given:
        return None
    parts = [dict(zip(part, call.operand(place).shape, strict=False)) for place, part in enumerate(given.split(","))]
    return [broadcast((1,), *((part[letter],) for part in parts if letter in part))[0] for letter in wanted]


def _sampled(call: Operation) -> Partial:
    """The runtime requires a grid for each map."""
    maps, grid = call.operand(0), call.operand(1)
    return grid.shape[0], maps.shape[1], *grid.shape[1:-1]


def _tiled(call: Operation) -> Partial | None:
    counts = stored(call.node.inputs[1])
    return (
        None
        if counts is None
        else [dim * count for dim, count in zip(call.operand(0).shape, counts.tolist(), strict=False)]
    )


def _filled(call: Operation) -> Partial | None:
    return call.asked(0)


def _expanded(call: Operation) -> Partial | None:
    asked = call.asked(1)
    return None if asked is None else broadcast(call.operand(0).shape, asked)


def _regrouped(call: Operation) -> Partial | None:
    """Any of the operators that keep the elements: one size follows from the others."""
    if call.known is None or call.known.count(None) != 1:
        return None
    missing = _missing(call.operand(0).shape, [dim for dim in call.known if dim is not None])
    return [missing if dim is None else dim for dim in call.known]


def _as_asked(call: Operation) -> Partial | None:
    """For a Reshape of numbers. One of integers may be a check, which must stay."""
    data, asked = call.operand(0), call.asked(1)
    if (simple := _regrouped(call)) or asked is None or call.known is None or not data.dtype.is_floating_point():
        return simple
    copies = () if attribute(call.node, "allowzero", 0) else data.shape
    sizes = [dim if known is None else known for dim, known in zip(asked, call.known, strict=False)]
    for axis, own in enumerate(copies[: len(sizes)]):
        sizes[axis] = if_less(0, sizes[axis] * sizes[axis], sizes[axis], own)
    missing = data.numel // larger(0 - product(sizes), 1)
    return [if_less(dim, 0, missing, dim) for dim in sizes]


def _missing(before: Shape, others: Sequence[Dim]) -> Dim | None:
    """The size that completes `others` to as many elements as `before` has."""
    left = [dim for dim in before if isinstance(dim, Size)]
    for size in (dim for dim in others if isinstance(dim, Size)):
        if size not in left:
            return None
        left.remove(size)
    whole, part = static_part(before), static_part(tuple(others))
    if not part:
        return None
    return product([*left, whole // part]) if whole % part == 0 else product([*left, whole]) // part


def reshaped(before: Shape, asked: Partial, zero_copies: bool) -> Partial:
    """What a Reshape makes of sizes that are each a number, a size of some tensor, or unknown."""
    shape = [_unless_copied(before, asked, axis) for axis in range(len(asked))] if zero_copies else list(asked)
    others = [dim for dim in shape if dim is not None and dim != -1]
    missing = _missing(before, others) if len(others) == len(shape) - 1 else None
    return [missing if dim == -1 else dim for dim in shape]


def _unless_copied(before: Shape, asked: Partial, axis: int) -> Dim | None:
    """A size of 0 stands for the input's own on that axis, also if it turns out 0 only at run time."""
    dim, own = asked[axis], before[axis] if axis < len(before) else None
    if dim == 0:
        return own
    if not isinstance(dim, Size) or own is None or dim == own:
        return dim
    # If this is the one size that can empty the input, a copy would ask for elements that it lacks, and fail.
    others = [x for x in (*before, *asked) if x != dim]
    return dim if dim in before and all(isinstance(x, int) and x > 0 for x in others) else None


_RULES: dict[str, Callable[[Operation], Partial | None]] = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow", "Sum", "Max", "Min", "Where", "And", "Or", "Xor"), _broadcast),
    **dict.fromkeys(("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"), _broadcast),
    **dict.fromkeys(("Identity", "Cast", *nodes.SCATTERS), _as_the_data),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "Flatten"), _regrouped),
    "Reshape": _as_asked,
    "Gather": _gathered,
    "GatherElements": _as_the_index,
    "Transpose": _transposed,
    "Slice": _sliced,
    "Tile": _tiled,
    "Conv": _convolved,
    "Einsum": _contracted,
    "GridSample": _sampled,
    "ConstantOfShape": _filled,
    "Expand": _expanded,
}
