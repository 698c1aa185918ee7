"""Every use of a private part of torch. The tests in tests/exporter/torch_private/ pin each one.

patches.py replaces functions for the length of an export, frames.py reads the call stack, symbols.py reads what
capture knows about sizes, graphs.py reads and edits FX graphs, and tracer.py steers the tracer that makes them.
This module only gives names to private objects.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.onnx._internal.exporter import _errors
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["CaptureError", "ConversionError", "assume", "pytree"]

CaptureError = _errors.TorchExportError
ConversionError = _errors.ConversionError
FakeTensor = torch._subclasses.FakeTensor
assume = torch._check
set_grad_enabled = torch._C._set_grad_enabled
row_bounds = torch._convert_indices_from_coo_to_csr
grouped_mm = torch._grouped_mm
pad_sequence: Callable[..., torch.Tensor] = torch._C._nn.pad_sequence
is_always_contiguous = torch._prims_common.is_contiguous_for_memory_format_or_false
square_root = torch._sym_sqrt  # type: ignore[attr-defined]
tensor_of_numbers = torch._refs.tensor

# Forces meet these, and the exporter does not apply their decompositions.
UNTRANSLATED_GRADIENTS = {
    op: torch._decomp.decomposition_table[op]
    for op in (torch.ops.aten.silu_backward.default, torch.ops.aten.mish_backward.default)
}


class Observer(TorchDispatchMode):
    """A dispatch mode for an eager run. Under a plain one, `torch.compile` gives up on a function for good."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def set_grad_enabled_unseen(mode: bool) -> None:
    """Capture would move what follows into a graph of its own, where no condition can look at it."""
    with torch._C.DisableTorchFunction():
        set_grad_enabled(mode)


def is_fake(thing: object) -> bool:
    """Whether this is a tensor of capture, which has sizes and no data."""
    return isinstance(thing, FakeTensor)


def added_attributes(fake: torch.Tensor) -> dict[str, Any]:
    """Those of a fake tensor that are not capture's own."""
    return {name: x for name, x in vars(fake).items() if name[0] != "_" and name not in FakeTensor.__annotations__}


def has_own_example(model: torch.nn.Module) -> bool:
    """Whether this is a `torch.onnx.ExportableModule`, which torch 2.11 lacks."""
    return isinstance(model, getattr(torch.onnx, "ExportableModule", ()))


def result_count(overload: Any) -> int:
    return len(overload._schema.returns)


def parameter_names(overload: Any) -> list[str]:
    return [argument.name for argument in overload._schema.arguments]


def written_tensors(overload: Any, args: Any, kwargs: Any, kind: type = torch.Tensor) -> list[Any]:
    """The arguments that a call changes in place. Batch norm updates its statistics without declaring that."""
    if isinstance(overload, torch._ops.HigherOrderOperator):
        return []
    given = dict(zip(parameter_names(overload), args, strict=False)) | kwargs
    names = [x.name for x in overload._schema.arguments if x.alias_info and x.alias_info.is_write]
    written = [given.get(name) for name in (*names, "running_mean", "running_var")]
    return [x for x in pytree.tree_leaves(written) if isinstance(x, kind)]


def op_infos() -> list[Any]:
    from torch.testing._internal.common_methods_invocations import op_db  # takes seconds

    return op_db


def version_of(x: torch.Tensor) -> int:
    """It changes with each write."""
    return x._version


def is_tracing_gradients() -> bool:
    """Whether capture records ops below autograd, as it does for a model that computes gradients."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def require(condition: torch.Tensor, message: str) -> None:
    """An assertion on data, which becomes a run-time check."""
    torch._assert_async(condition, message)


def as_a_size(number: torch.Tensor) -> Any:
    size = number.item()
    torch._check(size >= 0)
    return size
