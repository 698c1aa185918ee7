"""Rules for GatherElements and ScatterElements."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable

import ml_dtypes
from onnxscript import ir

from onnx_ops import targets
from onnx_ops.formats.families import can_reduce
from onnx_ops.graph import emit, history
from onnx_ops.graph.expression import Tensor, cast, constant, replaced
from onnx_ops.graph.nodes import attribute, inputs, is_op, is_typed, made_by, reduction_of
from onnx_ops.lowering.reducing.combine import Reduction
from onnx_ops.passes.analysis import patterns
from onnx_ops.passes.analysis.inference import Knowledge, dims, leaf
from onnx_ops.passes.analysis.patterns import Spread, Tensors
from onnx_ops.passes.rules.rule import REDUCTIONS, Lift, aten, decline_unless

_OPPOSITES = {"max": "min", "min": "max"}
_AS_FAST_ON_A_GPU = "a GPU writes elements as fast as rows"


@dataclasses.dataclass(frozen=True)
class _ScatterIndex:
    axis: int
    whole: ir.Value
    spread: Spread

    @staticmethod
    def of(node: ir.Node) -> _ScatterIndex:
        data, whole = inputs(node)[:2]
        decline_unless(all(len(dims(x)) == len(dims(data)) for x in inputs(node)), "its inputs differ in rank")
        return _ScatterIndex(attribute(node, "axis", 0) % len(dims(data)), whole, patterns.spread(whole))

    @property
    def is_expanded(self) -> bool:
        """Whether it repeats itself along some other axis, so that whole rows move."""
        return any(dim != 1 and axis not in (self.axis, *self.spread.axes) for axis, dim in enumerate(dims(self.whole)))

    @property
    def values(self) -> list[ir.Value]:
        return [*self.spread.values, self.whole]

    def tensor(self, tensors: Tensors) -> Tensor:
        return self.spread.expanded(tensors, self.whole)


def read_whole_rows(node: ir.Node, _: Knowledge) -> Lift:
    """A GatherElements whose index was expanded."""
    data, index = inputs(node)[0], _ScatterIndex.of(node)
    decline_unless(index.is_expanded, "its index differs from element to element")
    decline_unless(targets.current().minds_cpu, "a GPU reads elements as fast as rows")
    return Lift(
        [data, *index.values], lambda tensors: aten("gather.default", tensors[data], index.axis, index.tensor(tensors))
    )


def write_one_slice(node: ir.Node, knowledge: Knowledge) -> Lift:
    """A ScatterElements of a single position, as exporters write `select_scatter`."""
    (data, _, updates), index = inputs(node), _ScatterIndex.of(node)
    axis, single = index.axis, index.spread.source
    decline_unless(_reset_to(node) is None, "it belongs to the reduction that follows")
    covers_a_slice = dims(index.whole) == (*dims(data)[:axis], 1, *dims(data)[axis + 1 :])
    decline_unless(covers_a_slice and not index.spread.axes, "it writes no single slice")
    source = _before_unsqueezing(updates, axis)
    position = patterns.number_if_known(single, knowledge) if isinstance(single, ir.Value) else single.item()
    may_be_joined = not isinstance(position, ir.Value) or any(history.load(x) is not None for x in (data, source))
    decline_unless(may_be_joined or not targets.current().is_for_cuda, _AS_FAST_ON_A_GPU)

    def lower(tensors: Tensors) -> Tensor:
        x, at = tensors[data], tensors[position] if isinstance(position, ir.Value) else position
        return aten("select_scatter.default", x, emit.reshape(tensors[source], replaced(x.shape, axis)), axis, at)

    return Lift([data, source, *index.spread.values], lower)


def _before_unsqueezing(updates: ir.Value, axis: int) -> ir.Value:
    """A later write can be folded into the view only if it is known as that very value."""
    node = made_by(updates, "Unsqueeze")
    without_axis = dims(updates)[:axis] + dims(updates)[axis + 1 :]
    return inputs(node)[0] if node and is_typed(node.inputs[0]) and dims(inputs(node)[0]) == without_axis else updates


def write_elements(node: ir.Node, _: Knowledge) -> Lift:
    """A plain ScatterElements of whole rows, or one through a view."""
    data, index = inputs(node)[0], _ScatterIndex.of(node)
    decline_unless(_reset_to(node) is None, "it belongs to the reduction that follows")
    if history.load(data) is None and targets.current().is_onnx_runtime:
        decline_unless(index.is_expanded, "it is a plain write of elements already")
        decline_unless(not targets.current().is_for_cuda, _AS_FAST_ON_A_GPU)
    return _lifted(node, data, index, lambda *arguments: aten("scatter.src", *arguments))


def reduce_elements(node: ir.Node, _: Knowledge) -> Lift:
    """A reducing ScatterElements, with the one before it that implements `include_self=False`."""
    data, index, target = inputs(node)[0], _ScatterIndex.of(node), targets.current()
    decline_unless(_reset_to(node) is None, "it belongs to the reduction that follows")
    reduction = Reduction(REDUCTIONS[reduction_of(node)], leaf(data).dtype)
    reset = made_by(data, "ScatterElements")
    start = _reset_to(reset) if reset else None
    may_fail = not emit.has_kernel("arithmetic", leaf(data)) and not reduction.dtype.is_integer()
    has_kernel = targets.settings().has_kernels and can_reduce(reduction.dtype, reduction.name)
    gains = index.is_expanded or may_fail or has_kernel or start is not None or not target.has_reducing_scatter
    decline_unless(gains, "it is a plain reduction of elements already")

    def lower(x: Tensor, *arguments: object) -> Tensor:
        result = aten("scatter_reduce.two", x, *arguments, reduction.name, include_self=start is None)
        return result if start is None or start == reduction.identity else _limited(result, x, start, reduction)

    if reset and start is not None:
        return dataclasses.replace(_lifted(node, inputs(reset)[0], index, lower), absorbed=1)
    return _lifted(node, data, index, lower)


def _lifted(node: ir.Node, data: ir.Value, index: _ScatterIndex, scatter: Callable[..., Tensor]) -> Lift:
    """`scatter` takes the data, the axis, the index and the updates."""
    updates = inputs(node)[2]
    source = patterns.spread(updates)

    def lower(tensors: Tensors) -> Tensor:
        positions = index.tensor(tensors)
        values = emit.relabeled(source.expanded(tensors, updates), positions.shape)
        return scatter(tensors[data], index.axis, positions, values)

    return Lift([data, *index.values, *source.values, updates], lower)


def _limited(result: Tensor, data: Tensor, start: float, reduction: Reduction) -> Tensor:
    """The reset was to the last finite number, unless the element was the infinity beyond that."""
    old = emit.widened("arithmetic", data.compact)
    limit = emit.where(old.equals(reduction.identity), reduction.identity, constant(start, old.dtype))
    return cast(reduction.pair(emit.widened("arithmetic", result), limit), data.dtype)


def _reset_to(node: ir.Node) -> float | None:
    """If this scatter only resets the destinations of the next, as exporters write `include_self=False`: to what."""
    following = _reduction_that_follows(node)
    if following is None:
        return None
    name, dtype = reduction_of(following), leaf(node.outputs[0]).dtype
    is_opposite = reduction_of(node) == _OPPOSITES.get(name)
    if not is_opposite and reduction_of(node) != "none":
        return None
    starts = [Reduction(REDUCTIONS[name], dtype).identity]
    if is_opposite and dtype.is_floating_point():
        starts.append(math.copysign(float(ml_dtypes.finfo(dtype.numpy()).max), starts[0]))
    source = patterns.spread(inputs(node)[2]).source
    fill = patterns.filling(source) if isinstance(source, ir.Value) else source
    return next((start for start in starts if fill is not None and (fill == start).all()), None)


def _reduction_that_follows(node: ir.Node) -> ir.Node | None:
    """A reducing scatter into this one's result, by the same index, if nothing else sees that result."""
    result = node.outputs[0]
    if len(result.uses()) != 1 or result.is_graph_output() or not is_typed(*node.inputs, result):
        return None
    (following,) = result.consumers()
    if not is_op(following, "ScatterElements") or reduction_of(following) not in REDUCTIONS:
        return None
    has_same_index = following.inputs[1] is node.inputs[1] and attribute(following, "axis", 0) == attribute(
        node, "axis", 0
    )
    return following if following.inputs[0] is result and has_same_index else None
