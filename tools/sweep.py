"""Export whole models with PyTorch's exporter and with ours, and check each on a second input."""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import importlib
import io
import multiprocessing
import os
import re
import signal
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import onnx_ops
from onnx_ops.exporter.messages import causes
from onnx_ops.targets import TARGETS
from opinfo import results
from opinfo.judge import quiet_worker
from tools.zoo import Call
from tools.zoo.workarounds import WORKAROUNDS

LIBRARIES = {
    "PyTorch Geometric": "graphs",
    "transformers": "language",
    "Points": "points",
    "Point clouds": "clouds",
    "Force fields": "force_fields",
    "torchvision": "detectors",
    "Other sizes": "resized",
    "Loops": "loops",
}
OK = "ok"
_SECONDS_FOR_STOCK = 120


def models(library: str) -> dict[str, Any]:
    return importlib.import_module(f"tools.zoo.{LIBRARIES[library]}").MODELS


def outcome(library: str, name: str, target: str | None) -> str:
    return timed_outcome(library, name, target)[0]


def timed_outcome(library: str, name: str, target: str | None) -> tuple[str, float]:
    """Whether the model exports and matches on each input, or why not; and the seconds that its export took.

    With no target, the exporter is PyTorch's.
    """
    torch.manual_seed(0)
    model, runs = models(library)[name]()
    shapes = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis in range(same[0].ndim) if len({x.shape[axis] for x in same}) > 1}
        for same in zip(*runs, strict=True)
    )
    exporter: Any = functools.partial(onnx_ops.export, target=target) if target else torch.onnx.export
    options = {"dynamic_shapes": (shapes,) if isinstance(model, Call) else shapes, "verbose": False}
    start = time.perf_counter()
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            program = exporter(copy.deepcopy(model).eval(), copy.deepcopy(runs[0]), **options)
        seconds = time.perf_counter() - start
        report = onnx_ops.verify(model.eval(), program, runs, runs=1)
    except Exception as error:
        lines = str(error if target else list(causes(error))[-1]).splitlines() or [""]
        places = [re.sub(r"  at \S*?([^/]+):\d+", r"in \1", line) for line in lines if line.startswith("  at ")]
        return " ".join(["fails:", lines[0][:200], *places[-1:]]), time.perf_counter() - start
    return OK if report else f"wrong: {str(report.mismatches[0])[:200]}", seconds


class _OutOfTime(BaseException):
    """It must pass the exporter's handlers."""


def _stock_outcome(job: tuple[str, str]) -> str:
    """An unrolled loop can keep PyTorch's exporter busy for a very long time."""

    def give_up(*_: Any) -> None:
        raise _OutOfTime

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_SECONDS_FOR_STOCK)
    try:
        return outcome(*job, None)
    except _OutOfTime:
        return f"no file in {_SECONDS_FOR_STOCK} s"
    finally:
        signal.alarm(0)


def _row(job: tuple[str, str], target: str, stock: bool) -> dict[str, Any]:
    ours, seconds = timed_outcome(*job, target)
    return {"ours": ours, "seconds": round(seconds, 1)} | ({"stock": _stock_outcome(job)} if stock else {})


def _start_worker() -> None:
    if models("torchvision"):  # a worker reads the exporter's translations once, and their ops must exist by then
        importlib.import_module("torchvision")
    quiet_worker()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.sweep", description=__doc__)
    parser.add_argument("-k", nargs="+", default=[""], help="only models whose name contains one of these")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth model")
    parser.add_argument("--target", choices=TARGETS, default="portable")
    parser.add_argument("--no-stock", action="store_true", help="leave out PyTorch's own exporter")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--json", type=Path, help="also save the outcomes, for tools.tables")
    args = parser.parse_args(argv)
    jobs = [(library, name) for library in LIBRARIES for name in models(library) if any(x in name for x in args.k)]
    jobs = jobs[:: args.every]
    tables: dict[str, dict[str, dict[str, Any]]] = {}
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn"), _start_worker) as pool:
        rows = pool.map(functools.partial(_row, target=args.target, stock=not args.no_stock), jobs)
        for (library, name), row in zip(jobs, rows, strict=True):
            tables.setdefault(library, {})[name] = row
            print(
                f"{name:36} stock: {row.get('stock', '-').split(':')[0]:6} {row['seconds']:5} s  ours: {row['ours']}",
                flush=True,
            )
    for library, table in tables.items():
        print(f"{library}: {sum(row['ours'] == OK for row in table.values())} of {len(table)} export and match")
    if args.json:
        results.save(
            args.json, {"environment": results.environment("cpu", ("torch_geometric", "transformers"))} | tables
        )
    failed = [(name, row["ours"]) for table in tables.values() for name, row in table.items() if row["ours"] != OK]
    return int(any(name not in WORKAROUNDS or cause.startswith("wrong") for name, cause in failed))


if __name__ == "__main__":
    raise SystemExit(main())
