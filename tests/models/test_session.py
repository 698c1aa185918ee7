"""`onnx_ops.session`."""

import copy
import gc
import json
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import torch

import onnx_ops
from onnx_ops import runtime
from onnx_ops.kernels import library
from tests.conftest import needs_cuda
from tests.helpers import NATIVE, python_without
from tests.texts import parse

ARGS = torch.randn(100, 64), torch.randint(100, (500,)), torch.randint(100, (500,))
FEED = {name: x.numpy() for name, x in zip(("x", "source", "destination"), ARGS, strict=True)}


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(64, 64)

    def forward(self, x, source, destination):
        return torch.zeros_like(x).index_add(0, destination, self.linear(x)[source])


LAYER = Layer().eval()


@pytest.fixture(scope="module")
def programs():
    return {
        "kernels": onnx_ops.export(LAYER, ARGS, kernels=True, verbose=False),
        "stock": torch.onnx.export(LAYER, ARGS, verbose=False),
    }


def profiling(folder):
    options = runtime.onnxruntime().SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(folder / "profile")
    return options


def assert_right(session):
    np.testing.assert_allclose(session.run(None, FEED)[0], LAYER(*ARGS).detach(), atol=1e-4)


def ran_a_kernel(session):
    assert_right(session)
    events = json.loads(Path(session.end_profiling()).read_text())
    return any(event.get("args", {}).get("op_name", "").startswith("ReduceRows") for event in events)


