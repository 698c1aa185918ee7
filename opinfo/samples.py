"""The samples: PyTorch's own from `op_db`, and ours where those are thin."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from onnx_ops.exporter.torch_private import op_infos, pytree
from opinfo import arrangements, ragged

REAL_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
COMPLEX_DTYPES = ("complex64", "complex128")

_REDUCING = {"index_add", "index_put", "index_reduce", "put", "scatter", "scatter_add", "scatter_reduce"}
_REDUCING |= {"_unsafe_masked_index_put_accumulate"}
_MOVING = {"__getitem__", "index", "index_copy", "index_fill", "index_select", "gather", "take", "take_along_dim"}
_MOVING |= {"masked_fill", "masked_scatter", "masked_select", "nonzero", "_unsafe_masked_index"}
_MOVING |= {"narrow", "narrow_copy", "select", "slice", "select_scatter", "slice_scatter", "diagonal_scatter"}
_MOVING |= {"as_strided", "as_strided_scatter"}
_ORDERING = {"sort", "argsort", "kthvalue", "median", "cummax", "cummin"}
_UNIQUE = {"unique", "unique_consecutive"}
_COMPLEX = _REDUCING | _MOVING
_MOVING |= _ORDERING | _UNIQUE | {"searchsorted", "bucketize", "isin", "nonzero_static", "histc"}
_MOVING |= {"repeat_interleave", "pad_sequence"}
_REDUCING |= {"bincount", "segment_reduce", "embedding", "embedding_bag", "_grouped_mm"}
_EMBEDDINGS = ("embedding", "embedding_bag")
_OPINFO_NAMES = {"segment_reduce": "_segment_reduce"} | {op: f"nn.functional.{op}" for op in _EMBEDDINGS}
OPS = tuple(sorted(_REDUCING | _MOVING, key=lambda name: name.strip("_")))


@dataclasses.dataclass(frozen=True)
class Sample:
    op: str
    source: str  # "opinfo", "ours" or "errors"
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [x for x in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(x, torch.Tensor)]

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """The op's results for these tensors in place of the sample's own."""
        given = iter(tensors)
        args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _: next(given), (self.args, self.kwargs))
        return pytree.tree_leaves(self.function(*args, **kwargs))

    @property
    def reduces(self) -> bool:
        return self.op in _REDUCING

    @property
    def has_known_shape(self) -> bool:
        """Whether the result's shape follows from the arguments' shapes."""
        if self.op == "repeat_interleave":
            return len(self.tensors) == 1 or "output_size" in self.kwargs or self.tensors[1].numel() == 1
        if self.op == "_grouped_mm":  # the sizes of its groups count too
            return len(self.tensors) == 2
        masked = any(x.dtype in (torch.bool, torch.uint8) for x in self.tensors[1:])
        from_data = {"nonzero", "masked_select", "bincount", *_UNIQUE, *("index", "__getitem__") * masked}
        return self.op not in from_data

    @property
    def has_work(self) -> bool:
        """Whether no result is empty or constant. ONNX Runtime cannot capture a CUDA graph that returns such."""
        return self.source != "errors" and self.tensors[0].numel() > 1 and all(x.numel() for x in self(*self.tensors))

    @property
    def tie_axis(self) -> int | None:
        """The axis along which the last result may point at any of several equal values."""
        if self.op not in ("kthvalue", "median", "sort", "argsort") or self.kwargs.get("stable"):
            return None
        given = self.args[2 if self.op == "kthvalue" else 1 :]
        return given[0] if given else self.kwargs.get("dim", None if self.op == "median" else -1)

    def __str__(self) -> str:
        arguments = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.kwargs.items())]
        return f"{self.op}(\n  " + ",\n  ".join(arguments) + "\n)"


@functools.cache
def samples(op: str, dtype_name: str) -> list[Sample]:
    """Every sample of the op in that dtype, the same in each process."""
    dtype = getattr(torch, dtype_name)
    if dtype.is_complex and op not in _COMPLEX:
        return []
    torch.manual_seed(zlib.crc32(op.encode()))
    found = [sample for info in _infos(op) if dtype in info.supported_dtypes("cpu") for sample in _drawn(info, dtype)]
    found += [Sample(op, "ours", *call, {}) for call in (*arrangements.calls(op, dtype), *ragged.calls(op, dtype))]
    if dtype == torch.float32:
        errors = [
            error.sample_input for info in _infos(op) if info.error_inputs_func for error in info.error_inputs("cpu")
        ]
        # An exported graph has no `out` argument.
        found += [_sample(_infos(op)[0], "errors", given) for given in errors if "out" not in given.kwargs]
    return found


def _infos(op: str) -> list[Any]:
    # The inputs of the "partial_views" variant share storage that a model's inputs cannot carry.
    return [
        info
        for info in op_infos()
        if info.name == _OPINFO_NAMES.get(op, op) and info.variant_test_name != "partial_views"
    ]


def _drawn(info: Any, dtype: torch.dtype) -> Iterator[Sample]:
    # Reference inputs, where an op has them, begin with its sample inputs.
    for given in info.reference_inputs("cpu", dtype):
        yield _sample(info, "opinfo", given)


def _sample(info: Any, source: str, given: Any) -> Sample:
    args = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().contiguous().clone(), (given.input, *given.args))
    function = (lambda x, key: x[key]) if info.name == "__getitem__" else info.op
    op = next((op for op, name in _OPINFO_NAMES.items() if name == info.name), info.name)
    if op in _EMBEDDINGS:  # `max_norm` writes to the table
        return Sample(
            op, source, lambda table, *args, **kwargs: info.op(table.clone(), *args, **kwargs), args, dict(given.kwargs)
        )
    return Sample(op, source, function, args, dict(given.kwargs))
