"""The types, shapes and small contents of a model's values, worked out in one sweep.

Only the main graph's inputs are believed. What else a file declares may date from before its inputs were made dynamic,
and tools give one name to sizes that only happened to be equal. Each unknown size gets a name of its own here, and
shares it only with the sizes that are certain to equal it.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnxscript import ir

from onnx_ops.formats.families import kernel_of
from onnx_ops.graph import nodes, record
from onnx_ops.graph.expression import BOOL, INT32, INT64, Dim, Shape, Size, Tensor, measure
from onnx_ops.graph.nodes import attribute, inputs, is_op, is_standard, is_typed, stored
from onnx_ops.passes.analysis import contents, shapes
from onnx_ops.passes.analysis.schemas import Found, Schemas

Length = int | str
DECLARED = "onnx_ops.declared"  # under this key a value keeps what the file said, while it bears what is inferred
_LARGEST_FOLLOWED = 64  # elements
_UNMEASURED = Tensor(INT64, (1,))


@dataclasses.dataclass(frozen=True)
class Declared:
    type: ir.TypeProtocol | None = None
    shape: ir.Shape | None = None


def dims(value: ir.Value) -> tuple[Length, ...]:
    assert value.shape is not None
    return tuple(dim if isinstance(dim, int) else str(dim.value) for dim in value.shape)


def leaf(value: ir.Value) -> Tensor:
    """A typed value as a tensor, whose sizes bear the inferred names."""
    assert value.dtype is not None and value.shape is not None
    bare = Tensor(value.dtype, (), value=value)

    def size(axis: int, name: str | None) -> Size:
        return Size(name, measure(bare, axis)) if name else Size.fresh(measure(bare, axis))

    shape = (dim if isinstance(dim, int) else size(axis, dim.value) for axis, dim in enumerate(value.shape))
    return dataclasses.replace(bare, shape=tuple(shape))


def opset(model: ir.Model) -> int:
    """A model that has no standard operator at all counts as recent."""
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", record.OPSET))


@contextlib.contextmanager
def inferred(model: ir.Model, is_ours: bool = False) -> Iterator[Knowledge]:
    """Within, each value bears what is known of it. Afterwards it bears what the file declared, as far as that holds.

    If the model `is_ours`, straight from the exporter, the numbers in its shapes are believed too.
    """
    knowledge = Knowledge(opset(model), is_ours)
    knowledge.sweep(model.graph)
    yield knowledge
    interface = {*model.graph.inputs, *model.graph.outputs}
    for graph in (model.graph, *model.graph.subgraphs()):
        for value in (*graph.inputs, *(x for node in graph for x in node.outputs)):
            _restore(value, is_believed=is_ours or value in interface)


def _restore(value: ir.Value, is_believed: bool) -> None:
    """The runtime folds a Shape by what the file declares, so a size that may be stale must go."""
    declared, node = value.meta.pop(DECLARED, None), value.producer()
    certain = None if value.shape is None else ir.Shape([x if isinstance(x, int) else None for x in value.shape])
    needs_a_shape = declared is None or (declared.shape is None and node is not None and kernel_of(node))
    if needs_a_shape:  # a new value, or one that the runtime cannot work out
        value.shape = certain
    else:
        value.type = declared.type
        value.shape = declared.shape if is_believed else _without_stale_numbers(declared.shape, certain)


def _without_stale_numbers(declared: ir.Shape | None, certain: ir.Shape | None) -> ir.Shape | None:
    """Names stay, as the runtime's own fusions compare them."""
    if declared is None or certain is None or len(declared) != len(certain):
        return None if declared is None else certain
    return ir.Shape([known if isinstance(dim, int) else dim for dim, known in zip(declared, certain, strict=True)])


