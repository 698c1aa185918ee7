"""The ways from a sample to ONNX: straight through the functions, or through an exporter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnxscript import ir

import onnx_ops
from onnx_ops.aten import calls
from onnx_ops.aten.registry import FUNCTIONS
from onnx_ops.exporter.arrays import to_array, to_tensor
from onnx_ops.exporter.torch_private import TorchDispatchMode, pytree, result_count
from onnx_ops.passes.pipeline import complete_kernels
from onnx_ops.targets import Chosen, resolve, selected
from opinfo.backends import Feed
from opinfo.samples import Sample

ROUTES = ("direct", "table", "export", "torchlib")


class Direct(TorchDispatchMode):
    """Runs eager code with each indexing op replaced by a model of our function for it.

    An expanded tensor reaches the function as an Expand node. The model's sizes are static, or `dynamic` with a
    symbol for each axis, so that a lowering can assume nothing. Subclasses may declare them otherwise.
    """

    def __init__(self, target: Chosen, dynamic: bool, run: Callable[[onnx.ModelProto, Feed], Any]) -> None:
        super().__init__()
        self.settings, self.dynamic, self.run = resolve(target), dynamic, run
        self.calls = 0

    def __call__(self, program: Callable[..., Any], *tensors: torch.Tensor) -> Any:
        with torch.inference_mode(), self:  # in inference mode, composite ops such as narrow arrive whole
            return program(*(tensor.clone() for tensor in tensors))

    def dim(self, name: str, axis: int, size: int) -> int | str:
        return f"{name}_{axis}" if self.dynamic else size

    def is_constant(self, name: str) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = FUNCTIONS.get(func.__name__)
        if func == torch.ops.aten.nonzero_numpy.default:
            with self:
                return func.decompose(*args, **(kwargs or {}))
        if function is None:
            return func(*args, **(kwargs or {}))
        self.calls += 1
        graph = ir.Graph([], [], nodes=[], name=function.__name__, opset_imports={"": self.settings.opset})
        feed: dict[str, Any] = {}

        def declared(name: str, array: Any, is_static: bool = False) -> ir.Value:
            feed[name] = array
            shape = [size if is_static else self.dim(name, axis, size) for axis, size in enumerate(array.shape)]
            graph.inputs.append(ir.val(name, ir.DataType.from_numpy(array.dtype), shape))
            return graph.inputs[-1]

        def converted(name: str, x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            if graph.inputs and self.is_constant(name):
                return to_array(x)
            if 0 not in x.stride() or not x.numel() or x.dtype == torch.bfloat16:
                # PyTorch accepts a uint8 index of positions only because it is empty.
                return declared(name, _as_array(x), is_static=not x.numel() and x.dtype == torch.uint8)
            small = x[tuple(slice(None if stride else 1) for stride in x.stride())]
            shape = [self.dim(name, axis, size) for axis, size in enumerate(x.shape)]
            source = declared(name, to_array(small))
            source.shape = ir.Shape([dim if stride else 1 for dim, stride in zip(shape, x.stride(), strict=True)])
            if self.dynamic:
                sizes = declared(f"{name}_shape", np.array(x.shape), is_static=True)
            else:
                graph.register_initializer(sizes := ir.val(f"{name}_shape", const_value=ir.tensor(np.array(x.shape))))
            graph.append(
                node := ir.node("Expand", [source, sizes], outputs=[ir.val(f"{name}_all", source.dtype, shape)])
            )
            return node.outputs[0]

        result = function(**calls.mapped(converted, calls.bind(function, args, kwargs or {})), target=self.settings)
        graph.outputs.extend(result if isinstance(result, tuple) else [result])
        model = ir.Model(graph, ir_version=8)
        if self.settings.has_kernels:
            with selected(self.settings):
                complete_kernels(model, is_ours=False)
        arrays = self.run(ir.serde.serialize_model(model), feed)
        results, count = [to_tensor(array) for array in arrays], result_count(func)
        return results[0] if count == 1 else (*results, *[torch.empty(0)] * count)[:count]


def _as_array(tensor: torch.Tensor) -> Any:
    return tensor.numpy() if tensor.is_complex() else to_array(tensor)


class _Batch(torch.nn.Module):
    def __init__(self, samples: Sequence[Sample]) -> None:
        super().__init__()
        self.samples = samples

    def forward(self, inputs: list[list[torch.Tensor]]) -> list[list[torch.Tensor]]:
        return [sample(*tensors) for sample, tensors in zip(self.samples, inputs, strict=True)]


def export_together(
    samples: Sequence[Sample], route: str, target: Chosen, dynamic: bool
) -> list[tuple[onnx.ModelProto, Feed]]:
    """One export for all the samples, cut into a model for each so that they fail separately."""
    inputs = [[tensor.clone() for tensor in sample.tensors] for sample in samples]
    feed = {f"input_{i}": to_array(tensor) for i, tensor in enumerate(pytree.tree_leaves(inputs))}
    shapes = [
        [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) if x.numel() else {} for x in tensors]
        for tensors in inputs
    ]
    options: dict[str, Any] = {"input_names": list(feed), "dynamic_shapes": (shapes,) if dynamic else None}
    if route == "table":
        options["custom_translation_table"] = onnx_ops.translation_table(target)
    if route == "export":
        options["target"] = target
    exporter: Any = onnx_ops.export if route == "export" else torch.onnx.export
    model = exporter(_Batch(samples).eval(), (inputs,), verbose=False, **options).model
    outputs = iter(model.graph.outputs)
    return [(_part(model, [next(outputs) for _ in sample(*sample.tensors)]), feed) for sample in samples]


def _part(model: ir.Model, outputs: list[ir.Value]) -> onnx.ModelProto:
    graph = ir.convenience.extract(model.graph, list(model.graph.inputs), outputs)
    for unused in [value for value in graph.inputs if not value.uses() and not value.is_graph_output()]:
        graph.inputs.remove(unused)
    return ir.serde.serialize_model(
        ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values()))
    )
