"""Replacing values by expressions, and removing what that leaves unused."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from onnxscript import ir

from onnx_ops.formats.families import kernel_of
from onnx_ops.graph import emit, nodes, record
from onnx_ops.graph.expression import DOMAIN, INT64, Dim, Shape, Size, Tensor, ancestors, vector
from onnx_ops.graph.nodes import attribute, inputs, is_op, is_standard, is_typed
from onnx_ops.lowering import webgpu
from onnx_ops.passes.analysis import shapes
from onnx_ops.passes.analysis.inference import DECLARED, leaf


def emitted(x: Tensor, before: ir.Node, op: str = DOMAIN) -> ir.Value:
    """A check among the new nodes is named after `op`."""
    return all_emitted([x], before, op)[0]


def all_emitted(
    results: Sequence[Tensor], before: ir.Node, op: str = DOMAIN, shared: dict[Tensor, ir.Value] | None = None
) -> list[ir.Value]:
    """Calls that pass one dict as `shared` emit each tensor once. They must come in the order of the graph."""
    rewrite = webgpu.rewriter([x.dtype for x in results])
    return record.record(op, results, {}, record.into_host([], before), shared, rewrite)


def values_in(x: Tensor) -> list[ir.Value]:
    """Those from which an expression is computed."""
    return [source.value for source in ancestors([x]) if source.value is not None]


def like(old: ir.Value, new: ir.Value) -> ir.Value:
    """The new value, with the old one's type and shape."""
    new.type, new.shape = old.type, old.shape
    if DECLARED in old.meta:
        new.meta[DECLARED] = old.meta[DECLARED]
    return new


def replace(old: ir.Value, new: ir.Value) -> None:
    """The new value takes over the old one's uses, and its name and type."""
    old.name, new.name = new.name, old.name
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    ir.convenience.replace_all_uses_with(old, like(old, new), replace_graph_outputs=old.is_graph_output())


def bypass(old: ir.Value, new: ir.Value) -> None:
    """An existing value takes over the old one's uses. An output keeps its name, and gets a node that makes it."""
    if old.is_graph_output():
        maker = old.producer()
        assert maker is not None
        replace(old, emitted(Tensor(old.dtype or INT64, (), value=new), maker))
    else:
        ir.convenience.replace_all_uses_with(old, new)


def prune(values: Iterable[ir.Value]) -> None:
    """Remove what made these values, and so on back, wherever nothing but a shape is still read from it."""
    pending = list(values)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None:
            _drop_if_unused_weight(value)
        elif node.graph is not None and (is_standard(node) or kernel_of(node)):  # any other may have an effect
            _measure_inputs_instead(node)
            if not any(x.uses() or x.is_graph_output() for x in node.outputs):
                pending += _remove(node)


def drop_unused_weights(graph: ir.Graph) -> None:
    """The exporter's optimizer leaves some in subgraphs, and the runtime warns of each."""
    for value in [value for inner in graph.subgraphs() for value in inner.initializers.values()]:
        _drop_if_unused_weight(value)


def _drop_if_unused_weight(value: ir.Value) -> None:
    is_needed = value.uses() or value.is_graph_input() or value.is_graph_output()
    if not is_needed and value.graph is not None and value.name in value.graph.initializers:
        del value.graph.initializers[str(value.name)]


def _remove(node: ir.Node) -> list[ir.Value]:
    """Returns the values that it used, also from within its subgraphs."""
    members = [node, *nodes.within(node)]
    own = set(members)
    used = [x for member in members for x in inputs(member) if x.producer() not in own]
    for member in members:
        member.resize_inputs(0)
    assert node.graph is not None
    node.graph.remove(node)
    return used


def _measure_inputs_instead(node: ir.Node) -> None:
    """If only the shapes of its results are read, compute those from the shapes of its inputs."""
    if any(x.is_graph_output() or not all(is_op(use.node, "Shape") for use in x.uses()) for x in node.outputs):
        return
    for value in node.outputs:
        shape = shape_from_inputs(value) if value.uses() else None
        for reader in value.consumers() if shape is not None else ():
            assert shape is not None
            sizes = vector(shape[attribute(reader, "start", 0) : attribute(reader, "end")])
            replace(reader.outputs[0], emitted(sizes, reader))
            _remove(reader)


def shape_from_inputs(value: ir.Value) -> Shape | None:
    """Its sizes under their own names, but measured on the inputs of the node that makes it."""
    node = value.producer()
    if node is None or not (is_standard(node) and is_typed(value)):
        return None
    shape = leaf(value).shape
    at_hand = {dim: dim for x in reversed(inputs(node)) if is_typed(x) for dim in leaf(x).shape}
    found = [dim if isinstance(dim, int) else at_hand.get(dim) for dim in shape]
    if None in found and value is node.outputs[0]:
        numbers = [dim if isinstance(dim, int) else None for dim in shape]
        by_rule = shapes.of_result(shapes.Operation(node, leaf, _sizes_in, numbers))
        if by_rule is not None and len(by_rule) == len(shape):
            found = [
                _named(*sizes) if known is None else known for known, *sizes in zip(found, shape, by_rule, strict=True)
            ]
    return None if None in found else tuple(dim for dim in found if dim is not None)


def _named(like: Dim | None, size: Dim | None) -> Dim | None:
    return Size(like.name, size.vector) if isinstance(like, Size) and isinstance(size, Size) else size


def _sizes_in(value: ir.Value) -> Shape | None:
    count = leaf(value).numel
    if not isinstance(count, int):
        return None
    sizes = Tensor(INT64, (count,), value=value, holds_sizes=True)
    return tuple(Size.fresh(emit.sliced(sizes, 0, i, i + 1, 1)) for i in range(count))
