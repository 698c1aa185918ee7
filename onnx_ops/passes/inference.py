"""The types, shapes and small contents of a model's values, worked out in one sweep.

A file's names for sizes are not trusted: tools reuse them for sizes that only happened to be equal. Each unknown
size gets a name of its own here, and shares it only with the sizes that are certain to equal it.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnxscript import ir

from onnx_ops.graph.expression import BOOL, INT32, INT64
from onnx_ops.kernels.families import Reduce, kernel_of
from onnx_ops.passes import editing
from onnx_ops.passes.editing import DECLARED, RESHAPING, attribute, inputs, is_op, is_standard, is_typed, stored

Length = int | str
_Found = tuple[Any, Sequence[Length | None] | None]  # a type and a shape
_LARGEST_FOLLOWED = 64  # elements


def dims(value: ir.Value) -> tuple[Length, ...]:
    assert value.shape is not None
    return tuple(dim if isinstance(dim, int) else str(dim.value) for dim in value.shape)


@contextlib.contextmanager
def inferred(model: ir.Model) -> Iterator[Knowledge]:
    """Within, each value bears what is known of it. Afterwards it bears what the file declared."""
    knowledge = Knowledge(editing.opset(model))
    knowledge.enter(model.graph, is_main=True)
    yield knowledge
    for graph in (model.graph, *model.graph.subgraphs()):
        for value in (*graph.inputs, *(x for node in graph for x in node.outputs)):
            declared, node = value.meta.pop(DECLARED, None), value.producer()
            if declared and not (declared[1] is None and node and kernel_of(node)):
                value.type, value.shape = declared
            elif value.shape is not None:  # a new value, or one whose shape the runtime cannot work out
                value.shape = ir.Shape([dim if isinstance(dim, int) else None for dim in value.shape])


class Knowledge:
    def __init__(self, opset: int) -> None:
        self._opset, self._names = opset, (f"d{number}" for number in itertools.count())
        # Each element is a number, the name of a size, or None.
        self._contents: dict[ir.Value, NDArray[Any]] = {}
        self._asked: dict[str, list[_Found]] = {}

    def contents(self, value: ir.Value | None) -> NDArray[Any] | None:
        """Those of a small tensor of integers."""
        if value is None or not _is_small(value) or value.dtype not in (INT64, INT32, BOOL):
            return None
        if value not in self._contents:
            array = stored(value)
            self._contents[value] = np.full(_numbers(value), None) if array is None else array.astype(object)
        return self._contents[value]

    def integers(self, value: ir.Value | None) -> list[int] | None:
        found = self.contents(value)
        return None if found is None or not all(isinstance(x, int) for x in found.flat) else list(found.flat)

    def enter(self, graph: ir.Graph, is_main: bool = False) -> None:
        for value in graph.inputs:
            value.meta[DECLARED] = value.type, value.shape
            if value.shape is not None:  # the state of a loop may change its shape
                self._settle(value, [dim if is_main and isinstance(dim, int) else None for dim in value.shape])
        for node in graph:
            for value in node.outputs:
                value.meta[DECLARED] = value.type, value.shape
                if value.is_graph_output() and value.shape is not None:  # exporters leave the example's sizes there
                    value.shape = ir.Shape([None] * len(value.shape))
            for inner in editing.subgraphs(node):
                self.enter(inner)
            self._visit(node, self._opset)

    def learn(self, value: ir.Value, opset: int) -> None:
        """Take in the new nodes that made a value. What their lowering said of it holds."""
        said, pending = value.shape, [value]
        found: dict[ir.Node, None] = {}
        while pending:
            node = pending[-1].producer()
            new = [x for x in inputs(node) if x.producer() and DECLARED not in x.meta] if node else []
            new = [x for x in new if x.producer() not in found]
            pending += new
            if not new and pending.pop() and node:
                found[node] = None
        for node in found:
            self._visit(node, opset)
            for output in node.outputs:
                output.meta[DECLARED] = None, None
        if said is not None:
            self._settle(value, [dim if isinstance(dim, int) else dim.value for dim in said])

    def _visit(self, node: ir.Node, opset: int) -> None:
        for value, (found_type, found) in zip(node.outputs, self._outputs(node, opset), strict=False):
            declared = None if value.shape is None else [x if isinstance(x, int) else None for x in value.shape]
            value.type = copy.copy(found_type) or value.type
            if found is not None and declared is not None and len(found) == len(declared):
                found = list(map(_agreed, found, declared))
            value.shape = None
            if found is not None or declared is not None:
                self._settle(value, found if found is not None else declared or [])
        if is_standard(node) and _is_small(node.outputs[0]) and node.outputs[0].dtype in (INT64, INT32, BOOL):
            with contextlib.suppress(IndexError, ValueError):  # the model fails here, if it ever runs this node
                if (array := self._evaluated(node)) is not None:
                    self._contents[node.outputs[0]] = np.array(array, object).reshape(_numbers(node.outputs[0]))

    def _settle(self, value: ir.Value, lengths: Sequence[Length | None]) -> None:
        value.shape = ir.Shape(
            [next(self._names) if x is None or (isinstance(x, int) and x < 0) else x for x in lengths]
        )

    def _outputs(self, node: ir.Node, opset: int) -> Iterator[_Found]:
        given = inputs(node)
        if is_op(node, "Constant") and "value" in node.attributes:
            tensor = attribute(node, "value")
            yield ir.TensorType(tensor.dtype), tensor.shape.numpy()
        elif is_op(node, "If"):
            for one, other in zip(*(graph.outputs for graph in editing.subgraphs(node)), strict=True):
                agree = is_typed(one, other) and len(dims(one)) == len(dims(other))
                yield (
                    one.type,
                    [a if a == b else None for a, b in zip(dims(one), dims(other), strict=True)] if agree else None,
                )
        elif kernel_of(node) and is_typed(given[0], given[-1]):
            name, shape = (k if isinstance(k := kernel_of(node), Reduce) else None), self.contents(given[0])
            if name and name.start not in ("onto", "over"):
                yield ir.TensorType(name.dtype), None if shape is None else list(shape)
            elif node.op_type.startswith(("RepeatRows", "Join_first")):
                yield given[-1].type, [None, *dims(given[-1])[1:]]
            elif node.op_type.startswith("Join_last"):
                yield given[-1].type, [*dims(given[-1])[:-1], None]
            else:
                yield ir.TensorType(name.dtype if name else INT64), dims(given[0 if name else -1])
        elif is_standard(node) and not editing.subgraphs(node) and all(x.type for x in given):
            for found_type, found in self._by_schema(node, opset):
                own = self._from_contents(node) if found_type else None
                yield found_type, found if own is None else own
        yield from itertools.repeat((None, None))

    def _by_schema(self, node: ir.Node, opset: int) -> list[_Found]:
        """A large model repeats itself, and asking ONNX takes longer than all the rest."""
        arrays = [self._array(value) for value in inputs(node)]
        operands = [x and (x.type, None if x.shape is None else dims(x)) for x in node.inputs]
        settings = [(name, repr(found.value)) for name, found in node.attributes.items()]
        data = [x if x is None else x.tobytes() for x in arrays]
        key = repr((node.op_type, opset, [bool(x.name) for x in node.outputs], operands, settings, data))
        if key not in self._asked or node.op_type == "Constant":  # whose text may leave elements out
            self._asked[key] = self._ask(node, opset, arrays)
        return self._asked[key]

    def _array(self, value: ir.Value) -> NDArray[Any] | None:
        if value.dtype not in (INT64, INT32):
            return stored(value) if _is_small(value) else None
        known = self.integers(value)
        return None if known is None else np.array(known, value.dtype.numpy()).reshape(_numbers(value))

    def _ask(self, node: ir.Node, opset: int, arrays: list[NDArray[Any] | None]) -> list[_Found]:
        given = {str(value.name): (value, array) for value, array in zip(inputs(node), arrays, strict=True)}
        types = {name: ir.serde.serialize_value(value).type for name, (value, _) in given.items()}
        data = {name: onnx.numpy_helper.from_array(array) for name, (_, array) in given.items() if array is not None}
        try:
            schema = onnx.defs.get_schema(node.op_type, opset)
            found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
        except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return []
        results: list[_Found] = []
        for value in node.outputs:
            proto = found.get(value.name or "", onnx.TypeProto())
            shape = ir.serde.deserialize_type_proto_for_shape(proto) if proto.HasField("tensor_type") else None
            lengths = None if shape is None else [x if isinstance(x, int) else x.value for x in shape]
            results.append((ir.serde.deserialize_type_proto_for_type(proto), lengths))
        return results

    def _from_contents(self, node: ir.Node) -> list[Length | None] | None:
        """The shapes that ONNX's own inference gives up on, as they come from sizes with names."""
        given = inputs(node)
        if node.op_type == "Range" and [self.integers(given[i]) for i in (0, 2)] == [[0], [1]]:
            limit = self.contents(given[1])
            return [limit.item()] if limit is not None and isinstance(limit.item(), str) else None
        asked = self.contents(given[-1]) if node.op_type in ("ConstantOfShape", "Expand", "Reshape") else None
        if asked is None or node.op_type == "ConstantOfShape":
            return None if asked is None else list(asked)
        if not is_typed(given[0]):
            return [None] * len(asked) if node.op_type == "Reshape" else None
        before = dims(given[0])
        if node.op_type == "Expand":
            pairs = itertools.zip_longest(before[::-1], asked[::-1], fillvalue=1)
            return [_broadcast(*pair) for pair in pairs][::-1]
        copies = not attribute(node, "allowzero", 0)
        shape = [before[i] if x == 0 and copies and i < len(before) else x for i, x in enumerate(asked)]
        # A size that turns out 0 would copy the input's, so its name holds only where that is the same.
        names = [[x for x in side if isinstance(x, str)] for side in (before, shape)]
        if copies and sorted(names[0]) != sorted(names[1]):
            shape = [None if isinstance(x, str) and before[i : i + 1] != (x,) else x for i, x in enumerate(shape)]
        return [_missing(before, [y for y in shape if y != -1]) if x == -1 else x for x in shape]

    def _evaluated(self, node: ir.Node) -> Any:
        op, first = node.op_type, next(iter(node.inputs), None)
        if op == "Shape" and first and is_typed(first):
            return dims(first)[attribute(node, "start", 0) : attribute(node, "end")]
        if op == "ConstantOfShape" and "value" in node.attributes:
            return np.full(_numbers(node.outputs[0]), attribute(node, "value").numpy().item(), object)
        arrays: list[Any] = [self.contents(x) for x in inputs(node)]
        if not arrays or any(x is None for x in arrays):
            return None
        if op in ("Identity", *RESHAPING) or (op == "Cast" and first and first.dtype == node.outputs[0].dtype):
            return arrays[0]
        if op == "Concat":
            return np.concatenate(arrays, attribute(node, "axis"))
        if op in _ELEMENTWISE:
            return np.frompyfunc(_ELEMENTWISE[op], len(arrays), 1)(*arrays)
        numbers = [self.integers(x) for x in inputs(node)[1:]]
        if op == "Gather" and numbers[0] is not None:
            return arrays[0].take(numbers[0], attribute(node, "axis", 0))
        if op == "Slice" and arrays[0].ndim == 1 and all(numbers) and len(numbers) > 1 and numbers[3:] in ([], [[1]]):
            return arrays[0][arrays[1].item() : arrays[2].item()]
        return None


