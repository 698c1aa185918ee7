"""Lowering again each node that a rule can lift."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.aten import calls
from onnx_ops.errors import TranslationError
from onnx_ops.graph import arguments, emit, guards, history, record
from onnx_ops.graph.expression import DOMAIN, Tensor
from onnx_ops.passes import editing, elements, tuples
from onnx_ops.passes.editing import attribute, inputs, is_op, is_typed, made_by
from onnx_ops.passes.inference import Knowledge, dims, inferred
from onnx_ops.passes.lift import Lift

_RULES: dict[str, Callable[[ir.Node, Knowledge], Lift | None]] = {
    "GatherND": tuples.gather_nd,
    "ScatterND": tuples.scatter_nd,
    "GatherElements": elements.gather_elements,
    "ScatterElements": elements.scatter_elements,
    "Slice": elements.view,
    "Gather": elements.view,
}
_T = ir.DataType
_TYPES = {_T.BOOL, _T.INT8, _T.UINT8, _T.INT16, _T.INT32, _T.INT64, _T.FLOAT16, _T.BFLOAT16, _T.FLOAT, _T.DOUBLE}


def rewrite(model: ir.Model, target: targets.Target) -> None:
    """The new nodes are those of opset 18 or later, whatever the model's is."""
    with inferred(model) as knowledge, targets.selected(target):
        record.start_pass(model.graph)
        rewriter = _Rewriter(target, knowledge)
        for node in editing.all_nodes(model):
            if is_op(node, *_RULES) and node.outputs[0] not in rewriter.replaced and _is_open(node, target):
                with contextlib.suppress(TranslationError):  # the target cannot do better, or the node is invalid
                    if lift := _RULES[node.op_type](node, knowledge):
                        rewriter.apply(node, lift)
        editing.prune(rewriter.replaced)


def _is_open(node: ir.Node, target: targets.Target) -> bool:
    """Whether all that a rule needs is known, and the node is not already as we would make it."""
    if not is_typed(*inputs(node), *node.outputs) or node.outputs[0].dtype not in _TYPES or not dims(inputs(node)[0]):
        return False
    if not is_ours(node):
        return True
    wants_another = target.has_kernels or not target.has_reducing_scatter
    is_reducing = attribute(node, "reduction", "none") != "none"
    return is_reducing and wants_another and node.doc_string != record.signature(target)


def is_ours(node: ir.Node) -> bool:
    return (node.doc_string or "").startswith(f"{DOMAIN} for ")


def _lowered(values: Sequence[Tensor], lift: Lift) -> Tensor:
    return lift.lower(dict(zip(lift.values, values, strict=True)))


@dataclasses.dataclass
class _Rewriter:
    target: targets.Target
    knowledge: Knowledge
    replaced: dict[ir.Value, None] = dataclasses.field(default_factory=dict)
    renamed: set[ir.Value] = dataclasses.field(default_factory=set)
    origins: dict[ir.Graph | None, arguments.Origin] = dataclasses.field(default_factory=dict)

    def apply(self, node: ir.Node, lift: Lift) -> None:
        if node.graph not in self.origins:
            self.origins[node.graph] = arguments.Origin()
            self.origins[node.graph].recorded = {}
        origin = self.origins[node.graph]
        if is_op(node, "Slice", "Gather"):
            with guards.collected():
                view = lift.lower(arguments.tensors(lift.values, origin, False))
            if not history.load(lift.values[0]) or any(x and x.value is lift.values[0] for x in (view, *view.inputs)):
                history.store(node.outputs[0], view)  # it stays as it is, and tells a later write what it is a view of
                return
        op = calls.Op(node.op_type, _lowered)
        result = op.emit({"values": list(lift.values), "lift": lift}, self.target, origin, node)
        assert isinstance(result, ir.Value)
        if list(lift.order) != sorted(lift.order):
            result = editing.emitted(emit.transpose(editing.leaf(result), lift.order), node)
        self.knowledge.learn(result, self.target.opset)
        self._replace(node.outputs[0], result)
        if flip := made_by(result, "Transpose"):
            self._cancel(result, inputs(flip)[0], editing.permutation(flip, len(dims(result))))

    def _replace(self, old: ir.Value, new: ir.Value) -> None:
        editing.replace(old, new)
        self.replaced[old] = None
        self.renamed.add(new)

    def _cancel(self, value: ir.Value, source: ir.Value, order: Sequence[int]) -> None:
        """Join the Transposes of a value that is `source` in this order with that one."""
        for reader in (reader for reader in value.consumers() if reader.graph is value.graph):
            result = reader.outputs[0]
            if result in self.replaced:
                continue
            if is_op(reader, "Identity"):
                self._cancel(result, source, order)
            elif is_op(reader, "Transpose"):
                joined = [order[axis] for axis in editing.permutation(reader, len(order))]
                if joined != sorted(joined) or source in self.renamed:
                    self._replace(result, new := editing.emitted(emit.transpose(editing.leaf(source), joined), reader))
                    self._cancel(new, source, joined)
                else:
                    self._replace(result, source)
