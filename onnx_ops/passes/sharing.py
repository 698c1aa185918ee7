"""Which outputs may be bound to the buffer of an input, whatever order the runtime picks for the nodes."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import emit
from onnx_ops.graph.expression import INT64, Tensor, at_most, cast, constant
from onnx_ops.graph.history import unwrapped
from onnx_ops.kernels.families import kernel_of
from onnx_ops.passes import editing
from onnx_ops.passes.editing import RESHAPING, inputs, is_op, is_standard, is_typed, leaf, made_by
from onnx_ops.passes.inference import inferred

SCATTERS = ("ScatterND", "ScatterElements", "TensorScatter")
_READS = ("Gather", "GatherElements", "GatherND", "Slice")
_ELEMENTWISE = ("Add", "Sub", "Mul", "Div")
# A runtime may remove any of these, if it changes nothing, and so hand its input's buffer on.
_IDLE_IF_WHOLE = ("Cast", "CastLike", "Dropout", "Expand", "Tile", "Slice", "Concat", "Pad", "Transpose", "Split")
_IDLE = ("Identity", *RESHAPING)


def pairs(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.Value, ir.Node]]:
    """The inputs that a scatter updates, each with the output that may take its buffer, and that scatter."""
    return (found for found in _updates(graph) if obstacle(*found[:2]) is None)


def _updates(graph: ir.Graph) -> Iterator[tuple[ir.Value, ir.Value, ir.Node]]:
    for output in graph.outputs:
        scatter = made_by(unwrapped(output), *SCATTERS)
        if scatter and (source := unwrapped(inputs(scatter)[0])).is_graph_input():
            yield source, output, scatter


def obstacle(source: ir.Value, output: ir.Value) -> str | None:
    """Why binding both to one buffer is not certain to be safe, if it is not."""
    if source.dtype != output.dtype or not _may_be_as_large(source, output):
        return "their types or shapes differ"
    aliases, writer = _aliases(source), unwrapped(output).producer()
    if writer is None:
        return None if unwrapped(output) is source else "the output is another input, or a constant"
    shared = [position for position, x in enumerate(writer.inputs) if x in aliases]
    if is_op(writer, *SCATTERS):
        is_safe = not shared or (shared == [0] and unwrapped(inputs(writer)[0]) is source)
    elif is_op(writer, *_ELEMENTWISE):  # it may be fused with what made its operands
        is_safe = all(x.producer() is None or made_by(x, "Constant") for x in inputs(writer))
    else:
        may_vanish = any(_may_pass_on(writer, x, output) for x in inputs(writer))
        is_safe = not shared and not may_vanish and is_op(writer, "Concat", *_READS)
    if not is_safe:
        return f"{_described(writer)} writes the output, and may read the input while it does"
    if any(x.is_graph_output() and x is not output for x in aliases):
        return "another output may lie in the input's buffer"
    late = _late_readers(aliases, writer)
    return f"{_described(late[0])} may read the input after {_described(writer)} has overwritten it" if late else None


def _late_readers(aliases: Iterable[ir.Value], writer: ir.Node) -> list[ir.Node]:
    earlier = _reached(writer, _needed)
    readers = dict.fromkeys(reader for x in aliases for reader in x.consumers())
    return [reader for reader in readers if reader not in earlier and not is_op(reader, "Shape", "Size")]


def _needed(node: ir.Node) -> list[ir.Node]:
    """The nodes that run before this one has ended, even once a runtime has folded the shapes."""
    if is_op(node, "Shape", "Size"):
        return []
    operands = inputs(node)[: 1 if is_op(node, "Reshape", "Expand", "CastLike") else None]
    return [*filter(None, (x.producer() for x in operands)), *editing.within(node)]


def _sources(node: ir.Node) -> Iterator[ir.Node]:
    return filter(None, (x.producer() for member in (node, *editing.within(node)) for x in inputs(member)))


def _reached(start: ir.Node, step: Callable[[ir.Node], Iterable[ir.Node]]) -> set[ir.Node]:
    found, pending = {start}, [start]
    while pending:
        new = set(step(pending.pop())) - found
        found |= new
        pending += new
    return found


def _described(node: ir.Node) -> str:
    return f"{node.op_type} {node.name or node.outputs[0].name!r}"


def _may_be_as_large(one: ir.Value, other: ir.Value) -> bool:
    if one.shape is None or other.shape is None:
        return True
    pairs: list[tuple[object, object]] = list(zip(one.shape, other.shape, strict=False))
    if len(one.shape) != len(other.shape):
        is_static = one.shape.is_static() and other.shape.is_static()
        return not is_static or math.prod(one.shape.numpy()) == math.prod(other.shape.numpy())
    return all(a == b or not (isinstance(a, int) and isinstance(b, int)) for a, b in pairs)


def _aliases(source: ir.Value) -> Collection[ir.Value]:
    """The values that may turn out to lie in this one's buffer."""
    found = {source: None}
    pending = [source]
    while pending:
        value = pending.pop()
        for reader in value.consumers():
            new = [x for x in reader.outputs if x not in found and _may_pass_on(reader, value, x)]
            found |= dict.fromkeys(new)
            pending += new
    return found


