"""The ways from a sample to ONNX: straight through the functions, or through an exporter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch
from onnxscript import ir

import onnx_ops
from onnx_ops import calls, standalone
from onnx_ops.exporter.arrays import to_array, to_tensor
from onnx_ops.exporter.internals import TorchDispatchMode, pytree
from onnx_ops.graph.internals import annotation
from onnx_ops.registry import FUNCTIONS
from onnx_ops.targets import Target
from opinfo.backends import Feed
from opinfo.samples import Sample

ROUTES = ("direct", "table", "export", "torchlib")


class Direct(TorchDispatchMode):
    """Runs eager code with each indexing op replaced by a model of our function for it."""

    def __init__(self, target: str | Target, dynamic: bool, run: Callable[[onnx.ModelProto, Feed], Any]) -> None:
        super().__init__()
        self.target, self.dynamic, self.run = target, dynamic, run
        self.calls = 0

    def __call__(self, program: Callable[..., Any], *tensors: torch.Tensor) -> Any:
        with torch.inference_mode(), self:  # in inference mode, composite ops such as narrow arrive whole
            return program(*(tensor.clone() for tensor in tensors))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function = FUNCTIONS.get(func.__name__)
        if func == torch.ops.aten.nonzero_numpy.default:
            with self:
                return func.decompose(*args)
        if function is None:
            return func(*args, **(kwargs or {}))
        self.calls += 1
        arguments = calls.bind(function, args, kwargs or {})
        arguments = calls.mapped(lambda _, x: _as_array(x) if isinstance(x, torch.Tensor) else x, arguments)
        model, feed = standalone.model_and_feed(function, arguments, self.target)
        if self.dynamic:
            symbolic = calls.mapped(lambda name, x: _symbolic(name, x) if name in feed else x, arguments)
            model = onnx_ops.to_model(function, **symbolic, target=self.target)
        return to_tensor(self.run(model, feed))


def _as_array(tensor: torch.Tensor) -> Any:
    return tensor.numpy() if tensor.is_complex() else to_array(tensor)


def _symbolic(name: str, array: Any) -> Any:
    """Every axis gets a symbol of its own, so a lowering can assume nothing about any size."""
    if array.size == 0 and array.dtype == "uint8":
        return array  # PyTorch accepts such an index only because it is empty
    return annotation(ir.DataType.from_numpy(array.dtype), tuple(f"{name}_{axis}" for axis in range(array.ndim)))


class _Batch(torch.nn.Module):
    def __init__(self, samples: Sequence[Sample]) -> None:
        super().__init__()
        self.samples = samples

    def forward(self, inputs: list[list[torch.Tensor]]) -> list[torch.Tensor]:
        return [sample(*tensors) for sample, tensors in zip(self.samples, inputs, strict=True)]


def export_together(
    samples: Sequence[Sample], route: str, target: str, dynamic: bool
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
    return [(_part(model, output), feed) for output in model.graph.outputs[: len(samples)]]


def _part(model: ir.Model, output: ir.Value) -> onnx.ModelProto:
    graph = ir.convenience.extract(model.graph, list(model.graph.inputs), [output])
    for unused in [value for value in graph.inputs if not value.uses() and not value.is_graph_output()]:
        graph.inputs.remove(unused)
    return ir.serde.serialize_model(
        ir.Model(graph, ir_version=model.ir_version, functions=list(model.functions.values()))
    )
