"""Ops that `export` puts in a captured graph where aten's own would make capture assume too much."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onnx_ops import targets
from onnx_ops.aten import calls
from onnx_ops.aten.registry import OPS
from onnx_ops.exporter import internals, origin, table
from onnx_ops.graph import expression, guards

LARGEST_INDEX = 2**31 - 1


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


@torch.library.custom_op("onnx_ops::checked_index", mutates_args=())
def checked_index(number: Tensor) -> Tensor:
    """A number that capture has taken for an index. The exporter would drop a plain assertion."""
    internals.assume(0 <= int(number) <= LARGEST_INDEX)
    return number.clone()


def _lower_checked_index(number: expression.Tensor) -> expression.Tensor:
    wide = expression.cast(number, expression.INT64)
    guards.ensure(~((wide < 0) | (wide > LARGEST_INDEX)), "a size that is taken from data must be from 1 to 2**31")
    return number


take_along_dim.register_fake(lambda x, indices, dim: x.new_empty(shape_along(x, indices, dim)))
checked_index.register_fake(torch.empty_like)
broadcast_like.register_fake(lambda like, value: like.new_empty(like.shape))


@pad_sequence.register_fake
def _padded(sequences: list[Tensor], batch_first: bool, padding_value: float, padding_side: str) -> Tensor:
    sizes = len(sequences), functools.reduce(torch.sym_max, [x.shape[0] for x in sequences])
    return sequences[0].new_empty(*(sizes if batch_first else sizes[::-1]), *sequences[0].shape[1:])


@grouped_mm.register_fake
def _multiplied(left: Tensor, right: Tensor, offs: Tensor | None) -> Tensor:
    groups = [(left if offs is None else offs).shape[0]] if left.ndim == right.ndim else []
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def entries(target: targets.Target) -> dict[Any, Callable[..., Any]]:
    ours = {"broadcast_like": OPS["copy.default"], "pad_sequence": OPS["pad_sequence.default"]}
    ours |= {"take_along_dim": OPS["take_along_dim.default"]}
    ours |= {"grouped_mm": OPS["_grouped_mm.default"], "checked_index": calls.Op("aten::item", _lower_checked_index)}
    return {
        getattr(torch.ops.onnx_ops, name).default: table.entry(op, target, origin.Declared) for name, op in ours.items()
    }
