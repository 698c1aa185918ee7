"""Each kernel as a function of standard operators, which runs where the library does not.

A body accepts and rejects the same inputs as its kernel.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.formats import programs
from onnx_ops.formats.families import FLOAT, Join, Kernel, PointSearch, Reduce, Repeat, Scan, Search, Sort, Within
from onnx_ops.formats.programs import Program, Step
from onnx_ops.graph import control, emit, guards, record
from onnx_ops.graph.expression import DOMAIN, INT64, Dim, Size, Tensor, cast, constant, larger, measure, vector
from onnx_ops.kernels import steps
from onnx_ops.lowering import points
from onnx_ops.lowering.indexing import counts
from onnx_ops.lowering.indexing.indices import axis_plan
from onnx_ops.lowering.ordering import search, sort
from onnx_ops.lowering.ragged import bounds as group_bounds
from onnx_ops.lowering.ragged import groups, repeat
from onnx_ops.lowering.reducing import few
from onnx_ops.lowering.reducing.combine import Reduction
from onnx_ops.lowering.reducing.reduce import accumulate

Inputs = dict[str, Tensor]


def function(kernel: Kernel, settings: targets.Settings, opset: int) -> ir.Function:
    return _function(kernel.name, kernel.inputs, lambda inputs: [_body(kernel, inputs)], settings, opset)


def of_program(name: str, program: Program, settings: targets.Settings, opset: int) -> ir.Function:
    names = [f"{step.word}_{place}" for place, step in enumerate(program.steps) if step.word in programs.INPUTS]
    made = _function(name, ["sizes", *names], functools.partial(_results, program), settings, opset)
    made.attributes[programs.ATTRIBUTE] = ir.Attr(programs.ATTRIBUTE, ir.AttributeType.STRING, None)
    return made


def _function(
    name: str,
    input_names: Sequence[str],
    body: Callable[[Inputs], list[Tensor]],
    settings: targets.Settings,
    opset: int,
) -> ir.Function:
    values = [ir.Value(name=input_name) for input_name in input_names]
    graph = ir.Graph(values, [], nodes=[], name="body", opset_imports={"": opset})
    # The inputs' types are left open, so every `cast` of one is emitted.
    inputs = {str(value.name): Tensor(ir.DataType.UNDEFINED, (), value=value) for value in values}
    with targets.selected(dataclasses.replace(settings, has_kernels=False)), guards.collected() as zeros:
        results = body(inputs)
        waiting = guards.threaded(results, list(zeros.values()))
        outputs = record.record(name, results, waiting, record.into_host(values, None))
    for output in outputs:
        output.type = output.shape = None
    graph.outputs.extend(outputs)
    return ir.Function(DOMAIN, name, graph=graph, attributes=[])


def _results(program: Program, inputs: Inputs) -> list[Tensor]:
    ranks = [step.numbers[0] for step in program.steps if step.word == "shape"]
    sizes = dataclasses.replace(inputs["sizes"], dtype=INT64, shape=(sum(ranks),))
    shapes = iter(emit.split(sizes, 0, constant(ranks)) if len(ranks) > 1 else [sizes])
    found: list[Tensor] = []
    results = []
    for place, (step, rank) in enumerate(zip(program.steps, program.ranks, strict=True)):
        operands = [found[operand] for operand in step.operands]
        if step.word == "input":
            found.append(cast(inputs[f"input_{place}"], program.dtype))
        elif step.word in programs.INPUTS:
            given = inputs[f"{step.word}_{place}"]
            found.append(
                Tensor(given.dtype, (), "Gather", (given, constant(step.numbers[0]))) if step.numbers else given
            )
        elif step.word == "shape":
            found.append(next(shapes))
        elif step.is_result:
            found.append(operands[0] if step.word == "store" else _reduction_step(step, program.dtype, *operands))
            results.append(found[-1])
        else:
            found.append(steps.computed(step, operands, rank))
    return results


def _reduction_step(step: Step, dtype: ir.DataType, start: Tensor, keys: Tensor, rows: Tensor) -> Tensor:
    reduction, _, manner = step.word.partition("_")
    kernel = Reduce(dtype, reduction, manner)
    return _reduced(kernel, dict(zip(kernel.inputs, (start, keys, rows), strict=True)))


def _sized(x: Tensor, dtype: ir.DataType, rank: int) -> Tensor:
    return dataclasses.replace(x, dtype=dtype, shape=tuple(Size.fresh(measure(x, axis)) for axis in range(rank)))


def _matrix(x: Tensor) -> Tensor:
    return _sized(Tensor(x.dtype, (), "Flatten", (x,), {"axis": 1}), x.dtype, 2)


def _indices(x: Tensor) -> Tensor:
    return cast(_sized(x, x.dtype, 1), INT64)


def _ensure_in_range(index: Tensor, length: Dim, kind: str) -> None:
    """Gathers and scatters check their indices only if there is something to move."""
    guards.ensure(emit.none_set((index < 0 - length) | ~(index < length)), f"a {kind} is out of data bounds")


@functools.singledispatch
def _body(kernel: Kernel, inputs: Inputs) -> Tensor:
    raise NotImplementedError(f"{kernel.name} has no fallback function")


@_body.register
def _sorted(kernel: Sort, inputs: Inputs) -> Tensor:
    return sort.argsort(_sized(inputs["keys"], kernel.dtype, 2), kernel.descending)


@_body.register
def _searched(kernel: Search, inputs: Inputs) -> Tensor:
    keys, values = _sized(inputs["keys"], kernel.dtype, 2), _sized(inputs["values"], kernel.dtype, 2)
    guards.ensure_equal(keys.shape[:1], values.shape[:1], "the inputs must have equally many lines")
    return search.first_place(keys, values, kernel.right)


@_body.register
def _scanned(kernel: Scan, inputs: Inputs) -> Tensor:
    return Tensor(kernel.dtype, (), "CumSum", (inputs["terms"], constant(1)))


@_body.register
def _within(kernel: Within, inputs: Inputs) -> Tensor:
    limits, numbers = _sized(inputs["limits"], INT64, 1), cast(inputs["numbers"], INT64)
    parts, listed = limits.numel - 1, _sized(Tensor(INT64, (), "Reshape", (numbers, constant([-1]))), INT64, 1)
    lows, high = emit.sliced(limits, 0, 0, -1, parts), emit.sliced(limits, 0, -1, emit.END, 1)
    first_size = emit.size_of(
        emit.sliced(emit.concat([Tensor(INT64, (1,), "Shape", (numbers,)), constant([1])], 0), 0, 0, 1, 1)
    )
    guards.ensure_broadcasts((parts,), (first_size,), "there must be one lower limit, or one for each row")
    rows = emit.reshape(listed, (parts, listed.numel // parts))
    is_within = emit.none_set((rows < emit.placed(lows, 0, 2)) | (rows > high))
    return is_within & emit.none_set(listed < counts.previous(listed)) if kernel.must_ascend else is_within


@_body.register
def _searched_points(kernel: PointSearch, inputs: Inputs) -> Tensor:
    def clouds(members: str, bounds: str) -> points.Clouds:
        return points.Clouds(_sized(inputs[members], kernel.dtype, 2), _sized(inputs[bounds], INT64, 1))

    settings = _sized(inputs[kernel.inputs[0]], INT64, 1)
    count, skips_itself = (emit.size_of(emit.sliced(settings, 0, place, place + 1, 1)) for place in (0, 1))
    if kernel.query == "Farthest":
        return points.farthest(clouds("points", "bounds"), _sized(inputs["sample_bounds"], INT64, 1), count)
    both = clouds("points", "bounds"), clouds("queries", "query_bounds")
    if kernel.query == "Nearest":
        return points.nearest(*both, count)
    return points.within_radius(*both, _sized(inputs["squared_radius"], kernel.dtype, 1), count, skips_itself)


@_body.register
def _repeated(kernel: Repeat, inputs: Inputs) -> Tensor:
    length = emit.size_of(_sized(inputs["shape"], INT64, 1))
    bounds, rows = _sized(inputs["bounds"], INT64, 1), _sized(inputs["rows"], kernel.dtype, 1)
    starts, ends = group_bounds.starts_and_ends(bounds)
    guards.ensure(emit.sliced(bounds, 0, 0, 1, 1).equals(0), "the bounds must start from 0")
    guards.ensure_equal(ends.shape, rows.shape, "there must be one more bound than there are rows")
    return emit.gather(rows, 0, repeat.repeated(None, 0, ends - starts, length))


@_body.register
def _joined(kernel: Join, inputs: Inputs) -> Tensor:
    """Concat does not look at the shape of a part that is empty, so the other axes are compared here."""
    parts = inputs["front"], inputs["back"]
    others = {"start": 0, "end": -1} if kernel.along_last else {"start": 1}
    front, back = (Tensor(INT64, (1,), "Shape", (part,), others) for part in parts)
    differences = emit.concat([emit.unary("Abs", front - back), constant([0])], 0)
    largest = Tensor(INT64, (1,), "ReduceMax", (differences,))
    joined = Tensor(kernel.dtype, (), "Concat", parts, {"axis": -1 if kernel.along_last else 0})
    with guards.collected() as zeros:
        guards.ensure(largest.equals(0), "the inputs must agree in their other axes")
    shape = functools.reduce(operator.add, zeros.values(), Tensor(INT64, (2,), "Shape", (joined,)))
    return Tensor(kernel.dtype, (), "Reshape", (joined, shape), {"allowzero": 1})


@dataclasses.dataclass(frozen=True)
class _Terms:
    """The inputs of a reduction, with rows flattened."""

    table: Tensor
    sources: Tensor | None
    scale: Tensor | None

    @property
    def unscaled(self) -> Tensor:
        return self.table if self.sources is None else emit.gather(self.table, 0, self.sources)

    def checked(self) -> Tensor:
        """One row for each term, or a single one for all."""
        rows, width = self.unscaled, self.table.shape[1]
        if self.sources is not None:
            _ensure_in_range(self.sources, self.table.shape[0], "source")
        if self.scale is None:
            return rows
        heads = self.scale.shape[1]
        head_width = width // larger(heads, 1)
        guards.ensure_equal((heads * head_width,), (width,), "the scale's width must divide that of the rows")
        scaled = emit.reshape(rows, (rows.shape[0], heads, head_width)) * emit.placed(self.scale, 0, 3)
        return emit.reshape(scaled, (scaled.shape[0], width))

    def plain(self) -> Tensor:
        """The same in fewer nodes, whose operators reject what does not fit. A scale needs rows that are not empty."""
        rows = self.unscaled
        if self.scale is None:
            return rows
        by_head = Tensor(rows.dtype, (1, 1, 1), "Reshape", (rows, vector([0, self.scale.shape[1], -1])))
        return _matrix(by_head * emit.placed(self.scale, 0, 3))


@_body.register
def _reduced(kernel: Reduce, inputs: Inputs) -> Tensor:
    keys, dtype = _sized(inputs["keys"], inputs["keys"].dtype, 1), kernel.dtype
    sources = _indices(inputs["sources"]) if kernel.is_gathered else None
    scale = _sized(inputs["scale"], dtype, 2) if kernel.is_scaled else None
    terms = _Terms(_matrix(cast(inputs["rows"], dtype)), sources, scale)
    if "shape" in inputs:
        shape = dataclasses.replace(inputs["shape"], dtype=INT64, holds_sizes=True)
        data = _matrix(cast(Tensor(FLOAT, (), "ConstantOfShape", (shape,)), dtype))
    else:
        shape = Tensor(INT64, (), "Shape", (inputs["data"],))
        data = _matrix(dataclasses.replace(inputs["data"], dtype=dtype))
    reduction = Reduction(kernel.reduction, dtype, include_self=kernel.start == "onto" or _adds_to_zeros(kernel))
    result = (_into_rows if kernel.start else _into_groups)(data, keys, terms, reduction)
    return Tensor(dtype, (), "Reshape", (result, shape), {"allowzero": 1})


def _adds_to_zeros(kernel: Reduce) -> bool:
    return (kernel.reduction, kernel.start) == ("sum", "zeros")


def _into_groups(data: Tensor, given_bounds: Tensor, terms: _Terms, reduction: Reduction) -> Tensor:
    bounds, rows = cast(given_bounds, INT64), terms.checked()
    guards.ensure_equal(rows.shape[1:], data.shape[1:], "the rows must be as wide as the result's")
    guards.ensure_equal((bounds.numel - 1,), data.shape[:1], "there must be one more bound than the result has rows")
    bounds = group_bounds.checked(bounds, rows.shape[0], "the bounds must ascend, and stay within the terms")
    reduce = groups.means if reduction.name == "mean" else groups.totals
    return reduce(lambda places: rows if places is None else emit.gather(rows, 0, places), bounds, reduction)


def _into_rows(data: Tensor, given_keys: Tensor, terms: _Terms, reduction: Reduction) -> Tensor:
    """On a small graph the checks would take longer than the work, so the usual case there has a branch to itself."""
    keys = cast(given_keys, INT64)
    count, width = keys.numel, terms.table.shape[1]
    start = emit.relabeled(data, (data.shape[0], width))
    with guards.collected() as zeros:
        guards.ensure_equal((width,), data.shape[1:], "the rows must be as wide as the result's")
        _ensure_in_range(keys, data.shape[0], "destination")
        general = accumulate(axis_plan(start, 0, keys), terms.checked(), reduction, may_be_small=False)
        general = guards.reshaped_after(general, list(zeros.values()))
    widest = few.MOST_ELEMENTS // (count + 1)  # all the layers of a model share this
    if terms.sources is None:  # a count has a single row of ones
        rows = Tensor(data.dtype, (count, width), "Expand", (terms.plain(), vector([count, 1])))
    else:
        rows = emit.relabeled(terms.plain(), (count, width))
        widest = emit.size_of(emit.where(vector(terms.sources.shape).equals(vector([count])), vector([widest]), 0))
    is_plain = vector([width]) < vector([widest])
    if terms.scale is not None:
        is_plain &= constant([0]) < vector([count * width])
    column = cast(emit.placed(given_keys, 0, 2), INT64)  # outside the branch, the layers share this too
    positions = Tensor(INT64, keys.shape, "Reshape", (column, constant([-1])))
    return control.branch(is_plain, few.at_once(start, positions, rows, reduction), general, (terms.table, column))
