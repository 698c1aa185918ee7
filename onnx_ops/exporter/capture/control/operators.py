"""torch's functions that give or take a sequence of an unknown length, and its own `cond` and `while_loop`.

A rule returns the result, or NotImplemented to let the call go on with plain lists.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onnx_ops.exporter import torch_private
from onnx_ops.exporter.capture.control import choices, columns, context, forms, lists, packing, statements
from onnx_ops.exporter.capture.control.context import Unconvertible
from onnx_ops.exporter.capture.control.forms import Array, Many, Number
from onnx_ops.exporter.capture.control.lists import DynamicList, DynamicTuple, Lazy, Segment
from onnx_ops.exporter.capture.control.packing import Stored
from onnx_ops.exporter.capture.control.sequences import Computed, Slices, numbers_in

aten = torch.ops.aten


def _has_a_wanted_axis(x: Any, dim: Any) -> bool:
    return (
        x.layout == torch.strided
        and isinstance(dim, int)
        and -x.ndim <= dim < x.ndim
        and context.current().wants(x.shape[dim])
    )


def _unbind(input: Tensor, dim: int = 0) -> Any:
    return (
        DynamicTuple([Segment(Slices(input, dim % input.ndim))]) if _has_a_wanted_axis(input, dim) else NotImplemented
    )


def tolist(original: Any, x: Tensor) -> Any:
    """In place of a fake tensor's own, which no rule sees."""
    if x.is_complex() or not any(_has_a_wanted_axis(x, dim) for dim in range(x.ndim)):
        return original(x)
    return _listed(x.clone())


def _listed(x: Tensor) -> Any:
    if not x.ndim:
        return x.item()
    items = (
        numbers_in(x) if x.ndim == 1 else Computed(x.shape[0], lambda at: context.as_a_copy(_listed(x.select(0, at))))
    )
    return DynamicList([Segment(items)]) if context.current().wants(items.length) else items.plain()


