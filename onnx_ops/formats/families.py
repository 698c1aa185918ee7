"""A record for each family in docs/reference/custom-ops.md. Nothing else in Python builds or reads their names.

A name never changes its meaning. Older runtimes tell functions apart by name alone, so it says all that a body
depends on.
"""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import ClassVar

from onnxscript import ir

from onnx_ops.graph.expression import BOOL, DOMAIN, INT32, INT64, OWN, Shape, Size, Tensor, replaced, vector

VERSION = 1
FLOAT, DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
_TYPE_NAMES = {FLOAT: "float", DOUBLE: "double", INT32: "int32", INT64: "int64"}
_BOTH = (False, True)


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC):
    """What a node's name says. bodies.py computes the same with standard operators."""

    dtype: ir.DataType
    types: ClassVar[tuple[ir.DataType, ...]] = tuple(_TYPE_NAMES)

    @classmethod
    @abc.abstractmethod
    def members(cls) -> Iterator[Kernel]:
        """All the family."""

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @property
    @abc.abstractmethod
    def inputs(self) -> tuple[str, ...]:
        """Their names. One that is called "shape" holds sizes of the result."""

    @abc.abstractmethod
    def result_shape(self, shapes: dict[str, Shape]) -> Shape:
        """From the inputs' shapes. The entry "shape" is that input's contents."""

    @property
    def result_type(self) -> ir.DataType:
        return self.dtype

    def node(self, shape: Shape | None = None, **tensors: Tensor | None) -> Tensor:
        """A call. It takes the sizes for the input "shape", and the other inputs by their names."""
        given = {name: x for name, x in tensors.items() if x is not None}
        shapes = {name: x.shape for name, x in given.items()}
        if shape is not None:
            given["shape"], shapes["shape"] = vector(shape), shape
        return self.call(self.result_shape(shapes), [given[name] for name in self.inputs])

    def call(self, result_shape: Shape, inputs: Sequence[Tensor]) -> Tensor:
        assert len(inputs) == len(self.inputs)
        return Tensor(self.result_type, result_shape, OWN + self.name, tuple(inputs))


@dataclasses.dataclass(frozen=True)
class Reduce(Kernel):
    """ReduceRows, or with no `start` ReduceGroups."""

    reduction: str
    start: str | None  # "zeros", "onto" or "over"
    is_gathered: bool = False
    is_scaled: bool = False
    types = (FLOAT, DOUBLE)

    @classmethod
    def members(cls) -> Iterator[Kernel]:
        of_rows = itertools.product(("sum", "mean", "amax", "amin"), ("zeros", "onto", "over"))
        of_groups = itertools.product(("sum", "mean", "amax", "amin"), [None])
        for (reduction, start), dtype in itertools.product((*of_rows, *of_groups), cls.types):
            for is_gathered, is_scaled in itertools.product(_BOTH, _BOTH):
                yield cls(dtype, reduction, start, is_gathered, is_scaled)

    @property
    def name(self) -> str:
        stem = f"ReduceRows_{self.reduction}_{self.start}" if self.start else f"ReduceGroups_{self.reduction}"
        return f"{stem}_{_TYPE_NAMES[self.dtype]}{'_gathered' * self.is_gathered}{'_scaled' * self.is_scaled}"

    @property
    def inputs(self) -> tuple[str, ...]:
        first = "data" if self.start in ("onto", "over") else "shape"
        optional = ["sources"] * self.is_gathered + ["scale"] * self.is_scaled
        return first, "keys", "rows", *optional

    def result_shape(self, shapes: dict[str, Shape]) -> Shape:
        return shapes[self.inputs[0]]


@dataclasses.dataclass(frozen=True)
class Sort(Kernel):
    descending: bool
    inputs = ("keys",)
    result_type = INT64

    @classmethod
    def members(cls) -> Iterator[Kernel]:
        return itertools.starmap(cls, itertools.product(cls.types, _BOTH))

    @property
    def name(self) -> str:
        return f"Sort_{'descending' if self.descending else 'ascending'}_{_TYPE_NAMES[self.dtype]}"

    def result_shape(self, shapes: dict[str, Shape]) -> Shape:
        return shapes["keys"]


@dataclasses.dataclass(frozen=True)
class Search(Kernel):
    right: bool
    inputs = ("keys", "values")
    result_type = INT64

    @classmethod
    def members(cls) -> Iterator[Kernel]:
        return itertools.starmap(cls, itertools.product(cls.types, _BOTH))

    @property
    def name(self) -> str:
        return f"Search_{'right' if self.right else 'left'}_{_TYPE_NAMES[self.dtype]}"

    def result_shape(self, shapes: dict[str, Shape]) -> Shape:
        return shapes["values"]


@dataclasses.dataclass(frozen=True)
class Repeat(Kernel):
    """Its "shape" is the result's length alone."""

    inputs = ("shape", "bounds", "rows")

    @classmethod
    def members(cls) -> Iterator[Kernel]:
        return map(cls, cls.types)

    @property
    def name(self) -> str:
        return f"RepeatRows_{_TYPE_NAMES[self.dtype]}"

    def result_shape(self, shapes: dict[str, Shape]) -> Shape:
        return (*shapes["shape"], *shapes["rows"][1:])


