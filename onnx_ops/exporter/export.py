"""One call that exports a whole model."""

from __future__ import annotations

import inspect
import logging
import os
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from onnxscript import version_converter
from torch.export import Dim, ExportedProgram

from onnx_ops import targets
from onnx_ops.errors import ExportWarning, LimitedExportWarning
from onnx_ops.exporter import messages, objects, saving, sizes, torch_private
from onnx_ops.exporter.capture import programs
from onnx_ops.exporter.capture.attempts import capture
from onnx_ops.exporter.capture.control.conversion import Conversion
from onnx_ops.exporter.capture.decisions import Outcome
from onnx_ops.exporter.capture.paths import paths_of
from onnx_ops.exporter.capture.state import State
from onnx_ops.exporter.sizes import Example, Sizes
from onnx_ops.exporter.torch_private import patches, pytree
from onnx_ops.exporter.torchlib_fixes import precision
from onnx_ops.exporter.translation import OptionalPathFailed, translated
from onnx_ops.exporter.validation import Validation
from onnx_ops.graph.nodes import attribute
from onnx_ops.graph.record import OPSET
from onnx_ops.lowering.choice import watched

_LOG = logging.getLogger("onnx_ops")
Model = torch.nn.Module | ExportedProgram | Callable[..., Any]


def export(
    model: Model,
    args: Any = (),
    f: str | os.PathLike[str] | None = None,
    *,
    target: targets.Chosen = "portable",
    kernels: bool = False,
    checks: bool = True,
    validate: bool = True,
    **options: Any,
) -> torch.onnx.ONNXProgram:
    """`torch.onnx.export` with our translations, data-dependent control flow, and a comparison with eager PyTorch.

    Args:
        model: A module, a function of tensors, or an `ExportedProgram`.
        args: Example arguments. As in `torch.onnx.export`, a dict at their end holds keywords, unless the
            model takes the dict itself. They may hold PyTorch Geometric's `Data`, `Batch` and `HeteroData`.
        f: Where to save the model, if anywhere.
        target: "portable", "cpu", "cuda", "tensorrt" or "webgpu". It affects speed, and not results.
        kernels: Whether to use our custom ops. Each has a fallback function, so the model runs without the library.
        checks: Whether to add run-time checks of indices and of what capture assumed. A CUDA graph needs False.
        validate: Whether to compare the result with eager PyTorch on the example, before anything is saved.
        **options: Those of `torch.onnx.export`. Entries in `custom_translation_table` win over ours.

    Raises:
        TranslationError: An op's arguments are invalid, or the target cannot express it.
        torch.onnx.OnnxExporterError: The model cannot be captured, uses ops that have no translation, or differs from
            eager PyTorch on the example.

    Warns:
        LimitedExportWarning: The model holds for only some of the declared sizes. It fails on the others.

    Example:
        >>> def window(x, start):
        ...     return x.narrow(0, start, 2)
        >>> program = onnx_ops.export(window, (torch.arange(5), torch.tensor(1)), verbose=False)
        >>> program(torch.arange(5), torch.tensor(3))[0]
        tensor([3, 4])
    """
    if not options.pop("dynamo", True):
        raise ValueError("onnx_ops.export needs the dynamo exporter: leave out dynamo=False")
    if kernels and (options.get("opset_version") or OPSET) < OPSET:
        raise ValueError(f"kernels=True needs opset_version={OPSET} or later")
    args, kwargs = args if isinstance(args, tuple) else (args,), options.pop("kwargs", None)
    if not kwargs:
        args, kwargs = objects.split_keywords(model, args)
    resolved = targets.resolve(target, kernels, checks)
    with watched() as choices:
        program = _export(model, args, kwargs or {}, resolved, validate, options)
    is_verbose = options.get("verbose") is not False  # as the exporter reads it
    if (
        is_verbose
        and resolved.target.can_have_kernels
        and not resolved.has_kernels
        and any(choice.lacks_kernel for choice in choices)
    ):
        print("[onnx_ops] Custom ops would speed this up: pass kernels=True, and load it with onnx_ops.session.")
    if f is not None:
        saving.save(program, f, options)
    return program


