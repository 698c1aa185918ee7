"""The kernels' nodes: their standard bodies, and their use with and without the library."""

import collections
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn

import onnx_ops
from onnx_ops import runtime
from opinfo import backends
from tests.helpers import NATIVE, assert_matches, export, op_types, python_without
from tests.nan_safety import assert_no_nan_in_spinning_scatters
from tests.native import nodes as kernel_nodes
from tools.pipelines import FUSED, neighbour_sum

BOTH_WAYS = [False, pytest.param(True, marks=NATIVE)]


@pytest.mark.parametrize("counts", [([2, 0, 1, 3], [0, 0, 0, 0]), ([2, 0, 1, 3], [0, 0, 0], [1, 40])])
def test_slices_are_repeated_by_a_kernel(counts, provider):
    def program(x, counts):
        rows = [y.repeat_interleave(counts, 0) for y in (x, x.half(), x[:, 0] > 0)]
        return *rows, x.T.repeat_interleave(counts, 1), counts.int().repeat_interleave(counts)

    runs = [(randn(len(each), 3), torch.tensor(each)) for each in counts]
    model = export(program, runs, route="export", kernels=True)
    assert "RepeatRows_int64" in {function.name for function in model.functions}
    for kernels in (False, True):
        assert_matches(model, program, runs, provider, kernels=kernels)


@pytest.mark.parametrize("kernels", BOTH_WAYS)
@pytest.mark.parametrize(
    "program",
    [
        lambda x, counts: x[:3].repeat_interleave(counts, 0),
        lambda x, counts: torch.segment_reduce(x, "sum", lengths=counts, unsafe=True),
        lambda x, counts: F.embedding_bag(torch.arange(4), x, F.pad(counts.cumsum(0), (1, 0)), mode="mean"),
    ],
    ids=["repeat", "segments", "bags"],
)
def test_a_negative_count_is_an_error_with_or_without_the_library(program, kernels):
    x = randn(4, 2)
    model = onnx_ops.export(program, (x, torch.tensor([1, 2, 1])), kernels=True).model_proto
    session = runtime.session(model.SerializeToString(), kernels=kernels)
    with pytest.raises(Exception, match=r"negative|must ascend"):
        runtime.run(session, {"x": x.numpy(), "counts": np.array([3, -1, 2])})


@pytest.mark.parametrize("kernels", BOTH_WAYS)
def test_the_file_of_version_1_still_runs(kernels, provider):
    model, random = onnx.load(Path(__file__).parents[1] / "files" / "kernels_1.onnx"), np.random.default_rng(0)
    calls = [(node.op_type, kernel_nodes.feed_for(model, node.op_type, random)) for node in model.graph.node]
    feed = kernel_nodes.model_of(calls)[1]
    assert_no_nan_in_spinning_scatters(model, feed)
    session = runtime.session(model.SerializeToString(), provider, kernels=kernels)
    for got, call in zip(runtime.run(session, feed), calls, strict=True):
        np.testing.assert_allclose(got, kernel_nodes.expected(*call), rtol=1e-6)


def test_every_function_follows_the_specification():
    random = np.random.default_rng(0)
    calls = [(name, kernel_nodes.arguments(name, random)) for name in kernel_nodes.NAMES]
    model, feed = kernel_nodes.model_of(calls, with_bodies=True)
    assert not collections.Counter(op_types(model)) - collections.Counter(f.name for f in model.functions)
    for got, call in zip(runtime.run(runtime.session(model.SerializeToString()), feed), calls, strict=True):
        np.testing.assert_allclose(got, kernel_nodes.expected(*call), rtol=1e-6, err_msg=call[0])


@NATIVE
def test_the_harness_would_notice_a_body_in_place_of_a_kernel():
    name = "Sort_ascending_float"
    model, feed = kernel_nodes.model_of([(name, [np.ones((2, 3), np.float32)])], with_bodies=True)
    assert backends.cpu(model, feed)[1] == []
    model.functions[0].name = model.graph.node[0].op_type = "Unknown"
    assert backends.cpu(model, feed)[1] == ["a function's body ran in place of its kernel"]


@NATIVE
def test_verify_with_kernels():
    program, inputs = neighbour_sum, FUSED["fused_weighted_neighbour_sum"](0.001)[1]
    report = onnx_ops.verify(program, onnx_ops.export(program, inputs, kernels=True), [inputs], kernels=True)
    assert report and "with kernels" in str(report) and isinstance(onnx_ops.kernels_path(), str)


def test_the_exporters_own_verification_takes_the_kernels(tmp_path, capsys):
    inputs = FUSED["fused_weighted_neighbour_sum"](0.001)[1]
    onnx_ops.export(neighbour_sum, inputs, kernels=True, verify=True, report=True, artifacts_dir=tmp_path)
    assert "Verify output accuracy... ✅" in capsys.readouterr().out


@pytest.mark.parametrize(
    "program, options, lines",
    [
        (lambda x, at: x.index_add(0, at, x), {}, 1),
        (lambda x, at: x.index_add(0, at, x), {"verbose": False}, 0),
        (lambda x, at: x.index_add(0, at, x), {"kernels": True}, 0),
        (lambda x, at: x[at], {}, 0),
    ],
)
def test_a_verbose_export_says_if_the_kernels_would_serve(program, options, lines, capsys):
    onnx_ops.export(program, (randn(4, 8), randint(4, (4,))), **options)
    assert capsys.readouterr().out.count("kernels=True") == lines


def test_a_body_rejects_what_its_kernel_rejects():
    sessions = {}
    for name, arrays, cause in kernel_nodes.bad_calls():
        if cause not in kernel_nodes.FIXED_BY_THE_FILE:
            model, feed = kernel_nodes.model_of([(name, arrays)])
            if (key := model.SerializeToString()) not in sessions:
                sessions[key] = runtime.session(kernel_nodes.model_of([(name, arrays)], True)[0].SerializeToString())
            with pytest.raises(Exception, match="ONNXRuntimeError"):
                print(name, cause, runtime.run(sessions[key], feed))


def test_without_the_library_the_message_says_how_to_get_it():
    assert (
        "pip install ./native" in python_without("onnx_ops_kernels", "import onnx_ops; onnx_ops.kernels_path()").stderr
    )


@pytest.mark.parametrize(
    "options, cause", [({"target": "tensorrt"}, "for ONNX Runtime"), ({"opset_version": 17}, "18 or later")]
)
def test_kernels_are_refused_where_they_cannot_work(options, cause):
    with pytest.raises(ValueError, match=cause):
        onnx_ops.export(torch.relu, (randn(2),), kernels=True, **options)
