"""Moving a Linear from a graph's edges to its nodes: `cat(x[i], e) @ W` is `(x @ A)[i] + e @ B`.

A difference such as `x[i] - x[j]` stays on the edges: moved, it would lose its digits far from the origin.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import control, emit, guards
from onnx_ops.graph.expression import INT64, Tensor, at_most, cast, constant, exceeds, vector
from onnx_ops.graph.nodes import attribute, inputs, is_op, is_typed, made_by, stored
from onnx_ops.passes.analysis.inference import Knowledge, dims, leaf
from onnx_ops.passes.rules.rule import Lift, decline_unless

_T = ir.DataType
_AS_WRITTEN = "onnx_ops: for a long table"  # the doc string of the product in the other branch
_FEWEST_READS = 2  # of each row of a table, on average
_NARROWEST = 16  # with fewer columns, a product costs less than gathering its result
_FEWEST_SAVED = 2**20  # multiplications, for which the further nodes are repaid


@dataclasses.dataclass(frozen=True)
class _Columns:
    """Some columns of a Linear's input: `rows`, or if there is an index `rows[index]`."""

    rows: Tensor
    index: Tensor | None = None

    @property
    def whole(self) -> Tensor:
        return self.rows if self.index is None else emit.gather(self.rows, 0, self.index)


@dataclasses.dataclass(frozen=True)
class _Linear:
    weight: Tensor
    is_transposed: bool = False  # the weight has a row for each output
    bias: Tensor | None = None

    @property
    def outputs(self) -> int:
        length = self.weight.shape[0 if self.is_transposed else 1]
        assert isinstance(length, int)
        return length

    def of(self, x: Tensor, columns: list[range], has_bias: bool) -> Tensor:
        """For an input that has only these columns. The runtime cuts the weight once, on loading."""
        axis = int(self.is_transposed)
        weight = emit.concat([emit.sliced(self.weight, axis, x.start, x.stop, len(x)) for x in columns], axis)
        if x.rank > 2:
            return emit.matmul(x, weight)
        operands = (x, weight, self.bias) if has_bias and self.bias is not None else (x, weight)
        return Tensor(x.dtype, (x.shape[0], self.outputs), "Gemm", operands, {"transB": axis})


def may_read_gathered_rows(node: ir.Node) -> bool:
    """It needs no shapes."""
    if node.doc_string == _AS_WRITTEN:
        return False
    source = made_by(node.inputs[0], "Gather", "Concat") if is_op(node, "Gemm", "MatMul") else None
    return source is not None and any(made_by(x, "Gather") for x in (source.outputs[0], *inputs(source)))


def move_to_the_nodes(node: ir.Node, _: Knowledge) -> Lift:
    decline_unless(is_typed(*inputs(node), *node.outputs), "a type or a rank is unknown")
    linear, parts = _linear(node), _parts(inputs(node)[0])
    dtype, widths = linear.weight.dtype, [width for part in parts if isinstance(width := part.rows.shape[-1], int)]
    decline_unless(dtype in (_T.FLOAT, _T.DOUBLE) or (dtype == _T.FLOAT16 and len(parts) == 1), "it would round more")
    decline_unless(
        len(widths) == len(parts) and sum(widths) == linear.weight.shape[linear.is_transposed], "a width is unknown"
    )
    columns = list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(widths, initial=0))))
    moved = [place for place, part in enumerate(parts) if _may_pay(part, widths[place], linear.outputs)]
    decline_unless(moved, "it reads no table that is much shorter than its index")
    with guards.collected() as zeros:
        for one, other in itertools.pairwise(parts):
            guards.ensure_equal(one.whole.shape[:-1], other.whole.shape[:-1], "the parts must have equally many rows")
    unsure = [place for place in moved if not _is_short(parts[place])]
    target = targets.current()
    decline_unless(not unsure or target.is_onnx_runtime, "only the sizes at run time tell whether it pays")
    if targets.settings().has_kernels:  # an If around the whole would keep the gathers out of the next program
        parts = [_no_longer_than_its_index(part) if place in unsure else part for place, part in enumerate(parts)]
    result = _in_parts(linear, _after_checks(parts, moved[0], list(zeros.values())), columns, moved)
    if targets.settings().has_kernels or not unsure:
        return Lift.to(result)
    pays = functools.reduce(operator.and_, (_turns_out_short(parts[place]) for place in unsure))
    as_written = linear.of(emit.concat([part.whole for part in parts], result.rank - 1), [range(sum(widths))], True)
    return Lift.to(control.branch(pays, result, dataclasses.replace(as_written, note=_AS_WRITTEN), ()))


