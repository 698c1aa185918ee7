"""Saving a model, with or without its weights."""

from __future__ import annotations

import io
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch


def save(program: torch.onnx.ONNXProgram, f: Any, options: Mapping[str, Any]) -> None:
    """`options` are those of `torch.onnx.export`, which also takes a BytesIO for `f`."""
    if isinstance(f, io.BytesIO):
        with tempfile.TemporaryDirectory() as folder:
            save(program, path := Path(folder, "model.onnx"), {**options, "external_data": False})
            if len(list(path.parent.iterdir())) > 1:
                raise ValueError("the weights are too large for one stream: give export a path")
            f.write(path.read_bytes())
        return
    has_weights = options.get("export_params", True)
    program.save(
        f,
        include_initializers=has_weights,
        keep_initializers_as_inputs=options.get("keep_initializers_as_inputs", False) or not has_weights,
        external_data=options.get("external_data", True) and has_weights,
    )
