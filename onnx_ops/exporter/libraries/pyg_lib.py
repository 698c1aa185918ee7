"""pyg-lib's searches, which PyTorch Geometric calls from version 2.8 on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx_ops.exporter.libraries import searches

OPERATORS: dict[str, Callable[..., Any]] = {
    "pyg::knn": searches.knn,
    "pyg::radius": searches.radius,
    "pyg::nearest": searches.nearest,
    "pyg::fps": searches.fps,
    "pyg::grid_cluster": searches.grid,
}
