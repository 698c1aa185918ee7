"""The examples in the README, the docs and examples/ run as written."""

import doctest
import inspect
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import onnx_ops
from onnx_ops.cli import main
from tests.helpers import MODELS, NATIVE, python_without
from tools import tables

ROOT = Path(__file__).parent.parent


def blocks(name):
    found = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize(
    "code", blocks("docs/functions.md") + blocks("docs/files.md"), ids=lambda code: code.splitlines()[-1]
)
def test_standalone_examples_need_no_torch(code):
    done = python_without("torch", code)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/exporting.md",
        "docs/caches.md",
        pytest.param("docs/kernels.md", marks=NATIVE),
        *(pytest.param(f"docs/{name}.md", marks=MODELS) for name in ("graph-networks", "transformers")),
    ],
)
def test_export_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "recipe.py"  # strict capture looks a function's module up by name
    script.write_text("\n".join(blocks(page)))
    runpy.run_path(str(script), run_name="recipe")
    assert list(tmp_path.glob("*.onnx"))


@NATIVE
def test_the_demo(capsys):
    assert main(["demo"]) == 0
    rows = re.findall(r"  (\S.*?) +[\d.]+ ms +(\w+)", capsys.readouterr().out)
    assert rows == [("eager PyTorch", "right"), ("torch.onnx.export", "right"), ("onnx_ops, kernels", "right")]


PUBLIC = [*onnx_ops.__all__, "translation_table", "export", "dynamo_export"]


@pytest.mark.parametrize("name", [name for name in PUBLIC if name.islower()])
def test_a_docstring_names_each_argument_and_its_example_runs(name):
    function = getattr(onnx_ops, name)
    described = " ".join(re.findall(r"^ {4}([\w*, ]+):", inspect.getdoc(function), re.MULTILINE))
    assert set(inspect.signature(function).parameters) <= set(re.findall(r"\w+", described))
    names = {"onnx_ops": onnx_ops, "np": np, "torch": torch}
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(function.__doc__, names, name, None, 0))
    assert result.attempted and not result.failed


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda page: page.name)
def test_the_tables_show_the_stored_results(page):
    assert page.read_text() == tables.filled(page.read_text()), "run python -m tools.tables"
