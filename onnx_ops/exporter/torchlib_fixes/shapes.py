"""Ops whose translations in torchlib hold only for some sizes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import ir, opset18
from onnxscript.function_libs.torch_lib.ops import core as torchlib

from onnx_ops import targets
from onnx_ops.aten import calls, checks
from onnx_ops.exporter.torch_private import frames
from onnx_ops.exporter.translate import table
from onnx_ops.exporter.translate.checks import is_one, squeezable_axes
from onnx_ops.graph import emit, expression

aten = torch.ops.aten
op: Any = opset18  # whose annotations are for scripts, and not for traced values


def _rolled(self: expression.Tensor, shifts: Sequence[checks.SymInt], dims: Sequence[int] = ()) -> expression.Tensor:
    """torchlib's divides by the length of the axis, which may be 0."""
    x = self if dims and self.rank else emit.flatten(self)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        axis, steps = checks.axis_of(dim, x), checks.integer(shift)
        length = x.shape[axis]
        if isinstance(steps, int) and isinstance(length, int):
            moved: expression.Dim = steps % max(length, 1)
        else:
            moved = emit.size_of(emit.modulo(expression.vector([steps]), length))
        cut = length - moved
        parts = emit.sliced(x, axis, cut, emit.END, moved), emit.sliced(x, axis, 0, cut, cut)
        x = dataclasses.replace(emit.concat(parts, axis), shape=x.shape)
    return emit.reshape(x, self.shape)


def _with_a_symbolic_divisor(translation: Callable[..., Any]) -> Callable[..., Any]:
    """torchlib's translation for a number takes only a plain one. That for a tensor takes a size too."""

    def translate(self: Any, other: Any) -> Any:
        is_symbolic = isinstance(other, ir.Value)
        if is_symbolic:
            return translation(self, op.Cast(other, to=self.dtype))
        number: Any = ir.tensor(other, self.dtype)
        return translation(self, op.Constant(value=number))

    return translate


def _squeezed(self: Any, dim: Any = None) -> Any:
    """The axes that capture dropped. torchlib's drops one whatever its size, or all that are 1 when it runs."""
    source, dims = frames.current_translation().node.all_input_nodes[0], [dim] if isinstance(dim, int) else dim
    axes = [axis for axis in squeezable_axes(source.meta["val"], dims) if is_one(source.meta["val"].shape[axis])]
    return op.Squeeze(self, axes) if axes else op.Identity(self)


def _split(self: Any, split_size: Any, dim: int = 0) -> Any:
    """The optimizer fails on torchlib's where the size is computed. The number of parts is the one that capture saw."""
    if not isinstance(split_size, ir.Value):
        return torchlib.aten_split(self, split_size, dim)
    count, step = len(frames.current_translation().node.meta["val"]), op.Reshape(split_size, [1])
    rest = op.Sub(op.Gather(op.Shape(self), [dim]), op.Mul(step, [count - 1]))
    return torchlib.aten_split_with_sizes(self, op.Concat(*[step] * (count - 1), rest, axis=0), dim)


def entries(settings: targets.Settings) -> dict[Any, Callable[..., Any]]:
    return {
        aten.remainder.Scalar: _with_a_symbolic_divisor(torchlib.aten_remainder),
        aten.roll.default: table.entry(calls.Op("aten::roll", _rolled), settings),
        aten.split.Tensor: _split,
        aten.squeeze.default: _squeezed,
        aten.squeeze.dim: _squeezed,
        aten.squeeze.dims: _squeezed,
    }
