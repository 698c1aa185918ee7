"""Choosing among the ways to lower one operation."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from onnx_ops import targets
from onnx_ops.lowering.expression import Tensor

# On a CPU, moving a row costs about as much as moving this many elements one by one.
SHORT_ROW = 4
# Below this many elements the number of nodes matters more than the speed of each.
SMALL = 4096
# From this many elements, a further node is repaid by writing an index for each as int32, not int64.
LARGE = 2**21


@dataclasses.dataclass(frozen=True)
class Strategy:
    name: str
    lower: Callable[[], Tensor]
    valid: bool = True
    fast: bool = True


def cheapest(*strategies: Strategy) -> Tensor:
    """Lower by the first strategy that is valid and fast, or failing that by the last valid one."""
    valid = [strategy for strategy in strategies if strategy.valid]
    forced = [strategy for strategy in valid if strategy.name in targets.current().forced]
    return (forced or [strategy for strategy in valid if strategy.fast] or valid[-1:])[0].lower()
