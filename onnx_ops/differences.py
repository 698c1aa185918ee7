"""How far one array is from another."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Relative and absolute, with room for sums taken in another order. Other types must be equal.
_TOLERANCES = {"float64": 1e-7, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


def tolerance(dtype: np.dtype[Any]) -> float:
    return _TOLERANCES.get(dtype.name, 0.0)


def scale(x: NDArray[Any]) -> float:
    """The magnitude to which an absolute tolerance is relative: the largest, or above 1 a typical one.

    A few huge numbers, such as those that fill a masked score, must not hide the errors of all others.
    """
    magnitudes = np.abs(x.astype(np.float64))
    distinct = np.unique(magnitudes[np.isfinite(magnitudes)])
    return float(min(distinct[-1], max(distinct[(distinct.size - 1) // 2], 1))) if distinct.size else 0.0


def distance(got: NDArray[Any], want: NDArray[Any]) -> float:
    return (difference(got, want, 0.0, 0.0) or (0.0,))[0]


def difference(got: NDArray[Any], want: NDArray[Any], rtol: float | None, atol: float) -> tuple[float, str] | None:
    """The largest error and a description, unless the two agree. The default `rtol` goes by the type."""
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return float("inf"), f"got {got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}"
    if "float" in want.dtype.name:
        rtol = tolerance(want.dtype) if rtol is None else rtol
        got, want = got.astype(np.float64), want.astype(np.float64)
        wrong = np.asarray(~np.isclose(got, want, rtol, atol, equal_nan=True))
    else:
        wrong = np.asarray(got != want)
    if not wrong.any():
        return None
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(abs(got.astype(np.float64) - want.astype(np.float64)), nan=np.inf, posinf=np.inf)
    worst = tuple(map(int, np.unravel_index(np.where(wrong, errors, -1).argmax(), want.shape)))
    # Python's integers keep a difference between large int64 values exact.
    error = float(errors[worst]) or float(abs(got[worst].item() - want[worst].item()))
    where = f"at {list(worst)}: got {got[worst].item()}, expected {want[worst].item()}"
    return error, f"{int(wrong.sum())} of {want.size} elements differ, by up to {error:.4g} {where}"
