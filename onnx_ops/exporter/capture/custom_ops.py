"""Ops that `export` captures in place of PyTorch's, whose rules for shapes would assume too much."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from onnx_ops.exporter import torch_private

OVERLOADS = torch.ops.onnx_ops


@torch.library.custom_op("onnx_ops::broadcast_like", mutates_args=())
def broadcast_like(like: Tensor, value: Tensor) -> Tensor:
    """`aten.copy`, but capture does not ask which sizes of `value` are 1."""
    return torch.empty_like(like).copy_(value)


@torch.library.custom_op("onnx_ops::pad_sequence", mutates_args=())
def pad_sequence(sequences: list[Tensor], batch_first: bool, padding_value: float, padding_side: str) -> Tensor:
    """`aten.pad_sequence`, but capture does not ask which is the longest."""
    return torch_private.pad_sequence(sequences, batch_first, padding_value, padding_side)


@torch.library.custom_op("onnx_ops::grouped_mm", mutates_args=())
def grouped_mm(left: Tensor, right: Tensor, offs: Tensor | None) -> Tensor:
    """`aten._grouped_mm`, whose shape capture works out only for bfloat16."""
    return torch_private.grouped_mm(left, right, offs).contiguous()


@torch.library.custom_op("onnx_ops::take_along_dim", mutates_args=())
def take_along_dim(x: Tensor, indices: Tensor, dim: int) -> Tensor:
    """`aten.take_along_dim`, of which strict capture would fix the sizes."""
    return x.take_along_dim(indices, dim).contiguous()


def shape_along(x: Tensor, indices: Tensor, dim: int) -> list[int]:
    axis = dim % x.ndim
    shape = list(torch.broadcast_shapes(*((*y.shape[:axis], 1, *y.shape[axis + 1 :]) for y in (x, indices))))
    return [*shape[:axis], indices.shape[axis], *shape[axis + 1 :]]


take_along_dim.register_fake(lambda x, indices, dim: x.new_empty(shape_along(x, indices, dim)))
BROADCAST_LIKE = torch.ops.onnx_ops.broadcast_like.default
broadcast_like.register_fake(lambda like, value: like.new_empty(like.shape))


@pad_sequence.register_fake
def _padded(sequences: list[Tensor], batch_first: bool, padding_value: float, padding_side: str) -> Tensor:
    sizes = len(sequences), functools.reduce(torch.sym_max, [x.shape[0] for x in sequences])
    return sequences[0].new_empty(*(sizes if batch_first else sizes[::-1]), *sequences[0].shape[1:])


@grouped_mm.register_fake
def _multiplied(left: Tensor, right: Tensor, offs: Tensor | None) -> Tensor:
    groups = [(left if offs is None else offs).shape[0]] if left.ndim == right.ndim else []
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


@torch.library.custom_op("onnx_ops::recurrent", mutates_args=())
def recurrent(
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    is_both_ways: bool,
    batch_first: bool,
) -> list[Tensor]:
    """`aten.lstm` with two states and `aten.gru` with one, which capture would unroll to work out their shapes."""
    settings = weights, has_biases, layers, 0.0, False, is_both_ways, batch_first
    results = torch.lstm(x, states, *settings) if len(states) == 2 else torch.gru(x, states[0], *settings)
    return [result.contiguous() for result in results]


@recurrent.register_fake
def _recurred(
    x: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    is_both_ways: bool,
    batch_first: bool,
) -> list[Tensor]:
    width = states[0].shape[2] * (1 + is_both_ways)
    return [x.new_empty(*x.shape[:2], width), *(state.new_empty(state.shape) for state in states)]
