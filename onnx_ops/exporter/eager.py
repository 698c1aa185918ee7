"""Running a model in eager PyTorch, as the reference of `verify` and of `export`'s own comparison."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray

from onnx_ops.exporter import libraries, objects
from onnx_ops.exporter.arrays import to_array, to_tensor
from onnx_ops.exporter.capture.state import State
from onnx_ops.exporter.torch_private import Observer, pytree, written_tensors


class _Undoing(Observer):
    """Saves each of the model's own tensors before an op first writes to it, and puts them back at the end."""

    def __init__(self, state: State) -> None:
        super().__init__()
        tensors = [x.thing for x in state.reach.found.values() if issubclass(type(x.thing), torch.Tensor)]
        self._own = {_storage(x): x for x in tensors if _storage(x)}
        self.saved: list[tuple[Any, Any]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in written_tensors(func, args, kwargs or {}):
            if self._own.pop(_storage(tensor), None) is not None:
                self.saved.append((tensor.untyped_storage(), tensor.untyped_storage().clone()))
        return func(*args, **(kwargs or {}))


def _storage(x: torch.Tensor) -> int:
    is_plain = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided
    return x.untyped_storage().data_ptr() if is_plain else 0


def run(model: Any, args: Any, kwargs: Any, state: State, mode: Any = None) -> Any:
    """The model's results, within a dispatch `mode` if there is one. Neither the model changes, nor the arguments."""
    try:
        return _run(model, (args, kwargs), state, mode, with_gradients=False)
    except RuntimeError as error:
        if "grad" not in str(error):
            raise
    return _run(model, (args, kwargs), state, mode, with_gradients=True)  # as for one that calls torch.autograd.grad


def _run(model: Any, arguments: Any, state: State, mode: Any, with_gradients: bool) -> Any:
    args, kwargs = pytree.tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), arguments
    )
    undoing = _Undoing(state)
    with state.restored(), torch.set_grad_enabled(with_gradients), libraries.choosing_as_the_file_does():
        try:
            with undoing, mode or contextlib.nullcontext():
                results = pytree.tree_leaves(model(*args, **kwargs))
            return [x.detach().clone() if isinstance(x, torch.Tensor) else x for x in results]
        finally:
            for storage, contents in undoing.saved:
                storage.copy_(contents)


def tensors_in(results: Sequence[Any]) -> list[torch.Tensor]:
    return [torch.as_tensor(result) for result in results if result is not None]


class Eager:
    name = "PyTorch"

    def __init__(self, model: Any) -> None:
        self._module = model.module() if isinstance(model, torch.export.ExportedProgram) else model
        self._state = State(self._module)

    def leaves(self, arguments: Sequence[Any], count: int) -> list[tuple[str | None, NDArray[Any]]]:
        """The arrays that an exported model of `count` inputs takes, each with its name if it is a keyword's."""
        args, kwargs = objects.opened(objects.split_keywords(self._module, arguments))
        named: list[tuple[str | None, Any]] = [(None, x) for x in pytree.tree_leaves(args)]
        for path, x in pytree.tree_flatten_with_path(kwargs)[0]:
            named.append((objects.name_of(path), x))
        found = [(name, x) for name, x in named if isinstance(x, torch.Tensor | int | float)]
        if len(found) != count:  # numbers are inputs only if they were exported as dynamic
            found = [(name, x) for name, x in found if isinstance(x, torch.Tensor)]
        return [(name, to_array(torch.as_tensor(x))) for name, x in found]

    def with_leaves(self, arguments: Sequence[Any], arrays: Sequence[NDArray[Any]]) -> Sequence[Any]:
        """The arguments with these arrays in place of those that `leaves` gives."""
        leaves, structure = pytree.tree_flatten(objects.opened(tuple(arguments)))
        has_numbers, coming = len(arrays) > sum(isinstance(x, torch.Tensor) for x in leaves), iter(arrays)

        def replaced(old: Any) -> Any:
            if not isinstance(old, torch.Tensor):
                return next(coming).item() if has_numbers and isinstance(old, int | float) else old
            new = to_tensor(next(coming)).to(old.device)
            return (torch.view_as_complex(new) if old.is_complex() else new).requires_grad_(old.requires_grad)

        return objects.Packaging(tuple(arguments)).closed(pytree.tree_unflatten(list(map(replaced, leaves)), structure))

    def outputs(self, arguments: Sequence[Any], _: Any) -> list[NDArray[Any]]:
        call = objects.split_keywords(self._module, arguments)
        args, kwargs = objects.opened(call)
        return list(
            map(to_array, tensors_in(run(objects.Packaging(call).opening(self._module), args, kwargs, self._state)))
        )