class Knowledge:
    def __init__(self, opset: int, believes_numbers: bool) -> None:
        self.opset, self._believes_numbers = opset, believes_numbers
        self._schemas, self._serial = Schemas(), itertools.count()
        self._names: dict[str, str] = {}  # by how a size is computed from others
        self._contents: dict[ir.Value, contents.Contents] = {}
        self._misdeclared: set[ir.Value] = set()
        self._on_host: set[ir.Value] = set()
        self._outputs_of_the_model: set[ir.Value] = set()

    def contents(self, value: ir.Value | None) -> contents.Contents | None:
        """Those of a small tensor of integers."""
        if value is None or not _is_small(value) or value.dtype not in (INT64, INT32, BOOL):
            return None
        if value not in self._contents:
            array = stored(value)
            self._contents[value] = np.full(_numbers(value), None) if array is None else array.astype(object)
        return self._contents[value]

    def integers(self, value: ir.Value | None) -> list[int] | None:
        return contents.numbers(self.contents(value))

    def is_on_host(self, node: ir.Node) -> bool:
        """Whether it works on sizes and constants alone, which a runtime never gives to a GPU."""
        return all(value in self._on_host or stored(value) is not None for value in inputs(node))

    def certain_branch(self, node: ir.Node) -> ir.Graph | None:
        """That of an If which every run takes."""
        answer = self.integers(node.inputs[0]) if is_op(node, "If") else None
        return attribute(node, "then_branch" if answer[0] else "else_branch") if answer and len(answer) == 1 else None

    def takes_everything(self, cut: ir.Node) -> bool:
        """Whether a Slice is certain to leave its data as it is."""
        data, starts, stops, axes, steps = (*cut.inputs, None, None)[:5]
        firsts, lasts = self.integers(starts), self.contents(stops)
        if data is None or not is_typed(data) or firsts is None or lasts is None or any(firsts):
            return False
        along, rank = self.integers(axes) if axes else list(range(len(firsts))), len(dims(data))
        if along is None or len(along) != lasts.size or not all(-rank <= axis < rank for axis in along):
            return False
        goes_by_one = not steps or self.integers(steps) == [1] * len(firsts)
        return goes_by_one and all(last == dims(data)[axis] for axis, last in zip(along, lasts.flat, strict=True))

    def is_misdeclared(self, value: ir.Value) -> bool:
        """Whether the runtime may have its shape wrong, as it follows from an output with the example's sizes."""
        return value in self._misdeclared

    def sweep(self, graph: ir.Graph) -> None:
        self._outputs_of_the_model = set(graph.outputs)
        for value in graph.inputs:
            shape = _remember(value).shape
            self._settle(value, None if shape is None else _only_numbers(shape))
        self._sweep_nodes(graph)

    def learn(self, made: Sequence[ir.Node], result: ir.Value, opset: int) -> None:
        """Take in new nodes. What their lowering said of its result holds."""
        said = result.shape
        for node in made:
            for value in node.outputs:
                value.meta[DECLARED] = Declared()
            for value, found in zip(node.outputs, self._outputs(node, opset), strict=False):
                self._take(value, found)
            self._evaluate(node)
        if said is not None:
            self._settle(result, [dim if isinstance(dim, int) else dim.value for dim in said])

    def _sweep_nodes(self, graph: ir.Graph) -> None:
        for node in graph:
            declarations = [_remember(value) for value in node.outputs]
            self._sweep_subgraphs(node)
            results = itertools.chain(self._outputs(node, self.opset), itertools.repeat(Found()))
            for value, declared, found in zip(node.outputs, declarations, results, strict=False):
                self._take(value, self._with_declared(node, found, declared))
                self._note_if_misdeclared(value, declared, node)
            self._evaluate(node)

    def _note_if_misdeclared(self, value: ir.Value, declared: Declared, node: ir.Node) -> None:
        """An output's declaration must stay, as it is part of the model's interface."""
        is_stale = value in self._outputs_of_the_model and _claims_more(declared, value)
        is_static = value.shape is not None and value.shape.is_static()
        if not is_static and (is_stale or not self._misdeclared.isdisjoint(node.inputs)):
            self._misdeclared.add(value)

    def _sweep_subgraphs(self, node: ir.Node) -> None:
        """A state may change its sizes from one step to the next. If it changes its rank, nothing is known of it."""
        for graph in nodes.subgraphs(node):
            for value, rank in zip(graph.inputs, _ranks_of_inputs(node, graph), strict=False):
                self._settle(value, None if rank is None else [None] * rank)
            self._sweep_nodes(graph)
            while is_op(node, "Loop") and (changing := _states_that_change_rank(graph)):
                for value in changing:
                    value.shape = None
                self._sweep_nodes(graph)

    def _with_declared(self, node: ir.Node, found: Found, declared: Declared) -> Found:
        """The file's word counts for a type, and for the rank after an operator that we cannot look into."""
        found = dataclasses.replace(found, type=found.type or declared.type)
        if declared.shape is None:
            return found
        if found.dims is None:
            is_opaque = not is_standard(node) or is_op(node, "Scan", "SequenceAt", "OptionalGetElement")
            if not (is_opaque or self._believes_numbers):
                return found
            found = dataclasses.replace(found, dims=[None] * len(declared.shape))
        assert found.dims is not None
        if not self._believes_numbers or len(found.dims) != len(declared.shape):
            return found
        pairs = zip(found.dims, _only_numbers(declared.shape), strict=True)
        return dataclasses.replace(found, dims=[ours if theirs is None else theirs for ours, theirs in pairs])

    def _take(self, value: ir.Value, found: Found) -> None:
        value.type = copy.copy(found.type) or value.type
        self._settle(value, found.dims if isinstance(value.type, ir.TensorType) else None)
        self._contents.pop(value, None)

    def _settle(self, value: ir.Value, lengths: Sequence[Length | None] | None) -> None:
        def named(length: Length | None) -> Length:
            if length is None or (isinstance(length, int) and length < 0):
                return self._new_name()
            return length

        value.shape = None if lengths is None else ir.Shape([named(length) for length in lengths])

    def _new_name(self) -> str:
        return f"d{next(self._serial)}"

    def _outputs(self, node: ir.Node, opset: int) -> Sequence[Found]:
        if is_op(node, "Constant") and (tensor := attribute(node, "value")) is not None:
            return [Found(ir.TensorType(tensor.dtype), tensor.shape.numpy())]
        if is_op(node, "If"):
            sides = [taken] * 2 if (taken := self.certain_branch(node)) is not None else nodes.subgraphs(node)
            return [_in_common(*pair) for pair in zip(*(side.outputs for side in sides), strict=False)]
        if is_op(node, "Loop"):
            return _after_a_loop(attribute(node, "body"))
        if kernel := kernel_of(node):
            return [self._sharpened(node, Found(ir.TensorType(kernel.result_type)))]
        if not is_standard(node) or nodes.subgraphs(node) or not all(x.type for x in inputs(node)):
            return []
        found = self._schemas.outputs(node, opset, [self._array(value) for value in inputs(node)])
        return [self._sharpened(node, found[0]), *found[1:]] if found and found[0].type else found

    def _array(self, value: ir.Value) -> NDArray[Any] | None:
        if value.dtype not in (INT64, INT32):
            return stored(value) if _is_small(value) else None
        known = self.integers(value)
        return None if known is None else np.array(known, value.dtype.numpy()).reshape(_numbers(value))

    def _sharpened(self, node: ir.Node, found: Found) -> Found:
        """ONNX's inference gives up on sizes that have only a name."""
        is_static = found.dims is not None and all(isinstance(dim, int) for dim in found.dims)
        own = None if is_static else self._by_our_rules(node, found)
        if own is None:
            return found
        ours = [self._name(dim) if isinstance(dim, Size) else dim for dim in own]
        theirs = found.dims if found.dims is not None and len(found.dims) == len(ours) else [None] * len(ours)
        best = [b if a is None or isinstance(b, int) else a for a, b in zip(ours, theirs, strict=True)]
        return dataclasses.replace(found, dims=best)

    def _by_our_rules(self, node: ir.Node, found: Found) -> shapes.Partial | None:
        if is_op(node, "Range"):
            return self._counted(*inputs(node))
        if is_op(node, "Reshape"):
            return self._reshaped(node, *inputs(node))
        if is_op(node, "Slice") and self.takes_everything(node):
            return leaf(inputs(node)[0]).shape
        if is_op(node, "Squeeze", "Unsqueeze"):  # ONNX keeps their names
            return None
        known = None if found.dims is None else [dim if isinstance(dim, int) else None for dim in found.dims]
        return shapes.of_result(shapes.Operation(node, leaf, self._sizes, known))

    def _counted(self, start: ir.Value, limit: ir.Value, step: ir.Value) -> shapes.Partial | None:
        held = self._held(limit)
        counts_up = self.integers(start) == [0] and self.integers(step) == [1]
        return held if counts_up and held and isinstance(held[0], Size) else None

    def _reshaped(self, node: ir.Node, data: ir.Value, sizes: ir.Value) -> shapes.Partial | None:
        asked = self._held(sizes)
        if asked is None:
            return None
        if not is_typed(data):
            return [None] * len(asked)
        return shapes.reshaped(leaf(data).shape, asked, zero_copies=not attribute(node, "allowzero", 0))

    def _held(self, value: ir.Value) -> list[Dim | None] | None:
        held = self.contents(value)
        return None if held is None else [Size(x, _UNMEASURED) if isinstance(x, str) else x for x in held.flat]

    def _sizes(self, value: ir.Value) -> Shape | None:
        held = self._held(value)
        return None if held is None else tuple(Size.fresh(_UNMEASURED) if dim is None else dim for dim in held)

    def _name(self, size: Size) -> str:
        """Short, as those of computed sizes would grow along a chain."""
        if not size.name.isidentifier() and size.name not in self._names:
            self._names[size.name] = self._new_name()
        return self._names.get(size.name, size.name)

    def _evaluate(self, node: ir.Node) -> None:
        if not (is_standard(node) and node.outputs):
            return
        if is_op(node, "Shape", "Size") or self.is_on_host(node):
            self._on_host.update(x for x in node.outputs if _is_small(x) or is_op(node, "Constant"))
        result = node.outputs[0]
        if _is_small(result) and result.dtype in (INT64, INT32, BOOL):
            with contextlib.suppress(IndexError, ValueError):  # the model fails here, if it ever runs this node
                if (array := self._evaluated(node)) is not None:
                    self._contents[result] = np.array(array, object).reshape(_numbers(result))

    def _evaluated(self, node: ir.Node) -> Any:
        if node.op_type == "Shape" and is_typed(node.inputs[0]):
            return dims(inputs(node)[0])[attribute(node, "start", 0) : attribute(node, "end")]
        if node.op_type == "Size" and (shape := inputs(node)[0].shape) is not None and shape.is_static():
            return math.prod(shape.numpy())
        if (taken := self.certain_branch(node)) is not None:
            return self.contents(taken.outputs[0])
        if node.op_type == "ConstantOfShape" and "value" in node.attributes:
            return np.full(_numbers(node.outputs[0]), attribute(node, "value").numpy().item(), object)
        operands: list[Any] = [self.contents(x) for x in inputs(node)]
        return contents.evaluated(node, operands) if operands and all(x is not None for x in operands) else None


