"""Running samples and comparing them with eager PyTorch."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch

from onnx_ops import TranslationError, runtime
from onnx_ops.exporter.arrays import as_real, to_tensor
from onnx_ops.exporter.internals import remember_torchlib
from opinfo import routes
from opinfo.backends import BACKENDS, Feed
from opinfo.samples import Sample, samples

MATCH, WRONG, ERROR, CRASH = "match", "wrong", "error", "crash"
# Left out of the score: PyTorch cannot trace the sample, or we refuse it up front for a documented reason.
UNTRACEABLE, REFUSED = "untraceable", "refused"
_DOCUMENTED_REFUSALS = ("which target 'tensorrt' lacks", "'tensorrt' lacks the type", "not multiplied or ordered")


@dataclasses.dataclass(frozen=True)
class Job:
    op: str
    dtype: str
    route: str
    shapes: str
    provider: str
    target: str
    numbers: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Result:
    job: Job  # with this sample's number alone
    outcome: str
    cause: str = ""
    graph: str = ""
    remarks: tuple[str, ...] = ()


def judge(job: Job) -> list[Result]:
    with contextlib.redirect_stderr(io.StringIO()):  # torch.export prints the graphs that it gives up on
        if job.route == "direct":
            return [_direct(dataclasses.replace(job, numbers=(number,))) for number in job.numbers]
        return _exported(job)


def quiet_worker() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    remember_torchlib()
    runtime.onnxruntime().set_default_logger_severity(4)


class _Trial:
    """Runs one sample's models, and remembers what a report needs."""

    def __init__(self, job: Job) -> None:
        self.job, self.sample = job, samples(job.op, job.dtype)[job.numbers[0]]
        self.models: list[onnx.ModelProto] = []
        self.remarks: list[str] = []

    def run(self, model: onnx.ModelProto, feed: Feed) -> Any:
        self.models.append(model)
        onnx.checker.check_model(model, full_check=True)
        # An invalid sample may hold an index that is out of range, which only the CPU provider reports.
        outputs, remarks = BACKENDS["cpu" if self.sample.source == "errors" else self.job.provider](model, feed)
        self.remarks += remarks
        return outputs[0]

    def result(self, compute: Callable[[], torch.Tensor]) -> Result:
        try:
            got = compute()
        except Exception as error:
            return self._failed(error)
        if self.sample.source == "errors":
            return self._result(WRONG, "PyTorch rejects this, and it was accepted")
        cause = difference(self.sample, got)
        return self._result(WRONG if cause else MATCH, cause)

    def _failed(self, error: BaseException) -> Result:
        untraceable = type(error).__name__ == "TorchExportError" and self.job.route != "export"
        while error.__cause__:
            error = error.__cause__
        cause = f"{type(error).__name__}: {error}"
        if self.sample.source == "errors":
            rejected = isinstance(error, TranslationError) or (self.models and "ONNXRuntimeError" in cause)
            return self._result(MATCH if rejected else ERROR, cause)
        if isinstance(error, TranslationError) and any(reason in cause for reason in _DOCUMENTED_REFUSALS):
            return self._result(REFUSED, cause)
        return self._result(UNTRACEABLE if untraceable else ERROR, cause)

    def _result(self, outcome: str, cause: str) -> Result:
        graph = "" if outcome == MATCH else "\n".join(onnx.printer.to_text(model) for model in self.models)
        return Result(self.job, outcome, cause, graph, tuple(self.remarks))


def _direct(job: Job) -> Result:
    trial = _Trial(job)
    direct = routes.Direct(job.target, job.shapes == "dynamic", trial.run)

    def compute() -> torch.Tensor:
        got = direct(trial.sample, *trial.sample.tensors)
        assert direct.calls, "the sample reached none of our functions"
        return got

    return trial.result(compute)


def _exported(job: Job) -> list[Result]:
    trials = [_Trial(dataclasses.replace(job, numbers=(number,))) for number in job.numbers]
    try:
        parts = routes.export_together(
            [trial.sample for trial in trials], job.route, job.target, job.shapes == "dynamic"
        )
    except Exception as error:
        if len(trials) == 1:
            return [trials[0]._failed(error)]
        return [result for trial in trials for result in _exported(trial.job)]
    return [
        trial.result(lambda trial=trial, part=part: to_tensor(trial.run(*part)))  # type: ignore[misc]
        for trial, part in zip(trials, parts, strict=True)
    ]


def difference(sample: Sample, got: torch.Tensor) -> str:
    """Empty if `got` is PyTorch's answer: exactly for ops that move values, else to its default tolerance.

    PyTorch rounds a 16-bit reduction after every step or only at the end, depending on the kernel that
    it picks. So its answer computed in float32 and rounded once counts too.
    """
    tensors: Sequence[torch.Tensor] = sample.tensors
    answers = [sample(*tensors)]
    dtype = answers[0].dtype
    if sample.reduces and dtype in (torch.float16, torch.bfloat16):
        answers.append(sample(*(x.float() if x.dtype == dtype else x for x in tensors)).to(dtype))
    tolerance = None if sample.reduces else 0
    causes = []
    for answer in answers:
        try:
            torch.testing.assert_close(got, as_real(answer), rtol=tolerance, atol=tolerance, equal_nan=True)
            return ""
        except AssertionError as error:
            causes.append(str(error))
    return causes[0]
