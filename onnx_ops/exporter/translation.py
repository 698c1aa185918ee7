"""From a captured program to a finished ONNX model, by way of PyTorch's exporter."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import torch
from onnxscript import ir
from torch.export import ExportedProgram

from onnx_ops import targets
from onnx_ops.errors import TranslationError
from onnx_ops.exporter import assumptions, complex_ops, conditions, custom_ops, internals, messages, precision, strided
from onnx_ops.exporter.table import translation_table
from onnx_ops.graph.internals import exact_identities
from onnx_ops.graph.record import OPSET
from onnx_ops.passes.finishing.finish import finish


def translated(program: ExportedProgram, target: targets.Target, options: dict[str, Any]) -> torch.onnx.ONNXProgram:
    """`options` are those of `torch.onnx.export`. Its errors give way to the cause that they wrap."""
    try:
        with conditions.as_in_capture(program) as baked:
            result = _with_layouts_if_needed(program, target, options)
            if not baked:
                return result
            assumptions.add_checks(program, dict.fromkeys(baked))
            return _with_layouts_if_needed(program, target, options)
    except Exception as error:
        for cause in messages.causes(error):
            if found := internals.untranslated(cause):
                raise messages.missing_translations(found) from None
            if isinstance(cause, TranslationError):
                raise cause from None
        raise


def _with_layouts_if_needed(
    program: ExportedProgram, target: targets.Target, options: dict[str, Any]
) -> torch.onnx.ONNXProgram:
    """Editing the graph takes two more traces, so only the programs that may need it pay for it."""
    try:
        return _exported(program, target, options)
    except torch.onnx.OnnxExporterError as error:
        refusals = [cause for cause in messages.causes(error) if isinstance(cause, TranslationError)]
        if not all(isinstance(cause, strided.LayoutError) for cause in refusals):
            raise
    return _exported(_edited(program, list(translation_table(target))), target, options)


def _edited(program: ExportedProgram, ours: list[Any]) -> ExportedProgram:
    """A new program that does not depend on memory layout, and has no complex indexing."""
    internals.forget_pending_sizes(program)
    program = program.run_decompositions({})
    for module in program.graph_module.modules():
        strided.make_layouts_explicit(module)
    complex_ops.take_inputs_as_pairs(program)
    return program.run_decompositions(complex_ops.decompositions(ours))


def _exported(program: ExportedProgram, target: targets.Target, options: dict[str, Any]) -> torch.onnx.ONNXProgram:
    table = translation_table(target) | custom_ops.entries(target) | assumptions.entries(target)
    options = options | {"custom_translation_table": table | dict(options.get("custom_translation_table") or {})}
    steps = _Steps(target, precision.has_float64(program))
    with (
        internals.remembering_numbers(),
        exact_identities(),
        internals.before_optimization(steps.prepare),
        internals.before_verification(steps.finish) if options.get("verify") else contextlib.nullcontext(),
    ):
        result = torch.onnx.export(program, (), dynamo=True, **options)
    assert result is not None
    steps.finish(result.model)
    return result


@dataclasses.dataclass
class _Steps:
    """Ours, before and after the exporter's optimizer."""

    target: targets.Target
    has_float64: bool
    checks: int = 0
    is_finished: bool = False

    def prepare(self, model: ir.Model) -> None:
        if self.has_float64:
            precision.restore_numbers(model)
        self.checks = assumptions.hold_as_outputs(model.graph)

    def finish(self, model: ir.Model) -> None:
        if self.is_finished:
            return
        with targets.selected(self.target):
            assumptions.make_an_output_wait(model.graph, self.checks)
        self.checks = 0
        if model.opset_imports[""] >= OPSET:
            finish(model, self.target, is_ours=True)
        self.is_finished = True  # only now, as the exporter would merely log an error
