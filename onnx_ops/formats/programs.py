"""What an EdgeProgram computes for each edge, as a tree of terms and as the steps of docs/reference/custom-ops.md."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Hashable, Iterable, Iterator, Sequence

from onnxscript import ir

from onnx_ops.graph import emit
from onnx_ops.graph.expression import BOOL, INT64, OWN, Shape, Tensor, constant, structure

MOST_STEPS, MOST_RESULTS, MOST_AXES = 128, 8, 5
LARGEST_NUMBER = 2**31 - 1
WIDEST_FUSED_ROW = 2**14  # beyond this a row is rather an image, of which there are too few to share among threads
ATTRIBUTE = "program"
INPUTS = ("input", "index", "indices")  # the steps that each take an input of the node


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """A step, with the steps that it reads."""

    word: str
    operands: tuple[Term, ...] = ()
    numbers: tuple[int, ...] = ()
    row: Shape = ()  # its shape for one edge
    source: Tensor | float | None = None  # of "input", "index", "indices" and "shape"
    is_short: bool = False  # it may have a single row, where the value that it stands for repeats that
    checks: tuple[Tensor, ...] = ()  # zeros from guards.py, for which the node must wait
    origin: Hashable = None  # of an input that holds a value just as a program would store it


def given(x: Tensor) -> Term:
    """A tensor with a row for each edge or one for all, or a table to gather from."""
    return Term("input", numbers=(x.rank,), row=x.shape[1:], source=x)


def number(x: float) -> Term:
    return Term("input", numbers=(0,), source=x)


def index(positions: Tensor, row: int | None = None) -> Term:
    """A list of positions, or one row of a matrix of them."""
    return Term("index", numbers=() if row is None else (row,), source=positions)


def indices(positions: Tensor) -> Term:
    """A matrix, with a row of positions for each edge."""
    return Term("indices", row=positions.shape[1:], source=positions)


def listed(index: Term) -> Tensor:
    """The positions of an index, as a tensor of their own."""
    assert isinstance(index.source, Tensor)
    return emit.gather(index.source, 0, constant(index.numbers[0])) if index.numbers else index.source


def gathered(table: Tensor, positions: Term) -> Term:
    return Term("gather", (given(table), positions), row=(*positions.row, *table.shape[1:]))


def unshaped(term: Term) -> Term:
    """The same elements, before any reshaping."""
    while term.word == "reshape":
        term = term.operands[0]
    return term


def in_order(results: Iterable[Term]) -> Iterator[Term]:
    """Each term once, after its operands."""
    seen: set[Term] = set()

    def visit(term: Term) -> Iterator[Term]:
        if term not in seen:
            seen.add(term)
            for operand in term.operands:
                yield from visit(operand)
            yield term

    for result in results:
        yield from visit(result)


@dataclasses.dataclass(frozen=True)
class Step:
    word: str
    operands: tuple[int, ...]  # earlier steps
    numbers: tuple[int, ...]

    @property
    def is_result(self) -> bool:
        return self.word == "store" or self.word.endswith(("_zeros", "_onto", "_over"))

    def __str__(self) -> str:
        return " ".join(map(str, (self.word, *self.operands, *self.numbers)))


@dataclasses.dataclass(frozen=True)
class Program:
    """Equal programs may share a name, and so a body."""

    dtype: ir.DataType
    steps: tuple[Step, ...]
    inputs: tuple[Tensor, ...] = dataclasses.field(default=(), compare=False)

    @staticmethod
    def of(results: Sequence[Term], dtype: ir.DataType) -> Program:
        """Terms that compute the same become one step."""
        places: dict[Term, int] = {}
        distinct: dict[Hashable, tuple[int, Step, Term]] = {}
        for term in in_order(results):
            step = Step(term.word, tuple(places[x] for x in term.operands), term.numbers)
            key = term if step.is_result else (step, term.source is not None and structure(_source(term, dtype)))
            places[term] = distinct.setdefault(key, (len(distinct), step, term))[0]
        _, steps, terms = zip(*distinct.values(), strict=True)
        shapes = [_source(term, dtype) for term in terms if term.word == "shape"]
        sizes = emit.concat(shapes, 0) if shapes else constant([0], INT64)
        sizes = functools.reduce(operator.add, (zero for term in places for zero in term.checks), sizes)
        return Program(dtype, steps, (sizes, *(_source(term, dtype) for term in terms if term.word in INPUTS)))

    @property
    def ranks(self) -> list[int]:
        """Of each step's value, with the axis of the edges."""
        found: list[int] = []
        for step in self.steps:
            found.append(_rank(step, [found[operand] for operand in step.operands]))
        return found

    @property
    def text(self) -> str:
        return "\n".join(map(str, self.steps))

    def call(self, name: str, shapes: Sequence[Shape]) -> tuple[Tensor, ...]:
        """The results of a node of this name, which have these shapes."""
        node = Tensor(BOOL, (), OWN + name, self.inputs, {ATTRIBUTE: self.text})
        return emit.outputs(node, [Tensor(self.dtype, shape) for shape in shapes])


def _rank(step: Step, operands: Sequence[int]) -> int:
    if step.word in ("input", "shape"):
        return step.numbers[0]
    if step.word in ("reshape", "expand"):
        return len(step.numbers) + 1
    if step.word == "gather":
        return sum(operands) - 1
    if not operands:
        return 2 if step.word == "indices" else 1
    return (
        operands[0]
        if step.word == "matmul" or step.is_result
        else operands[2]
        if step.word == "sample"
        else max(operands)
    )


def _source(term: Term, dtype: ir.DataType) -> Tensor:
    return term.source if isinstance(term.source, Tensor) else constant(term.source, dtype)