@dataclasses.dataclass(frozen=True)
class Join(Kernel):
    along_last: bool
    inputs = ("front", "back")

    @classmethod
    def members(cls) -> Iterator[Kernel]:
        return itertools.starmap(cls, itertools.product(cls.types, _BOTH))

    @property
    def name(self) -> str:
        return f"Join_{'last' if self.along_last else 'first'}_{_TYPE_NAMES[self.dtype]}"

    def result_shape(self, shapes: dict[str, Shape]) -> Shape:
        front, back = shapes["front"], shapes["back"]
        axis = len(front) - 1 if self.along_last else 0
        return replaced(front, axis, front[axis] + back[axis])


@dataclasses.dataclass(frozen=True)
class Scan(Kernel):
    inputs = ("terms",)

    @classmethod
    def members(cls) -> Iterator[Kernel]:
        return map(cls, cls.types)

    @property
    def name(self) -> str:
        return f"CumSum_{_TYPE_NAMES[self.dtype]}"

    def result_shape(self, shapes: dict[str, Shape]) -> Shape:
        return shapes["terms"]


@dataclasses.dataclass(frozen=True)
class Within(Kernel):
    """The condition of a run-time check on an index, or on bounds if they must ascend."""

    must_ascend: bool = False
    types = (INT32, INT64)
    inputs = ("limits", "numbers")
    result_type = BOOL
    # So few could be the same constant as the limits. With CUDA, the runtime would then keep both on one device.
    FEWEST_NUMBERS: ClassVar[int] = 2

    @classmethod
    def members(cls) -> Iterator[Kernel]:
        return itertools.starmap(cls, itertools.product(cls.types, _BOTH))

    @property
    def name(self) -> str:
        return f"Within{'_ascending' * self.must_ascend}_{_TYPE_NAMES[self.dtype]}"

    def result_shape(self, shapes: dict[str, Shape]) -> Shape:
        return (1,)


@dataclasses.dataclass(frozen=True)
class PointSearch(Kernel):
    query: str
    types = (FLOAT, DOUBLE)
    result_type = INT64
    _INPUTS: ClassVar[dict[str, tuple[str, ...]]] = {
        "Nearest": ("shape", "points", "bounds", "queries", "query_bounds"),
        "Radius": ("settings", "points", "bounds", "queries", "query_bounds", "squared_radius"),
        "Farthest": ("shape", "points", "bounds", "sample_bounds"),
    }

    @classmethod
    def members(cls) -> Iterator[Kernel]:
        return itertools.starmap(cls, itertools.product(cls.types, cls._INPUTS))

    @property
    def name(self) -> str:
        return f"{self.query}_{_TYPE_NAMES[self.dtype]}"

    @property
    def inputs(self) -> tuple[str, ...]:
        return self._INPUTS[self.query]

    def result_shape(self, shapes: dict[str, Shape]) -> Shape:
        if self.query == "Radius":
            return 2, Size.fresh(Tensor(INT64, (1,)))
        return (shapes["queries"][0], *shapes["shape"]) if self.query == "Nearest" else shapes["shape"]


@dataclasses.dataclass(frozen=True)
class Edges(Kernel):
    """EdgeProgram. Its inputs and results are those of its program, and its number only tells bodies apart.

    The name carries the format that the program needs, so that an older library leaves it to its fallback function.
    """

    format: int
    number: int
    types = (FLOAT, DOUBLE)
    inputs = ()
    FORMATS: ClassVar[tuple[int, ...]] = (2, 3)
    COUNT: ClassVar[int] = 64

    @classmethod
    def members(cls) -> Iterator[Kernel]:
        return itertools.starmap(cls, itertools.product(cls.types, cls.FORMATS, range(cls.COUNT)))

    @property
    def name(self) -> str:
        version = f"V{self.format}" if self.format > self.FORMATS[0] else ""
        return f"EdgeProgram{version}_{_TYPE_NAMES[self.dtype]}_{self.number}"

    def result_shape(self, shapes: dict[str, Shape]) -> Shape:
        raise KeyError("only its program tells")


@functools.cache
def by_name() -> dict[str, Kernel]:
    all_families = Reduce, Sort, Search, Repeat, Join, Scan, Within, PointSearch, Edges
    return {kernel.name: kernel for family in all_families for kernel in family.members()}


def kernel_of(node: ir.Node) -> Kernel | None:
    """None for any other node of the domain: users' functions from `to_function` share it."""
    return by_name().get(node.op_type) if node.domain == DOMAIN else None


def is_bare_reduction(node: ir.Node) -> bool:
    """Whether it is as lowering makes it, with nothing fused."""
    kernel = kernel_of(node)
    return isinstance(kernel, Reduce) and not (kernel.is_gathered or kernel.is_scaled or kernel.start == "zeros")


def can_reduce(dtype: ir.DataType, reduction: str) -> bool:
    """float16 is reduced as float32."""
    return dtype in (ir.DataType.FLOAT16, *Reduce.types) and reduction != "prod"
