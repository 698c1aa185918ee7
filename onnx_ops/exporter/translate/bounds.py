"""The range of an integer tensor, as far as the ops that made it tell. An index within its axis needs no check."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onnx_ops.exporter import torch_private

aten = torch.ops.aten
_DEEPEST = 32  # nodes


@dataclasses.dataclass(frozen=True)
class Interval:
    is_nonnegative: bool = False
    limit: Any = None  # a number or a size that all are below


def span_of(node: Any, depth: int = _DEEPEST) -> Interval:
    if not isinstance(node, Node) or node.op != "call_function" or not depth or not _holds_integers(node):
        return Interval()
    if isinstance(node.args[0] if node.args else None, Node) and _is_a_list(node.args[0]):
        return _of_a_result(node.args[0], node.args[1], depth)
    packet = getattr(node.target, "overloadpacket", None)
    if packet in _KEEPING_ELEMENTS or (packet is aten._to_copy and node.meta["val"].dtype == torch.int64):
        return span_of(node.args[0], depth - 1)
    if packet in (aten.cat, aten.stack):
        return _union([span_of(x, depth // 4) for x in node.all_input_nodes])
    return _RULES[packet](_Arguments(node), depth) if packet in _RULES else Interval()


def span_of_an_index(number: Node, user: Node) -> Interval:
    """For a Python integer, such as the index of a loop."""
    if number.target is aten._local_scalar_dense.default and (span := span_of(number.args[0])).limit is not None:
        return span
    if user.target is not aten.select.int:
        return Interval()
    index, length = number.meta["val"], _Arguments(user).length(0)
    return Interval(_is_at_least(index, 0), length if statically_known_true(index < length) else None)


def _holds_integers(node: Node) -> bool:
    return getattr(node.meta.get("val"), "dtype", None) in (torch.int32, torch.int64)


def _is_a_list(node: Any) -> bool:
    return isinstance(node.meta.get("val"), list | tuple)


class _Arguments:
    def __init__(self, node: Node) -> None:
        self._given = dict(zip(torch_private.parameter_names(node.target), node.args, strict=False)) | dict(node.kwargs)

    def node(self, name: str) -> Any:
        return self._given.get(name)

    def get(self, name: str, default: Any = None) -> Any:
        """A number, or a fake tensor."""
        given = self._given.get(name, default)
        return given.meta["val"] if isinstance(given, Node) else given

    def length(self, default_dim: int | None) -> Any:
        """Of the axis of `self` that the op works along."""
        x, dim = self.get("self"), self.get("dim", default_dim)
        return x.numel() if dim is None or not x.ndim else x.shape[dim]


def _is_an_integer(number: Any) -> bool:
    return isinstance(number, int | torch.SymInt)


def _is_at_least(number: Any, least: int) -> bool:
    return _is_an_integer(number) and statically_known_true(number >= least)


def _union(spans: list[Interval]) -> Interval:
    limits = [span.limit for span in spans]
    is_one_limit = all(x is not None and statically_known_true(x == limits[0]) for x in limits)
    return Interval(all(span.is_nonnegative for span in spans), limits[0] if is_one_limit else None)


def _of_a_result(call: Any, position: Any, depth: int) -> Interval:
    packet = getattr(call.target, "overloadpacket", None)
    if packet in (aten.unbind, aten.split, aten.split_with_sizes) or (packet in _ORDERING and position == 0):
        return span_of(call.args[0], depth - 1)
    if packet in _ORDERING:
        return Interval(True, _Arguments(call).length(-1))
    if packet in _GROUPING and position == 1:
        values, dim = call.meta["val"][0], _Arguments(call).get("dim")
        return Interval(True, values.numel() if dim is None else values.shape[dim])
    return span_of(call.args[0], depth - 1) if packet in _GROUPING and position == 0 else Interval()


def _counting(given: _Arguments, _: int) -> Interval:
    is_upward = _is_at_least(given.get("step", 1), 1) and _is_an_integer(given.get("end"))
    return Interval(_is_at_least(given.get("start", 0), 0), given.get("end")) if is_upward else Interval()


def _remainder(given: _Arguments, _: int) -> Interval:
    return Interval(True, given.get("other")) if _is_at_least(given.get("other"), 0) else Interval()


def _clamped(given: _Arguments, depth: int) -> Interval:
    low, high, before = given.get("min"), given.get("max"), span_of(given.node("self"), depth - 1)
    if high is None:
        return Interval(before.is_nonnegative or _is_at_least(low, 0), before.limit if low is None else None)
    is_nonnegative = (before.is_nonnegative or _is_at_least(low, 0)) and _is_at_least(high, 0)
    return Interval(is_nonnegative, high + 1 if _is_an_integer(high) else None)


def _filled(given: _Arguments, _: int) -> Interval:
    number = given.get("fill_value")
    return Interval(_is_at_least(number, 0), number + 1) if _is_an_integer(number) else Interval()


def _nonzero(given: _Arguments, _: int) -> Interval:
    return Interval(True, given.get("self").shape[0] if given.get("self").ndim == 1 else None)


def _selected(given: _Arguments, depth: int) -> Interval:
    """Each column of `nonzero` has its own limit."""
    source, column = given.node("self"), given.get("index")
    if source.target is aten.nonzero.default and given.get("dim") in (1, -1) and isinstance(column, int):
        return Interval(True, _Arguments(source).get("self").shape[column])
    return span_of(source, depth - 1)


def _searched(name: str) -> Callable[[_Arguments, int], Interval]:
    return lambda given, _: Interval(True, given.get(name).shape[-1] + 1)


def _repeated(given: _Arguments, depth: int) -> Interval:
    return (
        span_of(given.node("self"), depth - 1) if given.node("self") else Interval(True, given.get("repeats").shape[0])
    )


# Each element of their result is one of their first argument.
_KEEPING_ELEMENTS = {aten.alias, aten.clone, aten.detach, aten.view, aten._unsafe_view, aten.reshape, aten.expand}
_KEEPING_ELEMENTS |= {aten.squeeze, aten.unsqueeze, aten.permute, aten.transpose, aten.t, aten.flip, aten.repeat}
_KEEPING_ELEMENTS |= {aten.slice, aten.index, aten.index_select, aten.gather, aten.masked_select}
# These return values of their first argument, and then their positions.
_ORDERING = {aten.sort, aten.topk, aten.max, aten.min, aten.kthvalue, aten.median, aten.cummax, aten.cummin}
_GROUPING = {aten._unique2, aten._unique, aten.unique_dim, aten.unique_consecutive}
_RULES: dict[Any, Callable[[_Arguments, int], Interval]] = {
    aten.argsort: lambda given, _: Interval(True, given.length(-1)),
    **dict.fromkeys((aten.argmax, aten.argmin), lambda given, _: Interval(True, given.length(None))),
    **dict.fromkeys((aten.clamp, aten.clamp_min, aten.clamp_max), _clamped),
    **dict.fromkeys((aten.full, aten.full_like), _filled),
    **dict.fromkeys((aten.zeros, aten.zeros_like, aten.new_zeros), lambda *_: Interval(True, 1)),
    aten.arange: _counting,
    aten.remainder: _remainder,
    aten.nonzero: _nonzero,
    aten.select: _selected,
    aten.searchsorted: _searched("sorted_sequence"),
    aten.bucketize: _searched("boundaries"),
    aten.repeat_interleave: _repeated,
}