def _linear(node: ir.Node) -> _Linear:
    _, weight, *bias = map(leaf, inputs(node))
    decline_unless(weight.rank == 2 and all(isinstance(dim, int) for dim in weight.shape), "its weight is no matrix")
    is_plain = [attribute(node, name, usual) == usual for name, usual in (("alpha", 1), ("beta", 1), ("transA", 0))]
    decline_unless(all(is_plain) and len(dims(inputs(node)[0])) > 1, "it is no plain Linear")
    decline_unless(all(x.shape[:-1] in ((), (1,)) for x in bias), "its bias differs from row to row")
    return _Linear(weight, bool(attribute(node, "transB", 0)), *bias)


def _parts(value: ir.Value) -> list[_Columns]:
    node, rank = made_by(value, "Gather", "Concat"), len(dims(value))
    if node is None or not is_typed(*node.inputs):
        return [_Columns(leaf(value))]
    if node.op_type == "Concat":
        is_along_the_row = attribute(node, "axis") % rank == rank - 1
        return [part for x in inputs(node) for part in _parts(x)] if is_along_the_row else [_Columns(leaf(value))]
    source, index = map(leaf, inputs(node))
    axis = attribute(node, "axis", 0) % source.rank
    if axis == 0 and index.rank and source.rank > 1:
        return [_Columns(source, index)]
    position = stored(node.inputs[1])
    if (source.rank, axis) != (3, 1) or position is None or index.rank:
        return [_Columns(leaf(value))]
    return [_one_tower(part, position.item()) for part in _parts(inputs(node)[0])]


def _one_tower(part: _Columns, position: int) -> _Columns:
    """`part[:, position]`."""
    if part.index is None or part.index.rank > 1:
        return _Columns(emit.gather(part.whole, 1, constant(position)))
    return _Columns(emit.gather(part.rows, 1, constant(position)), part.index)


def _may_pay(part: _Columns, width: int, outputs: int) -> bool:
    if part.index is None or width < min(_NARROWEST, outputs) or not width * outputs:
        return False
    length, reads = part.rows.shape[0], part.index.numel
    if exceeds(_FEWEST_READS * length, reads) or at_most(reads, _FEWEST_SAVED // (width * outputs)):
        return False
    # The runtime would store the product with a constant table, such as a vocabulary, even if it went unused.
    is_constant = part.rows.value is not None and stored(part.rows.value) is not None
    return _is_short(part) or not (is_constant and exceeds(length, targets.tuning().small))


def _is_short(part: _Columns) -> bool:
    return part.index is not None and at_most(_FEWEST_READS * part.rows.shape[0], part.index.numel)


def _turns_out_short(part: _Columns) -> Tensor:
    assert part.index is not None
    return vector([_FEWEST_READS * part.rows.shape[0]]) < vector([part.index.numel])


def _no_longer_than_its_index(part: _Columns) -> _Columns:
    """Of a long table, only the rows that are read."""
    rows, index = part.rows, part.index
    assert index is not None
    excerpt = emit.gather(rows, 0, emit.flatten(index)), emit.reshape(emit.iota(index.numel), index.shape)
    is_short = vector([rows.shape[0]]) < vector([index.numel])
    table, positions = control.branches(is_short, (rows, cast(index, INT64)), excerpt, (rows, index))
    return _Columns(table, emit.relabeled(positions, index.shape))


def _after_checks(parts: list[_Columns], carrier: int, zeros: list[Tensor]) -> list[_Columns]:
    """A sum would broadcast a part that Concat refuses."""
    index = parts[carrier].index
    if not zeros or index is None:
        return parts
    waiting = _Columns(parts[carrier].rows, guards.after(index, functools.reduce(operator.add, zeros)))
    return [waiting if place == carrier else part for place, part in enumerate(parts)]


def _in_parts(linear: _Linear, parts: list[_Columns], columns: list[range], moved: list[int]) -> Tensor:
    """The bias goes with the first table."""
    terms = [
        dataclasses.replace(parts[place], rows=linear.of(parts[place].rows, [columns[place]], place == moved[0])).whole
        for place in moved
    ]
    if rest := [place for place in range(len(parts)) if place not in moved]:
        joined = emit.concat([parts[place].whole for place in rest], terms[0].rank - 1)
        terms.append(linear.of(joined, [columns[place] for place in rest], False))
    return functools.reduce(operator.add, (emit.relabeled(term, terms[0].shape) for term in terms))
