"""Calls of Nearest, Radius and Farthest, and what the specification says of each."""

import itertools

import numpy as np

NAMES = [f"{query}_{dtype}" for query in ("Nearest", "Radius", "Farthest") for dtype in ("float", "double")]


def arguments(name, random, clouds=3, count=40, axes=3, special=True):
    """Small whole numbers, so that many distances tie and none is rounded."""
    dtype = np.float32 if name.endswith("float") else np.float64

    def cloud(size):
        points = random.integers(-6, 7, (size, axes)).astype(dtype)
        if special and not name.startswith("Farthest"):
            points = np.where(random.random(points.shape) < 0.03, dtype(np.nan), points)
        bounds = np.sort(random.integers(0, size + 1, clouds + 1))
        return [points, bounds if special else np.array([0, *bounds[1:-1], size][: clouds + 1])]

    points = cloud(count)
    if name.startswith("Farthest"):
        samples = np.cumsum([0, *np.minimum(np.ceil(np.diff(points[1]) * random.choice([0.3, 1.2])), 150)]).astype(
            np.int64
        )
        return [samples[-1:], *points, samples]
    queries = points if random.random() < 0.5 else cloud(min(count, 300) // 2)
    if name.startswith("Nearest"):
        return [np.array([random.choice([0, 1, 7, 70], p=[0.1, 0.2, 0.5, 0.2])]), *points, *queries]
    return [
        np.array([random.choice([0, 3, 2**62], p=[0.1, 0.5, 0.4]), random.integers(2)]),
        *points,
        *queries,
        np.array([9], dtype),
    ]


def _by_query(points, bounds, queries, query_bounds):
    for (low, high), (first, end) in zip(itertools.pairwise(bounds), itertools.pairwise(query_bounds), strict=True):
        for query in range(first, end):
            yield query, np.arange(low, high), np.square(points[low:high] - queries[query]).sum(1)


def expected(name, arrays):
    settings, points, bounds, *others = arrays
    if name.startswith("Nearest"):
        table = np.full((len(others[0]), settings[0]), -1)
        for query, numbers, distances in _by_query(points, bounds, *others):
            table[query, : len(numbers)] = numbers[np.argsort(distances, kind="stable")][: settings[0]]
        return table
    if name.startswith("Radius"):
        rows = _by_query(points, bounds, *others[:2])
        near = [(i, x[(far < others[2]) & ((x != i) | (not settings[1]))][: settings[0]]) for i, x, far in rows]
        return np.array([(query, point) for query, found in near for point in found], np.int64).reshape(-1, 2).T
    samples = []
    for (low, high), count in zip(itertools.pairwise(bounds), np.diff(others[0]), strict=True):
        distances = np.full(high - low, np.inf)
        for _ in range(count):
            samples.append(low + distances.argmax())
            distances = np.minimum(distances, np.square(points[low:high] - points[samples[-1]]).sum(1))
    return np.array(samples, np.int64)


def of_many_sizes(name, random):
    for clouds, count, axes in (
        (3, 40, 3),
        (0, 0, 3),
        (2, 0, 3),
        (1, 1, 1),
        (9, 300, 2),
        (2, 200, 7),
        (1, 4200, 3),
        (60, 5000, 3),
    ):
        yield arguments(name, random, clouds, count, axes, special=count < 1000 and random.random() < 0.7)


def bad_calls():
    """Each with a part of its message."""
    count, points, bounds, *_ = arguments("Nearest_float", np.random.default_rng(0), special=False)
    for own, cause in (
        ([0, 30, 20, 40], "must ascend"),
        ([0, 9, 9, 41], "must ascend"),
        ([0, 40], "equally many clouds"),
    ):
        yield "Nearest_float", [count, points, np.array(own), points, bounds], cause
    yield "Nearest_float", [count, points, bounds, points[:, :2], bounds], "equally many coordinates"
    yield "Nearest_float", [count, points[0], bounds, points, bounds], "must be 2-d"
    yield "Farthest_float", [np.array([1]), points, np.array([0, 0]), np.array([0, 1])], "empty cloud"
    yield "Farthest_float", [np.array([3]), points, np.array([0, 40]), np.array([0, 2])], "must span"
