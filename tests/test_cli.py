"""The `onnx-ops` command."""

import os
import subprocess
import sys
from unittest import mock

import onnx
import pytest
import torch

import onnx_ops
from onnx_ops.cli import main
from tests.helpers import KERNELS, T, python_without
from tools.measure import Program


class Filter(torch.nn.Module):
    def __init__(self, rows=4):
        super().__init__()
        self.table = torch.nn.Parameter(torch.ones(rows, 1024).cumsum_(0))

    def forward(self, index, *, mask):
        return self.table[index][mask]


def save(path, model):
    torch.export.save(torch.export.export(model.eval(), (T([-1, 0]),), {"mask": T([True, False])}), path)
    return path


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save(tmp_path_factory.mktemp("saved") / "model.pt2", Filter())


def one_line(capsys):
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_export_and_verify(saved, tmp_path, capsys):
    renamed = tmp_path / "my modèle (1).PT2"
    renamed.write_bytes(saved.read_bytes())
    assert main(["export", str(renamed), "-o", str(tmp_path / "m.onnx"), "--target", "cpu", "--verify"]) == 0
    assert "matches PyTorch" in capsys.readouterr().out
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", renamed.name]


def test_export_with_kernels(tmp_path, capsys):
    args = torch.ones(3, 2), T([1, 1, 0])
    torch.export.save(torch.export.export(Program(lambda x, at: x.index_add(0, at, x[at])), args), tmp_path / "m.pt2")
    assert main(["export", str(tmp_path / "m.pt2"), "-o", str(tmp_path / "m.onnx"), "--kernels", "--verify"]) == 0
    assert ("with kernels" in capsys.readouterr().out) == KERNELS and onnx.load(tmp_path / "m.onnx").functions


@pytest.mark.skipif(not os.environ.get("ONNX_OPS_HUGE"), reason="needs 10 GB of memory: set ONNX_OPS_HUGE=1")
def test_weights_over_2_gb_go_to_external_data(tmp_path):
    source = save(tmp_path / "huge.pt2", Filter(rows=2**19 + 2**14))
    assert main(["export", str(source), "-o", str(tmp_path / "huge.onnx"), "--verify"]) == 0
    assert (tmp_path / "huge.onnx.data").stat().st_size > 2**31
    onnx.checker.check_model(tmp_path / "huge.onnx")
    assert main(["optimize", str(tmp_path / "huge.onnx"), "-o", str(tmp_path / "again.onnx")]) == 0
    assert (tmp_path / "again.onnx.data").stat().st_size > 2**31
    inputs = [(T([-1, 0]).numpy(), T([True, False]).numpy())]
    assert onnx_ops.verify(tmp_path / "huge.onnx", tmp_path / "again.onnx", inputs, runs=1)


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda path, good: None, "is not a file"),
        (lambda path, good: path.write_bytes(b""), "truncated"),
        (lambda path, good: path.write_bytes(good[: len(good) // 2]), "truncated"),
        (lambda path, good: torch.save(Filter().state_dict(), path), "not torch.save"),
        (lambda path, good: path.write_bytes(good.replace(b"\0\0\x80@", b"\0\0\x80A", 1)), "checksum"),
    ],
)
def test_a_bad_file_gives_one_line_and_keeps_the_output(make, cause, saved, tmp_path, capsys):
    source, output = tmp_path / "bad.pt2", tmp_path / "out.onnx"
    make(source, saved.read_bytes())
    output.write_text("precious")
    assert main(["export", str(source), "-o", str(output)]) == 1
    line = one_line(capsys)
    assert cause in line and "torch.export.save" in line and "warnings above" not in line
    assert output.read_text() == "precious"


def test_a_refused_program_keeps_the_output(saved, tmp_path, capsys):
    (output := tmp_path / "out.onnx").write_text("precious")
    assert main(["export", str(saved), "-o", str(output), "--target", "tensorrt"]) == 1
    assert "aten::index.Tensor(self=float32[2, 1024]" in one_line(capsys)
    assert list(tmp_path.iterdir()) == [output] and output.read_text() == "precious"


def test_the_output_may_not_be_the_input_or_in_a_missing_folder(saved, tmp_path, capsys):
    for output, cause in ((saved, "the input itself"), (tmp_path / "no" / "m.onnx", "does not exist")):
        assert main(["export", str(saved), "-o", str(output)]) == 1
        assert cause in one_line(capsys)


def test_an_output_that_is_no_regular_file_is_not_replaced(saved, tmp_path, capsys):
    os.mkfifo(pipe := tmp_path / "pipe")
    assert main(["export", str(saved), "-o", str(pipe)]) == 1
    assert "not a regular file" in one_line(capsys) and pipe.is_fifo()


@pytest.mark.parametrize(
    "error, status, line", [(KeyboardInterrupt, 130, "interrupted"), (MemoryError, 1, "out of memory")]
)
def test_an_interruption_prints_one_line(error, status, line, monkeypatch, capsys):
    monkeypatch.setattr(onnx_ops, "check", mock.Mock(side_effect=error))
    assert (main(["check", "model.onnx"]), one_line(capsys)) == (status, f"onnx-ops: {line}")


def test_an_output_that_ends_in_a_slash_is_no_file(saved, tmp_path, capsys):
    assert main(["export", str(saved), "-o", f"{tmp_path}/new/"]) == 1
    assert "names a folder" in one_line(capsys) and not list(tmp_path.iterdir())


def test_an_unknown_target_lists_the_known_ones(saved, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(saved), "-o", "m.onnx", "--target", "gpu"])
    assert "tensorrt" in one_line(capsys)


@pytest.mark.long
@pytest.mark.parametrize("missing, extra", [("torch", "'torch' extra"), ("onnxruntime", "'cpu' or the 'gpu' extra")])
def test_a_missing_extra_is_named(missing, extra, saved, tmp_path):
    argv = ["export", str(saved), "-o", str(tmp_path / "m.onnx"), "--verify"]
    done = python_without(missing, f"from onnx_ops.cli import main; raise SystemExit(main({argv}))")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and extra in line


def test_help_warns_and_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "onnx_ops", "export", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "can run code" in " ".join(done.stdout.split())
    assert "torch" not in {line.split("|")[-1].strip() for line in done.stderr.splitlines()}


def test_ops_lists_the_table(capsys):
    assert main(["ops"]) == 0
    indexing = onnx_ops.translation_table().keys() - {torch.ops.aten.sym_size.int}
    assert capsys.readouterr().out.split() == sorted(str(op) for op in indexing if op.namespace == "aten")
