"""The types for which ONNX Runtime's providers lack a kernel of an indexing operator, from versions 1.30 and 1.32."""

from __future__ import annotations

from onnxscript import ir

T = ir.DataType
_HALVES = {T.FLOAT16, T.BFLOAT16}
_NOT_ON_CUDA = {
    "GatherND": {T.INT8, T.UINT8, T.INT16, T.INT32},
    "Where": {T.BOOL, T.INT8, T.INT16},
    "NonZero": {T.INT8, T.INT16, T.BFLOAT16, T.DOUBLE},
    "CumSum": {T.BOOL, T.INT8, T.UINT8, T.INT16, T.BFLOAT16},
}
_NOT_ON_THE_CPU = {
    "Where": {T.BOOL, T.INT16, T.BFLOAT16},
    "Expand": {T.BFLOAT16},
    "NonZero": {T.INT8, T.INT16, T.BFLOAT16, T.DOUBLE},
}


def fails(provider: str, operator: str, reduction: str, dtype: ir.DataType) -> bool:
    """Whether the model fails to load or to run. CUDA leaves to the CPU what it lacks, except for reductions."""
    if reduction == "none":
        return dtype in _NOT_ON_THE_CPU.get(operator, ()) and (provider == "cpu" or falls_back(operator, dtype))
    if provider == "cuda":
        return operator == "ScatterND" and dtype not in (T.FLOAT16, T.FLOAT)
    if reduction in ("add", "mul"):
        return dtype in _HALVES
    return dtype in (T.BOOL, T.BFLOAT16) or (operator, dtype) == ("ScatterND", T.FLOAT16)


def falls_back(operator: str, dtype: ir.DataType | None) -> bool:
    return operator == "Unique" or dtype in _NOT_ON_CUDA.get(operator, ())
