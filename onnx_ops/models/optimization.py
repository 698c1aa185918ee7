"""Mending and speeding up the indexing of an ONNX model that already exists."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from pathlib import Path

import onnx
from onnxscript import ir

from onnx_ops import targets
from onnx_ops.errors import root_cause
from onnx_ops.graph.record import OPSET
from onnx_ops.models import files
from onnx_ops.passes import editing, opsets
from onnx_ops.passes.finishing import finish
from onnx_ops.passes.rewriting import rewrite


def optimize(
    model: files.Source, *, target: str | targets.Target = "portable", kernels: bool = False
) -> onnx.ModelProto:
    """A new model that computes the same, with its indexing lowered as `export` would. It needs no PyTorch.

    A warning tells if the opset had to be raised.

    Args:
        model: A ModelProto, or the path of an .onnx file of opset 11 or later. A file's external data is loaded.
        target: "portable", "cpu", "cuda" or "tensorrt". It changes the speed, never the answer.
        kernels: Whether to use the nodes that `kernels_path()` speeds up. The model still runs without that library.

    Example:
        >>> import onnx
        >>> model = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["": 18]>
        ...     sums (float[9] x, int64[99, 1] at, float[99] new) => (float[9] y) {
        ...         y = ScatterND <reduction = "add"> (x, at, new)
        ...     }''')
        >>> onnx_ops.optimize(model).graph.node[-1].op_type
        'ScatterElements'
    """
    resolved = targets.resolve(target, kernels)
    proto, folder = files.located(model)
    result = optimized(proto, folder, resolved)
    if folder:
        files.load_data(result, folder)
    return result


def optimized(proto: onnx.ModelProto, folder: Path | None, target: targets.Target) -> onnx.ModelProto:
    """External data, which lies in `folder` if that is known, stays where it is."""
    model = opened(proto, folder)
    before = editing.opset(model)
    if not improve(model, target):
        return copy.deepcopy(proto)
    if editing.opset(model) != before:
        warnings.warn(
            f"the opset was raised from {before} to {editing.opset(model)}, which the new nodes need", stacklevel=3
        )
    result = ir.serde.serialize_model(model)
    # The graph's Python form has no place for these.
    result.graph.sparse_initializer.extend(proto.graph.sparse_initializer)
    result.training_info.extend(proto.training_info)
    return result


def opened(proto: onnx.ModelProto, folder: Path | None) -> ir.Model:
    try:
        model = ir.serde.deserialize_model(copy.deepcopy(proto))  # which writes names into its tensors
    except ir.serde.SerdeError as error:
        raise ValueError(f"the model cannot be read: {root_cause(error)}") from None
    if editing.opset(model) < opsets.OLDEST:
        raise ValueError(f"the model has opset {editing.opset(model)}: export it with opset {opsets.OLDEST} or later")
    if folder:
        ir.external_data.set_base_dir(model.graph, folder)
    return model


def improve(model: ir.Model, target: targets.Target) -> bool:
    """Change the model in place, and tell whether there was anything to change."""
    target, original = dataclasses.replace(target, opset=max(editing.opset(model), OPSET)), editing.all_nodes(model)
    for step in (rewrite, finish):
        old = set(editing.all_nodes(model))
        step(model, target)
        version = opsets.needed(node for node in editing.all_nodes(model) if node not in old)
        if version > editing.opset(model):
            opsets.raise_to(model, version, old)
    return editing.all_nodes(model) != original
