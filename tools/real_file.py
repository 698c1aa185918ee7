"""Optimize a published speech model, made by the old exporter, and compare its answers. It downloads 63 MB."""

from __future__ import annotations

import collections
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download

import onnx_ops


def main() -> int:
    source = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    start = time.perf_counter()
    result = onnx_ops.optimize(source, target="cpu")
    print(f"optimized in {time.perf_counter() - start:.1f} s")
    for name, model in (("before", onnx.load(source)), ("after", result)):
        counts = collections.Counter(node.op_type for node in model.graph.node)
        print(f"{name}: {counts.total()} nodes, {counts['ScatterND']} ScatterND, {counts['NonZero']} NonZero")
    random, quiet = np.random.default_rng(0), np.array([0, 1, 0], np.float32)  # without noise it is deterministic
    inputs = [(random.integers(1, 100, (1, length)), np.array([length]), quiet) for length in (3, 21, 60)]
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(result, path := Path(folder, "optimized.onnx"))
        print(report := onnx_ops.verify(source, path, inputs, runs=1, threads=1))
    return int(not report or onnx_ops.optimize(result, target="cpu") != result)


if __name__ == "__main__":
    raise SystemExit(main())
