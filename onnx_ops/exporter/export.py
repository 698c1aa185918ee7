"""One call that exports any indexing program."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from onnx_ops import targets
from onnx_ops.errors import TranslationError
from onnx_ops.exporter import complex_ops, spellings, strided
from onnx_ops.exporter.table import translation_table


def export(
    model: torch.nn.Module | ExportedProgram,
    args: Any = (),
    f: str | os.PathLike[str] | None = None,
    *,
    target: str | targets.Target = "portable",
    **options: Any,
) -> torch.onnx.ONNXProgram:
    """`torch.onnx.export` with this library's translations, for programs that a table alone cannot mend.

    `options` are those of `torch.onnx.export`. Entries in `custom_translation_table` win over ours.
    """
    if not options.pop("dynamo", True):
        raise ValueError("onnx_ops.export needs the dynamo exporter: leave out dynamo=False")
    ours = translation_table(target)
    options["custom_translation_table"] = ours | dict(options.get("custom_translation_table") or {})
    if isinstance(model, torch.nn.Module) and not isinstance(model, torch.jit.ScriptModule):
        model = spellings.respelled(model)
    try:
        try:
            return _export(model, args, f, options)
        except torch.onnx.OnnxExporterError as error:
            # Editing the graph needs a capture of our own, so only the programs that need it pay for it.
            if not any(word in str(cause) for cause in _causes(error) for word in ("complex", "onnx_ops.export")):
                raise
        program = model if isinstance(model, ExportedProgram) else _capture(model, args, options)
        return _export(_edited(program, list(ours)), args, f, options)
    except Exception as error:
        for cause in _causes(error):
            if isinstance(cause, TranslationError):
                raise cause from None
        raise


def dynamo_export(model: torch.nn.Module | ExportedProgram, /, *args: Any, **kwargs: Any) -> torch.onnx.ONNXProgram:
    """`export` in the call shape of the former `torch.onnx.dynamo_export`: the arguments are the model's."""
    return export(model, args, kwargs=kwargs, verbose=False)


def _export(model: Any, args: Any, f: Any, options: Mapping[str, Any]) -> torch.onnx.ONNXProgram:
    program = torch.onnx.export(model, args, f, dynamo=True, **options)
    assert program is not None
    return program


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *(_causes(error.__cause__) if error.__cause__ else [])]


def _edited(program: ExportedProgram, overloads: list[Any]) -> ExportedProgram:
    """A new program with no complex indexing, whose strided ops do not depend on memory layout."""
    program = program.run_decompositions({})
    for module in program.graph_module.modules():
        strided.make_layouts_explicit(module)
    complex_ops.take_inputs_as_pairs(program)
    return program.run_decompositions(complex_ops.decompositions(overloads))


def _capture(model: torch.nn.Module, args: Any, options: dict[str, Any]) -> ExportedProgram:
    args, kwargs = args if isinstance(args, tuple) else (args,), options.get("kwargs") or {}
    if options.get("dynamic_shapes") is None and options.get("dynamic_axes"):
        options["dynamic_shapes"] = _shapes_of_axes(args, kwargs, options)
    shapes = pytree.tree_map_only(str, lambda _: Dim.DYNAMIC, options.get("dynamic_shapes"))
    # As the exporter does, for example sizes of 0 and 1.
    with shape_config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        return torch.export.export(
            model, args, kwargs, dynamic_shapes=shapes, prefer_deferred_runtime_asserts_over_guards=True
        )


def _shapes_of_axes(args: Any, kwargs: Mapping[str, Any], options: Mapping[str, Any]) -> Any:
    """`dynamic_axes`, which goes by the names of the flattened inputs, as `dynamic_shapes`."""
    names = iter(options.get("input_names") or ())

    def named_axes(_: Any) -> dict[int, str] | None:
        name = next(names, None)
        axes: Mapping[int, str] | Sequence[int] = options["dynamic_axes"].get(name, {})
        return dict(axes) if isinstance(axes, Mapping) else {axis: f"{name}_{axis}" for axis in axes}

    return pytree.tree_map(lambda leaf: named_axes(leaf) or None, (*args, *kwargs.values()))
