"""Writing an Einsum with ordinary operators, which are faster unless it is a batch of large products, and which fuse.

The operands are contracted from left to right, as in PyTorch and ONNX Runtime. Another order could turn an infinity
into NaN.
"""

from __future__ import annotations

import dataclasses
import string
from collections.abc import Container, Iterable, Sequence

from onnxscript import ir

from onnx_ops.graph import emit
from onnx_ops.graph.expression import Dim, Shape, Tensor, at_most, broadcast, cast, constant, product
from onnx_ops.graph.nodes import attribute, inputs, is_op, is_typed, made_by, permutation
from onnx_ops.passes.analysis.costs import size
from onnx_ops.passes.analysis.inference import Knowledge, leaf
from onnx_ops.passes.rules.rule import Lift, decline, decline_unless

_T = ir.DataType
_FEW_TERMS = 16
_WIDE_ROW = 8  # from here on a row times a matrix is faster as a MatMul


@dataclasses.dataclass(frozen=True)
class Factor:
    tensor: Tensor
    letters: str  # one for each axis

    def without_unit_axes(self) -> Factor:
        kept = "".join(letter for letter, dim in zip(self.letters, self.tensor.shape, strict=True) if dim != 1)
        return Factor(emit.reshape(self.tensor, [dim for dim in self.tensor.shape if dim != 1]), kept)

    def among(self, letters: Container[str]) -> str:
        return "".join(letter for letter in self.letters if letter in letters)

    def besides(self, letters: Container[str]) -> str:
        return "".join(letter for letter in self.letters if letter not in letters)

    def sizes(self, letters: Iterable[str]) -> Shape:
        """A letter that it lacks has size 1."""
        return tuple(self.tensor.shape[self.letters.index(x)] if x in self.letters else 1 for x in letters)

    def arranged(self, letters: str, shape: Sequence[Dim] | None = None) -> Tensor:
        in_order = emit.permuted(self.tensor, [self.letters.index(x) for x in letters if x in self.letters])
        return emit.reshape(in_order, self.sizes(letters) if shape is None else shape)

    def summed(self, letters: Container[str]) -> Factor:
        """On CUDA, the sum of an empty tensor needs `keepdims`."""
        axes, kept = [axis for axis, x in enumerate(self.letters) if x in letters], self.besides(letters)
        if not axes:
            return self
        total = Tensor(self.tensor.dtype, (), "ReduceSum", (self.tensor, constant(axes)), {"keepdims": 1})
        return Factor(Tensor(total.dtype, self.sizes(kept), "Squeeze", (total, constant(axes))), kept)


def is_an_einsum(node: ir.Node) -> bool:
    """Or the transpose of one, which only changes the letters of its result."""
    source = made_by(node.inputs[0], "Einsum") if is_op(node, "Transpose") else None
    return is_op(node, "Einsum") or (source is not None and _only_transpose_of(source) is node)


def _only_transpose_of(node: ir.Node) -> ir.Node | None:
    readers = [x for x in node.outputs[0].consumers() if not is_op(x, "Shape")]
    is_lone = len(readers) == 1 and readers[0].graph is node.graph and not node.outputs[0].is_graph_output()
    return readers[0] if is_lone and is_op(readers[0], "Transpose") else None


def write_out(last: ir.Node, _: Knowledge) -> Lift:
    node = last if is_op(last, "Einsum") else made_by(last.inputs[0], "Einsum") or decline("it transposes no Einsum")
    decline_unless(is_typed(*node.inputs, *node.outputs), "a type or a rank is unknown")
    transpose = _only_transpose_of(node)
    operands, dtype = [leaf(x) for x in inputs(node)], leaf(node.outputs[0]).dtype
    decline_unless(dtype in (_T.FLOAT, _T.DOUBLE, _T.FLOAT16) and len(operands) > 1, "it multiplies no floats")
    subscripts, wanted = subscripts_of(attribute(node, "equation"), [x.rank for x in operands])
    decline_unless(all(len(set(letters)) == len(letters) for letters in subscripts), "it takes a diagonal")
    order = "".join(wanted[axis] for axis in permutation(transpose, len(wanted))) if transpose else wanted
    first, *others = map(_before_a_transpose, inputs(node), subscripts)
    for place, other in enumerate(others, start=2):
        first = _contracted(first, other, wanted + "".join(subscripts[place:]), order)
    decline_unless(last is (transpose or node), "the transpose of its result stands for it")
    return Lift.to(first.arranged(order))


