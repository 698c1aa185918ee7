"""Finding `x[mask] = f(x[mask])` in a model as it is translated, for the rule that frees it of NonZero."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import ir, opset18
from onnxscript.ir.passes.common import InlinePass, RemoveUnusedNodesPass

from onnx_ops import targets
from onnx_ops.aten import calls
from onnx_ops.errors import UnsupportedError
from onnx_ops.exporter.torch_private import frames
from onnx_ops.exporter.translate import origin
from onnx_ops.exporter.translate.table import indexing_entries
from onnx_ops.graph import arguments, emit, guards, nodes, record
from onnx_ops.graph.expression import BOOL, Shape, Tensor, at_most, product
from onnx_ops.passes import editing
from onnx_ops.passes.analysis.inference import dims, inferred, leaf
from onnx_ops.passes.rules import rule, selections
from onnx_ops.passes.rules.selections import Selection

_INDEX, _INDEX_PUT = torch.ops.aten.index.Tensor, torch.ops.aten.index_put.default
_READ, _WRITTEN, _REFUSAL = "onnx_ops.read", "onnx_ops.written", "onnx_ops.refusal"


@dataclasses.dataclass(frozen=True)
class _MaskedAccess:
    """Its arguments come from Identity nodes, which stay in place when the functions before them are inlined."""

    axis: int
    arguments: Sequence[ir.Value]  # the data, the mask, and for a write the values
    fits: bool

    @property
    def selection(self) -> Selection:
        data, mask = map(nodes.unwrapped, self.arguments[:2])
        return Selection(data, mask, self.axis, self.fits)


def entries(settings: targets.Settings) -> dict[Any, Callable[..., Any]]:
    """Those of the table, but they note their calls. A target's refusal of a read waits, as that may not be needed."""
    with_nonzero = dataclasses.replace(settings.target, has_nonzero=True)
    table, lenient = indexing_entries(settings), indexing_entries(dataclasses.replace(settings, target=with_nonzero))

    def index(self: Any, indices: Any) -> Any:
        try:
            result = table[_INDEX](self, indices)
        except UnsupportedError as refusal:
            result = lenient[_INDEX](self, indices)
            result.meta[_REFUSAL] = refusal
        _note(result, _READ, self, indices)
        return result

    def index_put(self: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
        result = table[_INDEX_PUT](self, indices, values, accumulate)
        if not accumulate:
            _note(result, _WRITTEN, self, indices, values)
        return result

    return {_INDEX: index, _INDEX_PUT: index_put}


def _note(result: ir.Value, kind: str, data: Any, key: Sequence[Any], *values: Any) -> None:
    given = [(axis, entry) for axis, entry in enumerate(key) if entry is not None]
    if len(given) == 1 and given[0][1].dtype == BOOL:
        axis, mask = given[0]
        copies = [opset18.Identity(x) for x in (data, mask, *values)]
        result.meta[kind] = _MaskedAccess(axis, copies, _are_known_equal(data.shape[axis:], mask.shape))


def _are_known_equal(covered: Sequence[Any], of_the_mask: Sequence[Any]) -> bool:
    captured = origin.Captured(frames.current_translation())

    def is_certain(dim: Any) -> bool:
        if isinstance(dim, int):
            return True
        name = arguments.size_name(dim)
        return name is not None and not captured.may_differ(name)

    return all(a == b and is_certain(a) for a, b in zip(covered, of_the_mask, strict=False))


def update_all_rows(model: ir.Model, settings: targets.Settings) -> None:
    """Before the exporter's optimizer, which would lose the notes."""
    if _noted(model, _READ) and _noted(model, _WRITTEN):
        InlinePass()(model)
        record.start_pass(model.graph)
        with inferred(model, is_ours=True) as knowledge, targets.selected(settings):
            for old in _noted(model, _WRITTEN):
                node = old.producer()
                assert node is not None
                with rule.attempt(node, "update_all_rows"), record.watched() as made:
                    new = _updated(old.meta[_WRITTEN], node)
                    knowledge.learn(made, new, settings.opset)
                    editing.replace(old, new)
    if _noted(model, _REFUSAL):
        RemoveUnusedNodesPass()(model)
        for value in _noted(model, _REFUSAL):
            raise value.meta[_REFUSAL]


def _noted(model: ir.Model, kind: str) -> list[ir.Value]:
    hosts = [model.graph, *model.functions.values()]
    return [x for host in hosts for node in nodes.all_nodes(host) for x in node.outputs if kind in x.meta]


def _updated(write: _MaskedAccess, before: ir.Node) -> ir.Value:
    def lowering() -> Tensor:
        result = selections.updated(write.selection, write.arguments[2], _selection, _checked)
        rule.decline_unless(not _few_rows_may_be_quicker(write.selection), "a CPU is quick to pick long rows")
        return result

    new = calls.Op("aten::index_put", lowering).emit({}, targets.settings(), arguments.Origin(), before)
    assert isinstance(new, ir.Value)
    return new


def _few_rows_may_be_quicker(written: Selection) -> bool:
    row = product(leaf(written.data).shape[written.axis + len(dims(written.mask)) :])
    return not targets.current().minds_gpu and not at_most(row, targets.tuning().short_row)


def _selection(value: ir.Value) -> Selection | None:
    return value.meta[_READ].selection if _READ in value.meta else None


def _checked(x: Tensor, shape: Shape) -> Tensor:
    guards.ensure_equal(x.shape, shape, "the mask does not match the axes that it indexes")
    return emit.relabeled(x, shape)
