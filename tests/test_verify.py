"""`onnx_ops.verify`. The faulty translations are spelled out here, so they outlive any fix in torchlib."""

import os

import pytest
import torch
from onnxscript import opset18 as op

import onnx_ops
from tests.helpers import NAN, T
from tools.measure import Program

aten = torch.ops.aten
INDEX_ADD = Program(lambda x, index, values: x.index_add(0, index, values)).eval()


def exported(model, inputs, table):
    return torch.onnx.export(model, inputs, custom_translation_table=table, verbose=False)


@pytest.mark.skipif(os.cpu_count() < 2, reason="a race needs two cores")
def test_it_catches_a_racing_index_add():
    def racing(self, dim, index, source):
        return op.ScatterND(self, op.Unsqueeze(index, [-1]), source, reduction="add")

    inputs = torch.zeros(4, 64), torch.randint(4, (200_000,)), torch.ones(200_000, 64)
    report = onnx_ops.verify(
        INDEX_ADD, exported(INDEX_ADD, inputs, {aten.index_add.default: racing}), [inputs], runs=60
    )
    assert not report and report.mismatches[0].varies_between_runs
    assert "changes between runs" in str(report)
    assert onnx_ops.verify(INDEX_ADD, onnx_ops.export(INDEX_ADD, inputs, target="cpu"), [inputs])


def test_it_catches_a_mean_that_overwrites():
    def overwriting(self, dim, index, src, reduce):
        return op.ScatterElements(self, index, src, axis=dim)

    model = Program(lambda x, index, src: (x + 1, x.scatter_reduce(0, index, src, "mean"))).eval()
    inputs = [(T([2.0, 4.0]), T([0, 1]), T([2.0, 4.0])), (T([2.0, 4.0]), T([1, 1]), T([1.0, 10.0]))]
    report = onnx_ops.verify(model, exported(model, inputs[0], {aten.scatter_reduce.two: overwriting}), inputs)
    (mismatch,) = report.mismatches
    assert (mismatch.input, mismatch.output, mismatch.max_error, mismatch.varies_between_runs) == (1, 1, 5, False)
    assert "input 1, output 1: 1 of 2 elements differ, by up to 5 at [1]: got 10.0, expected 5.0" in str(report)


def test_it_takes_a_file_and_reports_a_failed_run(tmp_path, provider):
    inputs = T([NAN, 1.0]).bfloat16(), T([1, 1]), torch.ones(2).bfloat16()
    onnx_ops.export(INDEX_ADD, inputs, path := tmp_path / "model.onnx")
    assert "matches PyTorch" in str(onnx_ops.verify(INDEX_ADD, path, [inputs], provider=provider))
    report = onnx_ops.verify(INDEX_ADD, str(path), [(torch.ones(5).bfloat16(), *inputs[1:])], provider=provider)
    assert not report and "input 0: the run failed" in str(report)


def test_it_leaves_buffers_and_inputs_alone():
    class Writing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(3))

        def forward(self, x, at):
            self.cache[at] += x.mul_(2)
            return self.cache.clone()

    model, inputs = Writing().eval(), (T([1.0]), T([2]))
    assert onnx_ops.verify(model, onnx_ops.export(model, (inputs[0].clone(), inputs[1])), [inputs, inputs])
    assert not model.cache.any() and inputs[0] == 1


def test_misuse_is_an_error_and_never_a_pass(tmp_path):
    inputs = torch.zeros(2), T([1]), torch.ones(1)
    program = onnx_ops.export(INDEX_ADD, inputs)
    for bad in ([], inputs):
        with pytest.raises(ValueError, match="list of tuples"):
            onnx_ops.verify(INDEX_ADD, program, bad)
    with pytest.raises(ValueError, match="takes 3 inputs"):
        onnx_ops.verify(INDEX_ADD, program, [inputs[:2]])
    with pytest.raises(RuntimeError, match="'npu' is not available"):
        onnx_ops.verify(INDEX_ADD, program, [inputs], provider="npu")
    with pytest.raises(FileNotFoundError):
        onnx_ops.verify(INDEX_ADD, tmp_path / "missing.onnx", [inputs])
