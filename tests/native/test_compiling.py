"""On CUDA, a program's kernel is there before its first run."""

import ctypes

import pytest
import torch
from torch import randint, randn

import onnx_ops
from onnx_ops import runtime
from tests.conftest import needs_cuda
from tests.helpers import NATIVE, assert_matches, export


@NATIVE
@needs_cuda
@pytest.mark.parametrize("width, is_dynamic", [(44, False), (52, True)])
def test_a_session_compiles_its_programs_as_it_starts(width, is_dynamic):
    linear, compiled = torch.nn.Linear(width, width), ctypes.CDLL(onnx_ops.kernels_path()).OnnxOpsCompiledKernels

    def layer(x, edges):
        return torch.zeros_like(x).index_add(0, edges[1], linear((x[edges[0]] * x[edges[1]]).sin()).tanh())

    runs = [(randn(nodes, width), randint(nodes, (2, 9 * nodes))) for nodes in (9000, 7000)][: 1 + is_dynamic]
    model, before = export(layer, runs, route="export", kernels=True), compiled()
    runtime.session(model.SerializeToString(), "cuda", kernels=True)
    at_the_start = compiled()
    assert_matches(model, layer, runs, "cuda", kernels=True)
    assert before < at_the_start == compiled()
