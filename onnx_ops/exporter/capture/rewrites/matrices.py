"""Determinants, inverses and linear systems of small matrices, such as a crystal's cell, with their gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onnx_ops.exporter import torch_private

_LARGEST_EXPANDED, _LARGEST_ELIMINATED = 3, 16


def _is_small(x: Any, largest: int) -> bool:
    is_square = x.ndim >= 2 and all(isinstance(n, int) for n in x.shape[-2:]) and x.shape[-1] == x.shape[-2]
    return is_square and 0 < x.shape[-1] <= largest and x.dtype in (torch.float32, torch.float64)


def _determinant(A: Tensor, **options: Any) -> Any:
    if options or not _is_small(A, _LARGEST_EXPANDED):
        return NotImplemented
    if A.shape[-1] == 1:
        return A[..., 0, 0].clone()
    if A.shape[-1] == 2:
        return A[..., 0, 0] * A[..., 1, 1] - A[..., 0, 1] * A[..., 1, 0]
    first, second, third = A.unbind(-2)
    normal = second.roll(-1, -1) * third.roll(1, -1) - second.roll(1, -1) * third.roll(-1, -1)
    return (first * normal).sum(-1)


def _eliminated(op: str, matrix: Tensor, right: Tensor) -> Tensor:
    """Gauss-Jordan elimination with partial pivoting."""
    size, batch = matrix.shape[-1], torch.broadcast_shapes(matrix.shape[:-2], right.shape[:-2])
    rows = torch.cat([x.expand(*batch, -1, -1) for x in (matrix, right)], -1)
    numbers, pivots = torch.arange(size, device=matrix.device)[:, None], []
    for column in range(size):
        best = rows[..., column:, column, None].detach().abs().argmax(-2, keepdim=True) + column
        own, chosen = rows[..., column, None, :], rows.gather(-2, best.expand(*batch, 1, rows.shape[-1]))
        rows = torch.where(numbers == best, own, rows)
        pivots.append(chosen[..., column, None])
        scaled = chosen / pivots[-1]
        rows = torch.where(numbers == column, scaled, rows - rows[..., column, None] * scaled)
    torch_private.require((torch.cat(pivots, -1) != 0).all(), f"{op}: the matrix is singular")
    return rows[..., size:]


def _inverse(A: Tensor, **options: Any) -> Any:
    if options or not _is_small(A, _LARGEST_ELIMINATED):
        return NotImplemented
    return _eliminated("linalg.inv", A, torch.eye(A.shape[-1], dtype=A.dtype, device=A.device))


def _solve(A: Tensor, B: Tensor, *, left: bool = True, **options: Any) -> Any:
    if options or not _is_small(A, _LARGEST_ELIMINATED) or A.dtype != B.dtype:
        return NotImplemented
    if B.ndim == 1 or (B.ndim == A.ndim - 1 and B.shape == A.shape[:-1]):
        return _eliminated("linalg.solve", A, B[..., None])[..., 0] if left else NotImplemented
    return _eliminated("linalg.solve", A, B) if left else _eliminated("linalg.solve", A.mT, B.mT).mT


RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.linalg.det, torch.det, Tensor.det), _determinant),
    **dict.fromkeys((torch.linalg.inv, torch.inverse, Tensor.inverse), _inverse),
}
RULES[torch.linalg.solve] = _solve
