"""Raising a model's opset, from 11 up to 18 at most. ONNX's own converter drops functions and some metadata."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from onnxscript import ir

from onnx_ops.passes import editing
from onnx_ops.passes.editing import attribute, inputs, is_op, is_standard

OLDEST = 11
_REDUCING = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# By operator: the opset in which an attribute became the second input.
_MOVED = {
    "Dropout": (12, "ratio"),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "ReduceSum"), (13, "axes")),
    "Split": (13, "split"),
    **{f"Reduce{name}": (18, "axes") for name in _REDUCING},
}
# These mean in opset 11 what they do in 18, for all types but bfloat16.
_UNCHANGED = {"Constant", "ConstantOfShape", "Identity", "Slice", "Concat", "Transpose", "Expand", "Reshape", "Shape"}
_UNCHANGED |= {"Gather", "GatherElements", "ScatterND", "ScatterElements", "Range", "Cast", "Where", "Less", "Equal"}
_UNCHANGED |= {"Add", "Sub", "Mul", "Div", "Mod", "Greater", "And", "Or", "Xor", "CumSum", "NonZero", "TopK"}
_SINCE = {"allowzero": 14, "start": 15, "end": 15, "add": 16, "mul": 16, "max": 18, "min": 18}


def needed(made: Iterable[ir.Node]) -> int:
    """The oldest opset that has these nodes, which were made for opset 18."""
    since = [OLDEST]
    for node in made:
        words = (node.op_type, attribute(node, "reduction"), *node.attributes)
        since += [_SINCE[word] for word in words if word in _SINCE]
        since.append(_MOVED.get(node.op_type, (OLDEST if node.op_type in _UNCHANGED else 13,))[0])
        since.append(18 if node.domain else 14 if is_op(node, "Loop") else OLDEST)
    return max(since)


def raise_to(model: ir.Model, version: int, old: set[ir.Node]) -> None:
    """Respell the `old` nodes of the graph, and all those of the functions, so that they keep their meaning."""
    numbers = itertools.count()
    hosts = [(model.opset_imports, [node for node in editing.all_nodes(model) if node in old])]
    hosts += [(f.opset_imports, list(ir.traversal.RecursiveGraphIterator(f))) for f in model.functions.values()]
    for imports, nodes in hosts:
        for domain in (domain for domain in ("", "ai.onnx") if imports.get(domain, version) < version):
            for node in (node for node in nodes if is_standard(node)):
                _Respelling(node, numbers).apply(range(imports[domain] + 1, version + 1))
            imports[domain] = version
    model.ir_version = max(model.ir_version, 7 if version < 15 else 8)


class _Respelling:
    def __init__(self, node: ir.Node, numbers: Iterator[int]) -> None:
        self.node, self._numbers = node, numbers

    def apply(self, versions: range) -> None:
        node, op = self.node, self.node.op_type
        version, name = _MOVED.get(op, (0, ""))
        if version in versions and name in node.attributes:
            given = node.attributes.pop(name)
            key = "value_float" if name == "ratio" else "value_ints"
            node.resize_inputs(2)
            moved = ir.Attr(key, given.type, given.value, ref_attr_name=given.ref_attr_name)
            node.replace_input_with(1, self._before("Constant", [], [moved]))
        if 18 in versions and op == "Split" and len(inputs(node)) == 1:
            node.attributes["num_outputs"] = ir.AttrInt64("num_outputs", len(node.outputs))
        if 16 in versions and op == "RoiAlign":
            node.attributes.add(ir.AttrString("coordinate_transformation_mode", "output_half_pixel"))
        if 13 in versions and op in ("Softmax", "LogSoftmax", "Hardmax") and attribute(node, "axis", 1) != -1:
            self._over_trailing_axes()
        if 13 in versions and op == "Resize":
            self._resize()
        if 14 in versions and op == "BatchNormalization" and len(node.outputs) > 1:
            raise ValueError(f"BatchNormalization {node.name!r} is in training mode: export the model for inference")

    def _over_trailing_axes(self) -> None:
        """Before opset 13 these took all the axes from `axis` on as one."""
        node, x, result = self.node, inputs(self.node)[0], self.node.outputs[0]
        axis = node.attributes.get("axis") or ir.AttrInt64("axis", 1)
        node.attributes["axis"] = ir.AttrInt64("axis", -1)
        if x.shape is not None and axis.value == len(x.shape) - 1:
            return
        flat = self._before(node.op_type, [self._before("Flatten", [x], [axis])], {"axis": -1})
        editing.replace(result, self._before("Reshape", [flat, self._before("Shape", [x], {})], {}))
        editing.prune([result])

    def _resize(self) -> None:
        node = self.node
        if attribute(node, "coordinate_transformation_mode") == "tf_half_pixel_for_nn":
            raise ValueError(f"Resize {node.name!r} has a mode that opset 13 dropped: export the model with that opset")
        if len(node.inputs) > 3 and node.inputs[3]:  # empty scales must be left out
            node.replace_input_with(2, None)

    def _before(self, op: str, operands: list[ir.Value], attributes: Any) -> ir.Value:
        name = f"{self.node.outputs[0].name}_raised_{next(self._numbers)}"
        made = ir.Node(
            "",
            op,
            operands,
            attributes if isinstance(attributes, list) else ir.convenience.convert_attributes(attributes),
            name=name,
        )
        made.outputs[0].name = name
        assert self.node.graph is not None
        self.node.graph.insert_before(self.node, made)
        return made.outputs[0]
