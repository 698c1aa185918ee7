"""`export` compares its result with eager PyTorch on the example."""

import pytest
import torch
from onnxscript import opset18
from torch import randn

import onnx_ops
from tests.helpers import export, python_without

X = torch.arange(1.0, 7.0)


def other_while_traced(x):
    return x, x * (3 if torch.compiler.is_exporting() else 2)


def test_a_model_that_is_traced_otherwise_is_an_error_and_writes_no_file(tmp_path):
    options = {"output_names": ["same", "scaled"], "verbose": False}
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"differs from eager PyTorch .* output 1 \('scaled'\)"):
        onnx_ops.export(other_while_traced, (X,), tmp_path / "model.onnx", **options)
    assert not list(tmp_path.iterdir())
    onnx_ops.export(other_while_traced, (X,), tmp_path / "model.onnx", validate=False, **options)
    assert (tmp_path / "model.onnx").exists()


@pytest.mark.parametrize("scale", [1.0, 1e-9])
def test_a_wrong_translation_is_an_error_at_any_scale(scale):
    table = {torch.ops.aten.sin.default: lambda x: opset18.Cos(x)}
    with pytest.raises(torch.onnx.OnnxExporterError, match="the ONNX model differs"):
        export(lambda x: x.sin() * scale, [(X,)], route="export", custom_translation_table=table)


def chaotic(x):
    for _ in range(30):
        x = (x * 4).sin()
    return x


RIGHTLY_DIFFERENT = {
    "random numbers": lambda x: x + torch.randn_like(x),
    "dropout": lambda x: torch.nn.functional.dropout(x, 0.5, training=True),
    "ties": lambda x: torch.zeros(40).index_fill(0, x.long(), 1).topk(20).indices,
    "amplified rounding": chaotic,
    "uninitialised memory": lambda x: torch.empty_like(x),
    "cancellation": lambda x: (x * 0.1).softmax(0).sum() - 1,
}


@pytest.mark.parametrize("name", RIGHTLY_DIFFERENT)
def test_no_false_alarm_and_no_draw_from_the_generator(name):
    before = torch.get_rng_state()
    assert export(RIGHTLY_DIFFERENT[name], [(X,)], route="export").graph.output
    assert torch.equal(torch.get_rng_state(), before)


def test_the_example_is_not_written_to():
    x = randn(3)
    before = x.clone()
    onnx_ops.export(lambda x: x.add_(1) * 2, (x,), verbose=False)
    assert torch.equal(x, before)


@pytest.mark.long
def test_it_works_without_onnx_runtime():
    code = """import torch, onnx_ops
onnx_ops.export(torch.sin, (torch.ones(3),), verbose=False)
print("exported")
onnx_ops.export(lambda x: x * (3 if torch.compiler.is_exporting() else 2), (torch.ones(3),), verbose=False)"""
    done = python_without("onnxruntime", code)
    assert done.stdout == "exported\n" and "the captured program differs from eager PyTorch" in done.stderr


def test_a_cond_is_compared_too_and_still_runs_afterwards():
    def program(x):
        return torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))

    with pytest.raises(torch.onnx.OnnxExporterError, match="differs from eager PyTorch"):
        export(lambda x: program(x + torch.compiler.is_exporting()), [(torch.ones(2),)], route="export")
    assert program(-torch.ones(2)).tolist() == [-2, -2]
