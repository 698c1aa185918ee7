"""Searching for sizes of the inputs at which some conditions hold. It may miss some that exist."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import sympy
from numpy.typing import NDArray

from onnx_ops.exporter import formulas
from onnx_ops.exporter.sizes import Values

_SWEPT = 2**14  # every size below this is tried, for one variable at a time
_SMALL = 40  # and every pair of sizes below this
_DRAWS = 20_000
_MOST_PAIRS = 15

Candidates = dict[Any, NDArray[np.int64]]


def find(example: Values, conditions: Sequence[Any]) -> dict[Any, int] | None:
    """Sizes close to the example's. 1 and then 0 come last, as they take the most special cases in PyTorch."""
    conditions = [x for x in conditions if formulas.can_be_computed(x) and x.free_symbols <= example.keys()]
    derived = _derived(conditions)
    free = sorted({x for condition in conditions for x in condition.xreplace(derived).free_symbols}, key=str)
    best, least_cost = None, np.inf
    for changes in _candidates(example, free, _landmarks(conditions)):
        count = max(map(len, changes.values()), default=1)
        values = {x: np.broadcast_to(changes.get(x, size), count) for x, size in example.items()}
        values |= {x: np.broadcast_to(formulas.computed(term, values), count) for x, term in derived.items()}
        values = _satisfying(
            values, [*conditions, *(sympy.Ge(x, 0, evaluate=False) for x in values if x.is_nonnegative)]
        )
        costs = sum((_cost(sizes, example[x]) for x, sizes in values.items()), np.zeros(1))
        if costs.size and costs.min() < least_cost:
            best, least_cost = {x: int(sizes[costs.argmin()]) for x, sizes in values.items()}, costs.min()
    return best


def _derived(conditions: Sequence[Any]) -> dict[Any, Any]:
    """The variables that an equation gives in terms of others, and that a search would hardly hit."""
    found: dict[Any, Any] = {}
    for equation in (condition for condition in conditions if isinstance(condition, sympy.Eq)):
        for one, other in itertools.permutations(side.xreplace(found) for side in equation.args):
            if one.is_Symbol and one not in other.free_symbols and other.is_integer:
                found = {x: term.xreplace({one: other}) for x, term in found.items()} | {one: other}
                break
    return found


def _landmarks(conditions: Sequence[Any]) -> NDArray[np.int64]:
    """Sizes near the numbers in the conditions, near their products, and near powers of two."""
    numbers = {abs(int(x)) for condition in conditions for x in condition.atoms(sympy.Number) if abs(x) < 2**31}
    numbers |= {a * b for a in numbers for b in numbers if a * b < 2**31} | {2**power for power in range(31)}
    return np.unique(np.abs(np.add.outer(sorted(numbers), [-1, 0, 1])))


def _candidates(example: Values, free: Sequence[Any], landmarks: NDArray[np.int64]) -> Iterator[Candidates]:
    yield {}
    sweep, grid = np.union1d(np.arange(_SWEPT), landmarks), np.union1d(np.arange(_SMALL), landmarks[:200])
    for variable in free:
        yield {variable: sweep if variable.is_nonnegative else np.union1d(sweep, -sweep)}
    if len(free) < 2:
        return
    yield dict.fromkeys(free, sweep)
    for pair in itertools.islice(itertools.combinations(free, 2), _MOST_PAIRS):
        axes = (np.union1d(grid, np.abs(example[x] + np.arange(-_SMALL, _SMALL))) for x in pair)
        yield dict(zip(pair, (sizes.ravel() for sizes in np.meshgrid(*axes)), strict=True))
    random = np.random.default_rng(0)
    yield {x: np.where(random.random(_DRAWS) < 0.5, example[x], random.choice(grid, _DRAWS)) for x in free}


def _satisfying(values: Candidates, conditions: Sequence[Any]) -> Candidates:
    for condition in conditions:
        holds = formulas.computed(condition, values)
        if not holds.all():
            values = {x: sizes[np.broadcast_to(holds, sizes.shape)] for x, sizes in values.items()}
    return values


def _cost(sizes: NDArray[np.int64], example: int) -> NDArray[np.float64]:
    distance = np.abs(np.log1p(np.abs(sizes)) - np.log1p(abs(example)))
    return (sizes != example) * (1 + distance + 100 * (sizes == 1) + 10_000 * (sizes <= 0))
