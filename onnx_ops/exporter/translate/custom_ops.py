"""The translations of the ops in capture/custom_ops.py, and of those that only `export` meets."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from onnxscript.function_libs.torch_lib.ops import core as torchlib

from onnx_ops import targets
from onnx_ops.aten import calls, checks
from onnx_ops.aten.registry import OPS
from onnx_ops.exporter.capture import custom_ops
from onnx_ops.exporter.translate import origin, table
from onnx_ops.graph import emit
from onnx_ops.graph.expression import Tensor
from onnx_ops.lowering import points
from onnx_ops.lowering.points import Clouds
from onnx_ops.passes.rules.rule import aten

_OVERLOADS = {
    "broadcast_like": "copy.default",
    "pad_sequence": "pad_sequence.default",
    "take_along_dim": "take_along_dim.default",
    "grouped_mm": "_grouped_mm.default",
}


def _row_bounds(self: Tensor, size: checks.SymInt, *, out_int32: bool = False) -> Tensor:
    """Where each row starts in an ascending list of rows, as PyTorch Geometric's `index2ptr` asks."""
    rows = emit.iota(checks.integer(size) + 1, dtype=self.dtype)
    return aten("searchsorted.Tensor", self, rows, out_int32=out_int32)


def _nearest(x: Tensor, x_bounds: Tensor, y: Tensor, y_bounds: Tensor, count: checks.SymInt) -> Tensor:
    return points.nearest(Clouds(x, x_bounds), Clouds(y, y_bounds), checks.integer(count))


def _within_radius(
    x: Tensor, x_bounds: Tensor, y: Tensor, y_bounds: Tensor, limit: Tensor, most: checks.SymInt, skips_itself: bool
) -> Tensor:
    clouds = Clouds(x, x_bounds), Clouds(y, y_bounds)
    return points.within_radius(*clouds, limit, checks.integer(most), int(skips_itself))


def _farthest(x: Tensor, bounds: Tensor, sample_bounds: Tensor, total: checks.SymInt) -> Tensor:
    return points.farthest(Clouds(x, bounds), sample_bounds, checks.integer(total))


def searches() -> dict[Any, calls.Op]:
    """Those of point_ops.py, by the names that their errors give."""
    return {
        custom_ops.OVERLOADS.nearest.default: calls.Op("knn", _nearest),
        custom_ops.OVERLOADS.within_radius.default: calls.Op("radius", _within_radius),
        custom_ops.OVERLOADS.farthest.default: calls.Op("fps", _farthest),
    }


def _recurrent(x: Any, states: Any, weights: Any, has_biases: bool, layers: int, *directions: bool) -> Any:
    layer, start = (torchlib.aten_lstm, states) if len(states) == 2 else (torchlib.aten_gru, states[0])
    return layer(x, start, weights, has_biases, layers, 0.0, False, *directions)


def entries(settings: targets.Settings) -> dict[Any, Callable[..., Any]]:
    ours = {getattr(custom_ops.OVERLOADS, name).default: OPS[overload] for name, overload in _OVERLOADS.items()}
    row_bounds = calls.Op("aten::_convert_indices_from_coo_to_csr", _row_bounds)
    return {
        **{overload: table.entry(op, settings, origin.NamedByTheUser) for overload, op in ours.items()},
        custom_ops.OVERLOADS.recurrent.default: _recurrent,
        torch.ops.aten._convert_indices_from_coo_to_csr.default: table.entry(row_bounds, settings),
    }
