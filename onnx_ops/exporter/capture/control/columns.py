"""Any number of tensors of one form, held as one tensor and, if their sizes vary, a table of those."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_ops.exporter import torch_private
from onnx_ops.exporter.capture.control import aliases
from onnx_ops.exporter.capture.control.context import Length
from onnx_ops.exporter.capture.control.forms import Array
from onnx_ops.exporter.torch_private import tracer

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class Growth:
    """The form of a tensor that is built by concatenation along an axis."""

    form: Array
    axis: int = 0

    def empty(self) -> Tensor:
        sizes = [tracer.number_for(x) for x in self.form.with_size(self.axis, 0).sizes]
        return torch.empty(sizes, dtype=self.form.dtype, device=self.form.device)


def varying_axes(form: Array) -> list[int]:
    return [axis for axis, size in enumerate(form.sizes) if size is None]


def layout(form: Array) -> list[Growth]:
    """Equal tensors are stacked. Others are concatenated along their first varying axis, which absorbs the rest."""
    if not (varying := varying_axes(form)):
        return [Growth(dataclasses.replace(form, sizes=(None, *form.sizes)))]
    sizes = tuple(size for axis, size in enumerate(form.sizes) if axis not in varying[1:])
    extents = Array(torch.int64, torch.device("cpu"), (None, len(varying)))
    return [Growth(dataclasses.replace(form, sizes=sizes), varying[0]), Growth(extents)]


class Column:
    def __init__(self, form: Array, tensors: Iterator[Tensor]) -> None:
        """It takes those of its layout."""
        self.form, self.varying = form, varying_axes(form)
        self.tensors = [next(tensors) for _ in layout(form)]
        self.data, self.length = self.tensors[0], self.tensors[-1].shape[0]
        if self.varying:  # now, as within a loop it would be summed at every step
            self.extents = self.tensors[1]
            counts = math.prod(self.extents.unbind(1)[1:], start=self.extents[:, 0])
            self.stops = counts.cumsum(0)
            self.starts = self.stops - counts

    def picked(self, positions: Tensor) -> list[Tensor]:
        """The layout's tensors for the items at these positions."""
        axis, rows, tables = 0, positions, []
        if self.varying:
            counts = (self.stops - self.starts).index_select(0, positions)
            shifts = (self.stops.index_select(0, positions) - counts.cumsum(0)).repeat_interleave(counts)
            axis, rows = self.varying[0], torch.arange(shifts.shape[0]) + shifts
            tables = [self.extents.index_select(0, positions)]
        return [aliases.standing_for(self.data.index_select(axis, rows.to(self.data.device)), [self.data]), *tables]

    def at(self, position: Length) -> Tensor:
        if not self.varying:
            return self.data.select(0, position)
        axis, (start, stop) = self.varying[0], (x.select(0, position).item() for x in (self.starts, self.stops))
        piece = aten.slice.Tensor(self.data, axis, start, stop)
        if len(self.varying) == 1:
            return piece
        extents: list[Any] = [x.item() for x in self.extents.select(0, position).unbind()]
        for extent in extents:
            torch_private.assume(extent >= 0)
        opened = piece.reshape(*piece.shape[:axis], *extents, *piece.shape[axis + 1 :])
        return opened.movedim(tuple(range(axis, axis + len(extents))), tuple(self.varying))


def of_tensors(form: Array, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Those of the layout."""
    if not tensors:
        return [growth.empty() for growth in layout(form)]
    if not (varying := varying_axes(form)):
        return [aliases.standing_for(_concatenated([x.unsqueeze(0) for x in tensors], 0), tensors)]
    axis, last = varying[0], varying[0] + len(varying) - 1
    pieces = [
        x.movedim(varying, tuple(range(axis, last + 1))).flatten(axis, last) if last > axis else x for x in tensors
    ]
    extents = [torch.full((1,), x.shape[axis], dtype=torch.int64) for x in tensors for axis in varying]
    data = aliases.standing_for(_concatenated(pieces, axis), tensors)
    return [data, _concatenated(extents, 0).view(len(tensors), len(varying))]


def concatenated(growth: Growth, pieces: Sequence[Tensor]) -> Tensor:
    return aliases.standing_for(_concatenated(pieces, growth.axis), pieces)


def _concatenated(pieces: Sequence[Tensor], axis: int) -> Tensor:
    return torch.cat(list(pieces), axis) if len(pieces) > 1 else pieces[0].clone()
