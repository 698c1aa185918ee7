"""Keys, assignments and ranges that hold tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import has_static_value, statically_known_true

from onnx_ops.exporter.capture import sources
from onnx_ops.exporter.capture.custom_ops import broadcast_like
from onnx_ops.exporter.torch_private import assume, symbols

aten = torch.ops.aten
_ALL = slice(None)


def _is_mask(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8)


def _is_position(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.ndim == 0 and not _is_mask(item)


def _is_advanced(item: Any) -> bool:
    return isinstance(item, torch.Tensor | np.ndarray | list | tuple | range | bool) and not _is_position(item)


def _has_awkward_mask(items: list[Any]) -> bool:
    return any(_is_mask(item) and (item.ndim == 0 or item.dtype == torch.uint8) for item in items)


def _has_mask_in_company(items: list[Any]) -> bool:
    return any(map(_is_mask, items)) and sum(map(_is_advanced, items)) > 1


def _getitem(x: torch.Tensor, key: Any) -> Any:
    items = list(key) if isinstance(key, tuple) else [key]
    if not (_has_awkward_mask(items) or _has_mask_in_company(items) or _has_numbers_in_company(items)):
        return x[tuple(map(_as_numbers, items))] if any(map(_holds_numbers, items)) else NotImplemented
    view, indices = _split(x, items)
    result = _index(view, indices)
    return aten.index.Tensor(view, indices) if result is NotImplemented else result


def _holds_numbers(item: Any) -> bool:
    """Those that only the running model knows, such as the index of a loop. PyTorch's own indexing would fix them."""
    bounds = (item.start, item.stop, item.step) if isinstance(item, slice) else ()
    is_a_symbol = any(isinstance(x, torch.SymInt) and sources.data_symbols(symbols.term_of(x)) for x in (item, *bounds))
    return is_a_symbol or _is_position(item) or any(isinstance(bound, torch.Tensor) for bound in bounds)


def _as_numbers(item: Any) -> Any:
    """torch 2.11 traces a position or a bound only once it has been read out of its tensor."""
    if isinstance(item, slice):
        return slice(*(x.item() if isinstance(x, torch.Tensor) else x for x in (item.start, item.stop, item.step)))
    return item.item() if _is_position(item) else item


def _has_numbers_in_company(items: list[Any]) -> bool:
    return any(map(_holds_numbers, items)) and any(map(_is_advanced, items))


def _setitem(x: torch.Tensor, key: Any, value: Any) -> Any:
    items = list(key) if isinstance(key, tuple) else [key]
    if not (_has_awkward_mask(items) or any(map(_is_position, items)) or _has_numbers_in_company(items)):
        if any(map(_is_advanced, items)):
            return NotImplemented
        if not (any(map(_holds_numbers, items)) or (isinstance(value, torch.Tensor) and _is_dynamic(value))):
            return NotImplemented
        view, value = x[tuple(map(_as_numbers, items))], _as_tensor(value, x)
        if not (any(map(_holds_numbers, items)) or _may_broadcast(value, view)) or x.is_complex():
            return NotImplemented
        aten.copy_.default(view, broadcast_to_a_view(value, view))
        return None
    view, indices = _split(x, items)
    value = _as_tensor(value, x)
    while value.ndim and isinstance(value.shape[0], int) and value.shape[0] == 1:
        value = value[0]
    aten.index_put_.default(view, indices, value)
    return None


