"""The check that must pass on the CPU before a reducing scatter runs on a GPU."""

import copy

import numpy as np
import onnx
import onnx.inliner
import torch

from onnx_ops import runtime


def probed(model, feed, names):
    probe = copy.deepcopy(model)
    probe.graph.node.extend(onnx.helper.make_node("Identity", [name], [f"probe {i}"]) for i, name in enumerate(names))
    probe.graph.output.extend(onnx.ValueInfoProto(name=f"probe {i}") for i in range(len(names)))
    arrays = runtime.run(runtime.session(probe.SerializeToString()), feed)[len(model.graph.output) :]
    return [torch.from_numpy(np.array(x)) for x in arrays]


def with_branches_taken(model, feed):
    """The model with each If replaced by the branch that these inputs take."""
    flat = copy.deepcopy(model)
    del flat.graph.node[:]
    for node in model.graph.node:
        if node.op_type == "If":
            (condition,) = probed(model, feed, node.input)
            taken = onnx.helper.get_node_attr_value(node, "then_branch" if condition else "else_branch")
            flat.graph.node.extend(taken.node)
            pairs = zip(taken.output, node.output, strict=True)
            flat.graph.node.extend(onnx.helper.make_node("Identity", [inner.name], [name]) for inner, name in pairs)
        else:
            flat.graph.node.append(node)
    for node in flat.graph.node:
        node.ClearField("name")  # unique only within one graph
    return flat


def assert_no_nan_in_spinning_scatters(model, feed):
    """CUDA's min, max and mul scatters spin forever on a NaN, so check on the CPU that none can meet one.

    Without NaN going in, one could only come from a zero and an infinity that meet, in some order.
    """
    model = onnx.inliner.inline_local_functions(model)
    while any(node.op_type == "If" for node in model.graph.node):
        model = with_branches_taken(model, feed)
    for node in model.graph.node:
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        if attributes.get("reduction") in (b"mul", b"max", b"min"):
            data, index, updates = probed(model, feed, node.input)
            assert not data.isnan().any() and not updates.isnan().any()
            if attributes["reduction"] == b"mul" and data.is_floating_point():
                zero, infinite, ordinary = (
                    kind(data).int().scatter_add(attributes["axis"], index.long(), kind(updates).int()) > 0
                    for kind in (lambda x: x == 0, torch.isinf, lambda x: x.isfinite() & (x != 0) & (x != 1))
                )
                assert (zero.int() + infinite.int() + ordinary.int() <= 1).all()
