"""The runtimes. Each takes a model and its inputs, and returns the outputs and any remarks."""

from __future__ import annotations

import functools
import json
import math
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnx_ops import runtime
from onnx_ops.graph.expression import DOMAIN
from onnx_ops.kernels import library

Feed = Mapping[str, NDArray[Any]]
Event = dict[str, Any]
Answer = tuple[list[NDArray[Any]], list[str]]

_LARGEST_SHAPE_VECTOR = 8


def cpu(model: onnx.ModelProto, feed: Feed) -> Answer:
    if uses_kernels(model):
        outputs, events = profiled(model, feed, "cpu", threads=2)
        return outputs, _inlined(events)
    return runtime.run(runtime.session(model.SerializeToString(), "cpu", threads=2), feed), []


def uses_kernels(model: onnx.ModelProto) -> bool:
    return library.is_installed() and any(function.domain == DOMAIN for function in model.functions)


def profiled(model: onnx.ModelProto, feed: Feed, provider: str, threads: int) -> tuple[list[NDArray[Any]], list[Event]]:
    """The outputs, and what the profiler says of each node. The native kernels run if they are installed."""
    with tempfile.TemporaryDirectory() as folder:
        options = runtime.onnxruntime().SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        if provider == "webgpu":
            session = webgpu_session(model, options)
        else:
            session = runtime.session(model.SerializeToString(), provider, threads, options, uses_kernels(model))
        outputs = runtime.run(session, feed)
        events = json.loads(Path(session.end_profiling()).read_text())
    return outputs, [{"name": event["name"], **event["args"]} for event in events if event["cat"] == "Node"]


def _inlined(events: list[Event]) -> list[str]:
    is_inlined = any(event["name"].startswith("_inlfunc_") for event in events)
    return ["a function's body ran in place of its kernel"] * is_inlined


def cuda(model: onnx.ModelProto, feed: Feed) -> Answer:
    """Remarks name the nodes that handled more than a shape on the CPU, which ONNX Runtime allows silently."""
    outputs, events = profiled(model, feed, "cuda", threads=1)
    return outputs, _fallbacks(events, _LARGEST_SHAPE_VECTOR) + (_inlined(events) if uses_kernels(model) else [])


def _fallbacks(events: list[Event], largest_allowed: int) -> list[str]:
    found = {
        f"{event['op_name']}({dtype}) ran on the CPU"
        for event in events
        if event.get("provider") == "CPUExecutionProvider"
        for tensor in event["input_type_shape"]
        for dtype, shape in tensor.items()
        if math.prod(shape) > largest_allowed
    }
    return sorted(found)


def webgpu(model: onnx.ModelProto, feed: Feed) -> Answer:
    """Remarks as for `cuda`. In a model with no sizes to compute, they name every node that ran on the CPU."""
    outputs, events = profiled(model, feed, "webgpu", threads=1)
    dims = [dim for entry in (*model.graph.input, *model.graph.output) for dim in entry.type.tensor_type.shape.dim]
    reads_sizes = any(node.op_type == "Shape" for node in model.graph.node)
    has_sizes_to_compute = reads_sizes or not all(dim.HasField("dim_value") for dim in dims)
    return outputs, _fallbacks(events, _LARGEST_SHAPE_VECTOR if has_sizes_to_compute else 0)


def webgpu_session(model: onnx.ModelProto, options: Any) -> Any:
    options.add_provider_for_devices([_webgpu_device()], {"enableInt64": "1"})
    return runtime.onnxruntime().InferenceSession(model.SerializeToString(), options, enable_fallback=False)


@functools.cache
def _webgpu_device() -> Any:
    import onnxruntime_ep_webgpu as plugin

    ort = runtime.onnxruntime()
    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
    for device in ort.get_ep_devices():
        if device.ep_name == plugin.get_ep_name():
            return device
    raise RuntimeError("WebGPU finds no device: see docs/guides/webgpu.md for one that needs no GPU")


