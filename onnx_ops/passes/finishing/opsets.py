"""Raising a model's opset, from 11 up to 18 at most. ONNX's own converter drops functions and some metadata."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from onnxscript import ir

from onnx_ops.formats.families import kernel_of
from onnx_ops.graph import nodes
from onnx_ops.graph.nodes import attribute, inputs, is_op, is_standard
from onnx_ops.passes import editing
from onnx_ops.passes.rules.rule import decline, decline_unless

OLDEST = 11
_REDUCING = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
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
# By attribute or reduction.
_SINCE = {"allowzero": 14, "start": 15, "end": 15, "add": 16, "mul": 16, "max": 18, "min": 18}


def needed(made: Iterable[ir.Node]) -> int:
    """The oldest opset that has these nodes, which were made for opset 18."""
    return max(map(_since, made), default=OLDEST)


def _since(node: ir.Node) -> int:
    if not is_standard(node):
        return 18 if kernel_of(node) else OLDEST  # a kernel's function may have any of our nodes
    if node.op_type in _MOVED:
        operator = _MOVED[node.op_type][0]
    else:
        operator = OLDEST if node.op_type in _UNCHANGED else 14 if node.op_type == "Loop" else 13
    return max([operator, *(_SINCE.get(word, OLDEST) for word in (nodes.reduction_of(node), *node.attributes))])


def raise_to(model: ir.Model, version: int, old: set[ir.Node]) -> None:
    """Convert the `old` nodes of the graph, and all those of the functions, so that they keep their meaning.

    Raises:
        Declined: Some node has no equivalent in that opset. The model is then left half done.
    """
    hosts = [(model.opset_imports, [node for node in nodes.all_nodes(model.graph) if node in old])]
    for function in model.functions.values():
        hosts.append((function.opset_imports, nodes.all_nodes(function)))
    if version == 13 and any(_is_flat_softmax(node) for _, found in hosts for node in found):
        version = 14  # whose Reshape can restore a size of 0
    conversion = _Upgrade(model)
    for imports, found in hosts:
        for domain in [domain for domain in ("", "ai.onnx") if imports.get(domain, version) < version]:
            for node in filter(is_standard, found):
                conversion.apply(node, range(imports[domain] + 1, version + 1))
            imports[domain] = version
    model.ir_version = max(model.ir_version, 7 if version < 15 else 8)


def _is_flat_softmax(node: ir.Node) -> bool:
    """Before opset 13 these took all the axes from `axis` on as one."""
    if not is_op(node, *_SOFTMAXES):
        return False
    shape = inputs(node)[0].shape
    return attribute(node, "axis", 1) not in (-1, -1 if shape is None else len(shape) - 1)


class _Upgrade:
    def __init__(self, model: ir.Model) -> None:
        self._model, self._numbers = model, itertools.count()

    def apply(self, node: ir.Node, versions: range) -> None:
        for version, change in self._changes(node.op_type):
            if version in versions:
                change(node)

    def _changes(self, operator: str) -> Iterator[tuple[int, Callable[[ir.Node], None]]]:
        """Each with the opset that asks for it, in that order."""
        if operator in _MOVED:
            yield _MOVED[operator][0], self._move_attribute
        if operator in _SOFTMAXES:
            yield 13, self._flatten
        if operator in _OTHER_CHANGES:
            yield _OTHER_CHANGES[operator]

    def _move_attribute(self, node: ir.Node) -> None:
        name = _MOVED[node.op_type][1]
        if name not in node.attributes:
            return
        given = node.attributes.pop(name)
        if given.ref_attr_name and not self._is_always_given(node, given.ref_attr_name):
            decline(f"{nodes.described(node)} takes its {name} from a function's attribute that may be left out")
        key = "value_float" if name == "ratio" else "value_ints"
        moved = ir.Attr(key, given.type, given.value, ref_attr_name=given.ref_attr_name)
        node.resize_inputs(2)
        node.replace_input_with(1, self._before(node, "Constant", [], [moved]))

    def _is_always_given(self, node: ir.Node, name: str) -> bool:
        """Whether the function that holds the node has a value for this attribute in every call."""
        functions = list(self._model.functions.values())
        function = next(x for x in functions if node in nodes.all_nodes(x))
        everywhere = [x for host in (self._model.graph, *functions) for x in nodes.all_nodes(host)]
        calls = [x for x in everywhere if x.op_identifier() == function.identifier()]
        has_default = name in function.attributes and function.attributes[name].value is not None
        return all(attribute(call, name) is not None or (has_default and name not in call.attributes) for call in calls)

    def _flatten(self, node: ir.Node) -> None:
        is_flat, axis = _is_flat_softmax(node), node.attributes.get("axis") or ir.AttrInt64("axis", 1)
        node.attributes["axis"] = ir.AttrInt64("axis", -1)
        if not is_flat:
            return
        x, result = inputs(node)[0], node.outputs[0]
        flat = self._before(node, node.op_type, [self._before(node, "Flatten", [x], [axis])], {"axis": -1})
        shape = self._before(node, "Shape", [x], {})
        editing.replace(result, self._before(node, "Reshape", [flat, shape], {"allowzero": 1}))
        editing.prune([result])

    def _before(self, node: ir.Node, operator: str, operands: list[ir.Value], attributes: Any) -> ir.Value:
        name = f"{node.outputs[0].name}_raised_{next(self._numbers)}"
        listed = attributes if isinstance(attributes, list) else ir.convenience.convert_attributes(attributes)
        made = ir.Node("", operator, operands, listed, name=name)
        made.outputs[0].name = name
        assert node.graph is not None
        node.graph.insert_before(node, made)
        return made.outputs[0]


def _count_the_parts(split: ir.Node) -> None:
    if len(inputs(split)) == 1:
        split.attributes["num_outputs"] = ir.AttrInt64("num_outputs", len(split.outputs))


def _keep_the_pixel_grid(roi_align: ir.Node) -> None:
    roi_align.attributes.add(ir.AttrString("coordinate_transformation_mode", "output_half_pixel"))


def _leave_out_empty_scales(resize: ir.Node) -> None:
    mode = attribute(resize, "coordinate_transformation_mode", "")
    decline_unless(
        mode not in ("tf_half_pixel_for_nn", None), f"{nodes.described(resize)} may have a mode that was dropped"
    )
    if len(resize.inputs) > 3 and resize.inputs[3]:
        resize.replace_input_with(2, None)


def _require_one_result(node: ir.Node) -> None:
    """The further ones serve training, and their meaning has changed."""
    is_used = any(x.uses() or x.is_graph_output() for x in node.outputs[1:])
    is_training = node.op_type == "BatchNormalization" and len(node.outputs) > 1
    decline_unless(not (is_used or is_training), f"{nodes.described(node)} is in training mode")


_OTHER_CHANGES: dict[str, tuple[int, Callable[[ir.Node], None]]] = {
    "Dropout": (12, _require_one_result),
    "Resize": (13, _leave_out_empty_scales),
    "BatchNormalization": (14, _require_one_result),
    "RoiAlign": (16, _keep_the_pixel_grid),
    "Split": (18, _count_the_parts),
}
