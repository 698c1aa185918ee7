"""Checking and timing one program: ours for each target, torchlib's, eager PyTorch and a plain copy."""

from __future__ import annotations

import collections
import copy
import ctypes
import dataclasses
import functools
import json
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch

import onnx_ops
from onnx_ops import runtime
from onnx_ops.exporter.arrays import to_array
from onnx_ops.exporter.torch_private import pytree
from onnx_ops.graph.expression import DOMAIN
from onnx_ops.targets import Settings
from tools.workloads import Case

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 15
_SECONDS_A_CASE = 3
_SECONDS_A_TURN = {"cpu": 0.03, "cuda": 0.008}
# PyTorch's OpenMP threads spin for a while after their work. They would take cores from the next contender.
_SECONDS_TO_SETTLE = {"cpu": 0.025, "cuda": 0}

UNCHECKED = "_unchecked"  # ends the name of a contender that is exported with checks=False
WITHOUT_LIBRARY = "bodies"  # the contender whose file has the kernels' nodes, in a session that lacks them

# Another way to run a program in PyTorch: given it and its inputs, what to time.
Rival = Callable[[torch.nn.Module, tuple[torch.Tensor, ...]], Callable[[], Any]]


@dataclasses.dataclass
class Figures:
    status: str = "ok"  # or "wrong", "fails" or "not run"
    ms: float | None = None
    peak_mb: float | None = None
    nodes: int | None = None
    file_kb: float | None = None
    export_s: float | None = None
    profile: dict[str, float] | None = None


class Program(torch.nn.Module):
    def __init__(self, body: Callable[..., Any]) -> None:
        super().__init__()
        self.body = body

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.body(*inputs)


def exported(
    case: Case, target: str | Settings | None, dynamic_axes: Sequence[Iterable[int]] | None, whole: bool = False
) -> onnx.ModelProto:
    """The case through `torch.onnx.export`, with torchlib's translations if there is no target.

    It goes through `onnx_ops.export` for the kernels, or for the passes over the `whole` model. `measure` checks
    its answer.
    """
    body, inputs = case
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in dynamic_axes or ())
    if isinstance(target, Settings) and (target.has_kernels or whole):
        export: Callable[..., Any] = functools.partial(onnx_ops.export, target=target, validate=False)
    else:
        table = onnx_ops.translation_table(target) if target else None
        export = functools.partial(torch.onnx.export, custom_translation_table=table)
    program = export(
        Program(body).eval(),
        tuple(x.clone() for x in inputs),
        input_names=[f"input_{i}" for i in range(len(inputs))],
        dynamic_shapes=(shapes,) if shapes else None,
        opset_version=24 if isinstance(target, Settings) and target.opset == 24 else None,
        verbose=False,
    )
    return program.model_proto


class _Loaded:
    """A session whose inputs and outputs stay on the device. `in_place` gives the first of each one buffer."""

    def __init__(
        self,
        model: onnx.ModelProto,
        inputs: tuple[torch.Tensor, ...],
        device: str,
        in_place: bool,
        kernels: bool,
        profile: str = "",
    ) -> None:
        options = runtime.onnxruntime().SessionOptions()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or idle pools slow the next contender
        options.enable_profiling, options.profile_file_prefix = bool(profile), profile
        self.session = runtime.session(model.SerializeToString(), device, torch.get_num_threads(), options, kernels)
        self.original = inputs[0]
        self.inputs = inputs = (inputs[0].clone() if in_place else inputs[0], *inputs[1:])
        self.binding = self.session.io_binding()
        for entry in self.session.get_inputs():
            self.binding.bind_input(entry.name, device, 0, *_layout(inputs[int(entry.name.removeprefix("input_"))]))
        for entry in self.session.get_outputs():
            if in_place and entry.name == model.graph.output[0].name:
                self.binding.bind_output(entry.name, device, 0, *_layout(inputs[0]))
            else:
                self.binding.bind_output(entry.name, device)

    def __call__(self) -> None:
        self.session.run_with_iobinding(self.binding)

    def matches(self, expected: list[torch.Tensor]) -> bool:
        self.inputs[0].copy_(self.original)  # an earlier run may have added to it in place
        self()
        outputs = map(torch.from_dlpack, self.binding.get_outputs())
        return all(_close(got, want) for got, want in zip(outputs, expected, strict=False))


def _layout(tensor: torch.Tensor) -> tuple[Any, tuple[int, ...], int]:
    return to_array(tensor.new_empty(0)).dtype, tuple(tensor.shape), tensor.data_ptr()


def _close(got: torch.Tensor, want: torch.Tensor) -> bool:
    if not want.is_floating_point():
        return torch.equal(got, want)
    # Relative to the largest value, as sums of many terms are taken in different orders.
    tolerance = (1e-2 if got.dtype == torch.float16 else 1e-4) * max(float(want.abs().max()) if want.numel() else 0, 1)
    return got.shape == want.shape and torch.allclose(got.double(), want.double(), rtol=0, atol=tolerance)