def _may_pass_on(node: ir.Node, value: ir.Value, result: ir.Value) -> bool:
    if not is_standard(node):  # a function is inlined, and a kernel may declare an alias
        return not kernel_of(node) and _may_be_as_large(value, result)
    if is_op(node, *_IDLE):
        return node.inputs[0] is value
    has_constants = all(x is value or editing.stored(x) is not None for x in inputs(node))
    may_vanish = is_op(node, *_IDLE_IF_WHOLE) or (is_op(node, *_ELEMENTWISE) and has_constants)
    may_vanish = may_vanish and not (is_op(node, "Concat") and sum(map(_has_elements, inputs(node))) > 1)
    keeps_type = result.dtype in (None, value.dtype) or is_op(node, "Cast", "CastLike")  # which may cancel another
    return may_vanish and keeps_type and (is_op(node, "Transpose") or _may_be_as_large(value, result))


def _has_elements(value: ir.Value) -> bool:
    """A runtime cannot count on a dynamic size being 0."""
    return value.shape is not None and 0 not in value.shape


def order_reads_first(model: ir.Model) -> None:
    """Make each scatter from an input to an output wait for the gathers of that input, so that both may share."""
    if any(_late_readers([source], writer) for source, _, writer in _updates(model.graph)):
        with inferred(model):
            _order_reads_first(model.graph)


def _order_reads_first(graph: ir.Graph) -> None:
    has_waits = False
    for source, _, writer in _updates(graph):
        if not is_typed(source, *inputs(writer)) or len(inputs(writer)) < 3:
            continue
        late, position = _late_readers(_aliases(source), writer), 2 if writer.op_type == "TensorScatter" else 1
        can_wait = all(
            is_op(reader, *_READS)
            and reader.graph is graph
            and is_typed(reader.outputs[0])
            and writer not in _reached(reader, _sources)
            for reader in late
        )
        is_large = source.dtype != ir.DataType.STRING and not at_most(leaf(source).numel, targets.tuning().small)
        if late and can_wait and is_large:
            zero = functools.reduce(operator.add, (_zero_after(leaf(reader.outputs[0])) for reader in late))
            index = leaf(inputs(writer)[position])
            writer.replace_input_with(position, editing.emitted(index + cast(zero, index.dtype), writer))
            has_waits = True
    if has_waits:
        graph.sort()


def _zero_after(x: Tensor) -> Tensor:
    """A zero that no optimizer can foresee, as it depends on an element of `x`."""
    first = emit.sliced(Tensor(x.dtype, (2,), "Reshape", (x, constant([-1]))), 0, 0, 1, 1)
    number = emit.grand_total(cast(first, ir.DataType.FLOAT))
    return cast(number < number, INT64)
