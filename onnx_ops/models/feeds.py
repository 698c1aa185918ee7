"""Inputs for an ONNX model: read from an .npz file, or drawn at random, and held against what the model declares."""

from __future__ import annotations

import dataclasses
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

Feed = dict[str, NDArray[Any]]

DEFAULT_SIZE = 16
_SAFE_INDICES = (0, 2)  # valid along nearly any axis


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    dims: tuple[int | str, ...] | None  # a dynamic size has its name, or "?"

    def __str__(self) -> str:
        return f"{self.dtype}[{'...' if self.dims is None else ', '.join(map(str, self.dims))}]"


def inputs_of(model: onnx.ModelProto) -> list[Input]:
    """Those that a run needs: one with an initializer has a default."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [_input(entry) for entry in model.graph.input if entry.name not in weights]


def _input(entry: onnx.ValueInfoProto) -> Input:
    tensor = entry.type.tensor_type
    if tensor.elem_type in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        raise ValueError(f"input {entry.name!r} is no tensor of numbers, so it cannot be fed")
    dims = tuple(
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or "?" for x in tensor.shape.dim
    )
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    return Input(entry.name, dtype, dims if tensor.HasField("shape") else None)


def read(path: Path, inputs: Sequence[Input]) -> Feed:
    """Arrays go by their names. Those that were saved with none go in order."""
    if not path.is_file():
        raise FileNotFoundError(f"no file of inputs at {path}")
    try:
        with path.open("rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file))
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise ValueError(f"{path} is no .npz file of numbers ({error}): save the inputs with numpy.savez") from None
    in_order = {f"arr_{place}": x.name for place, x in enumerate(inputs)}
    return {in_order.get(name, name): array for name, array in arrays.items()}


def drawn(
    inputs: Sequence[Input],
    sizes: Mapping[str, int],
    shapes: Mapping[str, tuple[int, ...]],
    ranges: Mapping[str, tuple[float, float]],
    seed: int,
) -> Feed:
    """`sizes` go by the names of dynamic sizes, and `shapes` and `ranges` by those of the inputs."""
    _require_among([*shapes, *ranges], [x.name for x in inputs], "input")
    named = [dim for x in inputs for dim in x.dims or () if isinstance(dim, str) and dim != "?"]
    _require_among(list(sizes), list(dict.fromkeys(named)), "dynamic size")
    generator = np.random.default_rng(seed)
    return {
        x.name: _values(x, shapes[x.name] if x.name in shapes else _shape(x, sizes), ranges.get(x.name), generator)
        for x in inputs
    }


def _require_among(given: Sequence[str], known: Sequence[str], what: str) -> None:
    for name in given:
        if name not in known:
            raise ValueError(f"the model has no {what} {name!r}: it has {', '.join(known) or 'none'}")


def _shape(x: Input, sizes: Mapping[str, int]) -> tuple[int, ...]:
    if x.dims is None:
        raise ValueError(f"input {x.name!r} has no declared rank: give it one with --shape")
    return tuple(dim if isinstance(dim, int) else sizes.get(dim, DEFAULT_SIZE) for dim in x.dims)


def _values(
    x: Input, shape: tuple[int, ...], limits: tuple[float, float] | None, generator: np.random.Generator
) -> NDArray[Any]:
    if x.dtype.kind not in "biu":
        return np.asarray(generator.uniform(*limits, shape) if limits else generator.normal(size=shape), x.dtype)
    low, high = limits or _SAFE_INDICES
    try:
        return np.asarray(generator.integers(int(low), int(high), shape, x.dtype))
    except ValueError:
        raise ValueError(f"input {x.name!r} is {x.dtype}, which cannot range from {low:g} to {high:g}") from None


def require_fit(feed: Feed, inputs: Sequence[Input], file: Path) -> None:
    for x in inputs:
        if x.name not in feed:
            raise ValueError(f"input {x.name!r} of {file} is missing: there are {', '.join(feed) or 'none'}")
        array = feed[x.name]
        if array.dtype != x.dtype or not _fits(array.shape, x.dims):
            raise ValueError(f"input {x.name!r} of {file} is {x}, but was given {array.dtype}{list(array.shape)}")
    _require_among(list(feed), [x.name for x in inputs], "input")


def _fits(shape: tuple[int, ...], dims: tuple[int | str, ...] | None) -> bool:
    if dims is None:
        return True
    return len(shape) == len(dims) and all(isinstance(x, str) or x == n for x, n in zip(dims, shape, strict=True))
