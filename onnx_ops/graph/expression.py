"""Tensors and sizes as expressions. Building one emits nothing, so what goes unused costs nothing."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from typing import Any, NoReturn, TypeAlias

import numpy as np
from onnxscript import ir

from onnx_ops.errors import require

BOOL, INT32, INT64 = ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64
DOMAIN = "onnx_ops"
OWN = f"{DOMAIN}::"  # starts the name of an operator that is not standard
_serial = itertools.count()
_SIZE_ARITHMETIC = frozenset(
    {"Constant", "ConstantOfShape", "Add", "Sub", "Mul", "Div", "Where", "Concat", "Gather"}
    | {"Less", "LessOrEqual", "Equal", "Or", "And"}
)


@dataclasses.dataclass(frozen=True)
class Bounds:
    """What is known of a tensor's integers from the way in which it was computed."""

    is_nonnegative: bool = False
    limit: int | str | None = None  # all are below this number, or the size of this name

    def is_below(self, length: Dim) -> bool:
        if isinstance(length, Size):
            return self.limit == length.name
        return isinstance(self.limit, int) and self.limit <= length


_UNBOUNDED = Bounds()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An output of the ONNX operator `op`, or an existing graph `value`."""

    dtype: ir.DataType
    shape: Shape
    op: str = ""
    inputs: tuple[Tensor | None, ...] = ()
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    output: int = 0
    output_count: int = 1
    value: ir.Value | None = None
    # A tensor of the same rank of which this one is a broadcast.
    unexpanded: Tensor | None = None
    # This graph value is a constant, or the exporter will make it one.
    known_constant: bool = False
    # This graph value is the shape argument of another node.
    holds_sizes: bool = False
    # This value comes from a Not, or may once optimizers have run.
    negated: bool = False
    # What a failure of this node means. It becomes the node's name.
    label: str = ""
    # What the node is for. It becomes the node's doc string, by which a pass knows it.
    note: str = ""
    history: History | None = None
    bounds: Bounds = _UNBOUNDED

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Dim:
        return product(self.shape)

    @property
    def compact(self) -> Tensor:
        """The smallest known tensor that broadcasts to this one."""
        return self if self.unexpanded is None else self.unexpanded

    @property
    def operands(self) -> tuple[Tensor | None, ...]:
        """Its inputs, and what the branches of an If share."""
        return (*self.inputs, *self.attributes["then_branch"].operands) if self.op == "If" else self.inputs

    @property
    def literal(self) -> bool:
        """Whether this is a constant, converted or reshaped."""
        source = self.inputs[0] if self.op in ("Cast", "Reshape", "Unsqueeze") else None
        return source.literal if source is not None else self.known_constant or self.op == "Constant"

    def __repr__(self) -> str:
        return f"{np.dtype(self.dtype.numpy()).name}{list(self.shape)}"

    def __bool__(self) -> NoReturn:
        raise TypeError(f"the contents of {self} are known only at run time: use `is None`, or `control.branch`")

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("compare tensors with `is`, or their contents with `equals`")

    __hash__ = object.__hash__

    def __add__(self, other: Operand) -> Tensor:
        return self if isinstance(other, int) and other == 0 else binary("Add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return self if isinstance(other, int) and other == 0 else binary("Sub", self, other)

    def __mul__(self, other: Operand) -> Tensor:
        return self if isinstance(other, int) and other == 1 else binary("Mul", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        """ONNX's Div, which truncates integers."""
        return binary("Div", self, other)

    def __lt__(self, other: Operand) -> Tensor:
        return binary("Less", self, other, BOOL)

    def __gt__(self, other: Operand) -> Tensor:
        return binary("Greater", self, other, BOOL)

    def __and__(self, other: Tensor) -> Tensor:
        return binary("And", self, other)

    def __or__(self, other: Tensor) -> Tensor:
        return binary("Or", self, other)

    def __invert__(self) -> Tensor:
        return binary("Xor", self, True)  # see `emit.where` for why this is no Not

    def equals(self, other: Operand) -> Tensor:
        return binary("Equal", self, other, BOOL)


