"""Eager PyTorch as the reference of `verify`."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from onnx_ops.exporter.arrays import to_array
from onnx_ops.exporter.internals import pytree


class Eager:
    name = "PyTorch"

    def __init__(self, model: Any) -> None:
        self._module = model.module() if isinstance(model, torch.export.ExportedProgram) else model

    def leaves(self, arguments: Sequence[Any], count: int) -> list[tuple[str | None, NDArray[Any]]]:
        """The arrays that an exported model of `count` inputs takes, each with its name if it is a keyword's."""
        args, kwargs = self._call(arguments)
        named: list[tuple[str | None, Any]] = [(None, x) for x in pytree.tree_leaves(args)]
        for path, x in pytree.tree_flatten_with_path(kwargs)[0]:
            named.append(("_".join(str(getattr(step, "key", getattr(step, "idx", step))) for step in path), x))
        found = [(name, x) for name, x in named if isinstance(x, torch.Tensor | int | float)]
        if len(found) != count:  # numbers are inputs only if they were exported as dynamic
            found = [(name, x) for name, x in found if isinstance(x, torch.Tensor)]
        return [(name, to_array(torch.as_tensor(x))) for name, x in found]

    def outputs(self, arguments: Sequence[Any], _: Any) -> list[NDArray[Any]]:
        try:
            return self._run(arguments, with_gradients=False)
        except RuntimeError:  # as from a model that calls torch.autograd.grad
            return self._run(arguments, with_gradients=True)

    def _run(self, arguments: Sequence[Any], with_gradients: bool) -> list[NDArray[Any]]:
        """On a copy, as a forward pass may write to its buffers and inputs. Weights are shared."""
        module = self._module
        weights = {id(weight): weight for weight in module.parameters()} if isinstance(module, torch.nn.Module) else {}
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), self._call(arguments)
        )
        with torch.set_grad_enabled(with_gradients):
            outputs = pytree.tree_leaves(copy.deepcopy(module, weights)(*args, **kwargs))
        return [to_array(torch.as_tensor(output)) for output in outputs if output is not None]

    def _call(self, arguments: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A dict at the end holds keywords, unless the model has no such parameters and takes the dict itself."""
        if arguments and isinstance(arguments[-1], dict):
            try:
                inspect.signature(getattr(self._module, "forward", self._module)).bind(*arguments[:-1], **arguments[-1])
                return tuple(arguments[:-1]), arguments[-1]
            except TypeError:
                pass
        return tuple(arguments), {}
