"""The plugin for `torch.onnx.export`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir, opset18

from onnx_ops import targets
from onnx_ops.aten import calls, ordering, views
from onnx_ops.aten.registry import OPS
from onnx_ops.errors import TranslationError, require, require_support
from onnx_ops.exporter.messages import source_line
from onnx_ops.exporter.torch_private import frames, graphs
from onnx_ops.exporter.translate import origin, strided

_NARROWED = calls.Op("aten::narrow", views.narrowed)
_UNBOUND = calls.Op("aten::unbind.int", views.unbound)
_TOP = calls.Op("aten::topk", ordering.top)


def translation_table(target: targets.Chosen = "portable", *, checks: bool = True) -> dict[Any, Callable[..., Any]]:
    """A new dict for the `custom_translation_table` argument of `torch.onnx.export`.

    Args:
        target: "portable", "cpu", "cuda", "tensorrt" or "webgpu". It affects speed, and not results.
        checks: Whether to add run-time checks of indices and sizes. A CUDA graph needs False.

    Example:
        >>> table = onnx_ops.translation_table("cpu")
        >>> model, args = torch.nn.Embedding(5, 2).eval(), (torch.tensor([4, 0]),)
        >>> program = torch.onnx.export(model, args, custom_translation_table=table, verbose=False)
        >>> torch.ops.aten.index_put.default in table
        True
    """
    settings = targets.resolve(target, checks=checks)
    table = indexing_entries(settings)
    if settings.target.is_onnx_runtime:
        table[torch.ops.aten.sym_size.int] = _copied_size
    return table


def _copied_size(x: Any, dim: int = 0) -> Any:
    """torchlib squeezes the Shape itself, which CUDA may free too early: see `passes/finishing/aliases.py`.

    No pass of ours follows the table. The exporter's optimizer keeps a Gather, and still knows which size it gives.
    """
    op: Any = opset18  # whose annotations are for scripts, and not for traced values
    return op.Squeeze(op.Gather(op.Shape(x), op.Constant(value_ints=[dim]), axis=0))


def indexing_entries(settings: targets.Settings) -> dict[Any, Callable[..., Any]]:
    table = {}
    for name, op in OPS.items():
        packet, _, overload_name = name.partition(".")
        overload = getattr(getattr(torch.ops.aten, packet), overload_name)
        table[overload] = entry(dataclasses.replace(op, name=overload.name()), settings)
    if settings.target.longest_sort:
        table[torch.ops.aten.topk.default] = entry(_TOP, settings)
    if settings.target.lacks_many_kernels:
        table[torch.ops.aten.unbind.int] = entry(_UNBOUND, settings)
    if hasattr(torch.ops.transformers, "grouped_mm_fallback"):  # there once transformers has loaded its experts
        overload = torch.ops.transformers.grouped_mm_fallback.default
        table[overload] = entry(dataclasses.replace(OPS["_grouped_mm.default"], name=overload.name()), settings)
    return table


def entry(
    op: calls.Op, settings: targets.Settings, knowledge: type[origin.Captured] = origin.Captured
) -> Callable[..., Any]:
    def translate(*args: Any, **kwargs: Any) -> ir.Value | tuple[ir.Value, ...]:
        translation = frames.current_translation()
        node = translation.node
        # PyTorch turns `narrow` into `slice` whatever the table holds, and a slice clamps a range that does not fit.
        is_narrow = node.target == torch.ops.aten.slice.Tensor and graphs.was_traced_as(node, "narrow")
        try:
            if node.target in strided.OPS:
                strided.require_plain_layout(node)
            arguments = calls.bind(op.lowering, args, kwargs)
            at_opset = dataclasses.replace(settings, opset=translation.opset)
            result = (_NARROWED if is_narrow else op).emit(arguments, at_opset, knowledge(translation))
            return _as_declared(node, result)
        except TranslationError as error:
            raise type(error)(f"{error}{source_line(node)}") from None

    translate.__name__ = op.lowering.__name__
    return translate


def _as_declared(node: torch.fx.Node, result: ir.Value | tuple[ir.Value, ...]) -> ir.Value | tuple[ir.Value, ...]:
    """As many results as the overload has. A lowering may leave out those that serve only training."""
    declared, results = node.meta["val"], result if isinstance(result, tuple) else (result,)
    if not isinstance(declared, list | tuple):
        return result
    agree = all(len(value.shape or ()) == tensor.ndim for value, tensor in zip(results, declared, strict=False))
    require_support(agree or len(results) == 1, f"{node.target}: capture has the wrong shape: use onnx_ops.export")
    missing = [user for user in node.users if user.users and user.args[1] not in range(len(results))]
    require(not missing, f"{node.target}: only its first result is translated, as the others serve training")
    return (*results, *(ir.Value() for _ in declared))[: len(declared)]
