"""What one new node is to compute, and the values that it replaces."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from onnxscript import ir

from onnx_ops.formats import programs
from onnx_ops.formats.families import Reduce
from onnx_ops.formats.programs import Program, Term
from onnx_ops.graph import emit
from onnx_ops.graph.expression import INT64, Shape, Tensor, cast, product, vector
from onnx_ops.graph.nodes import inputs, is_typed, made_by
from onnx_ops.passes.analysis import patterns
from onnx_ops.passes.analysis.inference import dims, leaf
from onnx_ops.passes.fusion.tracing import maker
from onnx_ops.passes.fusion.views import EdgeView
from onnx_ops.passes.rules.rule import decline, decline_unless

Namer = Callable[[Program], str]  # which gives the name of a program's node, or declines
Replacements = dict[ir.Value, Tensor]


@dataclasses.dataclass(frozen=True)
class TracedReduction:
    """A bare reduction, with its rows traced."""

    node: ir.Node
    kernel: Reduce
    keys: Term
    terms: Term

    @property
    def dtype(self) -> ir.DataType:
        return self.kernel.dtype

    @property
    def start(self) -> ir.Value:
        return inputs(self.node)[0]

    @property
    def result(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def is_a_plain_sum(self) -> bool:
        return (self.kernel.start, self.kernel.reduction) == ("onto", "sum")

    @property
    def starts_from_zeros(self) -> bool:
        return (self.kernel.start == "over" or self.is_a_plain_sum) and patterns.is_zero(self.start)


@dataclasses.dataclass(frozen=True)
class StoredRows:
    """A value that a program computes and stores."""

    result: ir.Value
    dtype: ir.DataType
    terms: Term
    view: EdgeView
    shape: Shape  # which is not measured on the value itself

    @property
    def node(self) -> ir.Node:
        return maker(self.result)


Job = TracedReduction | StoredRows


def by_program(members: Sequence[Job], name_of: Namer) -> Replacements:
    """All in one node. A sum onto the result of another starts from nothing, and is added to that afterwards."""
    program = program_of(members)
    found: Replacements = {}
    for member, result in zip(members, program.call(name_of(program), _shapes(members)), strict=True):
        if isinstance(member, StoredRows):
            found[member.result] = cast(member.view.tensor(result, member.shape), leaf(member.result).dtype)
        else:
            found[member.result] = found[member.start] + result if _is_chained(member, members) else result
    return found


def _is_chained(member: TracedReduction, members: Sequence[Job]) -> bool:
    return member.is_a_plain_sum and any(isinstance(x, TracedReduction) and x.result is member.start for x in members)


def _shapes(members: Sequence[Job]) -> list[Shape]:
    """Of the node's outputs."""
    found: dict[ir.Value, Shape] = {}
    for member in members:
        if isinstance(member, StoredRows):
            found[member.result] = product(member.view.counts(member.shape)), *member.view.row(member.shape)
        else:
            found[member.result] = found[member.start] if _is_chained(member, members) else leaf(member.start).shape
    return list(found.values())


def _result(member: Job, shape: Shape, members: Sequence[Job]) -> Term:
    if isinstance(member, StoredRows):
        return Term("store", (member.terms,))
    word = f"{member.kernel.reduction}_{'zeros' if member.starts_from_zeros else member.kernel.start}"
    if member.starts_from_zeros:
        start = Term("shape", numbers=(len(dims(member.start)),), source=_sizes_of(member.start))
    elif _is_chained(member, members):  # -0.0 changes no number
        start = programs.given(emit.full(shape, -0.0, member.dtype))
    else:
        start = programs.given(leaf(member.start))
    return Term(word, (start, member.keys, programs.unshaped(member.terms)))


