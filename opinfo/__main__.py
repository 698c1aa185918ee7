"""Compare the translations with eager PyTorch on OpInfo samples, and print a table of op by dtype."""

from __future__ import annotations

import argparse
import importlib.metadata
import itertools
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import onnx_ops
from onnx_ops.targets import TARGETS
from opinfo import expected, report
from opinfo import results as saved
from opinfo.backends import BACKENDS, ENGINE_PACKAGES
from opinfo.judge import MATCH, Job
from opinfo.routes import ROUTES
from opinfo.runner import run_jobs
from opinfo.samples import COMPLEX_DTYPES, OPS, REAL_DTYPES, samples

_BATCH = 24


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m opinfo", description=__doc__)

    def choice(name: str, choices: Sequence[str], default: Sequence[str], note: str = "") -> None:
        text = f"{note} of {', '.join(choices)} (default: {'all' if default == choices else ' '.join(default)})"
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=default, metavar="NAME", help=f"any{text}")

    choice("op", OPS, OPS)
    choice("dtype", REAL_DTYPES + COMPLEX_DTYPES, REAL_DTYPES)
    choice("target", tuple(TARGETS), ["portable"])
    choice("route", ROUTES, ["direct", "table"])
    choice("shapes", ("static", "dynamic"), ("static", "dynamic"))
    choice("samples", ("opinfo", "ours", "errors"), ("opinfo", "ours", "errors"))
    parser.add_argument("--provider", choices=BACKENDS, default="cpu", help="where to run (default: cpu)")
    parser.add_argument("--kernels", action="store_true", help="use the native kernels, and fail where they do not run")
    parser.add_argument("--known-shapes", action="store_true", help="leave out results whose size depends on the data")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth sample")
    parser.add_argument("--number", type=int, help="take only the sample with this number")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--brief", action="store_true", help="print one line for each failure")
    parser.add_argument("--json", type=Path, help="also save the counts in this file, under --name")
    parser.add_argument("--name", default="run", help="the name of this run in that file")
    return parser


def _jobs(args: argparse.Namespace) -> list[Job]:
    jobs = []
    for op, dtype, route, shapes, target in itertools.product(
        args.op, args.dtype, args.route, args.shapes, args.target
    ):
        numbers = [
            number
            for number, sample in enumerate(samples(op, dtype))
            if sample.source in args.samples
            and args.number in (None, number)
            and (sample.has_known_shape or not args.known_shapes)
            and (args.provider != "cuda_graph" or sample.has_work)
            # PyTorch rejects invalid samples itself while tracing, so only the functions ever see them.
            and (sample.source != "errors" or (route, shapes) == ("direct", "static"))
        ][:: args.every]
        batches = (numbers[start : start + _BATCH] for start in range(0, len(numbers), _BATCH))
        jobs += [Job(op, dtype, route, shapes, args.provider, target, tuple(batch), args.kernels) for batch in batches]
    return jobs


def _require_runnable(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    if set(args.dtype) & set(COMPLEX_DTYPES) and set(args.route) & {"direct", "table"}:
        parser.error("complex dtypes need --route export")
    can_have_kernels = all(TARGETS[name].can_have_kernels for name in args.target)
    if args.kernels and (set(args.route) - {"direct", "export"} or not can_have_kernels):
        parser.error("--kernels needs --route direct or export, and a target for ONNX Runtime on a CPU or CUDA")
    x = np.zeros(2, np.float32)
    try:
        probe = onnx_ops.to_model(onnx_ops.aten_slice, x, 0, 1)
        BACKENDS[args.provider](probe, {"self": x})
        if args.kernels:
            onnx_ops.kernels_path()
    except (ImportError, RuntimeError) as error:
        parser.exit(2, f"cannot use {args.provider}: {error}\n")
    if short := [f"{op} in {dtype}" for op in args.op for dtype in args.dtype if expected.lost(op, dtype)]:
        parser.exit(1, f"fewer samples than opinfo/counts.json pins: {', '.join(short)}\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    _require_runnable(parser, args)
    jobs = _jobs(args)
    total = sum(len(job.numbers) for job in jobs)
    if not total:
        parser.error("no sample fits these filters")
    results = []
    for result in run_jobs(jobs, args.workers):
        results.append(result)
        if result.outcome in report.FAILURES:
            line = f"{result.outcome} {result.job}: {' '.join(result.cause.split())[:300]}"
            print(line if args.brief else report.failure(result), flush=True)
        if sys.stderr.isatty() or len(results) % max(total // 10, 1) == 0:
            print(f"{len(results)}/{total}", end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)
    print(report.table(results, args.op, args.dtype), report.summary(results), sep="\n\n")
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "onnx", "onnxscript")))
    if args.json:
        options = re.sub(r" --(json|name|workers) \S+| --brief", "", " ".join(["", *(argv or sys.argv[1:])])).strip()
        place = saved.environment(args.provider, ENGINE_PACKAGES.get(args.provider, ()))
        saved.save(args.json, {args.name: {"options": options, **place, **report.counts(results)}})
    failed = any(result.outcome in report.FAILURES for result in results)
    return int(failed or not any(result.outcome == MATCH for result in results))


if __name__ == "__main__":
    sys.exit(main())
