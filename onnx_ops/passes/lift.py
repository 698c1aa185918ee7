"""What a rule makes of a node that it recognises."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from onnxscript import ir

from onnx_ops.aten.registry import OPS
from onnx_ops.graph.expression import Tensor
from onnx_ops.passes.patterns import Bounds, Tensors

REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


@dataclasses.dataclass(frozen=True)
class Lift:
    """The node's result is `lower` of the tensors of these values, transposed into `order` if there is one."""

    values: Sequence[ir.Value]
    lower: Callable[[Tensors], Tensor]
    order: Sequence[int] = ()


def aten(overload: str, *args: object, **kwargs: object) -> Tensor:
    result = OPS[overload].lowering(*args, **kwargs)
    assert isinstance(result, Tensor)
    return result


def bound_values(bounds: Bounds) -> list[ir.Value]:
    return [x for x in bounds if isinstance(x, ir.Value)]


def resolved(bounds: Sequence[int | ir.Value | None], tensors: Tensors) -> list[Tensor | int | None]:
    return [tensors[x] if isinstance(x, ir.Value) else x for x in bounds]
