"""From a module to an exported program for each of its paths, by the first of several captures that succeeds."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import io
import logging
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import PendingUnbackedSymbolNotFound
from torch.overrides import TorchFunctionMode

from onnx_ops.errors import TranslationError
from onnx_ops.exporter import conditions, internals, messages, paths, state
from onnx_ops.exporter.numbers import Numbers
from onnx_ops.exporter.paths import Path
from onnx_ops.exporter.spellings import Respelling, vision
from onnx_ops.exporter.spellings.sparse import with_entries

aten = torch.ops.aten


class _NeedsGradients(BaseException):
    """It must pass the handlers of the model and of the exporter."""


class _WatchingForGradients(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            raise _NeedsGradients
        return func(*args, **(kwargs or {}))


def capture(model: torch.nn.Module, args: Any, kwargs: Any, shapes: Any, is_verbose: bool) -> list[Path]:
    """Each path that ends in a result. Only the loose capture can enter every kind of Python, so it goes first."""
    model, errors = with_entries(model), []
    for strict in (False, True):
        one_path = functools.partial(conditions.captured, _Attempt(model, args, kwargs, shapes, strict), Numbers())
        try:
            return paths.explored(one_path, (args, kwargs), is_verbose)
        except conditions.TooManyPaths as excess:
            raise messages.too_many_paths(excess.place, conditions.MOST_PATHS) from None
        except TranslationError as error:
            raise messages.located(error) from None
        except messages.Refusal:
            raise
        except Exception as error:
            errors.append(error)
    with contextlib.suppress(Exception), _silent_unless_it_succeeds(), state.restored(model):
        return [Path(internals.capture(model, args, kwargs, shapes, strict=True))]  # none fails that PyTorch takes
    raise messages.capture_failure(errors[0]) from errors[0]


@dataclasses.dataclass
class _Attempt:
    model: torch.nn.Module
    args: Any
    kwargs: Any
    shapes: Any
    strict: bool
    needs_gradients: bool = False
    freezes_weights: bool = False

    def __call__(self) -> ExportedProgram:
        """What it learns of the model holds for later calls."""
        try:
            return _with_outputs_copied(self._captured())
        except _NeedsGradients:
            self.needs_gradients = True
        except PendingUnbackedSymbolNotFound:  # autograd takes a slice again, and capture gives it new sizes
            if self.freezes_weights:
                raise
            self.freezes_weights = True
        raise conditions.Again

    def _captured(self) -> ExportedProgram:
        watch = contextlib.nullcontext if self.needs_gradients else _WatchingForGradients
        with (
            _silent_unless_it_succeeds(),
            state.restored(self.model),
            vision.without_loops(),
            internals.tracing_gradients() if self.needs_gradients else contextlib.nullcontext(),
            _frozen(self.model) if self.freezes_weights else contextlib.nullcontext(),
        ):
            return _respelled_capture(self.model, self.args, self.kwargs, self.shapes, self.strict, watch)


@contextlib.contextmanager
def _frozen(model: torch.nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for weight in model.parameters():
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        yield


def _respelled_capture(
    model: torch.nn.Module, args: Any, kwargs: Any, shapes: Any, strict: bool, watch: Callable[[], Any]
) -> ExportedProgram:
    if strict:  # it traces a mode that is already active
        with Respelling(), internals.plain_recurrent_layers():
            return internals.capture(model, args, kwargs, shapes, strict)
    # Here the mode must start inside `forward`, to come before those of the tracer.
    forward: Callable[..., Any]
    if isinstance(model, torch.fx.GraphModule):  # whose `forward` the tracer would not call
        vars(twin := torch.nn.Module()).update(vars(model))
        forward = types.MethodType(type(model).forward, twin)
    else:
        forward = (twin := copy.copy(model)).forward

    @functools.wraps(forward)
    def respelled_forward(*args: Any, **kwargs: Any) -> Any:
        with watch(), Respelling():
            return forward(*args, **kwargs)

    twin.forward = respelled_forward
    return internals.capture(twin, args, kwargs, shapes, strict)


def _with_outputs_copied(program: ExportedProgram) -> ExportedProgram:
    """The exporter makes an output that is a view again, and then loses track of a slice's size from data."""
    graph = program.graph
    if any(
        node.meta.get("unbacked_bindings") for node in graph.find_nodes(op="call_function", target=aten.slice.Tensor)
    ):
        for node in graph.output_node().all_input_nodes:
            if getattr(node.target, "is_view", False):
                with graph.inserting_before(node):
                    view = graph.node_copy(node)
                node.replace_all_uses_with(view, lambda user: user.op != "output")
                graph.output_node().prepend(node)
                node.target, node.args, node.kwargs = aten.clone.default, (view,), {}
                node.meta.pop("unbacked_bindings", None)
        program.graph_module.recompile()
    return program


@contextlib.contextmanager
def _silent_unless_it_succeeds() -> Iterator[None]:
    """PyTorch prints and logs the graph that it gives up on."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.ERROR))
    try:
        with contextlib.redirect_stderr(io.StringIO()) as printed:
            yield
    finally:
        logging.disable(level)
    sys.stderr.write(printed.getvalue())
