"""Reading nodes, replacing values by expressions, and removing what that leaves unused."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

from numpy.typing import NDArray
from onnxscript import ir

from onnx_ops.graph import emit, record
from onnx_ops.graph.expression import (
    DOMAIN,
    INT64,
    Shape,
    Size,
    Tensor,
    broadcast,
    measure,
    product,
    replaced,
    static_part,
    vector,
)
from onnx_ops.kernels.families import kernel_of

RESHAPING = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")

DECLARED = "onnx_ops.declared"  # under this key a value keeps the file's type and shape, while it bears inferred ones


def all_nodes(model: ir.Model) -> list[ir.Node]:
    """Those of the main graph and its subgraphs, in order. A list, so that the caller may edit."""
    return list(ir.traversal.RecursiveGraphIterator(model.graph))


def opset(model: ir.Model) -> int:
    """A model that has no standard operator at all counts as recent."""
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", record.OPSET))


def is_standard(node: ir.Node) -> bool:
    return node.domain in ("", "ai.onnx")


def is_op(node: ir.Node | None, *operators: str) -> bool:
    return node is not None and is_standard(node) and node.op_type in operators


def made_by(value: ir.Value | None, *operators: str) -> ir.Node | None:
    node = value.producer() if value else None
    return node if is_op(node, *operators) else None


def inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value]


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def permutation(transpose: ir.Node, rank: int) -> list[int]:
    return list(attribute(transpose, "perm", range(rank)[::-1]))


def stored(value: ir.Value | None) -> NDArray[Any] | None:
    """The contents of a constant. An initializer that is also an input is only a default."""
    if value is None or value.is_graph_input():
        return None
    node, tensor = value.producer(), value.const_value
    if node and is_op(node, "Constant") and "sparse_value" not in node.attributes:
        tensor = attribute(node, "value") if "value" in node.attributes else ir.convenience.get_const_tensor(value)
    return None if tensor is None or (isinstance(tensor, ir.ExternalTensor) and not tensor.base_dir) else tensor.numpy()


def is_typed(*values: ir.Value | None) -> bool:
    return all(x is not None and isinstance(x.type, ir.TensorType) and x.shape is not None for x in values)


def leaf(value: ir.Value) -> Tensor:
    """A typed value as a tensor. The names of its sizes are not trusted."""
    assert value.dtype is not None and value.shape is not None
    bare = Tensor(value.dtype, (), value=value)
    shape = (dim if isinstance(dim, int) else Size.fresh(measure(bare, axis)) for axis, dim in enumerate(value.shape))
    return dataclasses.replace(bare, shape=tuple(shape))


def emitted(x: Tensor, before: ir.Node) -> ir.Value:
    return record.record(DOMAIN, [x], {}, record.into_host([], before))[0]


def replace(old: ir.Value, new: ir.Value) -> None:
    """The new value takes over the old one's uses, and its name and type."""
    old.name, new.name = new.name, old.name
    new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
    new.metadata_props.update(old.metadata_props)
    if DECLARED in old.meta:
        new.meta[DECLARED] = old.meta[DECLARED]
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)


def prune(values: Iterable[ir.Value]) -> None:
    """Remove what made these values, and so on back, wherever nothing but a shape is still read from it."""
    pending = list(values)
    while pending:
        value = pending.pop()
        node, graph = value.producer(), value.graph
        if graph is None or value.is_graph_input():
            continue
        if node is None:
            if not value.uses() and not value.is_graph_output() and value.name in graph.initializers:
                del graph.initializers[str(value.name)]
        elif node.graph is not None and (is_standard(node) or kernel_of(node)):
            _measure_inputs_instead(node)
            if not any(x.uses() or x.is_graph_output() for x in node.outputs):
                for inner in (node, *within(node)):
                    pending += [x for x in inputs(inner) if inner is node or x.graph is node.graph]
                    inner.resize_inputs(0)
                node.graph.remove(node)


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [x.as_graph() for x in node.attributes.values() if x.type == ir.AttributeType.GRAPH and not x.is_ref()]


def within(node: ir.Node) -> Iterator[ir.Node]:
    return (inner for graph in subgraphs(node) for inner in ir.traversal.RecursiveGraphIterator(graph))


def _measure_inputs_instead(node: ir.Node) -> None:
    value = node.outputs[0]
    readers = value.consumers()
    if not readers or value.is_graph_output() or not all(is_op(reader, "Shape") for reader in readers):
        return
    shape = _from_inputs(node) if is_standard(node) and is_typed(value, *inputs(node)) else None
    if shape is None or value.shape is None:
        return
    shape = tuple(known if isinstance(known, int) else dim for known, dim in zip(value.shape, shape, strict=True))
    for reader in readers:
        sizes = vector(shape[attribute(reader, "start", 0) : attribute(reader, "end")])
        replace(reader.outputs[0], emitted(sizes, reader))
        assert reader.graph is not None
        reader.graph.remove(reader, safe=True)


def _from_inputs(node: ir.Node) -> Shape | None:
    """The shape of a node's result, without computing that."""
    result, operands = leaf(node.outputs[0]), [leaf(x) for x in inputs(node)]
    unknown = [axis for axis, dim in enumerate(result.shape) if isinstance(dim, Size)]
    if not unknown:
        return result.shape
    first = operands[0]
    if node.op_type in ("Add", "Mul", "Div", "Max", "Cast", "Identity"):
        return broadcast(*(x.shape for x in operands))
    if node.op_type == "Gather":
        return replaced(first.shape, attribute(node, "axis", 0) % first.rank, *operands[1].shape)
    if node.op_type == "GatherElements":
        return operands[1].shape
    if node.op_type in ("ScatterND", "ScatterElements"):
        return first.shape
    if node.op_type == "Slice" and len(operands) > 3 and (axes := stored(node.inputs[3])) is not None:
        return None if set(unknown) & set(axes % first.rank) else first.shape
    if node.op_type == "Transpose":
        return emit.transpose(first, permutation(node, first.rank)).shape
    if node.op_type in ("Expand", "ConstantOfShape") and isinstance(count := operands[-1].numel, int):
        sizes = Tensor(INT64, (count,), value=operands[-1].value, holds_sizes=True)
        asked = tuple(Size.fresh(emit.sliced(sizes, 0, i, i + 1, 1)) for i in range(count))
        return broadcast(asked, *(x.shape for x in operands[:-1]))
    if node.op_type in RESHAPING and len(unknown) == 1 and static_part(result.shape):
        return replaced(result.shape, unknown[0], product(first.shape) // static_part(result.shape))
    return None
