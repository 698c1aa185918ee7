"""`onnx_ops.verify`. The faulty translations are spelled out here, so they outlive any fix in torchlib."""

import os

import numpy as np
import onnx
import pytest
import torch
from onnxscript import opset18 as op

import onnx_ops
from onnx_ops.models import progress
from tests.helpers import NAN, T, python_without
from tests.texts import parse
from tools.measure import Program
from tools.zoo import points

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


def test_other_sizes_show_a_number_that_was_frozen():
    model, inputs = Program(lambda x: x[: int(x.shape[0] * 0.5)]).eval(), (torch.arange(10.0),)
    options = {"dynamic_shapes": (({0: "n"},),), "verbose": False}
    frozen = torch.onnx.export(Program(lambda x: x[:5]).eval(), inputs, **options)
    assert onnx_ops.verify(model, frozen, [inputs], runs=1)
    assert "with n=20, got float32[5]" in str(onnx_ops.verify(model, frozen, [inputs], runs=1, vary_sizes=True))
    assert onnx_ops.verify(model, onnx_ops.export(model, inputs, **options), [inputs], runs=1, vary_sizes=True)


def test_other_sizes_keep_indices_in_range_and_name_those_that_are_not_valid():
    model = Program(lambda x, index: x[index].amax(0)).eval()
    inputs, shapes = (torch.randn(10, 3), torch.randint(10, (7,))), (({0: "nodes"}, {0: "edges"}),)
    program = onnx_ops.export(model, inputs, dynamic_shapes=shapes, verbose=False)
    report = onnx_ops.verify(model, program, [inputs], runs=1, vary_sizes=True)
    assert report and [line.partition(", as PyTorch raises")[0] for line in report.untried] == ["nodes=0", "edges=0"]


def test_it_leaves_buffers_and_inputs_alone():
    class Writing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(3))

        def forward(self, x, at):
            self.cache[at] += x.mul_(2)
            return self.cache.clone()

    model, inputs = Writing().eval(), (T([1.0]), T([2]))
    program = onnx_ops.export(lambda x, at: torch.zeros(3).index_add(0, at, x * 2), inputs)
    assert onnx_ops.verify(model, program, [inputs, inputs])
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


class Keywords(torch.nn.Module):
    def forward(self, x, *, scale, shift):
        return x * scale + shift


@pytest.mark.parametrize("names", [None, ["a", "b", "c"]])
def test_it_takes_keywords_as_export_does(names):
    x, keywords = torch.ones(2), {"shift": T([1.0, 2.0]), "scale": T([5.0, 7.0])}
    program = onnx_ops.export(Keywords().eval(), (x, keywords), input_names=names)
    assert onnx_ops.verify(Keywords(), program, [(x, keywords)])
    if not names:
        assert onnx_ops.verify(Keywords(), program, [{"scale": x, "x": x * 3, "shift": x * 2}])


def test_a_dict_that_the_model_takes_whole_stays_an_argument():
    function, inputs = (lambda x, batch: x[batch["at"]]), (torch.arange(4), {"at": T([2])})
    assert onnx_ops.verify(function, onnx_ops.dynamo_export(function, *inputs), [inputs])


def test_it_checks_a_model_that_takes_gradients():
    model, inputs = points.Potential().eval(), points.molecule(4)
    assert onnx_ops.verify(model, onnx_ops.export(model, inputs), [inputs])


def test_it_compares_two_files_with_no_torch(tmp_path):
    code = f"""
import os, numpy as np, onnx, onnx_ops
os.chdir({str(tmp_path)!r})
args = np.zeros(3), 0, np.array([1, 1]), np.ones(2)
for name, function, target in (("a", "add", "cpu"), ("b", "add", "tensorrt"), ("c", "copy", "cpu")):
    args = [x.astype("f") if getattr(x, "dtype", None) == "d" else x for x in args]
    onnx.save(onnx_ops.to_model(getattr(onnx_ops, "aten_index_" + function), *args, target=target), name + ".onnx")
inputs = [(args[0], *args[2:]), dict(source=args[3], index=args[2], self=args[0])]
print(onnx_ops.verify("a.onnx", "b.onnx", inputs), onnx_ops.verify("a.onnx", "c.onnx", inputs))
"""
    done = python_without("torch", code)
    assert "matches a.onnx" in done.stdout and "DIFFERS from a.onnx" in done.stdout, done.stderr


def test_the_tolerance_follows_the_outputs():
    x = torch.arange(1.0, 7.0)
    zeros = onnx_ops.export(lambda x: x * 0, (x,), verbose=False)
    assert not onnx_ops.verify(lambda x: x * 1e-6, zeros, [(x,)], runs=1)
    masked = onnx_ops.export(lambda x: x.masked_fill(x > 2, -1e9), (x,), verbose=False)
    assert not onnx_ops.verify(lambda x: (x + 0.01).masked_fill(x > 2, -1e9), masked, [(x,)], runs=1)


def test_outputs_pair_by_name_and_a_long_run_shows_progress(tmp_path, monkeypatch, capsys):
    paths = [tmp_path / f"{number}.onnx" for number in range(3)]
    for path, (outputs, a, b) in zip(
        paths, [("ab", "Neg", "Exp"), ("ba", "Neg", "Exp"), ("ba", "Exp", "Neg")], strict=True
    ):
        onnx.save(
            parse(f"g (float[3] x) => (float[3] {outputs[0]}, float[3] {outputs[1]}) {{ a = {a}(x) b = {b}(x) }}"), path
        )
    feeds = [(np.ones(3, "f"),)]
    assert onnx_ops.verify(paths[0], paths[1], feeds) and not capsys.readouterr().err
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    assert not onnx_ops.verify(paths[0], paths[2], feeds)
    assert "verify: run 10 of 10" in capsys.readouterr().err
