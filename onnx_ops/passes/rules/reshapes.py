"""A write to a reshaped input, such as a paged cache, made on the input itself so that it can be made in place."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops.graph import arguments, emit, nodes
from onnx_ops.graph.expression import Shape, Tensor, constant, larger, product
from onnx_ops.graph.nodes import attribute, inputs, is_typed, made_by, reduction_of
from onnx_ops.lowering.indexing import addressing, indices
from onnx_ops.lowering.indexing.edits import Edit
from onnx_ops.lowering.indexing.plan import Index, Plan
from onnx_ops.lowering.indexing.repeats import agreeing
from onnx_ops.lowering.indexing.write import suits_tuples, write_together
from onnx_ops.passes.analysis.inference import Knowledge, dims
from onnx_ops.passes.rules.rule import Lift, decline, decline_unless


def may_restore_an_inputs_shape(node: ir.Node) -> bool:
    """Whether it is a Reshape that makes an output of a scatter into a reshaped input."""
    if not (nodes.is_op(node, "Reshape") and _input_and_scatter(node)):
        return False
    return node.graph is not None and any(nodes.unwrapped(x) is node.outputs[0] for x in node.graph.outputs)


def write_to_the_input(last: ir.Node, _: Knowledge) -> Lift:
    found = _input_and_scatter(last)
    assert found
    source, scatter = found
    decline_unless(is_typed(source, *scatter.inputs, *last.outputs), "a type or a rank is unknown")
    decline_unless(_have_one_shape(source, last.outputs[0]), "the output may not have the input's shape")
    tensors = arguments.tensors([source, *inputs(scatter)], arguments.Origin(), False)
    view, index, values = (tensors[x] for x in inputs(scatter))
    plan = _plan(scatter, view, index)
    rows = agreeing(Edit(plan, emit.relabeled(values, plan.shape), repeats_agree=scatter.op_type == "ScatterND"))
    edit = Edit(_on_the_whole(plan, tensors[source]), rows, repeats_agree=True)
    decline_unless(suits_tuples(edit.plan), "its coordinates would cost more than a copy")
    return Lift.to(write_together([edit]))


def _maker(value: ir.Value, *operators: str) -> ir.Node | None:
    return made_by(nodes.unwrapped(value), *operators)


def _input_and_scatter(last: ir.Node) -> tuple[ir.Value, ir.Node] | None:
    scatter = _maker(inputs(last)[0], "ScatterND", "ScatterElements")
    if not scatter or reduction_of(scatter) != "none":
        return None
    first = _maker(inputs(scatter)[0], "Reshape")
    return (inputs(first)[0], scatter) if first and inputs(first)[0].is_graph_input() else None


def _have_one_shape(one: ir.Value, other: ir.Value) -> bool:
    """For values of equally many elements, one size follows from the others, unless those may be 0."""
    if len(dims(one)) != len(dims(other)):
        return False
    agreed = [a for a, b in zip(dims(one), dims(other), strict=True) if a == b]
    one_follows = len(agreed) == len(dims(one)) - 1 and all(isinstance(dim, int) and dim for dim in agreed)
    return dims(one) == dims(other) or one_follows


def _plan(scatter: ir.Node, view: Tensor, index: Tensor) -> Plan:
    if scatter.op_type == "ScatterElements":
        return indices.element_plan(view, attribute(scatter, "axis", 0) % view.rank, index)
    if not isinstance(depth := index.shape[-1], int) or not depth:
        decline("its tuples have no known length")
    return Plan(view, {axis: Index(emit.gather(index, index.rank - 1, constant(axis))) for axis in range(depth)}, 0)


def _on_the_whole(plan: Plan, whole: Tensor) -> Plan:
    """The same elements, by way of each row's number."""
    view = plan.data.shape
    depth, own_depth = _depths(view, plan.last + 1, whole.shape)
    columns = addressing.columns(plan, depth)
    numbers = addressing.scaled(columns[-1], view, depth - 1)
    for axis in range(depth - 1):
        numbers += addressing.scaled(columns[axis], view, axis, product(view[axis + 1 : depth]))

    def coordinate(axis: int) -> Index:
        stride = larger(product(whole.shape[axis + 1 : own_depth]), 1)
        return Index(emit.modulo(numbers / stride, whole.shape[axis]))

    return Plan(whole, {axis: coordinate(axis) for axis in range(own_depth)}, 0)


def _depths(view: Shape, indexed: int, whole: Shape) -> tuple[int, int]:
    """The fewest axes of both after which their rows are equal. Single elements always are."""
    for depth in range(indexed, len(view) + 1):
        for own_depth in range(1, len(whole) + 1):
            if view[depth:] == whole[own_depth:]:
                return depth, own_depth
    decline("the input has no axis")
