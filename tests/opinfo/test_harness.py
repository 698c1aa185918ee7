"""The OpInfo harness: a share of its matrix, and its own behaviour."""

import os
import time

import pytest

from opinfo import expected, report
from opinfo.__main__ import main
from opinfo.backends import BACKENDS
from opinfo.judge import CRASH, ERROR, MATCH, WRONG, Job, Result, judge
from opinfo.runner import run_jobs
from opinfo.samples import samples
from tests.conftest import HAS_CUDA, needs_cuda


def harness(line):
    return main([*line.split(), "--workers", "1"])


def test_float32_samples_through_the_functions(provider):
    assert harness(f"--route direct --dtype float32 --every 19 --provider {provider}") == 0


@pytest.mark.long
def test_a_share_of_every_dtype(provider):
    assert harness(f"--route direct --shapes dynamic --every 199 --provider {provider}") == 0


@pytest.mark.long
def test_a_share_through_the_exporter(provider):
    ops = "--op __getitem__ index_put index_reduce scatter masked_scatter slice_scatter diagonal_scatter"
    assert harness(f"--route table --dtype float32 --samples opinfo --every 7 {ops} --provider {provider}") == 0


@pytest.mark.long
def test_complex_samples_and_tensor_starts_through_export(capsys):
    ops = "--op narrow index_add index_put scatter masked_select"
    assert harness(f"--route export --dtype complex64 --samples opinfo --shapes static --every 7 {ops}") == 0
    assert "untraceable" not in capsys.readouterr().out


@pytest.mark.long
def test_a_wrong_answer_is_reported_with_its_graph_and_command(monkeypatch):
    from opinfo import backends

    def off_by_one(model, feed):
        return [backends.cpu(model, feed)[0][0] + 1], []

    monkeypatch.setitem(backends.BACKENDS, "cpu", off_by_one)
    (result,) = judge(Job("index", "float32", "direct", "static", "cpu", "portable", (0,)))
    text = report.failure(result)
    assert result.outcome == WRONG and "tensor(" in text and "= Gather" in text
    monkeypatch.undo()
    assert harness(text.split("Repeat with: python -m opinfo")[1]) == 0


def unreliable(job):
    if 1 in job.numbers:
        os.abort()
    if 3 in job.numbers:
        time.sleep(600)
    return [Result(job, MATCH)]


@pytest.mark.parametrize("numbers, patience, cause", [((0, 1, 2), 300, "ended with code"), ((3,), 1, "no answer")])
@pytest.mark.long
def test_a_crash_or_a_hang_is_a_result(numbers, patience, cause):
    job = Job("index", "float32", "direct", "static", "cpu", "portable", numbers)
    results = list(run_jobs([job], 1, patience, unreliable))
    assert [result.outcome for result in results] == [CRASH if number % 2 else MATCH for number in numbers]
    assert any(cause in result.cause for result in results)


@pytest.mark.skipif(HAS_CUDA, reason="needs a machine without the CUDA provider")
def test_a_missing_provider_fails_loudly(capsys):
    with pytest.raises(SystemExit, match="2"):
        harness("--provider cuda")
    assert "cannot use cuda" in capsys.readouterr().err


def test_lost_samples_fail_the_run(monkeypatch, capsys):
    monkeypatch.setitem(expected.COUNTS["take"], "float32", 1000)
    with pytest.raises(SystemExit, match="1"):
        harness("--op take --dtype float32")
    assert "fewer samples" in capsys.readouterr().err


def test_an_unrelated_error_is_no_refusal(monkeypatch):
    def broken(model, feed):
        raise RuntimeError("[ONNXRuntimeError] : 9 : NOT_IMPLEMENTED")

    numbers = tuple(number for number, sample in enumerate(samples("gather", "float32")) if sample.source == "errors")
    job = Job("gather", "float32", "direct", "static", "cpu", "portable", numbers)
    assert {result.outcome for result in judge(job)} == {MATCH}
    monkeypatch.setitem(BACKENDS, "cpu", broken)
    assert ERROR in {result.outcome for result in judge(job)}


@needs_cuda
def test_static_graphs_are_captured_and_replayed():
    options = "--route direct --dtype float32 --shapes static --samples opinfo ours --known-shapes --every 5"
    assert harness(f"{options} --target cuda --provider cuda_graph") == 0
