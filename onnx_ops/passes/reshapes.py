"""A write to a reshaped input, such as a paged cache, made on the input itself so that it can be made in place."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops.graph import arguments, emit, guards, history
from onnx_ops.graph.expression import Tensor, constant, larger, product
from onnx_ops.lowering.indexing import addressing, indices
from onnx_ops.lowering.indexing.edits import Edit
from onnx_ops.lowering.indexing.plan import Index, Plan
from onnx_ops.lowering.indexing.write import agreeing, suits_tuples, write_together
from onnx_ops.passes import editing
from onnx_ops.passes.editing import attribute, inputs, is_typed, made_by
from onnx_ops.passes.inference import dims, inferred

_Chain = tuple[ir.Value, ir.Node, ir.Node]


def write_to_inputs(model: ir.Model) -> None:
    if not any(map(_chain, model.graph.outputs)):
        return
    with inferred(model), guards.collected():
        for source, scatter, last in filter(None, map(_chain, list(model.graph.outputs))):
            if is_typed(source, *scatter.inputs, *last.outputs) and _have_one_shape(source, last.outputs[0]):
                edit = _unreshaped(source, scatter)
                if edit and suits_tuples(edit.plan):
                    editing.replace(last.outputs[0], editing.emitted(write_together([edit]), last))
                    editing.prune(last.outputs)


def _have_one_shape(one: ir.Value, other: ir.Value) -> bool:
    """For values of equally many elements, one size follows from the others."""
    if len(dims(one)) != len(dims(other)):
        return False
    agreed = [a for a, b in zip(dims(one), dims(other), strict=True) if a == b]
    return dims(one) == dims(other) or (
        len(agreed) == len(dims(one)) - 1 and all(isinstance(a, int) and a for a in agreed)
    )


def _chain(output: ir.Value) -> _Chain | None:
    def maker(value: ir.Value, *operators: str) -> ir.Node | None:
        return made_by(history.unwrapped(value), *operators)

    last = maker(output, "Reshape")
    scatter = last and maker(inputs(last)[0], "ScatterND", "ScatterElements")
    first = scatter and maker(inputs(scatter)[0], "Reshape")
    if not (last and scatter and first) or attribute(scatter, "reduction", "none") != "none":
        return None
    return (inputs(first)[0], scatter, last) if inputs(first)[0].is_graph_input() else None


def _unreshaped(source: ir.Value, scatter: ir.Node) -> Edit | None:
    tensors = arguments.tensors([source, *inputs(scatter)], arguments.Origin(), False)
    whole, (view, index, values) = tensors[source], (tensors[x] for x in inputs(scatter))
    if scatter.op_type == "ScatterElements":
        plan = indices.element_plan(view, attribute(scatter, "axis", 0) % view.rank, index)
    elif isinstance(count := index.shape[-1], int) and count:
        plan = Plan(view, {k: Index(emit.gather(index, index.rank - 1, constant(k))) for k in range(count)}, 0)
    else:
        return None
    # The fewest axes of both after which their rows are equal. Single elements always are.
    depths = ((a, b) for a in range(plan.last + 1, view.rank + 1) for b in range(1, whole.rank + 1))
    depth, own_depth = next((a, b) for a, b in depths if view.shape[a:] == whole.shape[b:])
    columns = addressing.columns(plan, depth)
    offsets = addressing.scaled(columns[-1], view.shape, depth - 1)
    for axis in range(depth - 1):
        offsets += addressing.scaled(columns[axis], view.shape, axis, product(view.shape[axis + 1 : depth]))

    def coordinate(axis: int) -> Tensor:
        return emit.modulo(offsets / larger(product(whole.shape[axis + 1 : own_depth]), 1), whole.shape[axis])

    rows = agreeing(Edit(plan, emit.relabeled(values, plan.shape), scatter.op_type == "ScatterND"))
    return Edit(Plan(whole, {axis: Index(coordinate(axis)) for axis in range(own_depth)}, 0), rows, True)