def cuda_graph(model: onnx.ModelProto, feed: Feed) -> Answer:
    """Capture a CUDA graph on other floating-point values, then replay it on these. Shapes must be static."""
    ort = runtime.onnxruntime()
    providers = [(runtime.PROVIDERS["cuda"], {"enable_cuda_graph": 1, "use_tf32": 0})]
    options = ort.SessionOptions()
    if uses_kernels(model):
        options.register_custom_ops_library(library.kernels_path())
    session = ort.InferenceSession(model.SerializeToString(), options, providers=providers, enable_fallback=False)
    if runtime.PROVIDERS["cuda"] not in session.get_providers():
        raise RuntimeError("provider 'cuda' failed to start")
    binding, given = session.io_binding(), {entry.name: feed[entry.name] for entry in session.get_inputs()}
    others = {name: np.array(x + 1 if x.dtype.kind == "f" else x) for name, x in given.items()}
    inputs = {name: ort.OrtValue.ortvalue_from_numpy(x, "cuda") for name, x in others.items()}
    outputs = [ort.OrtValue.ortvalue_from_numpy(np.zeros_like(x), "cuda") for x in cpu(model, feed)[0]]
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for entry, value in zip(session.get_outputs(), outputs, strict=True):
        binding.bind_ortvalue_output(entry.name, value)
    session.run_with_iobinding(binding)
    for name, value in inputs.items():
        value.update_inplace(np.require(given[name], requirements="C"))
    session.run_with_iobinding(binding)
    return [value.numpy() for value in outputs], []


def tensorrt(model: onnx.ModelProto, feed: Feed) -> Answer:
    """Build an engine, which needs no GPU. The values come from ONNX Runtime."""
    import tensorrt_rtx_libs  # noqa: F401  (loads the libraries that the bindings need)

    # isort: split
    import tensorrt_rtx_bindings as trt

    logger = trt.Logger(trt.Logger.INTERNAL_ERROR if "-v" not in sys.argv else trt.Logger.WARNING)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(model.SerializeToString()):
        raise RuntimeError(f"TensorRT's parser refused: {parser.get_error(0)}")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM89, 0)
    for tensor in map(network.get_input, range(network.num_inputs)):
        given = feed[tensor.name]
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *[given.ravel().tolist()] * 3)
        elif -1 in tuple(tensor.shape):
            profile.set_shape(tensor.name, *[given.shape] * 3)
    config.add_optimization_profile(profile)
    if builder.build_serialized_network(network, config) is None:
        raise RuntimeError("TensorRT's builder refused")
    return cpu(model, feed)


def tvm(model: onnx.ModelProto, feed: Feed) -> Answer:
    import tvm
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx

    module = from_onnx(model, keep_params_in_input=False)
    machine = relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())
    result = machine["main"](*(tvm.runtime.tensor(feed[entry.name]) for entry in model.graph.input))
    return [output.numpy() for output in (result if len(model.graph.output) > 1 else [result])], []


def openvino(model: onnx.ModelProto, feed: Feed) -> Answer:
    # OpenVINO reports usage on import, unless its telemetry package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    core = openvino.Core()
    compiled = core.compile_model(
        core.read_model(model.SerializeToString()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    results = compiled([feed[next(name for name in port.names if name in feed)] for port in compiled.inputs])
    return [np.array(results[port]) for port in compiled.outputs], []


BACKENDS: dict[str, Callable[[onnx.ModelProto, Feed], Answer]] = {
    backend.__name__: backend for backend in (cpu, cuda, cuda_graph, webgpu, tensorrt, tvm, openvino)
}
ENGINE_PACKAGES = {
    "tensorrt": ["tensorrt-rtx-cu13-libs"],
    "tvm": ["apache-tvm"],
    "openvino": ["openvino"],
    "webgpu": ["onnxruntime-ep-webgpu"],
}
