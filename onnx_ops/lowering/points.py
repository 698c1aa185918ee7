"""Neighbour search and farthest point sampling, as docs/reference/custom-ops.md specifies them.

Points are the rows of a matrix, and bounds cut them into clouds. Without a kernel, a loop compares a few queries at a
time with the points of their clouds, so that memory stays linear.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
from collections.abc import Callable

from onnx_ops import targets
from onnx_ops.formats.families import DOUBLE, FLOAT, PointSearch
from onnx_ops.graph import control, emit, guards
from onnx_ops.graph.expression import (
    INT64,
    Dim,
    Size,
    Tensor,
    at_most,
    binary,
    cast,
    constant,
    larger,
    measure,
    smaller,
    vector,
)
from onnx_ops.lowering.ordering import search
from onnx_ops.lowering.ragged import bounds as group_bounds

_QUERIES_AT_ONCE = 128
_FEW_AXES = 4  # with more, a matrix product is faster than the differences
# As keys of TopK, which on CUDA cannot take infinity.
_HUGE, _NOT_A_NUMBER, _NO_POINT = 1e300, 1e301, 1e302
_MAGNIFICATION = 2.0**200  # which takes any positive float32 far above 1


@dataclasses.dataclass(frozen=True)
class Clouds:
    points: Tensor
    bounds: Tensor

    def checked(self) -> Clouds:
        cause = "the batch must be sorted, and its bounds must stay within the points"
        return Clouds(self.points, group_bounds.checked(cast(self.bounds, INT64), self.points.shape[0], cause))


def nearest(points: Clouds, queries: Clouds, count: Dim) -> Tensor:
    """For each query, so many points of its cloud by rising distance, and then -1."""
    points, queries = _checked(points, queries)
    shape = queries.points.shape[0], count
    if targets.settings().has_kernels:
        return _by_kernel("Nearest", shape, vector([count]), points, queries)

    def of_a_stretch(stretch: _Stretch) -> Tensor:
        keys = emit.where(stretch.is_own, _with_ties_broken(stretch.distances), _NO_POINT)
        keys = emit.concat([keys, emit.full((keys.shape[0], count), _NO_POINT, DOUBLE)], 1)
        top = Tensor(DOUBLE, (), "TopK", (keys, vector([count])), {"axis": 1, "largest": 0})
        least, places = emit.outputs(top, [Tensor(dtype, (keys.shape[0], count)) for dtype in (DOUBLE, INT64)])
        return emit.where(least < _NO_POINT, places + stretch.first_point, -1)

    return _Stretch.concatenated(points, queries, of_a_stretch, 0, shape)


def _with_ties_broken(distances: Tensor) -> Tensor:
    """Keys in float64, with NaN last. On CUDA, TopK takes any of equal keys, so a float32 gets its column too."""
    keys, takes_its_column = cast(distances, DOUBLE), targets.current().minds_gpu and distances.dtype == FLOAT
    if takes_its_column:  # which a zero could not hold. The runtime would drop the addition of a tiny number.
        keys = keys * _MAGNIFICATION + 1
    keys = emit.where(emit.is_nan(distances), _NOT_A_NUMBER, binary("Min", keys, _HUGE))
    return keys * (cast(emit.iota(distances.shape[1]), DOUBLE) * 2.0**-51 + 1) if takes_its_column else keys


def within_radius(points: Clouds, queries: Clouds, squared_radius: Tensor, most: Dim, skips_itself: Dim) -> Tensor:
    """A row of queries and a row of points, in ascending order. A query keeps at `most` its first points."""
    points, queries = _checked(points, queries)
    limit = emit.reshape(cast(squared_radius, points.points.dtype), (1,))

    def of_a_stretch(stretch: _Stretch) -> Tensor:
        firsts = emit.placed(vector([stretch.first_query, stretch.first_point]), 0, 2)
        pairs = emit.nonzero(stretch.is_own & (stretch.distances < limit)) + firsts
        query, point = (emit.gather(pairs, 0, constant(row)) for row in (0, 1))
        is_itself = cast(query.equals(point), INT64) * skips_itself > 0
        pairs = emit.gather(pairs, 1, emit.true_positions(~is_itself))
        query = emit.gather(pairs, 0, constant(0))
        places = emit.iota(query.numel) - search.first_place(query, query, right=False)
        return emit.gather(pairs, 1, emit.true_positions(places < most))

    if targets.settings().has_kernels:
        found = _by_kernel("Radius", (2, 0), vector([most, skips_itself]), points, queries, limit)
    else:
        found = _Stretch.concatenated(points, queries, of_a_stretch, 1, (2, 0))
    return dataclasses.replace(found, shape=(2, Size.fresh(measure(found, 1))))


def _checked(points: Clouds, queries: Clouds) -> tuple[Clouds, Clouds]:
    guards.ensure_equal(points.points.shape[1:], queries.points.shape[1:], "all points must have equally many axes")
    guards.ensure_equal(points.bounds.shape, queries.bounds.shape, "both batches must have equally many clouds")
    return points.checked(), queries.checked()


def _by_kernel(
    query: str, shape: tuple[Dim, ...], settings: Tensor, points: Clouds, queries: Clouds, *more: Tensor
) -> Tensor:
    given = settings, points.points, points.bounds, queries.points, queries.bounds, *more
    return PointSearch(points.points.dtype, query).call(shape, given)


@dataclasses.dataclass(frozen=True)
class _Stretch:
    """Some neighbouring queries, against all the points of their clouds."""

    first_query: Dim
    first_point: Dim
    distances: Tensor  # squared
    is_own: Tensor  # whether the two share a cloud

    @staticmethod
    def concatenated(
        points: Clouds, queries: Clouds, work: Callable[[_Stretch], Tensor], axis: int, shape: tuple[Dim, ...]
    ) -> Tensor:
        count = queries.points.shape[0]
        # A query outside every cloud gets an empty range.
        clouds = search.first_place(queries.bounds, emit.iota(count), right=True)
        first, last = (emit.sliced(points.bounds, 0, *cut, 1) for cut in ((0, 1), (-1, emit.END)))
        starts = emit.lookup(emit.concat([first, points.bounds], 0), clouds)
        ends = emit.lookup(emit.concat([points.bounds, last], 0), clouds)

        def piece(step: Tensor) -> Tensor:
            front = emit.size_of(step) * _QUERIES_AT_ONCE
            length = smaller(count - front, _QUERIES_AT_ONCE)
            own, own_starts, own_ends = (
                emit.sliced(x, 0, front, front + length, length) for x in (queries.points, starts, ends)
            )
            low = emit.size_of(emit.sliced(own_starts, 0, 0, 1, 1))
            high = emit.size_of(emit.sliced(own_ends, 0, -1, emit.END, 1))
            numbers = emit.iota(high - low, start=low)
            is_own = ~(numbers < emit.placed(own_starts, 0, 2)) & (numbers < emit.placed(own_ends, 0, 2))
            distances = _squared_distances(own, emit.sliced(points.points, 0, low, high, high - low))
            return work(_Stretch(front, low, distances, is_own))

        return control.concat_loop((count + _QUERIES_AT_ONCE - 1) // _QUERIES_AT_ONCE, piece, axis, shape, INT64)


def _squared_distances(queries: Tensor, points: Tensor) -> Tensor:
    axes = points.shape[1]
    if isinstance(axes, int) and axes > _FEW_AXES and points.dtype == FLOAT:  # float64 has digits to spare
        left, right = cast(queries, DOUBLE), emit.swapped(cast(points, DOUBLE), 0, 1)
        norms = emit.placed(_sum(left * left, 1), 0, 2) + _sum(right * right, 0)
        return cast(emit.unary("Abs", norms - emit.matmul(left, right) * 2.0), FLOAT)
    return _by_differences(emit.placed(emit.swapped(queries, 0, 1), 0, 3), emit.moved(emit.placed(points, 1, 3), 2, 0))


def _by_differences(one: Tensor, other: Tensor) -> Tensor:
    """Their first axis holds the coordinates. A few are added in order, as the kernels do."""
    axes = one.shape[0]
    if not (isinstance(axes, int) and axes and at_most(axes, _FEW_AXES)):
        return _sum((one - other) * (one - other), 0)
    gaps = [emit.gather(one, 0, constant(axis)) - emit.gather(other, 0, constant(axis)) for axis in range(axes)]
    return functools.reduce(operator.add, (gap * gap for gap in gaps))


def _sum(x: Tensor, axis: int) -> Tensor:
    """On CUDA, the sum of an empty tensor needs `keepdims`."""
    total = Tensor(x.dtype, (), "ReduceSum", (x, constant([axis])), {"keepdims": 1})
    return Tensor(x.dtype, (*x.shape[:axis], *x.shape[axis + 1 :]), "Squeeze", (total, constant([axis])))


def farthest(clouds: Clouds, sample_bounds: Tensor, total: Dim) -> Tensor:
    """Each cloud's samples. They start from its first point, and each is the first that is farthest from all before."""
    clouds = clouds.checked()
    guards.ensure_equal(clouds.bounds.shape, sample_bounds.shape, "there must be a count of samples for each cloud")
    sample_bounds = group_bounds.checked(sample_bounds, total, "the counts of samples must not be negative")
    if targets.settings().has_kernels:
        given = vector([total]), clouds.points, clouds.bounds, sample_bounds
        return PointSearch(clouds.points.dtype, "Farthest").call((total,), given)
    (starts, ends), (firsts, lasts) = map(group_bounds.starts_and_ends, (clouds.bounds, sample_bounds))
    guards.ensure(emit.none_set(ends.equals(starts) & (firsts < lasts)), "an empty cloud has no samples")
    guards.ensure_equal((emit.total(lasts - firsts),), (total,), "the samples' bounds must span them")
    steps = _largest(lasts - firsts)
    chosen = _sampled(_padded(clouds.points, starts, ends), steps) + emit.placed(starts, 0, 2)
    is_wanted = emit.iota(steps) < emit.placed(lasts - firsts, 0, 2)
    return emit.relabeled(emit.lookup(emit.flatten(chosen), emit.true_positions(emit.flatten(is_wanted))), (total,))


