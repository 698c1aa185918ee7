"""What the harness may leave out of its score, and how many samples it must find."""

from __future__ import annotations

import json
from pathlib import Path

import torch

from onnx_ops.targets import TARGETS
from opinfo.samples import Sample, samples

# `torch.export` fails on some samples of these ops before any table is asked. `onnx_ops.export` must take them all.
UNTRACEABLE = frozenset({"narrow", "narrow_copy", "index", "index_put", "take_along_dim", "_grouped_mm"})

# By op and dtype, the fewest samples that a supported torch yields.
COUNTS: dict[str, dict[str, int]] = json.loads(Path(__file__).with_name("counts.json").read_text())

_NOT_IN_TENSORRT = (torch.float64, torch.int8, torch.uint8, torch.int16)


def may_be_refused(sample: Sample, target: str, route: str) -> bool:
    """Whether the sample meets one of the documented limits."""
    if sample.tensors[0].is_complex():
        return sample.reduces
    if (route, sample.op, sample.kwargs.get("dim")) == ("table", "unique_consecutive", -1):
        return True
    if target == "webgpu":
        return sample.tensors[0].dtype == torch.int64 or _may_loop(sample)
    if TARGETS[target].is_onnx_runtime:
        return False
    return not sample.has_known_shape or any(x.dtype in _NOT_IN_TENSORRT for x in sample.tensors)


def _may_loop(sample: Sample) -> bool:
    return sample.op == "_grouped_mm" or (sample.op == "unique" and sample.kwargs.get("dim") is not None)


def lost(op: str, dtype: str) -> int:
    """How many samples are missing, as after a change to PyTorch's names or to our drawing."""
    return max(COUNTS[op].get(dtype, 0) - len(samples(op, dtype)), 0)
