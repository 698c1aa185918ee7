"""One call that exports a whole model."""

from __future__ import annotations

import inspect
import io
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir
from torch.export import Dim, ExportedProgram

from onnx_ops import targets
from onnx_ops.exporter import internals
from onnx_ops.exporter.capture import capture
from onnx_ops.exporter.internals import pytree
from onnx_ops.exporter.paths import Path
from onnx_ops.exporter.translation import translated
from onnx_ops.graph.record import OPSET
from onnx_ops.lowering.choice import watched

Model = torch.nn.Module | ExportedProgram | Callable[..., Any]


def export(
    model: Model,
    args: Any = (),
    f: str | os.PathLike[str] | None = None,
    *,
    target: str | targets.Target = "portable",
    kernels: bool = False,
    **options: Any,
) -> torch.onnx.ONNXProgram:
    """`torch.onnx.export` with this library's translations, for programs that a table alone cannot mend.

    Args:
        model: A module, a function of tensors, or an `ExportedProgram`.
        args: Example arguments. As in `torch.onnx.export`, a dict at their end holds keywords.
        f: Where to save the model, if anywhere.
        target: "portable", "cpu", "cuda", "tensorrt" or "webgpu". It changes the speed, never the answer.
        kernels: Whether to use the nodes that `kernels_path()` speeds up. The model still runs without that library.
        **options: Those of `torch.onnx.export`. Entries in `custom_translation_table` win over ours.

    Raises:
        TranslationError: An op's arguments are invalid, or the target cannot express it.
        torch.onnx.OnnxExporterError: The model cannot be captured, or uses ops that have no translation.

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
    if not kwargs and args and isinstance(args[-1], dict):
        args, kwargs = args[:-1], args[-1]
    resolved = targets.resolve(target, kernels)
    with watched() as choices:
        program = _export(model, args, kwargs or {}, resolved, options)
    is_verbose = options.get("verbose") is not False  # as the exporter reads it
    if (
        is_verbose
        and resolved.can_have_kernels
        and not resolved.has_kernels
        and any(choice.lacks_kernel for choice in choices)
    ):
        print(
            "[onnx_ops] The native kernels would speed this up: pass kernels=True, and load it with onnx_ops.session."
        )
    if f is not None:
        _save(program, f, options)
    return program


def _save(program: torch.onnx.ONNXProgram, f: Any, options: dict[str, Any]) -> None:
    if isinstance(f, io.BytesIO):  # as torch.onnx.export allows
        f.write(program.model_proto.SerializeToString())
        return
    if not options.get("export_params", True):
        _inline_all_but_weights(program)
    program.save(
        f,
        include_initializers=options.get("export_params", True),
        keep_initializers_as_inputs=options.get("keep_initializers_as_inputs", False),
        external_data=options.get("external_data", True),
    )


def _inline_all_but_weights(program: torch.onnx.ONNXProgram) -> None:
    """The optimizer makes an initializer of every constant, and those would be left out with the weights."""
    assert program.exported_program is not None
    signature = program.exported_program.graph_signature
    weights = {*signature.parameters, *signature.buffers}
    for graph in program.model.graphs():
        for name in [name for name in graph.initializers if name not in weights]:
            stored = graph.initializers[name]
            constant = ir.node("Constant", [], {"value": stored.const_value})
            graph.insert_before(graph[0], constant) if len(graph) else graph.append(constant)
            ir.convenience.replace_all_uses_with(stored, constant.outputs[0], replace_graph_outputs=True)
            del graph.initializers[name]
            constant.outputs[0].name = name


def dynamo_export(model: Model, /, *args: Any, export_options: Any = None, **kwargs: Any) -> torch.onnx.ONNXProgram:
    """`export` in the call shape of the former `torch.onnx.dynamo_export`.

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
    return _export(model, args, kwargs, targets.resolve("portable"), options)


def _export(
    model: Model, args: Any, kwargs: Any, target: targets.Target, options: dict[str, Any]
) -> torch.onnx.ONNXProgram:
    if isinstance(model, ExportedProgram):
        return translated([Path(model)], target, options)
    return translated(_captured(_as_module(model), args, kwargs, options), target, options)


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.training = False

        def forward(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        self.forward = function if inspect.isfunction(function) or inspect.ismethod(function) else forward


def _as_module(model: Callable[..., Any]) -> torch.nn.Module:
    return model if isinstance(model, torch.nn.Module) else _Function(model)


def _captured(model: torch.nn.Module, args: Any, kwargs: Any, options: dict[str, Any]) -> list[Path]:
    """Capture as the exporter would. What is learnt of names and shapes goes into `options`."""
    if model.training:
        warnings.warn("the model is in training mode: call model.eval() first, unless that is meant", stacklevel=4)
    if internals.has_own_example(model) and not args and not kwargs:
        own: Any = model
        args, kwargs = own.example_arguments()
        for name in ("input_names", "output_names", "dynamic_shapes"):
            options[name] = getattr(own, name)() if options.get(name) is None else options[name]
    if options.get("dynamic_shapes") is None and options.get("dynamic_axes") is not None:
        call = inspect.signature(model.forward).bind(*args, **kwargs)  # the names go by the signature's order
        args, kwargs, axes = call.args, call.kwargs, _by_tensor(call, options)
        options["dynamic_shapes"] = axes.dynamic_shapes(model, args, kwargs)
    return capture(model, args, kwargs, options.get("dynamic_shapes"), options.get("verbose") is not False)


def _by_tensor(call: inspect.BoundArguments, options: dict[str, Any]) -> torch.export.ShapesCollection:
    """`dynamic_axes`, which goes by the names of the model's inputs."""
    leaves = [(name, x) for name, argument in call.arguments.items() for x in pytree.tree_leaves(argument)]
    names, shapes = iter(options.get("input_names") or ()), torch.export.ShapesCollection()
    tensors = {next(names, name): x for name, x in leaves if isinstance(x, torch.Tensor)}
    for name, axes in options["dynamic_axes"].items():
        if name in tensors:
            shapes[tensors[name]] = axes if isinstance(axes, dict) else dict.fromkeys(axes or (), Dim.DYNAMIC)
        elif name not in (options.get("output_names") or ()):
            raise ValueError(f"dynamic_axes names {name!r}, but the inputs are {list(tensors)}")
    return shapes
