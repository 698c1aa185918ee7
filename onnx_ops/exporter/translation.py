"""From a captured program to a finished ONNX model, by way of PyTorch's exporter."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from onnxscript import ir
from onnxscript.ir.passes.common import InlinePass
from torch.export import ExportedProgram

from onnx_ops import targets
from onnx_ops.errors import TranslationError
from onnx_ops.exporter import (
    assumptions,
    complex_ops,
    conditions,
    custom_ops,
    internals,
    messages,
    origin,
    paths,
    precision,
    selections,
    strided,
)
from onnx_ops.exporter.paths import Path
from onnx_ops.exporter.table import translation_table
from onnx_ops.graph import nodes
from onnx_ops.graph.internals import exact_identities
from onnx_ops.graph.record import OPSET
from onnx_ops.passes import editing
from onnx_ops.passes.finishing.finish import finish
from onnx_ops.passes.joining import join


def translated(found: Sequence[Path], target: targets.Target, options: dict[str, Any]) -> torch.onnx.ONNXProgram:
    """`options` are those of `torch.onnx.export`. It exports the first path, into whose graph the others are joined."""
    first, *others = found
    if not others:
        return _of_one_path(first.program, options, _Steps(target))
    if not target.has_if:
        raise messages.lacking_if(first.forks[0].place, target.name)
    paths.mark(found)
    with internals.remembering_torchlib():
        joined: list[Any] = []
        for path in others:
            if options.get("verbose") is not False:
                print(f"[onnx_ops] Translating path {len(joined) + 1} of {len(found)}", flush=True)
            joined.append(_of_one_path(path.program, options | {"verbose": False}, _Steps(target, path)))
        return _of_one_path(first.program, options, _Steps(target, first, joined))


def _of_one_path(program: ExportedProgram, options: dict[str, Any], steps: _Steps) -> Any:
    """The exporter's errors give way to the cause that they wrap."""
    try:
        with conditions.as_in_capture(program) as baked, internals.taking_formulas_for_sizes():
            result = _with_layouts_if_needed(program, options, steps)
            if not baked:
                return result
            assumptions.add_checks(program, dict.fromkeys(baked))
            return _with_layouts_if_needed(program, options, steps)
    except Exception as error:
        for cause in messages.causes(error):
            if found := internals.untranslated(cause):
                raise messages.missing_translations(found) from None
            if isinstance(cause, TranslationError):
                raise cause from None
        raise


def _with_layouts_if_needed(program: ExportedProgram, options: dict[str, Any], steps: _Steps) -> Any:
    """Editing the graph takes two more traces, so only the programs that may need it pay for it."""
    try:
        return _exported(program, options, steps)
    except torch.onnx.OnnxExporterError as error:
        refusals = [cause for cause in messages.causes(error) if isinstance(cause, TranslationError)]
        if not all(isinstance(cause, strided.LayoutError) for cause in refusals):
            raise
    return _exported(_edited(program, list(translation_table(steps.target))), options, steps)


def _edited(program: ExportedProgram, ours: list[Any]) -> ExportedProgram:
    """A new program that does not depend on memory layout, and has no complex indexing."""
    internals.forget_pending_sizes(program)
    program = program.run_decompositions({})
    for module in program.graph_module.modules():
        strided.make_layouts_explicit(module)
    complex_ops.take_inputs_as_pairs(program)
    return program.run_decompositions(complex_ops.decompositions(ours))


def _exported(program: ExportedProgram, options: dict[str, Any], planned: _Steps) -> Any:
    """An ONNXProgram. For a path that is to be joined into another, only that path."""
    target = planned.target
    table = (
        translation_table(target)
        | custom_ops.entries(target)
        | assumptions.entries(target)
        | selections.entries(target)
    )
    options = options | {"custom_translation_table": table | dict(options.get("custom_translation_table") or {})}
    steps = dataclasses.replace(planned, has_float64=precision.has_float64(program))
    with (
        internals.remembering_numbers(),
        exact_identities(),
        internals.before_optimization(steps.prepare),
        internals.before_verification(steps.finish) if options.get("verify") else contextlib.nullcontext(),
    ):
        try:
            result = torch.onnx.export(program, (), dynamo=True, **options)
        except _Translated as done:
            return done.path
    assert result is not None
    steps.finish(result.model)
    return result


@dataclasses.dataclass
class _Translated(BaseException):
    """Stops the exporter before its optimizer, which is to see only the whole."""

    path: join.Path


@dataclasses.dataclass
class _Steps:
    """Ours, before and after the exporter's optimizer."""

    target: targets.Target
    path: Path | None = None  # if there are several
    others: Sequence[join.Path] = ()  # for the first of those
    has_float64: bool = False
    checks: int = 0
    is_finished: bool = False

    def prepare(self, model: ir.Model) -> None:
        if self.has_float64:
            precision.restore_numbers(model)
        self.checks = assumptions.hold_as_outputs(model.graph)
        selections.update_all_rows(model, self.target)
        if self.path is None:
            return
        own = self._as_a_path(model, self.path)
        if not self.others:
            raise _Translated(own)
        join.join([own, *self.others])
        if nodes.made_by(nodes.unwrapped(model.graph.outputs[-1]), "Constant"):  # no path has a check
            model.graph.outputs.pop()
            self.checks = 0
        else:
            self.checks = 1

    def _as_a_path(self, model: ir.Model, path: Path) -> join.Path:
        pairs = zip(assumptions.conditions_of_forks(model.graph), path.forks, strict=True)
        turns = [join.Turn(condition, fork.answer, fork.place, fork.is_general) for condition, fork in pairs]
        assumptions.as_one_output(model.graph, self.checks)
        InlinePass()(model)
        return join.Path(model, turns)

    def finish(self, model: ir.Model) -> None:
        if self.is_finished:
            return
        with targets.selected(self.target):
            assumptions.make_an_output_wait(model.graph, self.checks)
        self.checks = 0
        if model.opset_imports[""] >= OPSET:
            finish(model, self.target, is_ours=True)
        if self.target.is_webgpu:  # whose graphs measure copies of their integer inputs
            origin.separate_merged_sizes(model)
        if self.others:
            editing.drop_unused_weights(model.graph)
        self.is_finished = True  # only now, as the exporter would merely log an error
