"""Making inputs of other sizes from an example, for `verify`. Only the reference can tell whether they are valid."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Feed = Mapping[str, NDArray[Any]]
Shapes = Mapping[str, Sequence[int | str]]  # by input: each size, or its name if it is dynamic
Sizes = dict[str, int]

_JITTER = 0.05


def declared_shapes(session: Any) -> Shapes:
    return {
        entry.name: [f"{entry.name}.shape[{axis}]" if dim is None else dim for axis, dim in enumerate(entry.shape)]
        for entry in session.get_inputs()
    }


def trials(shapes: Shapes, feed: Feed) -> Iterator[list[Sizes]]:
    """Each is a change of sizes, and then what to try if that is not valid: the same for all that were equal to it."""
    example = {
        dim: size
        for name, dims in shapes.items()
        for dim, size in zip(dims, feed[name].shape, strict=False)
        if isinstance(dim, str)
    }
    for dim, old in example.items():
        alike = [other for other, size in example.items() if size == old]
        for new in sorted({0, 1, 2, old // 2, old + 1, 2 * old, 3 * old + 1} - {old}):
            yield [{dim: new}, *([dict.fromkeys(alike, new)] if len(alike) > 1 else [])]
    for dims in shapes.values():
        *_, height, width = [None, None, *(dim for dim in dims if isinstance(dim, str))]
        if height and width and example[height] != example[width]:
            yield [{height: example[width], width: example[height]}]
    if len(example) > 1:
        yield [{dim: 2 * size for dim, size in example.items()}]


def described(sizes: Sizes) -> str:
    return ", ".join(f"{dim}={size}" for dim, size in sizes.items())


def resized(shapes: Shapes, feed: Feed, sizes: Sizes) -> dict[str, NDArray[Any]]:
    changes = {
        (old, sizes[dim])
        for name, dims in shapes.items()
        for dim, old in zip(dims, feed[name].shape, strict=False)
        if dim in sizes
    }
    found = {}
    for name, dims in shapes.items():
        array = feed[name]
        for axis, dim in enumerate(dims):
            array = _stretched(array, axis, sizes[dim]) if dim in sizes else array
        found[name] = (
            _with_indices_in_range(array, changes) if array.dtype.kind in "iu" else _without_ties(array, feed[name])
        )
    return found


def _stretched(array: NDArray[Any], axis: int, length: int) -> NDArray[Any]:
    """It repeats or drops slices evenly, so that what was sorted stays so and keeps its ends."""
    if not array.shape[axis]:
        return np.zeros((*array.shape[:axis], length, *array.shape[axis + 1 :]), array.dtype)
    return array.take(np.linspace(0, array.shape[axis] - 1, length).round().astype(int), axis)


def _with_indices_in_range(array: NDArray[Any], changes: set[tuple[int, int]]) -> NDArray[Any]:
    """Integers that could be positions along an axis that shrinks are scaled with it."""
    for old, new in changes:
        if new < old and array.size and 0 <= array.min() <= array.max() <= old:
            array = (array.astype(np.int64) * new // old).astype(array.dtype)
    return np.asarray(array)


def _without_ties(array: NDArray[Any], example: NDArray[Any]) -> NDArray[Any]:
    """Repeated floats shrink a little, each by another share. Whole numbers, as in a mask, stay as they are."""
    if array.size <= example.size or array.dtype == bool:
        return array
    exact = array.astype(np.float64)
    factors = 1 - _JITTER * np.random.default_rng(0).random(array.shape)
    return np.where(exact == exact.round(), exact, exact * factors).astype(array.dtype)
