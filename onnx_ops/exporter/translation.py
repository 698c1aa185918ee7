"""From the captured paths to a finished ONNX model, by way of PyTorch's exporter."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from onnxscript import ir
from onnxscript.ir.passes.common import InlinePass
from torch.export import ExportedProgram

from onnx_ops import targets
from onnx_ops.aten import calls
from onnx_ops.errors import TranslationError
from onnx_ops.exporter import limits, messages
from onnx_ops.exporter.assumptions import Assumption
from onnx_ops.exporter.capture import likeness
from onnx_ops.exporter.capture.control.regions import Region, of_a_node
from onnx_ops.exporter.capture.paths import Path, paths_of
from onnx_ops.exporter.capture.sources import Source
from onnx_ops.exporter.libraries import torchvision
from onnx_ops.exporter.sizes import Sizes
from onnx_ops.exporter.torch_private import frames, graphs, patches, symbols
from onnx_ops.exporter.torchlib_fixes import operators, precision, registry, shapes
from onnx_ops.exporter.translate import (
    arithmetic,
    complex_ops,
    custom_ops,
    lists,
    markers,
    mutations,
    origin,
    regions,
    selections,
    strided,
    weights,
)
from onnx_ops.exporter.translate.checks import Checks, is_on_sizes
from onnx_ops.exporter.translate.replay import Replay
from onnx_ops.exporter.translate.table import entry, indexing_entries
from onnx_ops.graph import nodes, record
from onnx_ops.passes import editing, pipeline
from onnx_ops.passes.checks import waiting
from onnx_ops.passes.finishing import aliases
from onnx_ops.passes.joining import join


@dataclasses.dataclass
class OptionalPathFailed(Exception):
    """The export can go on without it."""

    path: Path


@dataclasses.dataclass
class _Translated(BaseException):
    """Stops the exporter before its optimizer, which is to see only the whole."""


def translated(
    found: Sequence[Path], sizes: Sizes, settings: targets.Settings, options: dict[str, Any]
) -> tuple[torch.onnx.ONNXProgram, list[str]]:
    """The model, and its limits. It is the export of the first path, into whose graph the others are joined.

    `options` are those of `torch.onnx.export`.
    """
    job = _Job(sizes, settings, options)
    first, *others = [_Steps(path, job) for path in found]
    with patches.remembering_torchlib(), _sharing_work(found):
        for number, steps in enumerate(others, 1):
            if options.get("verbose") is not False:
                print(f"[onnx_ops] Translating path {number} of {len(found)}", flush=True)
            try:
                with contextlib.suppress(_Translated):
                    _of_one_path(steps, options | {"verbose": False})
            except Exception as error:
                if steps.path.outcome.is_optional:
                    raise OptionalPathFailed(steps.path) from error
                raise
        first.others = others
        program = _of_one_path(first, options)
    if any(x.is_a_sequence for x in found[0].outcome.lists):
        program.__class__ = lists.ProgramWithSequences
    return program, first.limits


@dataclasses.dataclass
class _Job:
    """What all paths and bodies of one export share."""

    sizes: Sizes
    settings: targets.Settings
    options: dict[str, Any]
    _bodies: dict[str, tuple[regions.BodyGraph, list[Assumption]]] = dataclasses.field(default_factory=dict)

    def body_of(self, region: Region) -> tuple[regions.BodyGraph, list[Assumption]]:
        """Its graph, and what that enforces. The layers of a model often have bodies that are alike."""
        outline = likeness.of_a_translation(region)
        if outline not in self._bodies:
            self._bodies[outline] = self._translated_body(region)
        return self._bodies[outline]

    def _translated_body(self, region: Region) -> tuple[regions.BodyGraph, list[Assumption]]:
        found = paths_of(region.outcomes, self.settings.target)
        own = {name: self.options.get(name) for name in ("custom_translation_table", "opset_version")}
        paths = [_Steps(path, self, region.variables) for path in found]
        with _sharing_work(found):
            for steps in paths:
                with steps.path.outcome.facts.in_force(), contextlib.suppress(_Translated):
                    _of_one_path(steps, own | {"verbose": False})
        model = paths[0].joinable.model
        has_checks = paths[0].joined(paths)
        return regions.BodyGraph(model.graph, has_checks, model.opset_imports), [
            x for steps in paths for x in steps.enforced
        ]


@contextlib.contextmanager
def _sharing_work(paths: Sequence[Path]) -> Iterator[None]:
    """Have each path keep what another needs of the work before their fork. Afterwards no program has a marker."""
    needed = {(node.name, node.target) for path in paths for node in _live(path.program.graph)}
    for path in paths if len(paths) > 1 else ():
        graph, live = path.program.graph, _live(path.program.graph)
        unused = [x for x in graph.nodes if x not in live and (x.name, x.target) in needed and x.op == "call_function"]
        if tensors := [Source(x, 0) for x in unused if isinstance(x.meta.get("val"), torch.Tensor)]:
            markers.add(markers.KEEP, tensors, 0)
    try:
        yield
    finally:
        for path in paths:
            markers.remove(path.program, markers.found_in(path.program, markers.CHECK, markers.DECIDE, markers.KEEP))


def _live(graph: torch.fx.Graph, *kept: torch.fx.Node) -> set[torch.fx.Node]:
    live = {graph.output_node(), *kept}
    for node in reversed(graph.nodes):
        if node in live or graphs.writes_in_place(node):
            live.update((node, *node.all_input_nodes))
    return live


def _of_one_path(steps: _Steps, options: dict[str, Any]) -> Any:
    """The exporter's errors give way to the cause that they wrap."""
    try:
        steps.checks.mark()
        steps.translate_bodies()
        with (
            patches.consulting(steps.replay),
            patches.taking_formulas_for_sizes(),
            patches.keeping_formulas_exact_and_short(),
            patches.abbreviating_rounded_sizes(lambda: dict(steps.path.outcome.variables), may_add=False),
        ):
            return _with_layouts_if_needed(steps, options)
    except Exception as error:
        for cause in messages.causes(error):
            if found := frames.untranslated(cause):
                raise messages.missing_translations(found) from None
            if isinstance(cause, TranslationError | messages.Refusal):
                raise cause from None
        raise


