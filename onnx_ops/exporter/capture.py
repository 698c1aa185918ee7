"""From a module to an exported program, by the first of several captures that succeeds."""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import logging
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from onnx_ops.errors import TranslationError
from onnx_ops.exporter import conditions, internals, messages
from onnx_ops.exporter.spellings import Respelling
from onnx_ops.exporter.spellings.sparse import with_entries

aten = torch.ops.aten


def capture(model: torch.nn.Module, args: Any, kwargs: Any, shapes: Any) -> ExportedProgram:
    """Only strict capture can follow `int(tensor)`, and only the other can enter every kind of Python."""
    model, errors = with_entries(model), []
    for strict in (False, True):
        attempt = functools.partial(_respelled_capture, model, args, kwargs, shapes, strict)
        try:
            return _with_outputs_copied(conditions.settled(_silent_unless_it_succeeds()(attempt)))
        except TranslationError as error:
            raise messages.located(error) from None
        except Exception as error:
            errors.append(error)
    with contextlib.suppress(Exception), _silent_unless_it_succeeds():  # so that none fails that PyTorch alone takes
        return internals.capture(model, args, kwargs, shapes, strict=True)
    cause = messages.most_telling(*errors)
    raise messages.capture_failure(cause) from cause


def _respelled_capture(model: torch.nn.Module, args: Any, kwargs: Any, shapes: Any, strict: bool) -> ExportedProgram:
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
        with Respelling():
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
