"""`torch.cdist`, and the nearest or near points that are picked from its result.

That result remembers its points. A `topk` or the `nonzero` of a threshold then searches among those, and unless the
model needs the matrix for something else, it is never computed.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onnx_ops.exporter import point_ops, torch_private

_NOTE = "_onnx_ops_distances"
_FEW_AXES = 4  # with more, a matrix product is faster than the differences
_MARGIN = 1.001  # of a search's radius, so that rounding loses no pair. The model's own comparison then decides.


def _norm(gaps: list[Tensor], p: float) -> Tensor:
    """Over these tensors and their last axes. Its gradient is 0 where the points coincide, as that of `cdist` is."""
    if math.isinf(p):
        return functools.reduce(torch.maximum, (gap.abs().amax(-1) for gap in gaps))
    terms = ((gap != 0).to(gap.dtype) if p == 0 else gap * gap if p == 2 else gap.abs() ** p for gap in gaps)
    total = functools.reduce(operator.add, (x.squeeze(-1) if len(gaps) > 1 else x.sum(-1) for x in terms))
    return total if p in (0, 1) else _root(total, p)


def _root(total: Tensor, p: float) -> Tensor:
    if not torch_private.is_tracing_gradients():
        return total.sqrt() if p == 2 else total ** (1 / p)
    return torch.where(total == 0, 0, torch.where(total == 0, 1, total) ** (1 / p))


def _between(one: Tensor, other: Tensor, p: float) -> Tensor:
    """Of points that broadcast. Few axes are taken one by one, so that no tensor is larger than the result."""
    axes = one.shape[-1]
    if isinstance(axes, int) and 0 < axes <= _FEW_AXES:
        return _norm([a - b for a, b in zip(one.split(1, -1), other.split(1, -1), strict=True)], p)
    return _norm([one - other], p)


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Any:
    if not (min(x1.ndim, x2.ndim) >= 2 and p >= 0 and x1.dtype == x2.dtype and x1.is_floating_point()):
        return NotImplemented  # for PyTorch's error
    torch_private.assume(x1.shape[-1] == x2.shape[-1])
    has_many_axes = not (isinstance(x1.shape[-1], int) and x1.shape[-1] <= _FEW_AXES)
    if p == 2 and has_many_axes and x1.dtype != torch.float64 and compute_mode != "donot_use_mm_for_euclid_dist":
        a, b = x1.double(), x2.double()  # which has digits to spare for the cancellation
        squares = a.square().sum(-1)[..., None] + b.square().sum(-1)[..., None, :] - 2 * (a @ b.mT)
        result = _root(squares.abs().to(torch.promote_types(x1.dtype, torch.float32)), 2).to(x1.dtype)
    else:
        result = _between(x1[..., :, None, :], x2[..., None, :, :], p)
    return _Distances(x1, x2).noted_on(result) if p == 2 and x1.ndim == x2.ndim else result


@dataclasses.dataclass(frozen=True)
class _Distances:
    """What a tensor is known to hold: a function of the Euclidean distances from `queries` to `points`."""

    queries: Tensor
    points: Tensor
    function: Callable[[Tensor], Tensor] = lambda distances: distances
    slope: int = 1  # 1 if the function rises, -1 if it falls, and 0 if it gives truth values
    reach: Tensor | float | None = None  # beyond which those are false
    is_plain: bool = True
    watched: tuple[tuple[Tensor, int], ...] = ()  # with their versions, as a write to any makes this note false

    def noted_on(self, result: Tensor, *others: Any) -> Tensor:
        if not torch.compiler.is_dynamo_compiling():
            tensors = [x for x in (result, self.queries, self.points, *others) if isinstance(x, Tensor)]
            watched = *self.watched, *((x, torch_private.version_of(x)) for x in tensors)
            setattr(result, _NOTE, dataclasses.replace(self, watched=watched))
        return result

    @staticmethod
    def of(x: Any) -> _Distances | None:
        note = None if torch.compiler.is_dynamo_compiling() else getattr(x, _NOTE, None)
        return note if note and all(torch_private.version_of(y) == version for y, version in note.watched) else None

    def flattened(self) -> tuple[torch.Size, Tensor, Tensor, tuple[Tensor, ...]]:
        """The batch, all queries and all points as matrices, and the arguments of a search."""
        batch = torch.broadcast_shapes(self.queries.shape[:-2], self.points.shape[:-2])
        queries, points = (x.expand(*batch, -1, -1).flatten(0, -2) for x in (self.queries, self.points))
        clouds = [
            (point_ops.coordinates(flat), point_ops.equal_clouds(math.prod(batch), x.shape[-2], x.device))
            for flat, x in ((points, self.points), (queries, self.queries))
        ]
        return batch, queries, points, (*clouds[0], *clouds[1])


def _monotonic(original: Any, input: Any, *args: Any) -> Any:
    """A negation, or a positive power."""
    known, is_negation = _Distances.of(input), original is operator.neg
    if not (
        known and known.slope and (is_negation or (known.is_plain and isinstance(args[0], int | float) and args[0] > 0))
    ):
        return NotImplemented
    slope = -known.slope if is_negation else known.slope
    note = dataclasses.replace(
        known, function=lambda x: original(known.function(x), *args), slope=slope, is_plain=False
    )
    return note.noted_on(original(input, *args))


def _topk(input: Any, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """The negation of NaN would be the largest, so falling functions need points without any."""
    known = _Distances.of(input)
    if not (known and dim % input.ndim == input.ndim - 1 and known.slope == (-1 if largest else 1)):
        return NotImplemented
    torch_private.assume(k <= input.shape[-1])
    batch, queries, points, clouds = known.flattened()
    if largest:
        torch_private.require((queries.sum() + points.sum()) * 0 == 0, "topk: a coordinate is NaN or infinite")
    table = point_ops.nearest(*clouds, k)
    values = known.function(_between(queries[:, None], points[table], 2))
    shape = *batch, input.shape[-2], k
    return torch.return_types.topk((values.view(shape), (table % input.shape[-1] if batch else table).view(shape)))


def _compared(compare: Any, input: Any, other: Any) -> Any:
    known = _Distances.of(input)
    is_a_number = isinstance(other, int | float | torch.SymFloat) or (isinstance(other, Tensor) and not other.ndim)
    if not (known and known.is_plain and is_a_number):
        return NotImplemented
    reach = other if compare in (operator.lt, operator.le) else None
    note = dataclasses.replace(known, function=lambda x: compare(x, other), slope=0, reach=reach, is_plain=False)
    return note.noted_on(compare(input, other), other)


def _both(input: Any, other: Any) -> Any:
    one, two = _Distances.of(input), _Distances.of(other)
    if not (
        one and two and not one.slope and not two.slope and one.queries is two.queries and one.points is two.points
    ):
        return NotImplemented
    note = dataclasses.replace(
        one,
        function=lambda x: one.function(x) & two.function(x),
        reach=two.reach if one.reach is None else one.reach,
        watched=one.watched + two.watched,
    )
    return note.noted_on(input & other)


def _nonzero(input: Any, *, as_tuple: bool = False) -> Any:
    known = _Distances.of(input)
    if not known or known.reach is None or (isinstance(known.reach, float) and math.isinf(known.reach)):
        return NotImplemented
    batch, queries, points, clouds = known.flattened()
    reach = known.reach if isinstance(known.reach, Tensor) else input.new_full((), known.reach, dtype=torch.float64)
    margin = max(_MARGIN, 1 + 8 * torch.finfo(points.dtype).eps)
    limit = (reach.detach().double() * margin).square() + torch.finfo(points.dtype).tiny
    query, point = point_ops.within_radius(*clouds, limit, torch.iinfo(torch.int64).max, False)
    (kept,) = known.function(_between(queries[query], points[point], 2)).nonzero(as_tuple=True)
    query, found = query[kept], [point[kept] % input.shape[-1] if batch else point[kept]]
    for length in reversed(input.shape[1:-1]):
        query, found = query.div(length, rounding_mode="trunc"), [query % length, *found]
    return (query, *found) if as_tuple else torch.stack([query, *found], 1)


def _where(condition: Any, *others: Any, **named: Any) -> Any:
    return NotImplemented if others or named else _nonzero(condition, as_tuple=True)


def _without_options(rule: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    return lambda *args, **options: NotImplemented if options else rule(*first, *args)


def _named(name: str) -> list[Any]:
    return [getattr(torch, name), getattr(Tensor, name), getattr(Tensor, f"__{name}__")]


RULES: dict[Any, Callable[..., Any]] = {
    torch.cdist: _cdist,
    **dict.fromkeys(_named("neg"), _without_options(_monotonic, operator.neg)),
    **dict.fromkeys(_named("pow"), _without_options(_monotonic, operator.pow)),
    **dict.fromkeys((torch.square, Tensor.square), _without_options(lambda x: _monotonic(operator.pow, x, 2))),
    **{
        x: _without_options(_compared, getattr(operator, name))
        for name in ("lt", "le", "gt", "ge", "ne")
        for x in _named(name)
    },
    **dict.fromkeys((Tensor.__and__, torch.logical_and, Tensor.logical_and), _without_options(_both)),
    **dict.fromkeys(
        (torch.topk, Tensor.topk), lambda *args, **named: NotImplemented if "out" in named else _topk(*args, **named)
    ),
    **dict.fromkeys(
        (torch.nonzero, Tensor.nonzero, torch.argwhere, Tensor.argwhere),
        lambda *args, **named: NotImplemented if "out" in named else _nonzero(*args, **named),
    ),
    torch.where: _where,
}
