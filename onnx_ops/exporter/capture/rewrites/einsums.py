"""Keeping a contraction whole in a model that computes gradients.

Autograd would record it as transposes and a batched matrix product, which are slow for small tensors and do not fuse.
"""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onnx_ops.exporter import torch_private
from onnx_ops.passes.rules.einsums import subscripts_of
from onnx_ops.passes.rules.rule import Declined

aten = torch.ops.aten


@torch.library.custom_op("onnx_ops::contract", mutates_args=())
def _contract(left: Tensor, right: Tensor, equation: str) -> Tensor:
    """An einsum in which each letter stands in two or three places."""
    return torch.einsum(equation, left, right).clone(memory_format=torch.contiguous_format)


def _parts(equation: str) -> list[str]:
    return equation.replace("->", ",").split(",")


@_contract.register_fake
def _contracted(left: Tensor, right: Tensor, equation: str) -> Tensor:
    ours, theirs, wanted = _parts(equation)
    sizes = dict(zip(ours + theirs, (*left.shape, *right.shape), strict=True))
    return left.new_empty([sizes[letter] for letter in wanted])


def _remember(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.equation = inputs[2]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    (left, right), (ours, theirs, wanted) = ctx.saved_tensors, _parts(ctx.equation)
    of_left = _contract(gradient, right, f"{wanted},{theirs}->{ours}") if ctx.needs_input_grad[0] else None
    of_right = _contract(gradient, left, f"{wanted},{ours}->{theirs}") if ctx.needs_input_grad[1] else None
    return of_left, of_right, None


_contract.register_autograd(_gradients, setup_context=_remember)


def _reduced(x: Tensor, letters: str, needed: str) -> tuple[Tensor, str]:
    """Without its unit axes, which may broadcast, and those that only it has."""
    units = [axis for axis, size in enumerate(x.shape) if statically_known_true(size == 1)]
    x, letters = x.squeeze(units) if units else x, "".join(y for axis, y in enumerate(letters) if axis not in units)
    own = [axis for axis, letter in enumerate(letters) if letter not in needed]
    return x.sum(own) if own else x, "".join(letter for letter in letters if letter in needed)


def _of_a_pair(left: Tensor, right: Tensor, ours: str, theirs: str, wanted: str) -> Any:
    if left.dtype != right.dtype or not left.is_floating_point() or any(len(set(x)) < len(x) for x in (ours, theirs)):
        return NotImplemented
    right, theirs = _reduced(right, theirs, ours + wanted)
    left, ours = _reduced(left, ours, theirs + wanted)
    right, theirs = _reduced(right, theirs, ours + wanted)
    for letter in (x for x in ours if x in theirs):
        torch_private.assume(left.shape[ours.index(letter)] == right.shape[theirs.index(letter)])
    kept = "".join(letter for letter in wanted if letter in ours + theirs)
    return _contract(left, right, f"{ours},{theirs}->{kept}")[tuple(slice(None) if x in kept else None for x in wanted)]


def _einsum(equation: Any, *given: Any, path: Any = None) -> Any:
    operands = given[0] if len(given) == 1 and not isinstance(given[0], Tensor) else given
    if not (torch_private.is_tracing_gradients() and isinstance(equation, str) and len(operands) == 2):
        return NotImplemented
    try:
        (ours, theirs), wanted = subscripts_of(equation, [x.ndim for x in operands])
    except Declined:
        return NotImplemented
    return _of_a_pair(operands[0], operands[1], ours, theirs, wanted)


def _tensordot(left: Tensor, right: Tensor, *axes: Any, dims: Any = None, out: Any = None) -> Any:
    pairs = axes if len(axes) == 2 else axes[0] if axes else dims
    if not (torch_private.is_tracing_gradients() and isinstance(pairs, list | tuple) and out is None):
        return NotImplemented
    ours, theirs = string.ascii_lowercase[: left.ndim], list(string.ascii_uppercase[: right.ndim])
    for own, other in zip(*pairs, strict=True):
        theirs[other] = ours[own]
    wanted = [x for x in (*ours, *theirs) if (x in ours) != (x in theirs)]
    return _of_a_pair(left, right, ours, "".join(theirs), "".join(wanted))


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.einsum, aten.einsum.default), _einsum),
    **dict.fromkeys((torch.tensordot, aten.tensordot.default), _tensordot),
}
