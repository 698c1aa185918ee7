import copy
import importlib.util
import io
import json
import math
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from torch.utils import _pytree as pytree

import onnx_ops
from onnx_ops import runtime, targets
from onnx_ops.exporter.arrays import as_real, to_array, to_tensor
from onnx_ops.graph.nodes import CHECK
from onnx_ops.kernels import library
from opinfo.routes import Direct
from tools.measure import Program

T = torch.tensor
ALL = slice(None)
INF, NAN = float("inf"), float("nan")
KERNELS = library.is_installed()
NEWEST_OPSET = 24 if runtime.version() >= (1, 24) else 23
ORT_TARGETS = ("portable", "cpu", "cuda")


def needs(module, extra):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"needs the {extra} extra")


TENSORRT = needs("tensorrt_rtx_bindings", "tensorrt")
WEBGPU = needs("onnxruntime_ep_webgpu", "webgpu")
NATIVE = pytest.mark.skipif(not KERNELS, reason="needs the custom-op library")
TORCHVISION = pytest.mark.skipif(not importlib.util.find_spec("torchvision"), reason="needs torchvision")
TVM, OPENVINO, MODELS = needs("tvm", "tvm"), needs("openvino", "openvino"), needs("transformers", "models")


def forcing(*strategies, target="portable"):
    return targets.Settings(targets.TARGETS[target], forced=frozenset(strategies))


def unchecked(target="portable"):
    """For a test of a lowering's own nodes."""
    return targets.resolve(target, checks=False)


def check_names(model):
    return [node.name for node in nodes(model.graph) if node.doc_string == CHECK]


def assign(x, key, value):
    y = x.clone()
    y[key] = value
    return y


def export(program, runs, target="portable", route="table", **options):
    """Export on the first run. Every dimension that differs between the runs is dynamic."""
    dynamic = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis in range(same[0].ndim) if len({x.shape[axis] for x in same}) > 1}
        for same in zip(*runs, strict=True)
    )
    options |= {"input_names": [f"input_{i}" for i in range(len(dynamic))], "verbose": False}
    options.setdefault("dynamic_shapes", (dynamic,) if any(dynamic) else None)
    module, example = Program(program).eval(), copy.deepcopy(runs[0])
    if route == "legacy":
        axes = {name: list(found) for name, found in zip(options["input_names"], dynamic, strict=True)}
        del options["dynamic_shapes"]
        torch.onnx.export(module, example, file := io.BytesIO(), dynamo=False, dynamic_axes=axes, **options)
        return onnx.load_from_string(file.getvalue())
    if route == "export":
        exported = onnx_ops.export(module, example, target=target, **options)
    else:
        table = onnx_ops.translation_table(target) if route == "table" else None
        exported = torch.onnx.export(module, example, custom_translation_table=table, **options)
    model = exported.model_proto
    onnx.checker.check_model(model, full_check=True)
    return model


def optimized(model, must_change=True, **options):
    """It also asserts what must hold of every result."""
    before = model.SerializeToString()
    result = onnx_ops.optimize(model, **options)
    assert model.SerializeToString() == before
    assert result != model or not must_change, "nothing was rewritten"
    onnx.checker.check_model(result, full_check=True)
    assert onnx_ops.optimize(result, **options) == result
    assert list(result.graph.input) == list(model.graph.input) and list(result.graph.output) == list(model.graph.output)
    return result


def skip_without_library(kernels=True):
    """A test that comes to need the library skips there, so that the summary shows it."""
    if kernels and not KERNELS:
        pytest.skip(NATIVE.kwargs["reason"])


def run(model, inputs, provider="cpu", threads=4, kernels=False):
    skip_without_library(kernels)
    feed = {f"input_{i}": to_array(x) for i, x in enumerate(inputs)}
    session = runtime.session(model.SerializeToString(), provider, threads, kernels=kernels)
    return [to_tensor(x) for output in runtime.leaves(session, runtime.run(session, feed)) for x in output]


def assert_matches(model, program, runs, provider="cpu", **options):
    for inputs in runs:
        with torch.no_grad():
            expected = [as_real(torch.as_tensor(x)) for x in pytree.tree_leaves(program(*copy.deepcopy(inputs)))]
        for got, want in zip(run(model, inputs, provider, **options)[: len(expected)], expected, strict=True):
            close = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}.get(want.dtype)
            torch.testing.assert_close(got, want, rtol=close, atol=close, equal_nan=True)


def check(program, runs, target="portable", provider="cpu", route="table", **options):
    model = export(program, runs, target, route, **options)
    assert_matches(model, program, runs, provider)
    return model


def direct(program, *inputs, target="portable", provider="cpu", dynamic=False, threads=2, inspect=None):
    """Run eager code with its indexing ops replaced by our functions."""

    def run_model(model, feed):
        onnx.checker.check_model(model, full_check=True)
        if inspect:
            inspect(model, feed)
        return runtime.run(runtime.session(model.SerializeToString(), provider, threads), feed)

    mode = Direct(target, dynamic, run_model)
    result = mode(program, *inputs)
    assert mode.calls
    return result


def profiled_elements(model, feed, folder):
    """How many elements each node produced, from the runtime's profiler."""
    options = runtime.onnxruntime().SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    session = runtime.session(model.SerializeToString(), options=options)
    runtime.run(session, feed)
    events = [event.get("args", {}) for event in json.loads(Path(session.end_profiling()).read_text())]
    copying = [event for event in events if event.get("op_name") not in (None, "Reshape", "Unsqueeze", "If")]
    return [math.prod(*shape.values()) for event in copying for shape in event["output_type_shape"]]


def computed_elements(program, *inputs, target, folder):
    counts = []

    def profile(model, feed):
        counts.extend(profiled_elements(model, feed, folder))

    got = direct(program, *inputs, target=target, dynamic=True, inspect=profile)
    torch.testing.assert_close(got, program(*inputs), rtol=1e-4, atol=1e-4)
    return counts


def nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes(attribute.g)


def op_types(model):
    return [node.op_type for node in nodes(model.graph)]


def python_without(module, code):
    """Run code in an interpreter where importing `module` fails."""
    command = [sys.executable, "-c", f"import sys; sys.modules[{module!r}] = None\n{code}"]
    return subprocess.run(command, capture_output=True, text=True)


def scatter_count(model):
    return sum(op in ("ScatterND", "ScatterElements", "TensorScatter") for op in op_types(model))
