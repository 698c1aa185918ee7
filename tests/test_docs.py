"""The examples in the README, the docs and examples/ run as written."""

import dataclasses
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
from onnx_ops.targets import Target
from tests.helpers import MODELS, NATIVE, TORCHVISION, python_without
from tools import tables

ROOT = Path(__file__).parent.parent
PAGES = [*tables.PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]
PUBLIC = [*onnx_ops.__all__, "translation_table", "export", "dynamo_export"]
WITHOUT_TORCH = ("functions", "existing-files")
MARKS = {
    "kernels": NATIVE,
    "graph-networks": MODELS,
    "force-fields": pytest.mark.long,
    "transformers": [MODELS, pytest.mark.long],
    "detectors": [TORCHVISION, pytest.mark.long],
}


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.long
@pytest.mark.parametrize(
    "code",
    [code for page in PAGES if page.stem in WITHOUT_TORCH for code in blocks(page)],
    ids=lambda code: code.splitlines()[-1],
)
def test_standalone_examples_need_no_torch(code):
    done = python_without("torch", code)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=MARKS.get(page.stem, ()), id=page.name)
        for page in PAGES
        if blocks(page) and page.stem not in WITHOUT_TORCH
    ],
)
def test_every_other_example_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "example.py"
    script.write_text("\n".join(blocks(page)))
    assert "onnx_ops" in runpy.run_path(str(script), run_name="example")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / path if path else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), f"{path}#{anchor}"


def test_the_troubleshooting_page_quotes_real_messages():
    source = "".join(path.read_text() for path in (ROOT / "onnx_ops").rglob("*.py"))
    joined = re.sub(r'"\s+f?"', "", source)
    quoted = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/guides/troubleshooting.md").read_text(), re.MULTILINE)
    assert quoted and [text for text in quoted if re.sub(r" \d+ .*", "", text) not in joined] == []


def test_the_reference_covers_everything_public():
    reference = (ROOT / "docs/reference/api.md").read_text()
    fields = [
        field.name
        for kind in (Target, onnx_ops.Finding, onnx_ops.Report, onnx_ops.Mismatch)
        for field in dataclasses.fields(kind)
    ]
    assert [name for name in (*PUBLIC, *fields) if not re.search(rf"`(\w+, )*{name}\b", reference)] == []


@NATIVE
def test_the_demo(capsys):
    assert main(["demo"]) == 0
    rows = re.findall(r"  (\S.*?) +[\d.]+ ms +(\w+)", capsys.readouterr().out)
    assert rows == [("eager PyTorch", "right"), ("torch.onnx.export", "right"), ("onnx_ops, kernels", "right")]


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
