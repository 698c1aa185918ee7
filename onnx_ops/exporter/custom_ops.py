"""Ops that `export` captures or translates its own way, where PyTorch's would assume too much."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import ir, opset18
from onnxscript.function_libs.torch_lib.ops import core as torchlib
from torch import Tensor

from onnx_ops import targets
from onnx_ops.aten import calls, checks
from onnx_ops.aten.registry import OPS
from onnx_ops.exporter import internals, origin, table
from onnx_ops.graph import emit, expression
from onnx_ops.passes.rules.rule import aten


@torch.library.custom_op("onnx_ops::broadcast_like", mutates_args=())
def broadcast_like(like: Tensor, value: Tensor) -> Tensor:
    """`aten.copy`, but capture does not ask which sizes of `value` are 1."""
    return torch.empty_like(like).copy_(value)


@torch.library.custom_op("onnx_ops::pad_sequence", mutates_args=())
def pad_sequence(sequences: list[Tensor], batch_first: bool, padding_value: float, padding_side: str) -> Tensor:
    """`aten.pad_sequence`, but capture does not ask which is the longest."""
    return internals.pad_sequence(sequences, batch_first, padding_value, padding_side)


@torch.library.custom_op("onnx_ops::grouped_mm", mutates_args=())
def grouped_mm(left: Tensor, right: Tensor, offs: Tensor | None) -> Tensor:
    """`aten._grouped_mm`, whose shape capture works out only for bfloat16."""
    return internals.grouped_mm(left, right, offs).contiguous()


@torch.library.custom_op("onnx_ops::take_along_dim", mutates_args=())
def take_along_dim(x: Tensor, indices: Tensor, dim: int) -> Tensor:
    """`aten.take_along_dim`, of which strict capture would fix the sizes."""
    return x.take_along_dim(indices, dim).contiguous()


def shape_along(x: Tensor, indices: Tensor, dim: int) -> list[int]:
    axis = dim % x.ndim
    shape = list(torch.broadcast_shapes(*((*y.shape[:axis], 1, *y.shape[axis + 1 :]) for y in (x, indices))))
    return [*shape[:axis], indices.shape[axis], *shape[axis + 1 :]]


take_along_dim.register_fake(lambda x, indices, dim: x.new_empty(shape_along(x, indices, dim)))
broadcast_like.register_fake(lambda like, value: like.new_empty(like.shape))


@pad_sequence.register_fake
def _padded(sequences: list[Tensor], batch_first: bool, padding_value: float, padding_side: str) -> Tensor:
    sizes = len(sequences), functools.reduce(torch.sym_max, [x.shape[0] for x in sequences])
    return sequences[0].new_empty(*(sizes if batch_first else sizes[::-1]), *sequences[0].shape[1:])


@grouped_mm.register_fake
def _multiplied(left: Tensor, right: Tensor, offs: Tensor | None) -> Tensor:
    groups = [(left if offs is None else offs).shape[0]] if left.ndim == right.ndim else []
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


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


def _row_bounds(self: expression.Tensor, size: checks.SymInt, *, out_int32: bool = False) -> expression.Tensor:
    """Where each row starts in an ascending list of rows, as PyTorch Geometric's `index2ptr` asks."""
    rows = emit.iota(checks.integer(size) + 1, dtype=self.dtype)
    return aten("searchsorted.Tensor", self, rows, out_int32=out_int32)


def _with_a_symbolic_divisor(translation: Callable[..., Any]) -> Callable[..., Any]:
    """torchlib's translation for a number takes only a plain one. That for a tensor takes a size too."""

    def translate(self: Any, other: Any) -> Any:
        is_symbolic = isinstance(other, ir.Value)
        if is_symbolic:
            return translation(self, opset18.Cast(other, to=self.dtype))
        number: Any = ir.tensor(other, self.dtype)
        return translation(self, opset18.Constant(value=number))

    return translate


def entries(target: targets.Target) -> dict[Any, Callable[..., Any]]:
    overloads = {
        "broadcast_like": "copy.default",
        "pad_sequence": "pad_sequence.default",
        "take_along_dim": "take_along_dim.default",
        "grouped_mm": "_grouped_mm.default",
    }
    ours = {getattr(torch.ops.onnx_ops, name).default: OPS[overload] for name, overload in overloads.items()}
    found = {overload: table.entry(op, target, origin.Declared) for overload, op in ours.items()}
    found[torch.ops.aten.remainder.Scalar] = _with_a_symbolic_divisor(torchlib.aten_remainder)
    own: dict[str, Callable[..., Any]] = {"roll": _rolled, "_convert_indices_from_coo_to_csr": _row_bounds}
    return found | {
        getattr(torch.ops.aten, name).default: table.entry(calls.Op(f"aten::{name}", op), target)
        for name, op in own.items()
    }
