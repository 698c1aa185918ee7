"""The decompositions that take the place of torchlib's translations.

A fix takes an op's arguments, before type promotion. It returns the result, or NotImplemented to leave the op as it is.
Within a fix, a call of the same op goes to torchlib.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from onnx_ops import targets
from onnx_ops.exporter.torch_private import pytree

Fix = Callable[..., Any]
Table = Mapping[Any, Fix]
_Fix = TypeVar("_Fix", bound=Fix)

BY_PYTORCH = object()  # a fix returns this to have PyTorch's own decomposition used
_FIXES: dict[Any, list[Fix]] = collections.defaultdict(list)


def fixes(*overloads: Any) -> Callable[[_Fix], _Fix]:
    def register(fix: _Fix) -> _Fix:
        for overload in overloads:
            _FIXES[overload].append(fix)
        return fix

    return register


def overloads() -> set[Any]:
    return set(_FIXES)


def decompositions_for(settings: targets.Settings) -> Callable[[Table, Table], Table]:
    def decompositions(usual: Table, of_pytorch: Table) -> Table:
        """`usual` is the exporter's table. `of_pytorch` also has the ops that torchlib translates."""
        return {op: _first_of(found, settings, usual.get(op), of_pytorch.get(op)) for op, found in _FIXES.items()}

    return decompositions


def _first_of(candidates: list[Fix], settings: targets.Settings, usual: Fix | None, of_pytorch: Fix | None) -> Fix:
    is_running = False

    def decompose(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_running
        is_complex = any(isinstance(x, Tensor) and x.is_complex() for x in pytree.tree_leaves(args))
        for fix in () if is_running or is_complex else candidates:
            is_running = True
            try:
                with targets.selected(settings):
                    result = fix(*args, **kwargs)
                result = of_pytorch(*args, **kwargs) if result is BY_PYTORCH and of_pytorch else result
            finally:
                is_running = False
            if result is not NotImplemented and result is not BY_PYTORCH:
                return result
        return usual(*args, **kwargs) if usual else NotImplemented

    return decompose


def promoted(left: Any, right: Any) -> tuple[Tensor, Tensor]:
    """Two operands as tensors of their result's type. One may be a number."""
    dtype, device = torch.result_type(left, right), (left if isinstance(left, Tensor) else right).device
    first, second = (
        x.to(dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype, device=device)
        for x in (left, right)
    )
    return first, second


def in_full_precision(fix: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Have a function of one or two operands compute in float32 at least, as PyTorch does."""

    @functools.wraps(fix)
    def widened(*given: Any) -> Tensor:
        operands = promoted(*given) if len(given) == 2 else given
        dtype = operands[0].dtype if operands[0].is_floating_point() else torch.get_default_dtype()
        return fix(*(x.to(torch.promote_types(dtype, torch.float32)) for x in operands)).to(dtype)

    return widened