def program_of(members: Sequence[Job]) -> Program:
    results = [_result(member, shape, members) for member, shape in zip(members, _shapes(members), strict=True)]
    program = Program.of(results, members[0].dtype)
    is_short = len(program.steps) <= programs.MOST_STEPS and len(results) <= programs.MOST_RESULTS
    decline_unless(is_short, "its program would be too long")
    numbers = [number for step in program.steps for number in step.numbers]
    decline_unless(max(numbers) <= programs.LARGEST_NUMBER, "its rows are too wide")
    decline_unless(max(program.ranks) <= programs.MOST_AXES, "its tensors have too many axes")
    return program


def tensors_read(members: Sequence[Job]) -> list[Tensor]:
    """The inputs of their node, and the sizes that its outputs are then given."""
    reshaped = [member.shape for member in members if isinstance(member, StoredRows) and member.view.axes != (0,)]
    return [*program_of(members).inputs, *map(vector, reshaped)]


def without_a_program(member: TracedReduction) -> Replacements:
    """ReduceRows and ReduceGroups themselves take a gather, and one factor for each head."""
    kernel, terms = member.kernel, programs.unshaped(member.terms)
    decline_unless(kernel.start or not member.terms.is_short, "one row may stand for all its terms")
    rows, scale = _rows_and_scale(terms, is_scale_open=not kernel.start)
    decline_unless(
        not any(term.checks for term in programs.in_order([member.keys, terms])), "only a program waits for a check"
    )
    table, sources = rows.operands if _is_one_row(rows) else (rows, None)
    if not (table.word == "input" and isinstance(table.source, Tensor) and table.source.dtype.is_floating_point()):
        decline("its rows are computed")
    start = "zeros" if member.starts_from_zeros else kernel.start
    fused = dataclasses.replace(kernel, start=start, is_gathered=sources is not None, is_scaled=scale is not None)
    if fused == kernel and table.source.dtype == inputs(member.node)[2].dtype:  # only its views would change
        return {}
    first = _sizes_of(member.start) if member.starts_from_zeros else leaf(member.start)
    keys = programs.listed(member.keys)
    given = [first, keys, table.source, sources and programs.listed(sources)]
    given.append(None if scale is None else cast(scale, kernel.dtype))
    return {member.result: fused.call(leaf(member.result).shape, [x for x in given if isinstance(x, Tensor)])}


def _rows_and_scale(terms: Term, is_scale_open: bool) -> tuple[Term, Tensor | None]:
    """If the scale is open it may be gathered too, by a node of its own. Rows that are gathered are preferred."""
    if terms.word != "mul":
        return terms, None
    for rows, factor in sorted((terms.operands, terms.operands[::-1]), key=lambda way: _word(way[0]) != "gather"):
        if rows.row == terms.row and (scale := _as_a_scale(factor, terms.row, is_scale_open)) is not None:
            return programs.unshaped(rows), scale
    decline("its factor is not one number for each head")


def _is_one_row(term: Term) -> bool:
    return term.word == "gather" and term.operands[1].word == "index"


def _word(term: Term) -> str:
    return programs.unshaped(term).word


def _as_a_scale(factor: Term, row: Shape, may_gather: bool) -> Tensor | None:
    """A matrix with a row for each term or one for all, and a column for each head."""
    varying = max((place + 1 for place, dim in enumerate(factor.row) if dim != 1), default=0)
    term = programs.unshaped(factor)
    is_gathered = _is_one_row(term) and may_gather
    source = term.operands[0].source if is_gathered else term.source
    if factor.row[:varying] != row[:varying] or not isinstance(source, Tensor):
        return None
    matrix = emit.gather(source, 0, programs.listed(term.operands[1])) if is_gathered else source
    return emit.reshape(matrix, (product(matrix.shape[:1]), product(row[:varying])))


def _sizes_of(zeros: ir.Value) -> Tensor:
    """Those that it was filled to, if they are at hand. That spares nodes, which a small graph feels."""
    node = made_by(zeros, "ConstantOfShape", "Expand")
    if node and is_typed(*node.inputs) and (node.op_type == "ConstantOfShape" or not dims(inputs(node)[0])):
        return Tensor(INT64, (len(dims(zeros)),), value=inputs(node)[-1], holds_sizes=True)
    return vector(leaf(zeros).shape)