def _remember(value: ir.Value) -> Declared:
    return value.meta.setdefault(DECLARED, Declared(value.type, value.shape))


def _only_numbers(shape: ir.Shape) -> list[int | None]:
    return [dim if isinstance(dim, int) and dim >= 0 else None for dim in shape]


def _claims_more(declared: Declared, value: ir.Value) -> bool:
    if declared.shape is None or value.shape is None:
        return False
    pairs = zip(_only_numbers(declared.shape), dims(value), strict=False)
    return any(theirs is not None and theirs != ours for theirs, ours in pairs)


def _rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def _ranks_of_inputs(node: ir.Node, graph: ir.Graph) -> list[int | None]:
    """A Loop's states start as its inputs. For the rest we have the file's word."""
    declared = [_remember(value).shape for value in graph.inputs]
    ranks = [None if shape is None else len(shape) for shape in declared]
    return [*ranks[:2], *map(_rank, node.inputs[2:])] if is_op(node, "Loop") else ranks


def _states_that_change_rank(body: ir.Graph) -> list[ir.Value]:
    pairs = zip(body.inputs[2:], body.outputs[1:], strict=False)
    return [before for before, after in pairs if before.shape is not None and _rank(before) != _rank(after)]


def _after_a_loop(body: ir.Graph) -> list[Found]:
    """Its states, and then what it stacks along a new first axis."""
    states, stacked = body.inputs[2:], body.outputs[len(body.inputs) - 1 :]
    ranks = [*map(_rank, states), *(None if x.shape is None else len(x.shape) + 1 for x in stacked)]
    pairs = zip((*states, *stacked), ranks, strict=True)
    return [Found(value.type, None if rank is None else [None] * rank) for value, rank in pairs]


def _in_common(one: ir.Value, other: ir.Value) -> Found:
    if not is_typed(one, other) or _rank(one) != _rank(other):
        return Found(one.type)
    return Found(one.type, [a if a == b else None for a, b in zip(dims(one), dims(other), strict=True)])


def _numbers(value: ir.Value) -> tuple[int, ...]:
    assert value.shape is not None
    return value.shape.numpy()


def _is_small(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static() and math.prod(_numbers(value)) <= _LARGEST_FOLLOWED