def _split(x: Tensor, how: Any = None, dim: int = 0, **named: Any) -> Any:
    how = next(iter(named.values()), how)
    if not (isinstance(dim, int) and -x.ndim <= dim < x.ndim):
        return NotImplemented
    dim, length = dim % x.ndim, x.shape[dim]
    if isinstance(how, Lazy) and lists.is_lazy(how):
        lengths = _vector(how)
        torch_private.require((lengths.sum() == length) & (lengths >= 0).all(), "split sizes must add up to the axis")
        return DynamicTuple([Segment(Stored(forms.array_of(x).with_size(dim, None), [x, lengths[:, None]]))])
    if not isinstance(how, int | torch.SymInt) or (isinstance(how, int) and how < 1):
        return NotImplemented
    if not context.current().wants(count := (length + how - 1) // how):
        return NotImplemented
    count = context.at_least(count, 1)  # an empty axis has one

    def piece(position: Any) -> Tensor:
        return aten.slice.Tensor(x, dim, position * how, (position + 1) * how)

    return DynamicTuple([Segment(Computed(count, piece, lambda: aten.split.Tensor(x, how, dim)))])


def _vector(numbers: Lazy) -> Tensor:
    held = packing.stored(numbers.items)
    if isinstance(held.form, forms.Fixed):
        held = packing.stored(held, forms.loosened(held.form))
    if not isinstance(held.form, Number) and not (isinstance(held.form, Array) and not held.form.sizes):
        raise Unconvertible("a list of numbers was expected")
    return held.tensors[0]


def _column(tensors: Any, function: str, free_axis: int | None = None) -> columns.Column:
    """Of tensors that must agree in all sizes but one."""
    held = packing.stored(tensors.items)
    if isinstance(held.form, forms.Fixed):
        held = packing.stored(held, forms.loosened(held.form))
    if not isinstance(held.form, Array):
        raise TypeError(f"{function} expects a list of tensors")
    context.require_below(0, held.length, f"{function} expects a non-empty list of tensors")
    (column,) = held.columns
    bound = [axis for axis in column.varying if free_axis is None or axis != free_axis % len(held.form.sizes)]
    if not bound:
        return column
    first = column.at(0)

    def like_the_first(position: Any) -> Tensor:
        x = column.at(position)
        for axis in bound:
            torch_private.assume(x.shape[axis] == first.shape[axis])
        return x.expand([first.shape[axis] if axis in bound else -1 for axis in range(x.ndim)])

    return packing.stored(Computed(held.length, like_the_first)).columns[0]


def _stack(tensors: Any, dim: int = 0, **named: Any) -> Any:
    if not lists.is_lazy(tensors) or named.keys() - {"axis"}:
        return NotImplemented
    return (
        _column(tensors, "stack").data.movedim(0, named.get("axis", dim)).clone(memory_format=torch.contiguous_format)
    )


def _cat(tensors: Any, dim: int = 0, **named: Any) -> Any:
    if not lists.is_lazy(tensors) or named.keys() - {"axis"}:
        return NotImplemented
    column = _column(tensors, "cat", dim := named.get("axis", dim))
    if not -len(column.form.sizes) <= dim < len(column.form.sizes):
        raise IndexError(f"cat: dimension {dim} is out of range")
    dim %= len(column.form.sizes)
    whole = column.data if column.varying else column.data.movedim(0, dim).flatten(dim, dim + 1)
    return whole.clone(memory_format=torch.contiguous_format)


def _stack_along(axis: int, tensors: Any) -> Any:
    """`vstack` and `hstack`."""
    if not lists.is_lazy(tensors):
        return NotImplemented
    items, widened = tensors.items.prepared(), torch.atleast_1d if axis else torch.atleast_2d
    held = packing.stored(Computed(items.length, lambda position: widened(items.at(position))))
    assert isinstance(held.form, Array)
    return _cat(DynamicList([Segment(held)]), axis if len(held.form.sizes) > 1 else 0)


def pad_sequence(
    sequences: Any, batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Any:
    """In place of the function in `torch.nn.utils.rnn`, which makes a tuple of its list before any rule sees it."""
    if not (isinstance(sequences, Lazy) and lists.is_lazy(sequences)):
        return torch_private.pad_sequence(tuple(sequences), batch_first, padding_value, padding_side)
    column = _column(sequences, "pad_sequence", 0)
    padded = column.data.clone()
    if column.varying:
        lengths = column.extents.to(padded.device)
        places = torch.arange(torch_private.as_a_size(lengths.max()), device=padded.device)
        is_filled = (places.flip(0) if padding_side == "left" else places) < lengths
        rows = torch.where(is_filled, is_filled.flatten().cumsum(0).view_as(is_filled), 0)
        padded = torch.cat([padded.new_full((1, *padded.shape[1:]), padding_value), padded])[rows]
    return padded if batch_first else padded.transpose(0, 1).contiguous()


def _tensor(data: Any, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if not (isinstance(data, Lazy) and lists.is_lazy(data)):
        return NotImplemented
    held = packing.stored(data.items)
    if isinstance(held.form, Many | forms.Nest):  # of lists, which must be equally long
        rows = Computed(
            held.length, lambda position: torch.as_tensor(_row(held.at(position), dtype), dtype=dtype, device=device)
        )
        return _stack(DynamicList([Segment(rows)]))
    vector = _vector(DynamicList([Segment(held)]))
    is_pythons = vector.dtype == torch.float64 and not isinstance(held.form, Array)
    return vector.to(device, dtype or (torch.get_default_dtype() if is_pythons else None), copy=True)


def _row(numbers: Any, dtype: Any) -> Tensor:
    return _tensor(DynamicList([Segment(packing.stored(lists.items_in(numbers)))]), dtype)


def _new_tensor(like: Tensor, data: Any, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    return _tensor(data, dtype or like.dtype, device or like.device)


def _as_a_number(x: Tensor, *specification: Any) -> Any:
    """`__index__`, and with a specification `__format__`."""
    if (specification and x.ndim) or (number := choices.plain_number(x)) is None:
        return _as_a_text(x) if specification else NotImplemented
    return format(number, *specification) if specification else number


def _as_a_text(x: Tensor, **_: Any) -> Any:
    choices.require_no_text()
    return NotImplemented


_RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.unbind, Tensor.unbind), _unbind),
    **dict.fromkeys((torch.split, Tensor.split, torch.split_with_sizes, Tensor.split_with_sizes), _split),
    **dict.fromkeys((torch.cat, torch.concat, torch.concatenate), _cat),
    **dict.fromkeys((torch.tensor, torch.as_tensor, torch.asarray), _tensor),
    Tensor.new_tensor: _new_tensor,
    torch.stack: _stack,
    torch.vstack: functools.partial(_stack_along, 0),
    torch.hstack: functools.partial(_stack_along, 1),
    **dict.fromkeys((Tensor.__index__, Tensor.__format__), _as_a_number),
    Tensor.__repr__: _as_a_text,
}


def _plain(argument: Any, is_a_key: bool) -> Any:
    if isinstance(argument, Lazy):
        return (
            _vector(argument)
            if is_a_key and lists.is_lazy(argument) and not isinstance(argument, tuple)
            else argument.plain()
        )
    if type(argument) in (list, tuple) and any(isinstance(x, Lazy) for x in argument):
        return type(argument)(_plain(x, is_a_key) for x in argument)
    return argument


class KeepingSequences(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _RULES[func](*args, **(kwargs or {})) if func in _RULES else NotImplemented
        if result is not NotImplemented:
            return result
        indexes = func in (Tensor.__getitem__, Tensor.__setitem__)
        args = [_plain(x, indexes and place == 1) for place, x in enumerate(args)]
        return func(*args, **{name: _plain(x, False) for name, x in (kwargs or {}).items()})


def cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    context.current().conversion.used_a_choice = True
    return statements.branching(statements.here(), lambda: true_fn(*operands) if pred else false_fn(*operands))


def while_loop(cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    context.current().conversion.used_a_choice = True
    state = tuple(carried_inputs)

    def body(_: None) -> None:
        nonlocal state
        state = tuple(body_fn(*state))

    statements.while_true(statements.here(), lambda: cond_fn(*state), body)
    return state
