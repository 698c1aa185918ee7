"""`onnx-ops verify`."""

import re

import numpy as np
import onnx
import pytest

from onnx_ops.cli import main
from tests.helpers import python_without

X, AT = np.ones((5, 3), np.float32), np.array([4, 0])


@pytest.fixture(autouse=True)
def two_files(tmp_path, monkeypatch):
    """They differ only for an index above 1."""
    monkeypatch.chdir(tmp_path)
    header = '<ir_version: 8, opset_import: ["": 18]> g (float[rows, 3] x, int64[?] at) => (float[?, 3] y)'
    bodies = {"a": "y = Gather (x, at)", "b": "s = Sign (at)\n y = Gather (x, s)"}
    for name, body in bodies.items():
        onnx.save(onnx.parser.parse_model(f"{header} {{ {body} }}"), f"{name}.onnx")


def verify(*flags):
    return main(["verify", "a.onnx", "b.onnx", *flags])


def test_it_shows_the_inputs_and_both_times_with_no_torch():
    done = python_without("torch", "from onnx_ops.cli import main; assert not main(['verify', 'a.onnx', 'b.onnx'])")
    assert done.returncode == 0, done.stderr
    assert "x float32[16, 3], at int64[16] from 0 to 1" in done.stdout
    assert re.findall(r"[\d.]+ ms +(.*)", done.stdout) == ["a.onnx", "b.onnx"]


def test_a_difference_exits_with_1(capsys):
    assert verify("--size", "rows=50", "--shape", "at=7", "--range", "at=0:50", "x=-1:1") == 1
    assert re.search(r"(?s)x float32\[50, 3\], at int64\[7\].*DIFFERS", capsys.readouterr().out)


def test_saved_inputs_go_by_name_or_in_order():
    np.savez("named.npz", at=AT, x=X)
    np.savez_compressed("ordered.npz", np.asfortranarray(X.cumsum(0)), AT)
    assert (verify("--inputs", "named.npz"), verify("--inputs", "ordered.npz")) == (0, 1)


@pytest.mark.parametrize(
    "arrays, flags, cause",
    [
        ({"x": X}, "", "input 'at' of a.onnx is missing"),
        ({"x": X.astype(float), "at": AT}, "", "input 'x' of a.onnx is float32[rows, 3], but was given float64[5, 3]"),
        ({"x": X.T, "at": AT}, "", "but was given float32[3, 5]"),
        ({"x": X, "at": AT, "more": AT}, "", "no input 'more'"),
        ({"x": np.array([None]), "at": AT}, "", "no .npz file of numbers"),
        ({"x": X, "at": AT}, "--size rows=2", "leave out --size"),
        (None, "--inputs a.onnx", "no .npz file"),
        (None, "--inputs gone.npz", "no file of inputs"),
        (None, "--size nodes=2", "no dynamic size 'nodes': it has rows"),
        (None, "--range index=0:2", "no input 'index'"),
        (None, "--range at=0:1e30", "input 'at' is int64"),
        (None, "--shape x=2,2", "input 'x' of a.onnx"),
        (None, "--range at=20:30", "a.onnx cannot run on these inputs"),
    ],
)
def test_inputs_that_do_not_fit_get_one_line(arrays, flags, cause, capfd):
    if arrays:
        np.savez("saved.npz", **arrays)
    assert verify(*flags.split(), *(["--inputs", "saved.npz"] if arrays else [])) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line


def test_a_file_that_cannot_load_gets_one_line(capfd):
    model = onnx.load("b.onnx")
    model.graph.node[0].op_type = "Unheard"
    onnx.save(model, "b.onnx")
    assert verify() == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert "b.onnx" in line and "Unheard" in line
