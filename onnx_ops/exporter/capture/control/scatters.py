"""Writes to a tensor that the body never reads. Each leaves only its coordinates and its values."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from onnx_ops.exporter.capture import custom_ops
from onnx_ops.exporter.capture.control import aliases, packing
from onnx_ops.exporter.capture.control.windows import Misfit, Uses, held, window_of
from onnx_ops.exporter.capture.rewrites.indexing import broadcast_to_a_view
from onnx_ops.exporter.torch_private import graphs, tracer

aten = torch.ops.aten
# For each op that can be deferred, the position of its values among its arguments.
_VALUES: dict[Any, int] = {aten.copy_.default: 1, aten.fill_.Tensor: 1, aten.fill_.Scalar: 1, aten.add_.Tensor: 1}
_VALUES |= {aten.index_put_.default: 2, aten.index_add_.default: 3}


@dataclasses.dataclass(frozen=True)
class FinalScatter:
    """The one `index_put_` that follows the loop."""

    axes: tuple[int, ...]
    adds: bool = False


class Deferred:
    def __init__(self, uses: Uses) -> None:
        self._writes: list[Node] = []
        self._idle: list[Node] = []  # those by which `x[i] += y` assigns a view to itself
        for node in uses.nodes:
            operands = uses.operands_of(node)
            if self._is_idle(node, uses):
                self._idle.append(node)
            elif not uses.is_ours(node) or len(operands) > 1:
                raise Misfit
            elif uses.writes(node):
                self._writes.append(node)
            else:
                window_of(node)
        self.scatters = set(map(_scatter_of, self._writes))

    def _is_idle(self, node: Node, uses: Uses) -> bool:
        """Broadcasting a view to itself counts too, if that serves only such an assignment."""
        if node.target not in (aten.copy_.default, custom_ops.BROADCAST_LIKE):
            return False
        view, value = graphs.operands(node)[:2]
        if value in self._idle and value.target is custom_ops.BROADCAST_LIKE:
            return True
        is_alike = (
            uses.is_ours(view) and uses.is_ours(value) and window_of(view).formulas() == window_of(value).formulas()
        )
        assigns = (x.target is aten.copy_.default and x.args[0] is view for x in node.users)
        return is_alike and (node.target is aten.copy_.default or all(assigns))

    def take_out(self, scatter: FinalScatter) -> list[list[Tensor]]:
        """For each write, a list of coordinates for each axis, and then the values."""
        logs = [_log_of(write, scatter) for write in self._writes]
        for write in (*self._writes, *self._idle):
            write.replace_all_uses_with(write.all_input_nodes[0])
            tracer.erase([write])
        return logs


def last_values(values: Tensor, coordinates: Sequence[Tensor], sizes: Sequence[Any]) -> Tensor:
    """For each write, the values of the last one to its place. On CUDA any of them could win."""
    places = torch.zeros_like(coordinates[0])
    for coordinate, size in zip(coordinates, sizes, strict=True):
        places = places * size + torch.where(coordinate < 0, coordinate + size, coordinate)
    groups, order = places.unique(return_inverse=True)[1], torch.arange(places.shape[0], device=places.device)
    return values.index_select(
        0, torch.zeros_like(order).scatter_reduce(0, groups, order, "amax").index_select(0, groups)
    )


def _indices_of(write: Node) -> dict[int, Node]:
    """By the axis of the view that it writes to."""
    view, *arguments = list[Any](write.args)
    if write.target is aten.index_add_.default:
        return {arguments[0] % view.meta["val"].ndim: arguments[1]}
    is_indexed = write.target is aten.index_put_.default
    return {dim: x for dim, x in enumerate(arguments[0]) if x is not None} if is_indexed else {}


def _scatter_of(write: Node) -> FinalScatter:
    if write.target not in _VALUES or write.kwargs:
        raise Misfit
    window, indices, value = window_of(write), _indices_of(write), held(write.args[_VALUES[write.target]])
    adds = write.target in (aten.add_.Tensor, aten.index_add_.default) or write.args[3:] == (True,)
    rounds_later = adds and isinstance(value, Tensor) and value.dtype != write.meta["val"].dtype
    are_integers = all(tracer.fake_of(x).dtype in (torch.int32, torch.int64) for x in indices.values())
    blocks = sum(isinstance(key, slice) for key in window.keys) + bool(indices)
    axes = {axis for axis, key in enumerate(window.keys) if key is not None} | {window.remaining[x] for x in indices}
    if rounds_later or not are_integers or blocks > 1 or not (axes and _are_adjacent(axes) and _are_adjacent(indices)):
        raise Misfit
    return FinalScatter(tuple(sorted(axes)), adds)


def _are_adjacent(axes: Any) -> bool:
    return not axes or max(axes) - min(axes) == len(axes) - 1


def _log_of(write: Node, scatter: FinalScatter) -> list[Tensor]:
    def as_it_was(argument: Any) -> Any:
        is_a_tensor = isinstance(argument, Node) and isinstance(tracer.fake_of(argument), Tensor)
        return held(tracer.copied_before(write, argument) if is_a_tensor else argument)

    window, view, whole = window_of(write), held(write.args[0]), held(aliases.root(write))
    indices = {dim: as_it_was(x).long() for dim, x in _indices_of(write).items()}
    coordinates = {window.remaining[dim]: x for dim, x in indices.items()}
    # The indices or the slice make a block of the values' axes, which starts at `first`.
    first, block = min(indices, default=0), list(torch.broadcast_shapes(*(x.shape for x in indices.values())))
    for axis, key in enumerate(window.keys):
        if isinstance(key, slice):
            first = window.remaining.index(axis)
            block = [view.shape[first]]
            coordinates[axis] = _positions(key, whole.shape[axis], view.shape[first], view.device)
        elif key is not None:
            coordinates[axis] = torch.full((), held(key), dtype=torch.int64, device=view.device)
    shape = [*view.shape[:first], *block, *view.shape[first + (len(indices) or len(block)) :]]
    values = _broadcast(as_it_was(write.args[_VALUES[write.target]]), shape, view)
    values = values.flatten(first, first + len(block) - 1).movedim(first, 0) if block else values.unsqueeze(0)
    return [*(coordinates[axis].expand(block).reshape(-1) for axis in scatter.axes), values]


def _positions(key: slice, length: Any, count: Any, device: torch.device) -> Tensor:
    start = torch.full((), held(0 if key.start is None else key.start), dtype=torch.int64, device=device)
    start = torch.where(start < 0, (start + length).clamp(min=0), start)
    return torch.arange(count, device=device) * held(key.step) + start


def _broadcast(value: Any, shape: Sequence[Any], like: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        value = packing.as_a_tensor(value, float if isinstance(value, float | torch.SymFloat) else int)
    return broadcast_to_a_view(value.to(like.device, like.dtype), like.new_empty(shape)).expand(shape)
