"""The nodes that the native library can run, as docs/kernels.md specifies them. A name never changes its meaning."""

from __future__ import annotations

import dataclasses

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import emit
from onnx_ops.graph.expression import DOMAIN, INT32, INT64, OWN, Dim, Shape, Tensor, cast, replaced, vector

TYPES = {"float": ir.DataType.FLOAT, "double": ir.DataType.DOUBLE, "int32": INT32, "int64": INT64}
_NAMES = {dtype: name for name, dtype in TYPES.items()}
_FAMILIES = ("ReduceRows_", "ReduceGroups_", "Sort_", "Search_", "RepeatRows_", "Join_")
_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)


def is_kernel(node: ir.Node) -> bool:
    """Users' own functions, from `to_function`, share the domain."""
    return node.domain == DOMAIN and node.op_type.startswith(_FAMILIES)


def can_reduce(dtype: ir.DataType, reduction: str) -> bool:
    return targets.current().has_kernels and dtype in _FLOATS and reduction != "prod"


def takes(dtype: ir.DataType) -> bool:
    """Whether there are kernels that sort, search, repeat and join this type."""
    return targets.current().has_kernels and dtype in _NAMES


@dataclasses.dataclass(frozen=True)
class Reduce:
    """The name of a ReduceRows node, or with no `start` that of a ReduceGroups node."""

    reduction: str
    start: str | None  # "zeros", "onto" or "over"
    dtype: ir.DataType
    is_gathered: bool = False
    is_scaled: bool = False

    @staticmethod
    def parse(name: str) -> Reduce | None:
        kind, *words = name.split("_")
        if kind not in ("ReduceRows", "ReduceGroups"):
            return None
        start = words.pop(1) if kind == "ReduceRows" else None
        return Reduce(words[0], start, TYPES[words[1]], "gathered" in words, "scaled" in words)

    def node(
        self,
        shape: Shape,
        start: Tensor,
        keys: Tensor,
        rows: Tensor,
        sources: Tensor | None = None,
        scale: Tensor | None = None,
    ) -> Tensor:
        words = ["ReduceRows" if self.start else "ReduceGroups", self.reduction, self.start, _NAMES[self.dtype]]
        name = "_".join(filter(None, [*words, "gathered" * bool(sources), "scaled" * bool(scale)]))
        return Tensor(self.dtype, shape, OWN + name, tuple(filter(None, (start, keys, rows, sources, scale))))


def reduce_rows(data: Tensor, axis: int, positions: Tensor, rows: Tensor, reduction: str, include_self: bool) -> Tensor:
    start = emit.widened("arithmetic", emit.moved(data, axis, 0))
    name = Reduce(reduction, "onto" if include_self else "over", start.dtype)
    result = name.node(start.shape, start, positions, emit.moved(rows, axis, 0))
    return emit.moved(cast(result, data.dtype), 0, axis)


def sort(keys: Tensor, descending: bool) -> Tensor:
    lines, name = emit.lines(keys), f"Sort_{'descending' if descending else 'ascending'}_{_NAMES[keys.dtype]}"
    return emit.reshape(Tensor(INT64, lines.shape, OWN + name, (lines,)), keys.shape)


def search(ascending: Tensor, values: Tensor, right: bool) -> Tensor:
    inputs = emit.lines(ascending), emit.lines(emit.flatten(values) if ascending.rank == 1 else values)
    name = f"Search_{'right' if right else 'left'}_{_NAMES[values.dtype]}"
    return emit.reshape(Tensor(INT64, inputs[1].shape, OWN + name, inputs), values.shape)


def repeat_rows(rows: Tensor, edges: Tensor, total: Dim) -> Tensor:
    name = f"RepeatRows_{_NAMES[rows.dtype]}"
    return Tensor(rows.dtype, (total, *rows.shape[1:]), OWN + name, (vector([total]), edges, rows))


def join(front: Tensor, back: Tensor, axis: int) -> Tensor:
    """Along the first axis or the last."""
    name = f"Join_{'last' if axis else 'first'}_{_NAMES[front.dtype]}"
    shape = replaced(front.shape, axis, front.shape[axis] + back.shape[axis])
    return Tensor(front.dtype, shape, OWN + name, (front, back))
