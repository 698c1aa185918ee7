"""Lifting GatherElements and ScatterElements, and the views that a Slice or a Gather takes."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np
from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import emit, history
from onnx_ops.graph.expression import Tensor, cast, constant, replaced
from onnx_ops.kernels import families
from onnx_ops.lowering.reducing.combine import Reduction
from onnx_ops.passes import patterns
from onnx_ops.passes.editing import attribute, inputs, is_typed, made_by, stored
from onnx_ops.passes.inference import Knowledge, dims
from onnx_ops.passes.lift import REDUCTIONS, Lift, aten, bound_values, resolved
from onnx_ops.passes.patterns import Spread, Tensors


def _is_expanded(index: Spread, whole: ir.Value, axis: int) -> bool:
    return any(dim != 1 and other not in (axis, *index.axes) for other, dim in enumerate(dims(whole)))


def gather_elements(node: ir.Node, _: Knowledge) -> Lift | None:
    data, whole = inputs(node)
    axis, index = attribute(node, "axis", 0) % len(dims(data)), patterns.spread(whole)
    if not (_is_expanded(index, whole, axis) and targets.current().minds_cpu):
        return None
    return Lift(
        [data, *index.values, whole],
        lambda tensors: aten("gather.default", tensors[data], axis, index.expanded(tensors, whole)),
    )


def scatter_elements(node: ir.Node, knowledge: Knowledge) -> Lift | None:
    data, whole, updates = inputs(node)
    axis, index = attribute(node, "axis", 0) % len(dims(data)), patterns.spread(whole)
    name, target, dtype = attribute(node, "reduction", "none"), targets.current(), data.dtype or ir.DataType.UNDEFINED
    if name not in ("none", *REDUCTIONS) or _reset_to(node) is not None:
        return None
    if name == "none" and not index.axes and dims(whole) == (*dims(data)[:axis], 1, *dims(data)[axis + 1 :]):
        return _one_slice(node, axis, index, knowledge)
    reset = made_by(data, "ScatterElements")
    start = _reset_to(reset) if reset else None
    data, include_self = data if reset is None or start is None else inputs(reset)[0], start is None
    if name == "none":
        gains = history.load(data) is not None
    else:
        fails = not emit.has_kernel("arithmetic", Tensor(dtype, ())) and not dtype.is_integer()
        gains = fails or not include_self or (target.has_kernels and families.can_reduce(dtype, REDUCTIONS[name]))
    if not (gains or _is_expanded(index, whole, axis) or not target.has_reducing_scatter):
        return None
    source = patterns.spread(updates)

    def lower(tensors: Tensors) -> Tensor:
        positions = index.expanded(tensors, whole)
        arguments = tensors[data], axis, positions, emit.relabeled(source.expanded(tensors, updates), positions.shape)
        if name == "none":
            return aten("scatter.src", *arguments)
        result = aten("scatter_reduce.two", *arguments, REDUCTIONS[name], include_self=include_self)
        reduction = Reduction(REDUCTIONS[name], dtype)
        if start in (None, reduction.identity):
            return result
        # The reset was to the last finite number, unless the element was the infinity beyond that.
        old, result = (emit.widened("arithmetic", x) for x in (tensors[data].compact, result))
        limit = emit.where(old.equals(reduction.identity), reduction.identity, constant(start, old.dtype))
        return cast(reduction.pair(result, limit), dtype)

    return Lift([data, *index.values, *source.values, whole, updates], lower)


def _reset_to(node: ir.Node) -> float | None:
    """If this scatter only resets the targets of the next, as exporters spell `include_self=False`: to what."""
    (following, *others), dtype = (*node.outputs[0].consumers(), None), node.outputs[0].dtype
    if len(others) != 1 or not following or following.op_type != node.op_type or not (dtype and is_typed(*node.inputs)):
        return None
    name = attribute(following, "reduction", "none")
    are_alike = attribute(following, "axis", 0) == attribute(node, "axis", 0) and following.inputs[1] is node.inputs[1]
    is_opposite = attribute(node, "reduction", "none") == {"max": "min", "min": "max"}.get(name)
    resets = (is_opposite or attribute(node, "reduction", "none") == "none") and not node.outputs[0].is_graph_output()
    if not (name in REDUCTIONS and are_alike and resets and following.inputs[0] is node.outputs[0]):
        return None
    source = patterns.spread(inputs(node)[2]).source
    filler = made_by(source, "ConstantOfShape") if isinstance(source, ir.Value) else None
    if filler:
        fill = attribute(filler, "value").numpy() if "value" in filler.attributes else np.zeros(1)
    else:
        fill = stored(source) if isinstance(source, ir.Value) else source
    starts = [Reduction(REDUCTIONS[name], dtype).identity]
    if is_opposite and dtype.is_floating_point():
        starts.append(math.copysign(float(ml_dtypes.finfo(dtype.numpy()).max), starts[0]))
    return next((start for start in starts if fill is not None and (fill == start).all()), None)


def _one_slice(node: ir.Node, axis: int, index: Spread, knowledge: Knowledge) -> Lift:
    data, _, updates = inputs(node)
    added = made_by(updates, "Unsqueeze")
    without_axis = dims(updates)[:axis] + dims(updates)[axis + 1 :]
    source = (
        inputs(added)[0] if added and is_typed(added.inputs[0]) and dims(inputs(added)[0]) == without_axis else updates
    )
    known = knowledge.integers(index.source) if isinstance(index.source, ir.Value) else [index.source.item()]

    def lower(tensors: Tensors) -> Tensor:
        x = tensors[data]
        position = known[0] if known else tensors[index.values[0]]
        return aten("select_scatter.default", x, emit.reshape(tensors[source], replaced(x.shape, axis)), axis, position)

    return Lift([data, source, *index.values], lower)


def view(node: ir.Node, knowledge: Knowledge) -> Lift | None:
    data = inputs(node)[0]
    if node.op_type == "Slice":
        found = patterns.slice_bounds(node, knowledge)
        return found and Lift(
            [data, *bound_values(found[1])],
            lambda tensors: aten("slice.Tensor", tensors[data], found[0], *resolved(found[1], tensors)),
        )
    position = inputs(node)[1]
    if dims(position):
        return None
    axis, known = attribute(node, "axis", 0), [patterns.number_if_known(position, knowledge)]
    return Lift([data, position], lambda tensors: aten("select.int", tensors[data], axis, *resolved(known, tensors)))
