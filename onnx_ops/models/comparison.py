"""The `onnx-ops verify` command: whether two files give the same answers, and how long each takes."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnx_ops import runtime
from onnx_ops.kernels import library
from onnx_ops.models import feeds, files
from onnx_ops.models.progress import Progress
from onnx_ops.models.session import session
from onnx_ops.models.verification import verify

_TIMED_RUNS = 7


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.add_argument("reference", type=Path, help="the .onnx file to compare with; it runs on one CPU thread")
    command.add_argument("model", type=Path, help="the .onnx file to test")
    command.add_argument("--inputs", type=Path, metavar="NPZ", help="inputs saved by numpy.savez (default: random)")
    for flag, reader, form, meaning in (
        ("--size", size, "NAME=N", f"a dynamic size, by its name (default: {feeds.DEFAULT_SIZE})"),
        ("--shape", shape, "INPUT=A,B", "an input's whole shape"),
        ("--range", interval, "INPUT=LOW:HIGH", "an input's range, without HIGH (default: 0:2, or normal floats)"),
    ):
        command.add_argument(flag, type=reader, action="extend", nargs="+", default=[], metavar=form, help=meaning)
    command.add_argument("--seed", type=int, default=0, help="for the random inputs (default: %(default)s)")
    command.add_argument(
        "--provider", choices=runtime.PROVIDERS, default="cpu", help="the execution provider (default: %(default)s)"
    )
    for flag in ("--rtol", "--atol"):
        command.add_argument(flag, type=float, help="for floating-point outputs (default: by dtype and magnitude)")


# argparse names these three in its message, if they raise.
def size(text: str) -> tuple[str, int]:
    name, (count,) = shape(text)
    return name, count


def shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, sizes = text.rsplit("=", 1)
    if "-" in sizes:
        raise ValueError(text)
    return name, tuple(int(part) for part in sizes.split(",") if part)


def interval(text: str) -> tuple[str, tuple[float, float]]:
    name, limits = text.rsplit("=", 1)
    low, high = map(float, limits.split(":"))
    if not -float("inf") < low < high < float("inf"):
        raise ValueError(text)
    return name, (low, high)


def compare(args: argparse.Namespace) -> bool:
    """Print the outcome, and tell whether the files match."""
    feed = _feed(args)
    print("inputs:", ", ".join(_described(name, array) for name, array in feed.items()) or "none")
    _require_a_run(args.reference, feed)
    with _one_line(f"{args.model} cannot be loaded for {args.provider}"):
        session(args.model, args.provider, runtime.quiet_options())
    settings = {"provider": args.provider, "rtol": args.rtol, "atol": args.atol, "kernels": library.is_installed()}
    report = verify(args.reference, args.model, [feed], **settings)
    print(report)
    if all(mismatch.output is not None for mismatch in report.mismatches):  # else a run failed
        for path in (args.reference, args.model):
            print(f"{_milliseconds(path, feed, args.provider):10.3f} ms  {path}")
    return bool(report)


def _feed(args: argparse.Namespace) -> feeds.Feed:
    inputs = feeds.inputs_of(files.read(args.reference))
    if args.inputs and (args.size or args.shape or args.range):
        raise ValueError("--inputs holds the inputs themselves: leave out --size, --shape and --range")
    if args.inputs:
        feed = feeds.read(args.inputs, inputs)
    else:
        feed = feeds.drawn(inputs, dict(args.size), dict(args.shape), dict(args.range), args.seed)
    feeds.require_fit(feed, inputs, args.reference)
    feeds.require_fit(feed, feeds.inputs_of(files.read(args.model)), args.model)
    return feed


def _described(name: str, array: Any) -> str:
    limits = f" from {array.min()} to {array.max()}" if array.size and array.dtype.kind in "iu" else ""
    return f"{name} {array.dtype}{list(array.shape)}{limits}"


def _require_a_run(reference: Path, feed: feeds.Feed) -> None:
    """On the CPU, which rejects an index out of range before a GPU can meet it."""
    with _one_line(f"{reference} cannot be loaded"):
        opened = runtime.session(str(reference), options=runtime.quiet_options())
    with _one_line(f"{reference} cannot run on these inputs (see --size, --range and --inputs)"):
        runtime.run(opened, feed)


@contextlib.contextmanager
def _one_line(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise ValueError(f"{failure}: {error}") from None


def _milliseconds(path: Path, feed: feeds.Feed, provider: str) -> float:
    opened = session(path, provider)
    values = {name: runtime.to_ort(array) for name, array in feed.items()}
    timer, progress = (
        timeit.Timer(lambda: opened.run_with_ort_values(None, values)),
        Progress(f"timing {path}: run", _TIMED_RUNS),
    )
    times = [progress.after(timer.timeit(1)) for _ in range(_TIMED_RUNS)]
    return statistics.median(times) * 1000
