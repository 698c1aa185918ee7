"""Keeping the weights apart from the graph, for `export_params=False`.

The optimizer folds weights into new constants, such as a transposed copy. So while it runs, they are inputs.
"""

from __future__ import annotations

from collections.abc import Container

import torch
from onnxscript import ir
from torch.export import ExportedProgram

from onnx_ops.exporter.torch_private import graphs

Hidden = dict[ir.Value, ir.TensorProtocol]


def of(program: ExportedProgram, model: ir.Model) -> list[ir.TensorProtocol]:
    """The parameters, buffers and tensor attributes. A tensor that is a literal in the model's code is no weight."""
    names = {
        name
        for node, (name, _) in graphs.held_tensors(program).items()
        if not any(user.target is torch.ops.aten.lift_fresh_copy.default for user in node.users)
    }
    return [x.const_value for name, x in model.graph.initializers.items() if name in names and x.const_value]


def hide(graph: ir.Graph, identities: Container[int]) -> Hidden:
    """The initializers that hold the tensors of these identities become inputs."""
    hidden = {
        x: x.const_value for x in graph.initializers.values() if x.const_value and id(x.const_value) in identities
    }
    for value in hidden:
        del graph.initializers[str(value.name)]
        value.const_value = None
    graph.inputs.extend(hidden)
    return hidden


def restore(graph: ir.Graph, hidden: Hidden) -> None:
    """Afterwards the weights are the only initializers, so that a file without those still has its constants."""
    for name, stored in list(graph.initializers.items()):
        constant = ir.node("Constant", [], {"value": stored.const_value})
        graph.insert_before(graph[0], constant) if len(graph) else graph.append(constant)
        ir.convenience.replace_all_uses_with(stored, constant.outputs[0], replace_graph_outputs=True)
        del graph.initializers[name]
        constant.outputs[0].name = name
    for value, tensor in hidden.items():
        graph.inputs.remove(value)
        if value.uses() or value.is_graph_output():
            value.const_value = tensor
            graph.register_initializer(value)