@dataclasses.dataclass(frozen=True, repr=False)
class Size:
    """An integer known only at run time. Two sizes are equal only if their names are."""

    name: str
    vector: Tensor = dataclasses.field(compare=False)  # int64[1]

    @staticmethod
    def fresh(vector: Tensor) -> Size:
        return Size(f"?{next(_serial)}", vector)

    def __repr__(self) -> str:
        return self.name

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _derived("Add", self, other)

    def __sub__(self, other: Dim) -> Dim:
        return self if other == 0 else _derived("Sub", self, other)

    def __rsub__(self, other: int) -> Dim:
        return _derived("Sub", other, self)

    def __mul__(self, other: Dim) -> Dim:
        return 0 if other == 0 else self if other == 1 else _derived("Mul", self, other)

    def __floordiv__(self, other: Dim) -> Dim:
        """Right for sizes, which are never negative."""
        return self if other == 1 else _derived("Div", self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return _derived("Div", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]
Operand: TypeAlias = Tensor | Size | int | float


@dataclasses.dataclass(frozen=True, eq=False)
class History:
    """What the lowering that made a tensor noted about it: see history.py."""

    facts: tuple[object, ...]
    shape: Shape
    checks: tuple[Tensor, ...] = ()
    is_guarded: bool = False  # the shape holds only if the checks pass


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """A Loop's subgraph: it computes `results` from the iteration number and the carried states."""

    step: Tensor
    states: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    carries_sequence: bool


@dataclasses.dataclass(frozen=True, eq=False)
class Branch:
    """An If's subgraph. It computes `results` from `operands`, which belong to the enclosing graph."""

    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]


def constant(value: Any, dtype: ir.DataType = INT64) -> Tensor:
    array = np.array(value, dtype=dtype.numpy())
    return Tensor(dtype, array.shape, "Constant", attributes={"value": array})


def as_tensor(operand: Operand, dtype: ir.DataType = INT64) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    if isinstance(operand, Size):
        origin = operand.vector.inputs[0] if operand.vector.op == "Unsqueeze" else None
        # A Squeeze would share the size's buffer, which ONNX Runtime may free too early when it runs on CUDA.
        return cast(Tensor(INT64, (), "Gather", (operand.vector, constant(0))) if origin is None else origin, dtype)
    return constant(operand, dtype)


def cast(x: Tensor, dtype: ir.DataType) -> Tensor:
    return x if x.dtype == dtype else Tensor(dtype, x.shape, "Cast", (x,), {"to": int(dtype)})


def binary(op: str, left: Tensor, right: Operand, dtype: ir.DataType | None = None) -> Tensor:
    right = as_tensor(right, left.dtype)
    shape = broadcast(left.shape, right.shape)
    if op in ("Add", "Sub", "Mul", "Div") and left.dtype.is_floating_point():
        left, right = _unlike_an_identity(left), _unlike_an_identity(right)
    result = Tensor(dtype or left.dtype, broadcast(left.shape, right.shape), op, (left, right))
    return result if result.rank == len(shape) else Tensor(result.dtype, (), "Gather", (result, constant(0)))


def _unlike_an_identity(x: Tensor) -> Tensor:
    """The optimizer takes `x + 1e-9` and `x * 1.000005` for `x`, if the operand is 0-d and folds to a constant."""
    if x.rank or (x.op == "Constant" and float(x.attributes["value"]) % 1 == 0):
        return x
    return Tensor(x.dtype, (1,), "Unsqueeze", (x, constant([0])))


def ancestors(results: Iterable[Tensor], enter: Callable[[Tensor], bool] = lambda _: True) -> Iterator[Tensor]:
    """The results and all that they are computed from, inputs first. Only inputs of what we `enter` are visited."""
    pending, seen = [(x, False) for x in reversed(list(results))], set()
    while pending:
        tensor, is_ready = pending.pop()
        if is_ready:
            yield tensor
        elif tensor not in seen:
            seen.add(tensor)
            pending.append((tensor, True))
            pending += [(x, False) for x in reversed(tensor.operands) if x is not None] if enter(tensor) else []


def structure(x: Tensor | None) -> Hashable:
    """It is equal for two tensors that the same nodes compute from the same values."""
    if x is None or x.value is not None:
        return None if x is None else x.value
    settings = [(k, (v.shape, v.tobytes()) if isinstance(v, np.ndarray) else repr(v)) for k, v in x.attributes.items()]
    has_subgraphs = any(isinstance(inner, Body | Branch) for inner in x.attributes.values())
    return x if has_subgraphs else (x.op, x.dtype, x.output, *settings, *map(structure, x.inputs))


def count_nodes(results: Iterable[Tensor], operators: Container[str], is_made: Callable[[Tensor], bool]) -> int:
    """How many nodes of these operators the results would add, with those in branches and loops."""
    new = dict.fromkeys(x for x in ancestors(results, lambda x: not is_made(x)) if not is_made(x))
    subgraphs = {inner for x in new for inner in x.attributes.values() if isinstance(inner, Body | Branch)}
    within = sum(count_nodes(inner.results, operators, lambda x: x in new or is_made(x)) for inner in subgraphs)
    return within + sum(x.op in operators for x in new)


