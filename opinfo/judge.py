"""Running samples and comparing them with eager PyTorch."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import logging
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import torch

from onnx_ops import TranslationError, runtime
from onnx_ops.errors import UnsupportedError
from onnx_ops.exporter.arrays import as_real, to_tensor
from onnx_ops.exporter.messages import causes
from onnx_ops.exporter.torch_private import CaptureError
from onnx_ops.exporter.torch_private.patches import remember_torchlib
from onnx_ops.targets import resolve
from opinfo import expected, routes
from opinfo.backends import BACKENDS, Feed
from opinfo.samples import Sample, samples

MATCH, WRONG, ERROR, CRASH = "match", "wrong", "error", "crash"
# Left out of the score: PyTorch cannot trace the sample, or we refuse it up front for a documented reason.
UNTRACEABLE, REFUSED = "untraceable", "refused"
# A CUDA graph cannot wait for a check, and these compilers cannot fail a run.
_WITHOUT_CHECKS = ("cuda_graph", "tvm", "openvino")
# What ONNX Runtime says of a bad index. Our own checks fail in the same way.
_OUT_OF_RANGE = re.compile(
    r"out of data bounds|Out of range value in index|invalid indice|requested shape:\{2,2\}", re.IGNORECASE
)


@dataclasses.dataclass(frozen=True)
class Job:
    op: str
    dtype: str
    route: str
    shapes: str
    provider: str
    target: str
    numbers: tuple[int, ...]
    kernels: bool = False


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
        self.target = resolve(job.target, job.kernels, checks=job.provider not in _WITHOUT_CHECKS)
        if self.sample.source == "errors":  # which runs on the CPU
            self.target = resolve(dataclasses.replace(self.target.target, can_fail=True), job.kernels)

    def run(self, model: onnx.ModelProto, feed: Feed) -> Any:
        self.models.append(model)
        onnx.checker.check_model(model, full_check=True)
        # An invalid sample may hold an index that is out of range, which only the CPU provider reports.
        outputs, remarks = BACKENDS["cpu" if self.sample.source == "errors" else self.job.provider](model, feed)
        self.remarks += remarks
        return outputs

    def result(self, compute: Callable[[], list[torch.Tensor]]) -> Result:
        try:
            got = compute()
        except Exception as error:
            return self._failed(error)
        if self.sample.source == "errors":
            return self._result(WRONG, "PyTorch rejects this, and it was accepted")
        cause = difference(self.sample, got)
        if not cause and self.remarks:
            return self._result(ERROR, "; ".join(self.remarks))
        return self._result(WRONG if cause else MATCH, cause)

    def _failed(self, error: BaseException) -> Result:
        job, sample, chain = self.job, self.sample, list(causes(error))
        cause = f"{type(chain[-1]).__name__}: {chain[-1]}"
        if sample.source == "errors":
            rejected = isinstance(error, TranslationError) or (self.models and _OUT_OF_RANGE.search(cause))
            return self._result(MATCH if rejected else ERROR, cause)
        if isinstance(chain[-1], UnsupportedError) and expected.may_be_refused(sample, job.target, job.route):
            return self._result(REFUSED, cause)
        is_excused = job.route == "torchlib" or (job.route == "table" and sample.op in expected.UNTRACEABLE)
        return self._result(UNTRACEABLE if is_excused and isinstance(error, CaptureError) else ERROR, cause)

    def _result(self, outcome: str, cause: str) -> Result:
        graph = "" if outcome == MATCH else "\n".join(onnx.printer.to_text(model) for model in self.models)
        return Result(self.job, outcome, cause, graph, tuple(self.remarks))


def _direct(job: Job) -> Result:
    trial = _Trial(job)
    direct = routes.Direct(trial.target, job.shapes == "dynamic", trial.run)

    def compute() -> list[torch.Tensor]:
        got = direct(trial.sample, *trial.sample.tensors)
        assert direct.calls, "the sample reached none of our functions"
        return got

    return trial.result(compute)


def _exported(job: Job) -> list[Result]:
    trials = [_Trial(dataclasses.replace(job, numbers=(number,))) for number in job.numbers]
    try:
        parts = routes.export_together(
            [trial.sample for trial in trials], job.route, trials[0].target, job.shapes == "dynamic"
        )
    except Exception as error:
        if len(trials) == 1:
            return [trials[0]._failed(error)]
        return [result for trial in trials for result in _exported(trial.job)]
    return [
        trial.result(lambda trial=trial, part=part: list(map(to_tensor, trial.run(*part))))  # type: ignore[misc]
        for trial, part in zip(trials, parts, strict=True)
    ]


def difference(sample: Sample, got: list[torch.Tensor]) -> str:
    """Empty if `got` is PyTorch's answer: exactly for ops that move values, else to its default tolerance.

    PyTorch rounds a 16-bit reduction after every step or only at the end, depending on the kernel that
    it picks. So its answer computed in float32 and rounded once counts too. Where PyTorch may point at
    any of several equal values, ours must point at one.
    """
    tensors: Sequence[torch.Tensor] = sample.tensors
    answers = [sample(*tensors)]
    dtype = answers[0][0].dtype
    if sample.reduces and dtype in (torch.float16, torch.bfloat16):
        answers.append([x.to(dtype) for x in sample(*(x.float() if x.dtype == dtype else x for x in tensors))])
    if (axis := sample.tie_axis) is not None and got[-1].shape == answers[0][-1].shape and tensors[0].ndim:
        got, answers = _pointed_at(tensors[0], axis, got), [_pointed_at(tensors[0], axis, answers[0])]
    tolerance = None if sample.reduces else 0
    found = []
    for answer in answers:
        try:
            torch.testing.assert_close(got, list(map(as_real, answer)), rtol=tolerance, atol=tolerance, equal_nan=True)
            return ""
        except AssertionError as error:
            found.append(str(error))
    return found[0]


def _pointed_at(x: torch.Tensor, axis: int, results: list[torch.Tensor]) -> list[torch.Tensor]:
    """The results with their positions replaced by the values there, and by whether any position repeats."""
    *values, places = results
    places = places if places.ndim == x.ndim else places.unsqueeze(axis)
    return [*values, x.gather(axis, places), places.sort(axis)[0].diff(dim=axis) == 0]