def keep_freed_pages() -> None:
    """As tcmalloc does. glibc would hand PyTorch's large temporaries back, and fault them in again on every run."""
    trim_threshold, most_mappings = -1, -4  # glibc's numbers for these settings
    ctypes.CDLL(None).mallopt(most_mappings, 0)
    ctypes.CDLL(None).mallopt(trim_threshold, -1)


def _peak_mb(run: Callable[[], Any], device: str) -> float:
    """How far a first run raises the memory in use. On the CPU this reads Linux's high-water mark."""
    if device == "cuda":
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0]
        run()
        return (free - torch.cuda.mem_get_info()[0]) / 1e6

    def high_water() -> int:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = high_water()
    run()
    return (high_water() - before) / 1e3


def _profile(load: Callable[[str], _Loaded], runs: int = 5) -> dict[str, float]:
    """Milliseconds a run by operator, from ONNX Runtime's profiler. A Loop includes its body."""
    with tempfile.TemporaryDirectory() as folder:
        loaded = load(f"{folder}/profile")
        for _ in range(runs + 1):
            loaded()
        events = json.loads(Path(loaded.session.end_profiling()).read_text())
    warm = min(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
    totals: dict[str, float] = collections.defaultdict(float)
    for event in events:
        if event["cat"] == "Node" and event["ts"] > warm:
            totals[event["args"]["op_name"]] += event["dur"] / runs / 1e3
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


def measure(
    case: Case,
    models: Mapping[str, tuple[onnx.ModelProto | None, float]],
    device: str,
    profile: bool,
    rivals: Mapping[str, Rival],
    in_place: bool,
) -> dict[str, Figures]:
    """Figures for each model, which comes with the seconds that its export took, each rival, "eager" and "copy"."""
    body, given = Program(copy.deepcopy(case[0])).eval().to(device), tuple(x.to(device).contiguous() for x in case[1])
    inputs = (given[0].clone() if in_place else given[0], *given[1:])
    expected = pytree.tree_leaves(body(*(x.float() if x.dtype == torch.float16 else x.clone() for x in given)))
    # A read must produce its output, and a reduction must at least see all its values.
    source = torch.empty(max(x.nbytes for x in [*pytree.tree_leaves(body(*inputs)), *inputs[1:]]), dtype=torch.uint8)
    source, sink = source.zero_().to(device), torch.zeros_like(source, device=device)
    wait: Callable[[], Any] = torch.cuda.synchronize if device == "cuda" else lambda: None  # sessions wait unasked
    runs: dict[str, Callable[[], Any]] = {
        "eager": lambda: (body(*inputs), wait()),
        "copy": lambda: (sink.copy_(source), wait()),
    }
    figures = {"eager": Figures(peak_mb=_peak_mb(runs["eager"], device)), "copy": Figures()}
    for name, rival in rivals.items():
        try:
            run = rival(body, inputs)
            inputs[0].copy_(given[0])
            is_right = all(map(_close, pytree.tree_leaves(run()), expected))
        except Exception as error:  # torch.compile cannot take every program
            print(f"  {name} fails: {str(error)[:200]}")
            figures[name] = Figures("fails")
            continue
        runs[name] = functools.partial(lambda run: (run(), wait()), run)
        figures[name] = Figures("ok" if is_right else "wrong", peak_mb=_peak_mb(runs[name], device))
    for name, (model, seconds) in models.items():
        figures[name] = row = Figures("fails", export_s=seconds)
        if model is None:
            continue
        row.nodes, row.file_kb = len(model.graph.node), model.ByteSize() / 1e3
        kernels = name != WITHOUT_LIBRARY and any(function.domain == DOMAIN for function in model.functions)
        load = functools.partial(_Loaded, model, given, device, in_place, kernels)
        try:
            loaded = load()
            row.peak_mb = _peak_mb(loaded, device)
            row.status = "ok" if all(loaded.matches(expected) for _ in range(3)) else "wrong"
        except Exception as error:
            print(f"  {name} fails: {str(error)[:200]}")
            continue
        runs[name] = loaded
        row.profile = _profile(load) if profile else None
    for name, ms in _interleaved(runs, device).items():
        figures[name].ms = ms
    return figures


def _interleaved(runs: Mapping[str, Callable[[], Any]], device: str) -> dict[str, float]:
    """Median milliseconds. The contenders take turns, so that noise reaches them all."""
    times = collections.defaultdict(list)
    enough = time.perf_counter() + _SECONDS_A_CASE
    for done in range(_MOST_ROUNDS):
        if done >= _FEWEST_ROUNDS and time.perf_counter() > enough:
            break
        for name, run in runs.items():
            time.sleep(_SECONDS_TO_SETTLE[device])
            turn_ends, turn = time.perf_counter() + _SECONDS_A_TURN[device], []
            while (start := time.perf_counter()) < turn_ends:
                run()
                turn.append(time.perf_counter() - start)
            times[name].append(statistics.median(turn))
    return {name: 1e3 * statistics.median(seconds) for name, seconds in times.items()}
