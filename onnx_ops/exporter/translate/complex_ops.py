"""Decompositions of complex indexing into real indexing. Table entries never see complex tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from onnx_ops.errors import require_support
from onnx_ops.exporter import torch_private

aten = torch.ops.aten
_DATA = ("self", "src", "source", "values", "value", "fill")
_NONZERO = (aten.nonzero.default, aten.nonzero_numpy.default, aten.argwhere.default)
# What Python's indexing and assignment also turn into, and torchlib translates only for real tensors.
_COMPANIONS = (
    *(aten.alias.default, aten.diagonal.default, aten.expand.default, aten.unsqueeze.default),
    *(aten.fill.Scalar, aten.fill.Tensor, aten.lift_fresh_copy.default),
)


def decompositions(overloads: list[Any]) -> dict[Any, Callable[..., Any]]:
    return {overload: functools.partial(_decompose, overload) for overload in (*overloads, *_NONZERO, *_COMPANIONS)}


def take_inputs_as_pairs(program: torch.export.ExportedProgram) -> None:
    """Declare dynamic complex inputs as ONNX does, since the size of a complex tensor has no translation."""
    graph = program.graph
    inputs = graph.find_nodes(op="placeholder")
    for node in inputs:
        tensor = node.meta.get("val")
        if isinstance(tensor, torch.Tensor) and tensor.is_complex() and isinstance(tensor.numel(), torch.SymInt):
            with graph.inserting_after(inputs[-1]):
                restored = graph.call_function(aten.view_as_complex.default, (node,))
            node.replace_all_uses_with(restored, lambda user, restored=restored: user is not restored)
            with tensor.fake_mode:  # type: ignore[attr-defined]
                pairs = torch.empty(*tensor.shape, 2, dtype=tensor.dtype.to_real(), device=tensor.device)
            restored.meta["val"], node.meta["val"] = tensor, pairs
    program.graph_module.recompile()


def _decompose(overload: Any, *args: Any, **kwargs: Any) -> Any:
    x = args[0]
    if not (isinstance(x, torch.Tensor) and x.is_complex()):
        return NotImplemented
    given = dict(zip(torch_private.parameter_names(overload), args, strict=False)) | kwargs
    require_support(
        given.get("reduce") in (None, "add", "sum", "mean"),
        f"{overload.name()}(self={str(x.dtype).removeprefix('torch.')}{list(x.shape)}, reduce={given.get('reduce')!r}):"
        " complex values can be moved and added, but not multiplied or ordered",
    )
    pairs = torch.view_as_real(x.resolve_conj())
    # The size of these results depends on the data, so both parts must go through one op.
    if overload.overloadpacket in (aten.index, aten._unsafe_index):
        return _as_complex(overload(pairs, *args[1:], **kwargs))
    if overload == aten.masked_select.default:
        return _as_complex(_selected_pairs(pairs, given["mask"]))
    if overload in _NONZERO:
        return overload((pairs[..., 0] != 0) | (pairs[..., 1] != 0))

    parts = {name: _parts(given[name], x.dtype) for name in _DATA if name in given}
    if (alpha := complex(given.pop("alpha", 1))) != 1:
        real, imaginary = parts["source"]
        parts["source"] = real * alpha.real - imaginary * alpha.imag, real * alpha.imag + imaginary * alpha.real
    results = [overload(**given | {name: both[which] for name, both in parts.items()}) for which in (0, 1)]
    return _as_complex(torch.stack(results, -1))


def _selected_pairs(pairs: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    shape = torch.broadcast_shapes(pairs.shape[:-1], mask.shape)
    pairs, mask = pairs.expand(*shape, 2)[None], mask.expand(shape)[None]
    if isinstance(mask.numel(), int) and mask.numel() == 1:
        # PyTorch has recorded that masked_select may give two elements, and refuses a replacement that cannot.
        pairs, mask = torch.cat([pairs, pairs]), torch.cat([mask, torch.zeros_like(mask)])
    return aten.index.Tensor(pairs, [mask])


def _parts(value: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    if not isinstance(value, torch.Tensor):
        return (value.real, value.imag) if isinstance(value, complex) else (value, 0)
    if not value.is_complex():
        return value.to(dtype.to_real()), torch.zeros_like(value, dtype=dtype.to_real())
    pairs = torch.view_as_real(value.resolve_conj()).to(dtype.to_real())
    real, imaginary = (part.clone(memory_format=torch.contiguous_format) for part in (pairs[..., 0], pairs[..., 1]))
    return real, imaginary


def _as_complex(pairs: torch.Tensor) -> torch.Tensor:
    return torch.view_as_complex(pairs.contiguous())