def is_size(tensor: Tensor) -> bool:
    """Whether this is computed from shapes and constants alone. ONNX Runtime keeps such work on the CPU."""
    sources = ancestors([tensor], lambda x: x.op in _SIZE_ARITHMETIC)
    return all(x.op == "Shape" or (x.op in _SIZE_ARITHMETIC and x.rank <= 1) for x in sources)


def is_on_host(tensors: Iterable[Tensor]) -> bool:
    """Whether these follow from shapes and constants alone, and at least one from a shape."""
    sources = list(ancestors(tensors, lambda x: x.op != "Shape" and at_most(x.numel, 8)))
    is_small = all(x.op == "Shape" or (x.op and at_most(x.numel, 8)) for x in sources)
    return is_small and any(x.op == "Shape" for x in sources)


def vector(dims: Iterable[Dim]) -> Tensor:
    """The dims as a 1-d int64 tensor."""
    dims = tuple(dims)
    if all(isinstance(dim, int) for dim in dims):
        return constant(dims)
    parts: list[Tensor] = []
    for part in (dim.vector if isinstance(dim, Size) else constant([dim]) for dim in dims):
        before = parts[-1] if parts else None
        if before is not None and before.op == part.op == "Shape" and before.inputs[0] is part.inputs[0]:
            start, end = before.attributes["start"], part.attributes["end"]
            if before.attributes["end"] == part.attributes["start"]:  # neighbouring axes share one node
                parts[-1] = Tensor(INT64, (end - start,), "Shape", part.inputs, {"start": start, "end": end})
                continue
        parts.append(part)
    return parts[0] if len(parts) == 1 else Tensor(INT64, (len(dims),), "Concat", tuple(parts), {"axis": 0})


def measure(x: Tensor, axis: int) -> Tensor:
    """The run-time length of one axis, as int64[1]."""
    return Tensor(INT64, (1,), "Shape", (x,), {"start": axis, "end": axis + 1})


def _derived(op: str, left: Dim, right: Dim) -> Size:
    return Size(f"{op}({left}, {right})", binary(op, vector([left]), vector([right])))


def product(dims: Iterable[Dim]) -> Dim:
    dims = tuple(dims)
    total: Dim = static_part(dims)
    for size in sorted((dim for dim in dims if isinstance(dim, Size)), key=repr):
        total = size * total
    return total


def if_less(left: Dim, right: Dim, then: Dim, otherwise: Dim) -> Dim:
    if isinstance(left, int) and isinstance(right, int):
        return then if left < right else otherwise
    if then == otherwise:
        return then
    operands = (vector([left]) < vector([right]), vector([then]), vector([otherwise]))
    return Size(f"({then} if {left} < {right} else {otherwise})", Tensor(INT64, (1,), "Where", operands))


def larger(left: Dim, right: Dim) -> Dim:
    return if_less(left, right, right, left)


def smaller(left: Dim, right: Dim) -> Dim:
    return if_less(left, right, left, right)


def at_most(dim: Dim, limit: Dim) -> bool:
    """Whether `dim <= limit` is certain."""
    return dim == limit or (isinstance(dim, int) and isinstance(limit, int) and dim <= limit)


def exceeds(dim: Dim, limit: Dim) -> bool:
    """Whether `dim > limit` is certain."""
    return isinstance(dim, int) and isinstance(limit, int) and dim > limit


def static_part(shape: Shape) -> int:
    """The product of the sizes that are known."""
    return math.prod(dim for dim in shape if isinstance(dim, int))


def is_static(*tensors: Tensor) -> bool:
    return all(isinstance(dim, int) for x in tensors for dim in x.shape)


def may_match(left: Shape, right: Shape) -> bool:
    """Whether two shapes can be equal at run time."""
    return len(left) == len(right) and not any(exceeds(a, b) or exceeds(b, a) for a, b in zip(left, right, strict=True))


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def replaced(shape: Shape, axis: int, *dims: Dim) -> Shape:
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = []
    for dims in zip(*(padded(shape, rank) for shape in shapes), strict=True):
        known = {dim for dim in dims if isinstance(dim, int) and dim != 1}
        if len(known) > 1:
            require(False, f"shapes {' and '.join(str(list(shape)) for shape in shapes)} do not broadcast")
        first, *others = known or sorted({dim for dim in dims if dim != 1}, key=repr) or [1]
        for other in others:
            first = Size(f"broadcast({first}, {other})", _either(first, other))
        result.append(first)
    return tuple(result)


def _either(first: Dim, other: Dim) -> Tensor:
    operands = (vector([first]).equals(1), vector([other]), vector([first]))
    return Tensor(INT64, (1,), "Where", operands)