@NATIVE
@pytest.mark.parametrize("form", ["program", "proto", "path"])
@pytest.mark.parametrize("kind", ["kernels", "stock"])
def test_each_form_of_a_model_runs_on_the_kernels(kind, form, programs, provider, tmp_path):
    programs[kind].save(path := tmp_path / "modèle 1.onnx", external_data=True)
    model, options = {"program": programs[kind], "proto": onnx.load(path), "path": path}[form], profiling(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for _ in range(2):  # with the same options
            session = onnx_ops.session(model, provider, options, optimize=kind == "stock")
            assert type(session) is runtime.onnxruntime().InferenceSession and ran_a_kernel(session)
    session.set_providers([runtime.PROVIDERS["cpu"]])  # which loads the model again
    assert_right(session)


@NATIVE
def test_options_that_have_the_library_already_keep_their_settings(programs):
    options = runtime.onnxruntime().SessionOptions()
    options.intra_op_num_threads = 3
    options.register_custom_ops_library(onnx_ops.kernels_path())
    assert onnx_ops.session(programs["kernels"], options=options).get_session_options().intra_op_num_threads == 3


def test_without_the_library_it_runs_and_warns_once(programs, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx_ops_kernels", None)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert_right(onnx_ops.session(programs["kernels"].model_proto))
        onnx_ops.session(programs["stock"].model_proto)
    assert [("`pip install ./native`" in str(x.message), x.filename) for x in warned] == [(True, __file__)]


@NATIVE
def test_a_library_without_cuda_names_the_command(monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", lambda path: object())
    assert library.lack("cpu") is None and "-C cuda=pypi ./native" in library.lack("cuda")


@NATIVE
def test_a_model_that_the_runtime_saved_needs_the_library(programs, tmp_path, monkeypatch):
    options = runtime.onnxruntime().SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    onnx_ops.session(programs["kernels"].model_proto, options=options)
    assert_right(onnx_ops.session(tmp_path / "saved.onnx"))
    monkeypatch.setitem(sys.modules, "onnx_ops_kernels", None)
    with pytest.raises(ModuleNotFoundError, match=r"no fallback functions.*pip install"):
        onnx_ops.session(tmp_path / "saved.onnx")


def test_it_needs_no_torch(programs, tmp_path):
    programs["stock"].save(path := tmp_path / "stock.onnx")
    done = python_without("torch", f"import onnx_ops; onnx_ops.session({str(path)!r}, optimize=True)")
    assert done.returncode == 0, done.stderr


def test_an_old_cuda_provider_is_refused(programs, monkeypatch):
    monkeypatch.setattr(runtime.onnxruntime(), "__version__", "1.24.1")
    monkeypatch.setattr(runtime.onnxruntime(), "get_available_providers", lambda: list(runtime.PROVIDERS.values()))
    with pytest.raises(RuntimeError, match=r"1\.24\.1 is older.*onnxruntime-gpu>=1\.30"):
        onnx_ops.session(programs["stock"].model_proto, "cuda")


@pytest.mark.parametrize(
    "arguments, error, cause",
    [
        ((LAYER,), TypeError, "not Layer"),
        (("none.onnx",), FileNotFoundError, "no ONNX file"),
        (("", "gpu"), ValueError, "cpu, cuda"),
    ],
)
def test_bad_arguments(arguments, error, cause):
    with pytest.raises(error, match=cause):
        onnx_ops.session(*arguments)


def test_options_that_replace_an_initializer_are_honoured_or_refused():
    model = parse("""g (float[4, 2] x, float[2, 2] u) => (float[4, 2] y) <int64[2, 1] at = {0, 1}> {
        y = ScatterND <reduction = "add"> (x, at, u) }""")
    options, other = runtime.onnxruntime().SessionOptions(), runtime.to_ort(np.array([[3], [2]]))
    options.add_initializer("at", other)
    feed = {"x": np.zeros((4, 2), "f"), "u": np.ones((2, 2), "f")}
    assert onnx_ops.session(model, options=options).run(None, feed)[0][:, 0].tolist() == [0, 0, 1, 1]
    with pytest.raises(ValueError, match="options that add initializers"):
        onnx_ops.session(model, options=options, optimize=True)


@pytest.mark.parametrize("optimize", [False, True])
def test_the_model_that_the_runtime_saves_outlives_the_session(optimize, programs, tmp_path):
    programs["stock"].save(path := tmp_path / "m.onnx", external_data=True)
    options = runtime.onnxruntime().SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    onnx_ops.session(path if optimize else programs["stock"], options=options, optimize=optimize)
    gc.collect()
    assert_right(onnx_ops.session(tmp_path / "saved.onnx"))


@pytest.fixture
def loads(monkeypatch):
    """What would be loaded on CUDA with ONNX Runtime 1.30: the providers, and whether memory is reused."""
    found, ort = [], runtime.onnxruntime()

    def load(_, options, providers, enable_fallback):
        found.append((providers, options.enable_mem_reuse))
        return mock.Mock(get_providers=lambda: [providers[0][0]])

    monkeypatch.setattr(ort, "__version__", "1.30.0")
    monkeypatch.setattr(ort, "get_available_providers", lambda: list(runtime.PROVIDERS.values()))
    monkeypatch.setattr(ort, "InferenceSession", load)
    return found


def test_cuda_gets_its_options_and_the_workaround(programs, loads):
    options = runtime.onnxruntime().SessionOptions()
    onnx_ops.session(programs["stock"], "cuda", options, provider_options={"device_id": 1, "enable_cuda_graph": True})
    assert loads == [([("CUDAExecutionProvider", {"use_tf32": 0, "device_id": 1, "enable_cuda_graph": 1})], False)]
    assert options.enable_mem_reuse


def test_a_file_that_is_unsafe_on_cuda_is_refused(programs, loads):
    by_table = torch.onnx.export(LAYER, ARGS, custom_translation_table=onnx_ops.translation_table("cpu"), verbose=False)
    for model in (
        onnx_ops.export(lambda x, at: x[at], ARGS[:2], target="cpu", validate=False, verbose=False),
        by_table,
    ):
        with pytest.raises(ValueError, match="target 'cpu'"):
            onnx_ops.session(model, "cuda")
    with pytest.raises(ValueError, match="checks=False"):
        onnx_ops.session(programs["kernels"], "cuda", provider_options={"enable_cuda_graph": 1})
    assert not loads


@needs_cuda
def test_a_cuda_graph_replays_on_other_values():
    program = onnx_ops.export(LAYER, ARGS, target="cuda", checks=False, verbose=False)
    session = onnx_ops.session(program, "cuda", provider_options={"device_id": 0, "enable_cuda_graph": True})
    binding, on_gpu = session.io_binding(), runtime.onnxruntime().OrtValue.ortvalue_from_numpy
    values = {name: on_gpu(x, "cuda") for name, x in FEED.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output(session.get_outputs()[0].name, result := on_gpu(FEED["x"], "cuda"))
    for factor in range(4):
        values["x"].update_inplace(FEED["x"] * factor)
        session.run_with_iobinding(binding)
        np.testing.assert_allclose(result.numpy(), LAYER(ARGS[0] * factor, *ARGS[1:]).detach(), atol=1e-4)


@pytest.mark.parametrize("place, loads_there", [("blobs", True), ("snapshot", True), ("elsewhere", False)])
def test_weights_behind_a_link_load_as_in_the_runtime(place, loads_there, programs, tmp_path):
    for name in ("blobs", "snapshot", "elsewhere"):
        (tmp_path / name).mkdir()
    model = copy.deepcopy(programs["stock"].model_proto)
    onnx.save(model, path := tmp_path / "snapshot/m.onnx", save_as_external_data=True, location="w", size_threshold=64)
    for file, real in ((path, tmp_path / "blobs/a"), (path.with_name("w"), tmp_path / place / "b")):
        file.symlink_to(file.rename(real))
    if loads_there:
        assert_right(onnx_ops.session(path, optimize=True))
        assert_right(onnx_ops.session(onnx_ops.optimize(path)))
    else:
        with pytest.raises(ValueError, match="outside its folder"):
            onnx_ops.optimize(path)
