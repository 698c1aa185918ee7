"""`as_strided` addresses storage, and an ONNX tensor has none. These make storage order explicit."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onnx_ops.errors import TranslationError, require

aten = torch.ops.aten
OPS = (aten.as_strided.default, aten.as_strided_scatter.default)


class LayoutError(TranslationError):
    """The table cannot see a tensor's storage. `export` answers by editing the graph."""


def _name(node: Node) -> str:
    return "aten::as_strided" if node.target == OPS[0] else "aten::as_strided_scatter"


def _viewed(node: Node) -> Node | None:
    """The tensor of which this node is a view."""
    source = node.args[0] if node.op == "call_function" and node.args else None
    if not isinstance(source, Node):
        return None
    is_part = isinstance(source.meta.get("val"), list | tuple)  # of a split or an unbind
    return _viewed(source) if is_part else source if getattr(node.target, "is_view", False) else None


def _owner(node: Node) -> Node:
    """The tensor that owns this node's storage."""
    while source := _viewed(node):
        node = source
    return node


def _storage_order(tensor: torch.Tensor) -> list[int] | None:
    """The axes from outermost to innermost, or None if the elements overlap or leave gaps."""
    remaining = [axis for axis in range(tensor.ndim) if not statically_known_true(tensor.shape[axis] == 1)]
    order = [axis for axis in range(tensor.ndim) if axis not in remaining]
    stride = 1
    while remaining:
        # Strides of dynamic tensors may be written with Max(1, size).
        matches = [
            axis
            for axis in remaining
            if statically_known_true(torch.sym_max(1, tensor.stride(axis)) == stride)
            or statically_known_true(tensor.stride(axis) == stride)
        ]
        if not matches:
            return None
        remaining.remove(matches[-1])
        order.insert(0, matches[-1])
        stride = stride * tensor.shape[matches[-1]]
    return order


def _is_row_major(tensor: torch.Tensor) -> bool:
    order = _storage_order(tensor)
    moving = [axis for axis in order or () if not statically_known_true(tensor.shape[axis] == 1)]
    return order is not None and moving == sorted(moving) and statically_known_true(tensor.storage_offset() == 0)


def _is_plain(node: Node) -> bool:
    """Whether the tensor's elements, in row-major order, are all of its storage."""
    tensor, owner = node.meta["val"], _owner(node).meta["val"]
    return statically_known_true(tensor.numel() == 0) or (
        _is_row_major(tensor) and statically_known_true(tensor.numel() == owner.numel())
    )


def require_plain_layout(node: Node) -> None:
    if not _is_plain(node.all_input_nodes[0]):
        tensor = node.all_input_nodes[0].meta["val"]
        raise LayoutError(
            f"{_name(node)}(self={str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}): the result "
            f"depends on the storage of a tensor with strides {list(tensor.stride())}: export with onnx_ops.export"
        )


def make_layouts_explicit(module: torch.fx.GraphModule) -> None:
    """Give each strided op of a functional graph a contiguous 1-d copy of the storage that it addresses.

    A `view` gets a contiguous input too: decomposing attention changes the strides that made it possible.
    """
    for node in list(module.graph.nodes):
        if node.target == aten.view.default and (source := node.all_input_nodes[0]).target == aten.transpose.int:
            with module.graph.inserting_before(node):
                copied = module.graph.call_function(
                    aten.clone.default, (source,), {"memory_format": torch.contiguous_format}
                )
            copied.meta = dict(source.meta)
            node.replace_input_with(source, copied)
        if node.target in OPS and not _is_plain(node.all_input_nodes[0]):
            with module.graph.inserting_before(node):
                _address_storage(module.graph, node)
    module.recompile()


def _address_storage(graph: torch.fx.Graph, node: Node) -> None:
    def call(op: Any, *args: Any, **kwargs: Any) -> Node:
        made = graph.call_function(op, args, kwargs)
        made.meta["val"] = op(*torch.fx.node.map_arg(args, lambda x: x.meta["val"]), **kwargs)
        made.stack_trace = node.stack_trace
        return made

    names = ["self", *["src"] * (node.target == OPS[1]), "size", "stride", "storage_offset"]
    given: dict[str, Any] = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    view = given["self"]
    owner = _owner(view)
    tensor, order = view.meta["val"], _storage_order(owner.meta["val"])
    require(order is not None, f"{_name(node)}: the example input behind {list(tensor.shape)} has gaps")
    require(tensor.dtype == owner.meta["val"].dtype, f"{_name(node)}: the tensor is a view of another dtype")
    packed = call(aten.permute.default, owner, order)
    storage = call(aten.view.default, call(aten.clone.default, packed, memory_format=torch.contiguous_format), [-1])

    def known(number: Any, op: Any, *args: Any) -> Any:
        return number if isinstance(number, int) else call(op, *args)

    origin = owner.meta["val"].storage_offset()
    own_offset = known(tensor.storage_offset(), aten.sym_storage_offset.default, view)
    offset = own_offset if given.get("storage_offset") is None else given["storage_offset"]
    if not statically_known_true(origin == 0):
        require(isinstance(offset, int) and offset >= origin, f"{_name(node)}: it reads outside its input")
        offset, own_offset = offset - origin, own_offset - origin
    if node.target == OPS[0]:
        result = call(OPS[0], storage, given["size"], given["stride"], offset)
    else:
        written = call(OPS[1], storage, given["src"], given["size"], given["stride"], offset)
        size = [known(n, aten.sym_size.int, view, axis) for axis, n in enumerate(tensor.shape)]
        stride = [known(n, aten.sym_stride.int, view, axis) for axis, n in enumerate(tensor.stride())]
        result = call(OPS[0], written, size, stride, own_offset)
    result.meta = {**node.meta, "val": result.meta["val"]}
    node.replace_all_uses_with(result)
    name = node.name
    graph.erase_node(node)
    result.name = name
