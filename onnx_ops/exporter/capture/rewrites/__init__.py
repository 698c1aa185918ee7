"""Rewriting, while a model is captured, the calls that `torch.export` cannot trace or would trace wrongly.

A rule takes a torch function's arguments. It returns the result, or NotImplemented to let the call go on.
"""

from __future__ import annotations

from typing import Any

from torch.overrides import TorchFunctionMode

from onnx_ops.exporter.capture.rewrites import (
    distances,
    einsums,
    indexing,
    matrices,
    operators,
    pooling,
    shapes,
    sparse,
    truth,
)

_TABLES = [x.RULES for x in (sparse, distances, einsums, indexing, matrices, operators, pooling, shapes, truth)]


class Rewriting(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for rules in _TABLES:
            result = rules[func](*args, **(kwargs or {})) if func in rules else NotImplemented
            if result is not NotImplemented:
                return result
        return func(*args, **(kwargs or {}))
