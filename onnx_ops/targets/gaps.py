"""The one table of what ONNX Runtime's providers lack, which a test holds against them.

It is that of version 1.32 for the CPU, 1.30 for CUDA, and version 0.4 of the WebGPU plugin with `enableInt64`.
"""

from __future__ import annotations

from collections.abc import Mapping

from onnxscript import ir

T = ir.DataType
Widening = Mapping[str, Mapping[ir.DataType, ir.DataType]]

_HALVES = {T.FLOAT16, T.BFLOAT16}
_SMALL = {T.INT8, T.UINT8, T.INT16}
_RARE = {T.UINT16, T.UINT32, T.UINT64}
_INTEGERS = {T.BOOL, T.INT32, T.INT64} | _SMALL | _RARE
_NO_NONZERO = {T.INT8, T.INT16, T.BFLOAT16, T.DOUBLE} | _RARE
_ALL = {T.FLOAT, T.DOUBLE} | _HALVES | _INTEGERS
_NOT_IN_SHADERS = _ALL - {T.FLOAT16, T.FLOAT, T.INT32, T.UINT32}

# By provider, then by operator with its reduction, if any. "arithmetic" pools the elementwise and reducing operators.
_LACKS: dict[str, dict[str, set[ir.DataType]]] = {
    "cpu": {
        **{f"{op} {way}": _HALVES for op in ("ScatterElements", "ScatterND") for way in ("add", "mul")},
        **{f"ScatterElements {way}": {T.BOOL, T.BFLOAT16} for way in ("max", "min")},
        **{f"ScatterND {way}": {T.BOOL} | _HALVES for way in ("max", "min")},
        **{op: {T.BOOL, T.INT16, T.BFLOAT16} | _RARE for op in ("ArgMax", "ArgMin")},
        **{op: {T.BFLOAT16} for op in ("Expand", "Tile", "Compress", "ConstantOfShape", "MatMul")},
        "Where": {T.BOOL, T.INT16, T.UINT16, T.UINT64, T.BFLOAT16},
        "Pad": {T.INT16, T.UINT16, T.BFLOAT16},
        "NonZero": _NO_NONZERO,
        "CumSum": {T.BOOL, T.BFLOAT16} | _SMALL | _RARE,
        "TopK": {T.BOOL, T.BFLOAT16} | _RARE,
        "Unique": {T.BOOL, T.UINT8, T.INT16, T.INT32, T.BFLOAT16} | _RARE,
        "arithmetic": {T.BOOL} | _SMALL | _HALVES,
    },
    "cuda": {
        **{f"ScatterND {way}": {T.BFLOAT16, T.DOUBLE} | _INTEGERS for way in ("add", "mul", "max", "min")},
        **{op: {T.BFLOAT16} | _INTEGERS for op in ("ArgMax", "ArgMin")},
        "GatherND": {T.INT32} | _SMALL | _RARE,
        "Where": {T.BOOL, T.INT8, T.INT16} | _RARE,
        "Tile": {T.BOOL} | _SMALL | _RARE,
        "Pad": {T.BFLOAT16} | _INTEGERS - {T.BOOL},
        "Compress": {T.BFLOAT16},
        "NonZero": _NO_NONZERO,
        "CumSum": {T.BOOL, T.UINT16, T.BFLOAT16} | _SMALL,
        "TopK": {T.BOOL} | _HALVES | _RARE,
        "Unique": _ALL,
    },
    "webgpu": {
        **dict.fromkeys(("NonZero", "Compress", "Unique", "ConstantOfShape", "Size"), _ALL),
        **dict.fromkeys(("Or", "Xor", "Mod", "IsNaN"), _ALL),
        **dict.fromkeys(("Slice", "GatherElements", "TopK"), _ALL - {T.FLOAT16, T.FLOAT}),
        **dict.fromkeys(("GatherND", "ScatterElements", "ScatterND", "CumSum", "ArgMax", "ArgMin"), _NOT_IN_SHADERS),
        **dict.fromkeys(("Transpose", "Squeeze", "Split", "Pad", "Shape"), _NOT_IN_SHADERS),
        **{f"ScatterElements {way}": _NOT_IN_SHADERS for way in ("add", "mul", "max", "min")},
        **{f"ScatterND {way}": _NOT_IN_SHADERS | {T.FLOAT16} for way in ("add", "mul", "max", "min")},
        **dict.fromkeys(("Concat", "Tile"), _NOT_IN_SHADERS - {T.INT64}),
        "Where": _NOT_IN_SHADERS - {T.INT64, T.BOOL},
        **dict.fromkeys(("Gather", "Expand"), _NOT_IN_SHADERS - {T.INT64, T.BOOL, T.UINT8}),
    },
}
# The next type that holds all the values of each.
_WIDER = {T.BOOL: T.UINT8, T.UINT8: T.INT16, T.INT8: T.INT16, T.INT16: T.INT32, T.INT32: T.INT64}
_WIDER |= {T.FLOAT16: T.FLOAT, T.BFLOAT16: T.FLOAT}


def lacks(provider: str, operator: str, reduction: str, dtype: ir.DataType | None) -> bool:
    return dtype in _LACKS[provider].get(operator if reduction == "none" else f"{operator} {reduction}", ())


def fails(provider: str, operator: str, reduction: str, dtype: ir.DataType | None) -> bool:
    """Whether the model fails to load or run. A GPU leaves to the CPU what it lacks, unless it finds out too late."""
    is_found_late = reduction != "none" and (provider == "cuda" or dtype == T.FLOAT16)
    has_no_help = is_found_late or lacks("cpu", operator, reduction, dtype)
    return lacks(provider, operator, reduction, dtype) and has_no_help


def widening() -> Widening:
    """For the operators that we emit on users' values: the type to use in place of one that a provider lacks."""

    def served(operator: str, dtype: ir.DataType) -> ir.DataType:
        while any(lacks(provider, operator, "none", dtype) for provider in ("cpu", "cuda")):
            dtype = _WIDER[dtype]
        return dtype

    operators = ("Where", "Expand", "ConstantOfShape", "MatMul", "GatherND", "arithmetic")
    return {op: {dtype: served(op, dtype) for dtype in _WIDER if served(op, dtype) != dtype} for op in operators}
