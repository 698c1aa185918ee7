"""Completing a model that has kernel nodes: each gets a function, whose body is the standard lowering.

Older versions of ONNX Runtime tell functions apart by their names alone. So a name says all that its body depends on.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import emit, guards, record
from onnx_ops.graph.expression import DOMAIN, INT64, Size, Tensor, cast, larger, measure, product
from onnx_ops.lowering.indexing.indices import axis_plan
from onnx_ops.lowering.indexing.read import read
from onnx_ops.lowering.kernels import TYPES, Reduce, is_kernel
from onnx_ops.lowering.ordering import search, sort
from onnx_ops.lowering.ragged import edges, groups, repeat
from onnx_ops.lowering.reducing.combine import Reduction
from onnx_ops.lowering.reducing.reduce import accumulate
from onnx_ops.passes import editing, fusion, joins
from onnx_ops.passes.inference import inferred

VERSION = 1
_FIRST_IR_WITH_FUNCTIONS = 8


def complete(model: ir.Model, target: targets.Target) -> None:
    if not any(map(is_kernel, editing.all_nodes(model))):
        return
    record.start_pass(model.graph)
    with targets.selected(target), inferred(model):
        fusion.fuse(model)
        if target.minds_gpu:
            joins.use_kernels(model)
    with targets.selected(dataclasses.replace(target, has_kernels=False)):
        for node in filter(is_kernel, editing.all_nodes(model)):
            if node.op_identifier() not in model.functions:
                model.functions[node.op_identifier()] = _function(node.op_type, editing.opset(model))
                model.opset_imports[DOMAIN] = VERSION
                model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)


def _function(name: str, opset: int) -> ir.Function:
    graph = ir.Graph([], [], nodes=[], name="body", opset_imports={"": opset})
    arguments = _arguments(graph)
    with guards.collected() as zeros:
        result = _BODIES[name.partition("_")[0]](name, arguments)
        waiting = guards.threaded([result], list(zeros.values()))
        graph.outputs.extend(record.record(name, [result], waiting, record.into_host(graph.inputs, None)))
    graph.outputs[0].type = graph.outputs[0].shape = None
    return ir.Function(DOMAIN, name, graph=graph, attributes=[])


def _arguments(graph: ir.Graph) -> Iterator[Tensor]:
    """Each is the function's next input. Their types are left open, so every `cast` of one is emitted."""
    for position in itertools.count():
        graph.inputs.append(ir.Value(name=f"input_{position}"))
        yield Tensor(ir.DataType.UNDEFINED, (), value=graph.inputs[-1])


def _sized(x: Tensor, dtype: ir.DataType, rank: int) -> Tensor:
    return dataclasses.replace(x, dtype=dtype, shape=tuple(Size.fresh(measure(x, axis)) for axis in range(rank)))


def _matrix(x: Tensor, dtype: ir.DataType) -> Tensor:
    return _sized(Tensor(dtype, (), "Flatten", (x,), {"axis": 1}), dtype, 2)


def _ordered(name: str, arguments: Iterator[Tensor]) -> Tensor:
    kind, way, dtype = name.split("_")
    keys = _sized(next(arguments), TYPES[dtype], 2)
    if kind == "Sort":
        return sort.argsort(keys, way == "descending")
    return search.first_place(keys, _sized(next(arguments), keys.dtype, 2), way == "right")


def _repeated(name: str, arguments: Iterator[Tensor]) -> Tensor:
    total, given = _sized(next(arguments), INT64, 1), _sized(next(arguments), INT64, 1)
    rows, (starts, ends) = _sized(next(arguments), TYPES[name.split("_")[1]], 1), edges.bounds(given)
    guards.ensure(emit.sliced(given, 0, 0, 1, 1).equals(0), "the edges must start from 0")
    guards.ensure_equal(ends.shape, rows.shape, "there must be one more edge than there are rows")
    return emit.gather(rows, 0, repeat.repeated(None, 0, ends - starts, emit.size_of(total)))


def _joined(name: str, arguments: Iterator[Tensor]) -> Tensor:
    _, along, dtype = name.split("_")
    parts = next(arguments), next(arguments)
    return Tensor(TYPES[dtype], (), "Concat", parts, {"axis": 0 if along == "first" else -1})


def _reduced(text: str, arguments: Iterator[Tensor]) -> Tensor:
    name = Reduce.parse(text)
    assert name
    start, keys = next(arguments), _sized(cast(next(arguments), INT64), INT64, 1)
    table = _matrix(cast(next(arguments), name.dtype), name.dtype)
    sources = _sized(cast(next(arguments), INT64), INT64, 1) if name.is_gathered else None
    scale = _sized(next(arguments), name.dtype, 2) if name.is_scaled else None
    if name.start in ("onto", "over"):
        shape = Tensor(INT64, (), "Shape", (start,))
    else:
        shape, start = start, cast(Tensor(ir.DataType.FLOAT, (), "ConstantOfShape", (start,)), name.dtype)
    data = _matrix(start, name.dtype)
    width, reduction = table.shape[1], Reduction(name.reduction, name.dtype, name.start == "onto")
    guards.ensure_equal((width,), data.shape[1:], "the rows must be as wide as the result's")
    rows = read(axis_plan(table, 0, sources)) if sources else table
    if scale:
        heads = scale.shape[1]
        rows = emit.reshape(rows, (rows.shape[0], heads, width // larger(heads, 1))) * emit.placed(scale, 0, 3)
        rows = emit.reshape(rows, (rows.shape[0], width))
    if name.start:
        result = accumulate(axis_plan(emit.relabeled(data, (data.shape[0], width)), 0, keys), rows, reduction)
    else:
        edges.ensure_within(keys, rows.shape[0], "the edges must ascend, and stay within the terms")
        result = groups.totals(lambda places: emit.gather(rows, 0, places) if places else rows, keys, reduction)
    return Tensor(name.dtype, (product(result.shape),), "Reshape", (result, shape), {"allowzero": 1})


_BODIES = {
    "ReduceRows": _reduced,
    "ReduceGroups": _reduced,
    "Sort": _ordered,
    "Search": _ordered,
    "RepeatRows": _repeated,
    "Join": _joined,
}