def _before_a_transpose(value: ir.Value, letters: str) -> Factor:
    node = made_by(value, "Transpose")
    if node is None or not is_typed(*node.inputs) or made_by(node.inputs[0], "Einsum"):
        return Factor(leaf(value), letters)
    order = permutation(node, len(letters))
    return Factor(leaf(inputs(node)[0]), "".join(letters[order.index(axis)] for axis in range(len(order))))


def subscripts_of(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """Those of the operands and of the result, with unused letters in place of the ellipsis."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    parts = given.split(",")
    decline_unless(len(parts) == len(ranks), "its equation does not fit its operands")
    hidden = [rank - len(part.replace("...", "")) for part, rank in zip(parts, ranks, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)[: max(hidden)]
    if not arrow:
        wanted = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    subscripts = [part.replace("...", spare[len(spare) - count :]) for part, count in zip(parts, hidden, strict=True)]
    decline_unless(list(map(len, subscripts)) == list(ranks), "its equation does not fit its operands")
    return subscripts, wanted.replace("...", spare)


def _contracted(a: Factor, b: Factor, needed: str, wanted: str) -> Factor:
    a, b = a.summed(a.besides(needed + b.letters)), b.summed(b.besides(needed + a.letters))
    large, small = sorted((a, b), key=lambda factor: -size(factor.tensor.shape))
    shared = large.among(small.letters)
    terms, batch = "".join(x for x in shared if x not in needed), "".join(x for x in shared if x in needed)
    if not terms:
        return _multiplied(large, small, wanted if set(wanted) == {*a.letters, *b.letters} else None)
    columns = large.besides(shared)
    cannot_broadcast = large.sizes(terms) == small.sizes(terms)
    if small.besides(shared) or (columns and cannot_broadcast and not batch):
        is_few = at_most(product(large.sizes(terms)), _FEW_TERMS)
        lies_in_order = batch and large.letters.startswith(batch) and small.letters.startswith(batch)
        decline_unless(cannot_broadcast and (is_few or not lies_in_order), "the runtime has a product as fast for it")
        places = [wanted.find(x.besides(shared)[:1]) for x in (small, large)]
        is_small_first = small.besides(shared) and columns and 0 <= places[0] < places[1]
        return _by_matmul(*((small, large) if is_small_first else (large, small)), batch, terms, wanted)
    if cannot_broadcast and size(large.sizes(columns)) >= _WIDE_ROW:  # a matrix and a vector, if nothing must move
        if large.letters == batch + terms + columns:
            return _by_matmul(small, large, batch, terms, wanted)
        if large.letters == batch + columns + terms and at_most(product(large.sizes(terms)), _FEW_TERMS):
            return _by_matmul(large, small, batch, terms, wanted)
    large, small = (dataclasses.replace(x, tensor=emit.widened("arithmetic", x.tensor)) for x in (large, small))
    total = _multiplied(large, small).summed(terms)
    return dataclasses.replace(total, tensor=cast(total.tensor, a.tensor.dtype))


def _multiplied(large: Factor, small: Factor, order: str | None = None) -> Factor:
    letters = order or large.letters + small.besides(large.letters)
    return Factor(large.arranged(letters) * small.arranged(letters), letters)


def _by_matmul(left: Factor, right: Factor, batch: str, terms: str, wanted: str) -> Factor:
    """The columns that a later product sums come last, where that product needs no transpose."""
    rows = left.besides(batch + terms)
    columns = "".join(sorted(right.besides(batch + terms), key=lambda letter: letter not in wanted))
    depth, width = product(left.sizes(terms)), product(right.sizes(columns))
    # Without a batch the rows keep their axes, so that fusion can tell which of them count edges.
    height = left.sizes(rows) if rows and not batch else (product(left.sizes(rows)),)
    a = left.arranged(batch + rows + terms, (*left.sizes(batch), *height, depth))
    b = right.arranged(batch + terms + columns, (*right.sizes(batch), depth, width))
    whole = broadcast(left.sizes(batch), right.sizes(batch))
    result = Tensor(a.dtype, (*whole, *height, width), "MatMul", (a, b))
    return Factor(emit.reshape(result, (*whole, *left.sizes(rows), *right.sizes(columns))), batch + rows + columns)
