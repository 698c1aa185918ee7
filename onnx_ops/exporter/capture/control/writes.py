"""Tensors from outside that a body writes to in place.

ONNX Runtime copies a tensor that a Loop carries each time that it is written to. So where it can, a body only gathers
what it writes, and one scatter follows the loop. scatters.py and rows.py find the two cases in which it can.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from onnx_ops.exporter import torch_private
from onnx_ops.exporter.capture.control import aliases, forms, packing, scatters
from onnx_ops.exporter.capture.control.columns import Growth
from onnx_ops.exporter.capture.control.forms import Array, Outside
from onnx_ops.exporter.capture.control.rows import RowByRow
from onnx_ops.exporter.capture.control.scatters import Deferred, FinalScatter
from onnx_ops.exporter.capture.control.variables import Port
from onnx_ops.exporter.capture.control.windows import Misfit, Uses
from onnx_ops.exporter.torch_private import tracer


class Manner(enum.Enum):
    """In the order in which they are tried."""

    ROW_BY_ROW = enum.auto()
    WRITE_ONLY = enum.auto()
    WHOLE = enum.auto()


class Written(Port):
    def __init__(self, root: Node, outside: Outside, is_in_a_loop: bool) -> None:
        self._root, self._outside, self._form = root, outside, forms.array_of(tracer.fake_of(root))
        self.manner = Manner.ROW_BY_ROW if is_in_a_loop and root.op != "get_attr" else Manner.WHOLE
        self._scatter = FinalScatter(())
        self._row: Any = None  # the formula of a step's own
        self._reads_the_last_row = False

    def _rest(self) -> Array:
        """The form of what one set of coordinates stands for."""
        sizes = tuple(size for axis, size in enumerate(self._form.sizes) if axis not in self._scatter.axes)
        return dataclasses.replace(self._form, sizes=sizes)

    def carried(self) -> list[Array]:
        return [self._form] if self.manner is Manner.WHOLE else [self._rest()] * self._reads_the_last_row

    def gathered(self) -> list[Growth]:
        if self.manner is Manner.WHOLE:
            return []
        coordinates = Growth(Array(torch.int64, self._form.device, (None,)))
        values = Growth(dataclasses.replace(self._form, sizes=(None, *self._rest().sizes)))
        return [*[coordinates] * len(self._scatter.axes), values]

    def initial(self) -> list[Tensor]:
        if self.manner is Manner.WHOLE:
            return [tracer.held_by(self._root)]
        return packing.blank(self._rest()) if self._reads_the_last_row else []

    def finish(self, carried: Iterator[Tensor], gathered: Iterator[Tensor]) -> None:
        whole, state = tracer.held_by(self._root), [next(carried) for _ in self.carried()]
        if self.manner is Manner.WHOLE:
            whole.copy_(*state)
            return
        *coordinates, values = (next(gathered) for _ in self.gathered())
        for other in (*coordinates[1:], values):
            torch_private.assume(other.shape[0] == coordinates[0].shape[0])
        if self.manner is Manner.WRITE_ONLY and not self._scatter.adds:
            values = scatters.last_values(values, coordinates, [whole.shape[axis] for axis in self._scatter.axes])
        first = self._scatter.axes[0]
        indices, values = [*[None] * first, *coordinates], values.movedim(0, first) if first else values
        torch.ops.aten.index_put_.default(whole, indices, values, self._scatter.adds)

    def fit(self, nodes: Sequence[Node], index: Any) -> bool:
        """Take in a path. Returns whether it had to change to describe that path too."""
        before, uses = (self.manner, self._scatter, self._reads_the_last_row), Uses(aliases.storage(self._root), nodes)
        while self.manner is not Manner.WHOLE:
            try:
                self._found = self._write_only(uses) if self.manner is Manner.WRITE_ONLY else self._by_rows(uses, index)
                break
            except Misfit:
                self.manner, self._scatter, self._reads_the_last_row = (
                    Manner(self.manner.value + 1),
                    FinalScatter(()),
                    False,
                )
        return before != (self.manner, self._scatter, self._reads_the_last_row)

    def _agree(self, wanted: set[FinalScatter]) -> None:
        wanted = wanted | {self._scatter} if self._scatter.axes else wanted
        if len(wanted) != 1:
            raise Misfit
        (self._scatter,) = wanted

    def _write_only(self, uses: Uses) -> Deferred | RowByRow:
        self._agree((found := Deferred(uses)).scatters)
        return found

    def _by_rows(self, uses: Uses, index: Any) -> RowByRow:
        if index is None:
            raise Misfit
        found = RowByRow(uses, index, self._outside, self._row)
        self._agree({FinalScatter((axis,)) for axis in found.axes})
        self._row, self._reads_the_last_row = found.formula, self._reads_the_last_row or bool(found.earlier)
        if self._reads_the_last_row and not found.own:
            raise Misfit
        return found

    def rewritten(self, index: Tensor | None) -> tuple[list[Node], list[Tensor], list[Tensor]]:
        """For the path that was fitted last: the nodes of what it carries, and its results of both kinds."""
        if self.manner is Manner.WHOLE:
            return [self._root], [tracer.held_by(self._root)], []
        if isinstance(self._found, Deferred):
            logs = self._found.take_out(self._scatter)
            return [], [], list(map(torch.cat, zip(*logs, strict=True))) or [x.empty() for x in self.gathered()]
        if not self._found.own:
            return [], [], [x.empty() for x in self.gathered()]
        assert index is not None
        given = [tracer.new_input(x.dtype, x.device, x.sizes) for x in self.carried()]
        position, row = self._found.take_out(index, next(iter(given), None))
        return list(map(tracer.node_of, given)), [row] * len(given), [position, row.unsqueeze(0)]