def broadcast_to_a_view(value: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    """One that is certain to broadcast, so that capture assumes nothing of its sizes."""
    pairs = zip(reversed(value.shape), reversed(view.shape), strict=False)
    fits = all(statically_known_true(size == whole) or statically_known_true(size == 1) for size, whole in pairs)
    return value if fits and value.ndim <= view.ndim else broadcast_like(view, value)


def _as_tensor(value: Any, like: torch.Tensor) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.to(like.dtype)
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        number: Any = value
        return torch.full((), number, dtype=like.dtype, device=like.device)
    return torch.tensor(value, dtype=like.dtype, device=like.device)  # the translation of `full` rounds to float32


def _is_dynamic(x: torch.Tensor) -> bool:
    return not all(map(has_static_value, x.shape))


def _may_broadcast(value: Any, like: torch.Tensor) -> bool:
    """Whether capture would have to guess if a size of `value` is 1 or that of `like`."""
    if not isinstance(value, torch.Tensor) or value.is_complex() or like.is_complex():
        return False
    pairs = zip(reversed(value.shape), reversed(like.shape), strict=False)
    return not all(has_static_value(size) or statically_known_true(size == whole) for size, whole in pairs)


def _copy(input: torch.Tensor, other: Any, non_blocking: bool = False) -> Any:
    return aten.copy_.default(input, broadcast_like(input, other)) if _may_broadcast(other, input) else NotImplemented


def _masked_in_place(op: Any) -> Callable[..., Any]:
    def rule(input: torch.Tensor, mask: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not _may_broadcast(mask, input) or mask.ndim > input.ndim:
            return NotImplemented
        # Axes of size 1 stay so, as a mask of whole rows is quicker.
        pairs = zip(mask.shape, input.shape[input.ndim - mask.ndim :], strict=True)
        like = mask.new_empty([size if has_static_value(size) else whole for size, whole in pairs])
        return op(input, broadcast_like(like, mask), *args, **kwargs)

    return rule


def _repeat_interleave(input: Any = None, repeats: Any = None, dim: Any = None, **options: Any) -> Any:
    if getattr(repeats, "ndim", 0) != 1 or not getattr(input, "ndim", 0):
        return NotImplemented
    x = input.flatten() if dim is None else input
    like = repeats.new_empty(x.shape[dim or 0])
    if not _may_broadcast(repeats, like):
        return NotImplemented
    return x.index_select(dim or 0, torch.repeat_interleave(broadcast_like(like, repeats), **options))


def _split(x: torch.Tensor, items: list[Any]) -> tuple[torch.Tensor, list[torch.Tensor | None]]:
    """Apply the integers and slices of a key as a view. The rest become aten's indices into that view."""
    items = [
        torch.tensor(item, device=x.device) if _is_advanced(item) and not isinstance(item, torch.Tensor) else item
        for item in items
    ]
    spanned = sum(item.ndim if _is_mask(item) else item is not None and item is not ... for item in items)
    basic: list[Any] = []
    axes: list[Any] = []  # one entry for each axis of the view; a mask's further axes hold `...`
    for item in items:
        if item is ...:
            basic += [_ALL] * (x.ndim - spanned)
            axes += [None] * (x.ndim - spanned)
        elif _is_mask(item):
            basic += [_ALL] * item.ndim or [None]
            axes += [torch.atleast_1d(item).bool(), *[...] * (item.ndim - 1)]
        elif isinstance(item, torch.Tensor):
            basic.append(_ALL)
            axes.append(item if item.ndim else item.long())
        else:
            basic.append(_as_numbers(item))
            axes += [None] * (item is None or isinstance(item, slice))
    view = x[tuple(basic)]
    # A 0-d index acts as an integer: it must neither separate the other indices nor stand apart from them.
    order = [axis for axis, item in enumerate(axes) if not _is_position(item)]
    first = next((place for place, axis in enumerate(order) if axes[axis] is not None), None)
    if first is not None and len(order) < len(axes):
        order[first:first] = [axis for axis, item in enumerate(axes) if _is_position(item)]
        view, axes = view.permute(*order, *range(len(axes), view.ndim)), [axes[axis] for axis in order]
    return view, [item for item in axes if item is not ...]


def _index(x: torch.Tensor, indices: list[Any]) -> Any:
    if not _has_mask_in_company(indices):
        return NotImplemented
    columns = [part for index in indices for part in (index.nonzero().unbind(1) if _is_mask(index) else [index])]
    # Broadcasting by hand: the tracer would otherwise assume that no mask selects exactly one element.
    lengths = [column.shape[-1] for column in columns if column is not None and column.ndim]
    common = functools.reduce(lambda a, b: torch.where(a == 1, b, a), [torch.full((), n) for n in lengths]).item()
    steps = torch.arange(common, device=x.device)

    def stretched(column: torch.Tensor | None) -> torch.Tensor | None:
        if column is None or column.ndim == 0:
            return column
        length = torch.full((), column.shape[-1], device=x.device)
        return column.index_select(-1, torch.where(length == 1, 0, torch.where(length == common, steps, length)))

    return aten.index.Tensor(x, [stretched(column) for column in columns])


def _is_data_of_either_sign(number: Any) -> bool:
    if not (isinstance(number, torch.SymInt) and sources.data_symbols(symbols.term_of(number))):
        return False
    return not (statically_known_true(number >= 0) or statically_known_true(number < 0))


def _narrow(input: torch.Tensor, dim: int, start: Any, length: Any) -> Any:
    if _is_data_of_either_sign(start):
        # PyTorch would hand a negative start to `slice`, where our check takes it for a range that does not fit.
        is_negative = torch.sym_min(torch.sym_max(-start, 0), 1)
        return input.narrow(dim, start + is_negative * input.shape[dim], length)
    if not (_is_position(start) and not start.is_floating_point()):
        return NotImplemented
    size = input.shape[dim]
    if isinstance(length, torch.Tensor):
        length = length.item()
        assume(length >= 0)
        assume(length <= size)
    position: Any = torch.where(start < 0, start + size, start).long().item()
    assume(position >= 0)
    assume(position + length <= size)
    return input.narrow(dim, position, length)


def _narrow_copy(*args: Any, **kwargs: Any) -> Any:
    view = _narrow(*args, **kwargs)
    return view if view is NotImplemented else view.clone()


RULES: dict[Any, Callable[..., Any]] = {
    torch.Tensor.__getitem__: _getitem,
    torch.Tensor.__setitem__: _setitem,
    torch.Tensor.copy_: _copy,
    torch.Tensor.masked_fill_: _masked_in_place(aten.masked_fill_),
    torch.Tensor.masked_scatter_: _masked_in_place(aten.masked_scatter_),
    torch.repeat_interleave: _repeat_interleave,
    torch.Tensor.repeat_interleave: _repeat_interleave,
    torch.narrow: _narrow,
    torch.Tensor.narrow: _narrow,
    torch.narrow_copy: _narrow_copy,
    torch.Tensor.narrow_copy: _narrow_copy,
    aten.narrow: _narrow,
    aten.narrow.Tensor: _narrow,
    aten.index: _index,
    aten.index.Tensor: _index,
}
