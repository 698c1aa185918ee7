"""Measured results, as JSON files that say how and where they were measured."""

from __future__ import annotations

import importlib
import importlib.metadata
import json
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

PLACE = ", measured on"  # after a variant's name, the key of its environment
THREADS = ", threads: "  # between a workload's name and their number, in a run with several


def environment(device: str, packages: Sequence[str] = ()) -> dict[str, str]:
    if device.startswith("cuda"):
        hardware = torch.cuda.get_device_name()
    else:
        cpu = Path("/proc/cpuinfo")
        hardware = (
            "".join(re.findall(r"model name\s*: (.*)", cpu.read_text())[:1]) if cpu.exists() else platform.machine()
        )
    versions = {name: importlib.import_module(name).__version__ for name in ("onnxruntime", "torch", "onnxscript")}
    versions |= {name: importlib.metadata.version(name) for name in packages}
    return {
        "hardware": hardware,
        "software": ", ".join(f"{name} {v.partition('+')[0]}" for name, v in versions.items()),
    }


def save(path: Path, entries: dict[str, Any]) -> None:
    """Replace these entries in the file, and keep its others. Each row stands on a line, for readable diffs."""
    merged = (json.loads(path.read_text()) if path.exists() else {}) | entries

    def text(value: Any, depth: int) -> str:
        if depth == 2 or not isinstance(value, dict):
            return json.dumps(value)
        rows = (f"{' ' * (depth + 1)}{json.dumps(key)}: {text(x, depth + 1)}" for key, x in value.items())
        return "{\n" + ",\n".join(rows) + f"\n{' ' * depth}}}"

    path.write_text(text(merged, 0) + "\n")
