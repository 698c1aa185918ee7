"""Fixing and speeding up the indexing of an ONNX model that already exists."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import onnx
from onnxscript import ir

from onnx_ops import targets
from onnx_ops.formats.families import kernel_of
from onnx_ops.graph.nodes import all_nodes, is_a_check
from onnx_ops.graph.record import OPSET, is_signed, note_target
from onnx_ops.models import account, files
from onnx_ops.models.editable import Editable
from onnx_ops.passes import pipeline
from onnx_ops.passes.analysis.inference import opset
from onnx_ops.passes.finishing import aliases, opsets
from onnx_ops.passes.rules.rule import Declined

_MOST_ROUNDS = 4  # what one round leaves may be a pattern that the next can improve


def optimize(
    model: files.Source, *, target: targets.Chosen = "portable", kernels: bool = False, checks: bool = True
) -> onnx.ModelProto:
    """A new model that computes the same, with its indexing written as `export` writes it. It needs no PyTorch.

    It warns if the opset had to be raised, or if it cannot be raised and the model is returned unchanged.

    Args:
        model: A ModelProto, or the path of an .onnx file of opset 11 or later. A file's external data is loaded.
        target: "portable", "cpu", "cuda", "tensorrt" or "webgpu". It affects speed, and not results.
        kernels: Whether to use our custom ops. Each has a fallback function, so the model runs without the library.
        checks: Whether the new nodes get run-time checks of indices and sizes. A CUDA graph needs False.

    Example:
        >>> import onnx
        >>> model = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["": 18]>
        ...     sums (float[9] x, int64[99, 1] at, float[99] new) => (float[9] y) {
        ...         y = ScatterND <reduction = "add"> (x, at, new)
        ...     }''')
        >>> onnx_ops.optimize(model).graph.node[-1].op_type
        'ScatterElements'
    """
    resolved = targets.resolve(target, kernels, checks)
    proto, folder = files.located(model)
    result = optimized(proto, folder, resolved).model
    if folder:
        files.load_data(result, folder)
    return result


class Optimized(NamedTuple):
    model: onnx.ModelProto
    account: list[str]  # of what was rewritten, and what was left


def optimized(proto: onnx.ModelProto, folder: Path | None, settings: targets.Settings) -> Optimized:
    """External data, which lies in `folder` if that is known, stays where it is."""
    editable = Editable(proto, folder)
    before, original = opset(editable.model), account.original_nodes(editable.model.graph)
    try:
        has_changed = improve(editable.model, settings)
    except Declined as reason:
        warnings.warn(f"the model is left as it is, as {reason}", stacklevel=3)
        return Optimized(copy.deepcopy(proto), [])
    if (after := opset(editable.model)) != before:
        warnings.warn(f"the opset was raised from {before} to {after}, which the new nodes need", stacklevel=3)
    note_target(editable.model, settings.target)
    told = account.lines(original, editable.model.graph)
    return Optimized(editable.serialized() if has_changed else copy.deepcopy(proto), told)


def improve(model: ir.Model, settings: targets.Settings) -> bool:
    """Change the model in place, and tell whether there was anything to change.

    Raises:
        Declined: The new nodes need an opset that the old ones cannot be raised to. The model is then of no use.
    """
    if opset(model) < opsets.OLDEST:
        raise ValueError(f"the model has opset {opset(model)}: export it with opset {opsets.OLDEST} or later")
    original = all_nodes(model.graph)
    # A model that we made has its checks, or was asked to have none.
    is_foreign = not any(is_signed(node) or is_a_check(node) or kernel_of(node) for node in original)
    with targets.selected(dataclasses.replace(settings, opset=max(opset(model), OPSET))):
        _changes(pipeline.BEFORE_OPTIMIZING, model)
        is_changing = _changes(pipeline.LOWERING_FOREIGN_NODES if is_foreign else pipeline.LOWERING, model)
        if is_changing and is_foreign:
            _changes(pipeline.checking_indices(original), model)
        for _ in range(_MOST_ROUNDS - 1):
            is_changing = is_changing and _changes(pipeline.LOWERING, model)
        _changes(pipeline.FINISHING, model)
        if all_nodes(model.graph) == original:
            return False
        _changes([aliases.copy_reshaped_sizes], model)  # new nodes change which buffers are reused
    return True


def _changes(passes: Sequence[pipeline.Pass], model: ir.Model) -> bool:
    """Run them, and raise the opset as far as their nodes need."""
    old = set(all_nodes(model.graph))
    for step in passes:
        step(model, False)
    new = [node for node in all_nodes(model.graph) if node not in old]
    version = opsets.needed(new)
    if version > opset(model):
        try:
            opsets.raise_to(model, version, old)
        except Declined as reason:
            raise Declined(f"the new nodes need opset {version}, and {reason}") from None
    return bool(new)