def _with_layouts_if_needed(steps: _Steps, options: dict[str, Any]) -> Any:
    """Editing the graph takes two more traces, so only the programs that may need it pay for it."""
    try:
        return _exported(steps.path.program, steps, options)
    except torch.onnx.OnnxExporterError as error:
        refusals = [x for x in messages.causes(error) if isinstance(x, TranslationError | messages.Refusal)]
        if not all(isinstance(cause, strided.LayoutError) for cause in refusals):
            raise
        first = error
    try:
        edited = _edited(steps.path.program, list(indexing_entries(steps.settings)))
    except RuntimeError:
        raise first from first.__cause__
    return _exported(edited, steps, options)


def _edited(program: ExportedProgram, ours: list[Any]) -> ExportedProgram:
    """A new program that does not depend on memory layout, and has no complex indexing."""
    symbols.forget_pending_sizes(program)
    program = program.run_decompositions({})
    for module in program.graph_module.modules():
        strided.make_layouts_explicit(module)
    complex_ops.take_inputs_as_pairs(program)
    return program.run_decompositions(complex_ops.decompositions(ours))


def _exported(program: ExportedProgram, steps: _Steps, options: dict[str, Any]) -> torch.onnx.ONNXProgram:
    table = indexing_entries(steps.settings) | steps.checks.entries() | regions.entries()
    for module in (arithmetic, shapes, operators, custom_ops, selections):
        table |= module.entries(steps.settings)
    table |= {
        overload: _for_a_library(op, steps.settings)
        for overload, op in (torchvision.lowerings() | custom_ops.searches()).items()
    }
    users_own = dict(options.get("custom_translation_table") or {})
    options = options | {"custom_translation_table": table | users_own}
    with (
        patches.decomposing(registry.overloads() - users_own.keys(), registry.decompositions_for(steps.settings)),
        targets.selected(steps.settings),  # for the user's own entries that call our functions
        patches.remembering_numbers(),
        patches.exact_identities(),
        patches.keeping_shapes_within_branches(),
        patches.naming_new_constants_apart(),
        patches.matching_in_linear_time(),
        patches.quiet_about_constant_results(),
        patches.before_assertions_go(steps.checks.mark_assertions),
        patches.around_translation(steps.after_decomposition, steps.before_the_optimizer),
        patches.before_verification(steps.finish) if options.get("verify") else contextlib.nullcontext(),
    ):
        result = torch.onnx.export(program, (), dynamo=True, **options)
    assert result is not None
    steps.finish(result.model)
    return result


def _for_a_library(op: calls.Op, settings: targets.Settings) -> Callable[..., Any]:
    """A provider with no Loop leaves these operators to the CPU anyway, and with them our loops."""
    on_a_cpu = dataclasses.replace(settings, target=targets.TARGETS["cpu"])
    return entry(op, settings if settings.target.has_loop else on_a_cpu)