def _lower_the_opset(program: torch.onnx.ONNXProgram, opset: int) -> None:
    """Last, as all our translations and passes are written for later ones."""
    for node in program.model.graph.all_nodes():  # the converter would keep this default, which older opsets lack
        if attribute(node, "noop_with_empty_axes") == 0:
            del node.attributes["noop_with_empty_axes"]
    version_converter.convert_version(program.model, opset, fallback=True)
    if program.model.opset_imports[""] != opset:
        warnings.warn(
            f"the model has opset {OPSET}, as ONNX cannot convert its nodes to opset {opset}",
            ExportWarning,
            stacklevel=5,
        )


def dynamo_export(model: Model, /, *args: Any, export_options: Any = None, **kwargs: Any) -> torch.onnx.ONNXProgram:
    """`export` with the signature of the former `torch.onnx.dynamo_export`.

    Args:
        model: A module, a function of tensors, or an `ExportedProgram`.
        *args: The model's own arguments.
        export_options: None, or an object whose `dynamic_shapes` says whether to leave every size dynamic.
        **kwargs: The model's own keywords.

    Example:
        >>> program = onnx_ops.dynamo_export(lambda x, at: x[at], torch.arange(5), at=torch.tensor([4]))
        >>> program(torch.arange(5), at=torch.tensor([-2]))[0]
        tensor([3])
    """
    options: dict[str, Any] = {"verbose": False}
    if getattr(export_options, "dynamic_shapes", False) and not isinstance(model, ExportedProgram):
        every_axis = torch.export.ShapesCollection()
        for tensor in (x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)):
            every_axis[tensor] = dict.fromkeys(range(tensor.ndim), Dim.AUTO)
        options["dynamic_shapes"] = every_axis.dynamic_shapes(_as_module(model), args, kwargs)
    return _export(model, args, kwargs, targets.resolve("portable"), True, options)


def _export(
    model: Model, args: Any, kwargs: Any, settings: targets.Settings, validates: bool, options: dict[str, Any]
) -> torch.onnx.ONNXProgram:
    with patches.LOCK:
        if isinstance(model, ExportedProgram):
            declared = sizes.of_program(model, options.get("dynamic_shapes"))
            validation = Validation.of_program(model) if validates else None
            program, limits = _translated(
                [programs.outcome_of(model, declared)], declared, settings, options, validation
            )
        else:
            module = _as_module(model)
            example = _example(module, args, kwargs, options)
            program, limits = _of_a_module(module, example, State(module, model), settings, validates, options)
    if "cpu" in settings.target.providers[:1] and precision.computes_in_bfloat16(program.model):
        warnings.warn(messages.LACKS_BFLOAT16, ExportWarning, stacklevel=3)
    if limits:
        warnings.warn(messages.limited(limits, settings.has_checks), LimitedExportWarning, stacklevel=3)
    return program


def _of_a_module(
    module: torch.nn.Module,
    example: Example,
    state: State,
    settings: targets.Settings,
    validates: bool,
    options: dict[str, Any],
) -> tuple[torch.onnx.ONNXProgram, list[str]]:
    """Converting loops and branches never makes an export fail: it is tried again with fewer of them converted."""
    validation = (
        Validation(example.packaging.opening(module), example.args, example.kwargs, state) if validates else None
    )
    conversion, errors = Conversion.for_settings(settings), list[Exception]()
    while True:
        try:
            outcomes = capture(module, example, state, conversion, options.get("verbose") is not False)
            program, limits = _translated(outcomes, example.sizes, settings, options, validation)
            if limits and errors and conversion.excuse:
                limits = [f"no Loop was made, as {conversion.excuse}", *limits]
            return program, limits
        except Exception as error:
            _LOG.debug("export failed with %s", conversion, exc_info=True)
            errors.append(error)
            is_final = isinstance(error, messages.LoopError) and not conversion.used_a_choice
            is_final |= isinstance(error, messages.MissingTranslation)
            if is_final or (fewer := conversion.after_a_failure(messages.after_converting(error))) is None:
                raise errors[0] from errors[0].__cause__
            conversion = fewer