def _largest(counts: Tensor) -> Dim:
    """In float64, as CUDA would round integers to float32."""
    return emit.size_of(emit.reduced("ReduceMax", cast(emit.concat([counts, constant([0])], 0), DOUBLE), 0))


def _padded(points: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """As [axes, clouds, points]. A short cloud repeats its first point, which is never farther than itself."""
    places = emit.placed(starts, 0, 2) + emit.iota(larger(_largest(ends - starts), 1))
    places = emit.where(places < emit.placed(ends, 0, 2), places, emit.placed(starts, 0, 2))
    spare = emit.full((1, points.shape[1]), 0, points.dtype)
    return emit.gather(emit.swapped(emit.concat([points, spare], 0), 0, 1), 1, places)


def _first_largest(keys: Tensor) -> Tensor:
    """Its column in each row. On CUDA, ArgMax takes any of equal keys."""
    rows, length = keys.shape
    if targets.current().minds_gpu:
        is_largest = keys.equals(emit.placed(emit.reduced("ReduceMax", keys, 1), 0, 2))
        keys = emit.where(is_largest, cast(emit.iota(length), DOUBLE) * -1.0, -_HUGE)
    return Tensor(INT64, (rows, 1), "ArgMax", (keys,), {"axis": 1, "keepdims": 1})


def _sampled(points: Tensor, steps: Dim) -> Tensor:
    """All clouds take each step together."""
    axes, clouds, length = points.shape
    turns = emit.iota(steps)

    def advance(step: Tensor, chosen: Tensor, latest: Tensor, distances: Tensor) -> tuple[Tensor, ...]:
        sample = emit.gather_elements(points, 2, emit.expand(latest, (axes, clouds, 1)))
        distances = binary("Min", distances, _by_differences(points, sample))
        return emit.where(turns.equals(step), latest, chosen), _first_largest(distances), distances

    start = (
        emit.full((clouds, steps), 0),
        emit.full((clouds, 1), 0),
        emit.full((clouds, length), math.inf, points.dtype),
    )
    return control.repeat(steps, start, advance)[0]