class _Steps:
    """Ours, between those of the exporter, for one path."""

    def __init__(self, path: Path, job: _Job, holders: Mapping[Any, int] | None = None) -> None:
        """With `holders`, it is a path of a body. See `Checks`."""
        self.path, self._job, self.settings, self._sizes = path, job, job.settings, job.sizes
        self._folds_weights, self._is_a_body = job.options.get("export_params", True), holders is not None
        self.checks, self.replay = Checks(path, job.sizes, job.settings, holders), Replay(path)
        self.others: Sequence[_Steps] | None = None  # of the first path
        self.limits: list[str] = []
        self._has_zero = self._is_finished = False

    def translate_bodies(self) -> None:
        graph = self.path.program.graph
        live = _live(graph, *(x for x in graph.nodes if x.is_impure()))
        found = {
            region.number: self._job.body_of(region) for x in graph.nodes if x in live and (region := of_a_node(x))
        }
        self._bodies = {number: body for number, (body, _) in found.items()}
        self._within_bodies = [x for _, enforced in found.values() for x in enforced]

    @property
    def enforced(self) -> list[Assumption]:
        return [*self.checks.enforced, *self._within_bodies]

    def after_decomposition(self, decomposed: ExportedProgram) -> None:
        self.checks.complete(decomposed, self.replay.entries.values())
        graphs.name_the_true_results(decomposed)
        graphs.drop_unused_numbers(decomposed)
        self._has_float64, self._use = precision.has_float64(decomposed), mutations.use_of(decomposed)
        self._input_names = [node.name for node in graphs.user_inputs(decomposed)]

    def before_the_optimizer(self, model: ir.Model) -> None:
        """The sum of the checks' zeros is an output while the optimizer runs, which would otherwise drop them."""
        if self._has_float64:
            precision.restore_numbers(model)
        regions.write(model, self._bodies)
        self._weights = weights.of(self.path.program, model)
        by_name = {x.name: x for x in model.graph.inputs}
        self._inputs = [by_name.get(name) for name in self._input_names]
        with targets.selected(self.settings):
            zero, conditions = self.checks.emit(model.graph, self._inputs)
        model.graph.outputs.extend([zero] if zero else [])
        self._has_zero = zero is not None
        selections.update_all_rows(model, self.settings)
        if conditions or self._is_a_body:
            InlinePass()(model)
        pairs = zip(conditions, self.path.forks, strict=True)
        self.joinable = join.PathGraph(
            model,
            [
                join.Turn(x, fork.answer, fork.place, fork.is_general, not fork.is_on_data, fork.is_on_emptiness)
                for x, fork in pairs
            ],
        )
        if self.others is None:
            raise _Translated
        self._join(model, [self, *self.others])

    def _join(self, model: ir.Model, paths: Sequence[_Steps]) -> None:
        mutations.require_no_state([steps._use for steps in paths])
        self.limits = limits.of([(x.path.forks, x.enforced) for x in paths], self._sizes)
        if self.limits and self.settings.wants_checks and not self.settings.target.can_fail:
            raise messages.cannot_fail(self.limits, self.settings.target.name)
        self._declare_inputs(paths)
        self.joined(paths)
        if not self._folds_weights:
            self._hidden = weights.hide(model.graph, {id(x) for steps in paths for x in steps._weights})

    def joined(self, paths: Sequence[_Steps]) -> bool:
        """Make its graph that of all. Returns whether the last output is the zero of their checks."""
        outputs = self.joinable.model.graph.outputs
        if len(paths) > 1:
            join.join([steps.joinable for steps in paths])
            if nodes.made_by(nodes.unwrapped(outputs[-1]), "Constant"):  # no path has a check
                outputs.pop()
                self._has_zero = False
        return self._has_zero

    def _declare_inputs(self, paths: Sequence[_Steps]) -> None:
        """A size that capture fixed stays dynamic, for its check to explain. So does one on which the paths differ."""
        for axis in (axis for axis in self._sizes.axes if axis.axis is not None):
            ours, *theirs = (steps._inputs[axis.leaf] for steps in paths)
            assert ours is not None and ours.shape is not None and axis.axis is not None
            is_fixed = isinstance(ours.shape[axis.axis], int) and not symbols.is_automatic(axis.dim)
            if is_fixed or any(x and x.shape and x.shape[axis.axis] != ours.shape[axis.axis] for x in theirs):
                ours.shape = ir.Shape(
                    [str(axis.variable) if x == axis.axis else dim for x, dim in enumerate(ours.shape)]
                )

    def finish(self, model: ir.Model) -> None:
        if self._is_finished:
            return
        with targets.selected(self.settings):
            for step in pipeline.AFTER_EXPORT:
                step(model, True)
            if self._has_zero:
                waiting.tie_to_the_results(model.graph, model.graph.outputs.pop())
            if self.limits and self.settings.has_checks:
                waiting.put_first(model.graph, is_on_sizes)
            aliases.copy_reshaped_sizes(model, True)
        self._has_zero = False
        record.note_target(model, self.settings.target)
        apart = {x for steps in (self, *(self.others or ())) for x in steps.checks.may_differ}
        axes = [(self._inputs[x.leaf], x.axis, x.label) for x in self._sizes.axes if x.variable in apart]
        origin.separate_merged_sizes(model, [(x, axis, label) for x, axis, label in axes if x and axis is not None])
        returned = self.path.program.graph_signature.user_outputs
        lists.make_sequences(model, self.path.outcome.lists, sum(x is not None for x in returned))
        if self.others:
            editing.drop_unused_weights(model.graph)
        if not self._folds_weights:
            weights.restore(model.graph, self._hidden)
        self._is_finished = True  # only now, as the exporter would merely log an error