def _translated(
    outcomes: list[Outcome],
    declared: Sizes,
    settings: targets.Settings,
    options: dict[str, Any],
    validation: Validation | None,
) -> tuple[torch.onnx.ONNXProgram, list[str]]:
    """An optional path never makes an export fail: a check takes its place."""
    opset = options.get("opset_version")
    while True:
        paths = paths_of(outcomes, settings.target)
        optional = [path.outcome for path in paths[1:] if path.outcome.is_optional]
        try:
            program, limits = translated(
                paths, declared, settings, options | {"opset_version": opset and max(opset, OPSET)}
            )
            if opset and opset < OPSET:
                _lower_the_opset(program, opset)
            vars(program)["_regions"] = [x.regions for x in outcomes]  # without them its exported program cannot run
            if validation:
                validation.compare(program, outcomes[0], must_load=bool(optional))
            return program, limits
        except OptionalPathFailed as failure:
            failure.path.outcome.program, failure.path.outcome.error = None, cast(Exception, failure.__cause__)
        except Exception:
            if not optional:
                raise
            for outcome in outcomes[1:]:
                outcome.program = None if outcome.is_optional else outcome.program


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.training = False

        def forward(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        self.forward = function if inspect.isfunction(function) or inspect.ismethod(function) else forward


def _as_module(model: Callable[..., Any]) -> torch.nn.Module:
    return model if isinstance(model, torch.nn.Module) else _Function(model)


def _example(model: torch.nn.Module, args: Any, kwargs: Any, options: dict[str, Any]) -> Example:
    """As the exporter would read it. What is learnt of names and shapes goes into `options`."""
    if model.training:
        warnings.warn("the model is in training mode: call model.eval() first, unless that is meant", stacklevel=4)
    if torch_private.has_own_example(model) and not args and not kwargs:
        own: Any = model
        args, kwargs = own.example_arguments()
        for name in ("input_names", "output_names", "dynamic_shapes"):
            options[name] = getattr(own, name)() if options.get(name) is None else options[name]
    if isinstance(options.get("dynamic_shapes"), torch.export.ShapesCollection | torch.export.AdditionalInputs):
        options["dynamic_shapes"] = options["dynamic_shapes"].dynamic_shapes(model, *objects.opened((args, kwargs)))
    args, kwargs = sizes.made_distinct(args, kwargs)
    if options.get("dynamic_shapes") is None and options.get("dynamic_axes") is not None:
        call = inspect.signature(model.forward).bind(*args, **kwargs)  # the names go by the signature's order
        args, kwargs, axes = call.args, call.kwargs, _by_tensor(call, options)
        options["dynamic_shapes"] = axes.dynamic_shapes(model, *objects.opened((args, kwargs)))
    elif options.get("dynamic_shapes") and objects.has_graphs((args, kwargs)):
        call = inspect.signature(model.forward).bind(*args, **kwargs)
        options["dynamic_shapes"] = objects.opened_shapes(call, options["dynamic_shapes"])
    return Example(model, args, kwargs, options.get("dynamic_shapes"), options.get("input_names"))


def _by_tensor(call: inspect.BoundArguments, options: dict[str, Any]) -> torch.export.ShapesCollection:
    """`dynamic_axes`, which goes by the names of the model's inputs."""
    paths = pytree.tree_flatten_with_path(objects.opened(dict(call.arguments)))[0]
    leaves = [(objects.name_of(path), x) for path, x in paths]
    names, shapes = iter(options.get("input_names") or ()), torch.export.ShapesCollection()
    tensors = {next(names, name): x for name, x in leaves if isinstance(x, torch.Tensor)}
    for name, axes in options["dynamic_axes"].items():
        if name in tensors:
            shapes[tensors[name]] = axes if isinstance(axes, dict) else dict.fromkeys(axes or (), Dim.DYNAMIC)
        elif name not in (options.get("output_names") or ()):
            raise ValueError(f"dynamic_axes names {name!r}, but the inputs are {list(tensors)}")
    return shapes