def _on_numbers(function: Callable[[int, int], int]) -> Callable[[Any, Any], int | None]:
    return lambda a, b: function(a, b) if isinstance(a, int) and isinstance(b, int) and a * a + b * b < 2**31 else None


def _equal(a: Any, b: Any) -> bool | None:
    if a is None or b is None:
        return None
    numbers = [x for x in (a, b) if isinstance(x, int)]
    return a == b if a == b or len(numbers) == 2 or min(numbers, default=0) < 0 else None


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": _on_numbers(operator.add),
    "Sub": _on_numbers(operator.sub),
    "Mul": _on_numbers(operator.mul),
    "Equal": _equal,
    "Where": lambda condition, then, otherwise: None if condition is None else then if condition else otherwise,
}


def _agreed(found: Length | None, declared: int | None) -> Length | None:
    if isinstance(found, int):
        return found if declared in (None, found) else None
    return found if declared is None else declared


def _broadcast(one: Length | None, other: Length | None) -> Length | None:
    lengths = {one, other} - {1}
    numbers = [x for x in lengths if isinstance(x, int)]
    return numbers[0] if numbers else None if len(lengths) > 1 else next(iter(lengths), 1)


def _missing(before: Sequence[Length], others: Sequence[Length | None]) -> Length | None:
    """The size that a Reshape makes of -1."""
    names, used = ([x for x in side if not isinstance(x, int)] for side in (before, others))
    whole, part = (math.prod(x for x in side if isinstance(x, int)) for side in (before, others))
    for name in used:
        if name not in names:
            return None
        names.remove(name)
    return (whole // part if part else None) if not names else names[0] if len(names) == 1 and whole == part else None


def _numbers(value: ir.Value) -> tuple[int, ...]:
    assert value.shape is not None
    return value.shape.numpy()


def _is_small(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static() and math.prod(_numbers(value)) <= _LARGEST_FOLLOWED
