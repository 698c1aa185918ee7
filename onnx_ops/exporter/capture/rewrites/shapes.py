"""Ops that take a size as an argument, or whose number of results or axes follows from one.

PyTorch would fix that size at the example's. A condition that is asked here becomes a branch, as if the model asked.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from onnx_ops.exporter import torch_private
from onnx_ops.exporter.capture import custom_ops, sources
from onnx_ops.exporter.torch_private import symbols
from onnx_ops.exporter.torch_private.symbols import Symbolic


def is_dynamic(*things: Any) -> bool:
    """Of numbers, and of nested lists of them."""
    return any(
        is_dynamic(*x) if isinstance(x, list | tuple) else isinstance(x, Symbolic) and not has_static_value(x)
        for x in things
    )


def _squeeze(input: Tensor, *dims: Any, dim: Any = None) -> Any:
    given = dims[0] if len(dims) == 1 else dims or dim
    named = range(input.ndim) if given is None else given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(x, int) and -input.ndim <= x < input.ndim for x in named):
        return NotImplemented
    axes = sorted({x % input.ndim for x in named}, reverse=True)
    if not is_dynamic([input.shape[axis] for axis in axes]):
        return NotImplemented
    for axis in axes:
        input = input.select(axis, 0) if input.shape[axis] == 1 else input
    return input


def _contiguous(input: Tensor, memory_format: Any = torch.contiguous_format) -> Any:
    """PyTorch would skip the copy wherever the example needs none."""
    if not is_dynamic(input.shape):
        return NotImplemented
    is_needless = torch_private.is_always_contiguous(input, memory_format=memory_format)
    return input if is_needless else input.clone(memory_format=memory_format)


def _chunk(input: Tensor, chunks: Any, dim: int = 0) -> Any:
    """A short axis gives fewer chunks, and an empty one gives all."""
    if not (isinstance(chunks, int) and chunks > 0 and input.ndim and is_dynamic(length := input.shape[dim])):
        return NotImplemented
    step, count = (length + chunks - 1) // chunks, chunks
    # The last chunk is empty and the first is not. Written so, it needs no case of its own for a length of 0.
    while count > 1 and (length - step * (count - 1)) * step < step:
        count -= 1
    return _cut(input, dim, [step * part for part in range(1, count)])


def _tensor_split(input: Tensor, indices_or_sections: Any = None, dim: int = 0, **named: Any) -> Any:
    how = named.get("sections", named.get("indices", indices_or_sections))
    if not (input.ndim and is_dynamic(input.shape[dim], how)):
        return NotImplemented
    if isinstance(how, int) and how > 0:
        short, longer = input.shape[dim] // how, input.shape[dim] % how
        return _cut(input, dim, [short * part + torch.sym_min(longer, part) for part in range(1, how)])
    if isinstance(how, list | tuple):
        bounds = zip((None, *how), (*how, None), strict=True)
        return tuple(torch.ops.aten.slice.Tensor(input, dim, start, stop) for start, stop in bounds)
    return NotImplemented


def _cut(x: Tensor, dim: int, bounds: list[Any]) -> tuple[Tensor, ...]:
    """At bounds that ascend within the axis."""
    lengths = [stop - start for start, stop in zip((0, *bounds), (*bounds, x.shape[dim]), strict=True)]
    return tuple(x.split_with_sizes(lengths, dim))


def _from_numbers(data: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    holds_tensors = isinstance(data, list | tuple) and any(
        map(torch_private.is_fake, torch_private.pytree.tree_leaves(data))
    )
    if not (is_dynamic(data) or holds_tensors):
        return NotImplemented
    return torch_private.tensor_of_numbers(
        data, dtype=dtype, device=device, requires_grad=options.get("requires_grad") or False
    )


def _new_tensor(like: Tensor, data: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    return _from_numbers(data, dtype or like.dtype, device or like.device, **options)


def _linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    """From both ends towards the middle, as PyTorch does."""
    dtype = dtype or torch.get_default_dtype()
    if not is_dynamic(start, end, steps) or dtype.is_complex or options.get("out") is not None:
        return NotImplemented
    exact = (
        dtype
        if dtype in (torch.float32, torch.float64)
        else torch.float32
        if dtype.is_floating_point
        else torch.float64
    )
    ends = (
        x.to(dtype) if isinstance(x, Tensor) else torch.full((), x, dtype=dtype, device=device) for x in (start, end)
    )
    first, last = (x.to(exact) for x in ends)
    gaps = torch.full((), steps - 1, device=first.device).clamp(min=1)
    step, count = (last - first) / gaps, torch.arange(steps, device=first.device)
    is_near_the_start = (count < steps // 2) | (count == 0)
    return torch.where(is_near_the_start, first + step * count, last - step * (gaps - count)).to(dtype)


def _triangle(
    is_upper: bool, row: Any, col: Any, offset: Any = 0, *, dtype: Any = None, device: Any = None, **_: Any
) -> Any:
    if not is_dynamic(row, col, offset):
        return NotImplemented
    distances = torch.arange(col, device=device) - torch.arange(row, device=device)[:, None]
    return (distances >= offset if is_upper else distances <= offset).nonzero().t().to(dtype or torch.int64)


def attention(original: Callable[..., Tensor], query: Tensor, *args: Any, **options: Any) -> Tensor:
    """Its scale and its flag take no symbol. For the flag, the call would fail before any rule sees it."""
    if isinstance(options.get("scale"), Symbolic):
        query, options["scale"] = query * options["scale"], 1.0
    if isinstance(options.get("is_causal"), Symbolic):
        options["is_causal"] = bool(options["is_causal"])
    lengths = [x.shape[-2] for x in (query, args[0] if args else options["key"]) if x.ndim > 1]
    may_be_empty = any(sources.data_symbols(symbols.term_of(length)) for length in lengths)
    return (_attention_in_steps if may_be_empty else original)(query, *args, **options)


def _attention_in_steps(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The op would branch on whether each length is 0, and its translation fails there."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = query * (query.shape[-1] ** -0.5 if scale is None else scale) @ key.transpose(-1, -2)
    if is_causal:
        rows, columns = (torch.arange(length, device=query.device) for length in scores.shape[-2:])
        scores = scores.masked_fill(columns > rows[:, None], -torch.inf)
    if attn_mask is None:
        return F.dropout(scores.softmax(-1), dropout_p) @ value
    scores = scores.masked_fill(~attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return F.dropout(scores.softmax(-1).masked_fill(scores == -torch.inf, 0), dropout_p) @ value


def _recurrent(x: Tensor, start: Any, *settings: Any) -> Any:
    states = [start] if isinstance(start, Tensor) else list(start)
    if len(settings) != 7 or not isinstance(settings[0], list | tuple) or x.ndim != 3:
        return NotImplemented  # as for a packed sequence
    weights, has_biases, layers, dropout, is_training, is_both_ways, batch_first = settings
    if x.shape[1 if batch_first else 0] == 0:  # ONNX Runtime would crash
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    if x.shape[0 if batch_first else 1] == 0:  # and here too, where PyTorch has an answer
        return x.new_zeros(*x.shape[:2], (1 + is_both_ways) * states[0].shape[2]), *(state.clone() for state in states)
    has_projections = states[0].shape[2] != states[-1].shape[2]
    if has_projections or (is_training and dropout) or not is_dynamic(x.shape):
        return NotImplemented
    return tuple(custom_ops.recurrent(x, states, list(weights), has_biases, layers, is_both_ways, batch_first))


def _normalised_by_sample(input: Tensor, *args: Any, **options: Any) -> Any:
    """ONNX Runtime's InstanceNormalization crashes where there is nothing to take the mean of."""
    return input.clone() if any(size == 0 for size in input.shape[2:]) else NotImplemented


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.squeeze, Tensor.squeeze), _squeeze),
    **dict.fromkeys((torch.chunk, Tensor.chunk), _chunk),
    **dict.fromkeys((torch.tensor_split, Tensor.tensor_split), _tensor_split),
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray), _from_numbers),
    Tensor.contiguous: _contiguous,
    Tensor.new_tensor: _new_tensor,
    torch.linspace: _linspace,
    torch.triu_indices: functools.partial(_triangle, True),
    torch.tril_indices: functools.partial(_triangle, False),
    **dict.fromkeys((torch.group_norm, torch.instance_norm, F.group_norm, F.instance_norm), _normalised_by_sample),
    **dict.fromkeys((torch.lstm, torch.gru), _recurrent),
}
