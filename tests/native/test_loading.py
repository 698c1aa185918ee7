"""Loading the library from C, and into a runtime that is too old. .ci/run installs what these tests need."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import onnx_ops
from tests.helpers import NATIVE

ROOT = Path(__file__).parents[2]
C_API, OLD_RUNTIME = os.environ.get("ONNX_OPS_C_API"), os.environ.get("ONNX_OPS_OLD_RUNTIME")
needs_c_api = pytest.mark.skipif(not C_API, reason="ONNX_OPS_C_API must name a prefix that has onnxruntime-cpp")
HEADERS = f"-I{C_API}/include/onnxruntime/core/session"


@needs_c_api
def test_our_declarations_agree_with_the_real_header():
    command = ["c++", "-std=c++17", "-fsyntax-only", "-Wno-ignored-attributes", HEADERS, f"-I{ROOT}/native/src"]
    subprocess.run([*command, ROOT / "tests/native/declarations.cc"], check=True)


@NATIVE
@needs_c_api
def test_the_example_in_c(tmp_path):
    def neighbour_sum(x, source, destination, weight):
        return torch.zeros_like(x).index_add(0, destination, x[source] * weight[:, None])

    args = torch.randn(100, 64), torch.randint(100, (500,)), torch.randint(100, (500,)), torch.rand(500)
    program = onnx_ops.export(neighbour_sum, args, output_names=["sums"], kernels=True, verbose=False)
    program.model.functions.clear()  # so that only the library can run it
    program.save(model := tmp_path / "sum.onnx")
    linking = [f"-L{C_API}/lib", f"-Wl,-rpath,{C_API}/lib", "-lonnxruntime"]
    subprocess.run(["cc", ROOT / "examples/run.c", HEADERS, *linking, "-o", tmp_path / "run"], check=True)
    assert subprocess.check_output([tmp_path / "run", model, onnx_ops.kernels_path()], text=True) == "2.5 5 7.5\n"


@NATIVE
@pytest.mark.skipif(not OLD_RUNTIME, reason="ONNX_OPS_OLD_RUNTIME must name a folder that has onnxruntime 1.22")
def test_an_old_runtime_gets_a_clear_error():
    code = "import onnxruntime, sys; onnxruntime.SessionOptions().register_custom_ops_library(sys.argv[1])"
    command = [sys.executable, "-c", code, onnx_ops.kernels_path()]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": OLD_RUNTIME}, capture_output=True, text=True)
    assert done.returncode == 1 and "need ONNX Runtime 1.23 or later, not 1.22" in done.stderr
