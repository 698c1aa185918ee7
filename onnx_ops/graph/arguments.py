"""Turn the graph values that a function is called with into tensors, noting how they were computed."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Sequence

from onnxscript import ir

from onnx_ops.errors import require
from onnx_ops.graph import emit, guards, history, nodes, ranges
from onnx_ops.graph.expression import BOOL, INT32, INT64, Bounds, Dim, Size, Tensor, binary, measure, padded, vector

# Operators that an optimizer may remove, leaving their input in their place.
_REMOVABLE = frozenset(
    {"Identity", "Cast", "CastLike", "Reshape", "Expand", "Tile", "Slice", "Concat", "Squeeze", "Unsqueeze"}
    | {"Add", "Sub", "Mul", "Div", "Transpose"}
)


class Origin:
    """What is known of a graph beyond its types and shapes. In a caller's own, sizes of one name are equal."""

    # What earlier calls emitted. None if the graph may have changed since, so that histories cannot be trusted.
    recorded: dict[Tensor, ir.Value] | None = None
    range_policy = ranges.Policy()

    def bounds(self, value: ir.Value) -> Bounds:
        """Of an argument's integers."""
        return Bounds()

    def may_differ(self, name: str) -> bool:
        """Whether sizes that bear this name are only assumed to be equal."""
        return False

    def stand_ins(self, name: str) -> Sequence[tuple[ir.Value, int]]:
        """The axes from which other nodes may have read a size of this name, each in place of the others."""
        return ()

    def canonical(self, name: str) -> str:
        """One name for all the sizes that are known to equal this one."""
        return name

    def is_constant(self, value: ir.Value) -> bool:
        return ir.convenience.get_const_tensor(value) is not None


class Traced(Origin):
    """A tracer gives one name to sizes that were equal in its example."""

    def may_differ(self, name: str) -> bool:
        return True


def tensors(values: Sequence[ir.Value], origin: Origin, broadcasts: bool) -> dict[ir.Value, Tensor]:
    """Sizes that only seem equal are told apart if the op `broadcasts`, and are otherwise checked."""
    # Plain values go first: measuring a size on an Expand would keep that Expand in the graph.
    order = sorted(dict.fromkeys(values), key=lambda value: _broadcast_source(value) is not None)
    reader = _Reader(origin)
    found = {value: reader.tensor(value) for value in order}
    doubted = [name for name, lengths in reader.lengths.items() if len(lengths) > 1 and origin.may_differ(name)]
    apart = {name for name in doubted if broadcasts and not origin.stand_ins(name)}
    for name in (name for name in doubted if name not in apart):
        stand_ins = {(value, axis): measure(_leaf(value), axis) for value, axis in origin.stand_ins(name)}
        lengths = [x for x in (reader.lengths[name] | stand_ins).values() if x is not None]
        for one, other in itertools.pairwise(lengths):
            guards.ensure(one.equals(other), "sizes that were equal when the model was exported must stay equal")
    if apart:
        reader = _Reader(origin, apart)
        found = {value: reader.tensor(value) for value in order}
    return found


@dataclasses.dataclass
class _Reader:
    origin: Origin
    apart: set[str] = dataclasses.field(default_factory=set)
    # By name, then by value and axis. An Expand's length along an axis that it keeps is not worth measuring.
    lengths: dict[str, dict[tuple[ir.Value, int], Tensor | None]] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(dict)
    )

    def tensor(self, value: ir.Value) -> Tensor:
        require(value.dtype is not None and value.shape is not None, f"{value.name!r} needs a known type and rank")
        assert value.shape is not None
        source = _broadcast_source(value)
        small = self.tensor(source[1]).compact if source else None
        if small is not None:
            small = emit.reshape(small, padded(small.shape, len(value.shape)))
        past = None if self.origin.recorded is None else history.load(value)
        shape: list[Dim] = []
        for axis, dim in enumerate(value.shape):
            if isinstance(dim, int):
                shape.append(dim)
            elif source and small is not None and small.shape[axis] == 1:
                # Both Expand's shape and Tile's repeats then hold the length. They align on the last axis.
                back, sizes = axis - len(value.shape), Tensor(INT64, (0,), value=source[0].inputs[1], holds_sizes=True)
                shape.append(self._size(value, axis, emit.sliced(sizes, 0, back, back + 1 or emit.END, 1)))
            elif (
                source
                and small is not None
                and (name := size_name(dim))
                and name == size_name(_aligned_dim(source[1], value, axis))
            ):
                shape.append(small.shape[axis])
                if self.origin.stand_ins(name):
                    self.lengths[self.origin.canonical(name)][value, axis] = None
            elif past and not past.is_guarded:  # measuring the value would keep it in the graph
                shape.append(self._size(value, axis, vector(past.shape[axis : axis + 1])))
            else:
                shape.append(self._size(value, axis, measure(_leaf(value), axis)))
        tensor = dataclasses.replace(
            _leaf(value),
            shape=tuple(shape),
            known_constant=self.origin.is_constant(nodes.through(value, "Identity", "Cast", "Expand", "Transpose")[-1]),
            negated=value.dtype == BOOL and _may_become(value, "Not"),
            history=past,
            bounds=self.origin.bounds(value),
        )
        if small is not None and all(dim in (1, whole) for dim, whole in zip(small.shape, shape, strict=True)):
            return dataclasses.replace(tensor, unexpanded=small)
        if tensor.rank == 1 and tensor.dtype in (INT32, INT64) and _may_become(value, "Range"):
            # ONNX Runtime fuses Range and Gather into a Slice, which misreads negative bounds and checks none.
            return dataclasses.replace(binary("Max", tensor, tensor), bounds=tensor.bounds)
        return tensor

    def _size(self, value: ir.Value, axis: int, length: Tensor) -> Size:
        assert value.shape is not None
        name = size_name(value.shape[axis])
        if name is None:
            return Size.fresh(length)
        name = self.origin.canonical(name)
        if name in self.apart:
            return Size.fresh(emit.opaque(length))  # the optimizer trusts the name, and would drop an Expand
        self.lengths[name].setdefault((value, axis), length)
        return Size(name, next(x for x in self.lengths[name].values() if x is not None))


def _leaf(value: ir.Value) -> Tensor:
    assert value.dtype is not None
    return Tensor(value.dtype, (), value=value)


def size_name(dim: int | ir.SymbolicDim) -> str | None:
    """Tools write "?", "*", "-1" or "None" for a size of which they know nothing."""
    text = None if isinstance(dim, int) else dim.value
    return text if text and text != "None" and any(map(str.isalpha, text)) else None


def _aligned_dim(small: ir.Value, whole: ir.Value, axis: int) -> int | ir.SymbolicDim:
    assert small.shape is not None and whole.shape is not None
    return small.shape[axis - len(whole.shape)]


def _broadcast_source(value: ir.Value) -> tuple[ir.Node, ir.Value] | None:
    """The Expand or Tile that made `value`, and the value of known shape that it enlarged."""
    copies = nodes.through(value, "Identity", "Cast")
    node = copies[-1].producer()
    if any(x.dtype != value.dtype for x in copies) or not node or node.domain or node.op_type not in ("Expand", "Tile"):
        return None
    small = node.inputs[0]
    padding = small and small.producer()
    if small and small.shape is None and padding and padding.op_type == "Expand" and _is_all_ones(padding.inputs[1]):
        small = padding.inputs[0]  # how torchlib's `repeat` raises the rank
    return (node, small) if small and small.shape is not None and small.dtype is not None else None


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
