"""OnnxScript translations of PyTorch's indexing operators."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from onnx_ops.aten.advanced import (
    aten_index,
    aten_index_put,
    aten_unsafe_masked_index,
    aten_unsafe_masked_index_put_accumulate,
)
from onnx_ops.aten.along_dim import (
    aten_index_add,
    aten_index_copy,
    aten_index_fill,
    aten_index_reduce,
    aten_index_select,
)
from onnx_ops.aten.bags import aten_embedding, aten_embedding_bag, aten_embedding_renorm
from onnx_ops.aten.elements import (
    aten_gather,
    aten_put,
    aten_scatter,
    aten_scatter_add,
    aten_scatter_reduce,
    aten_scatter_value,
    aten_take,
    aten_take_along_dim,
)
from onnx_ops.aten.grouping import (
    aten_bincount,
    aten_histc,
    aten_unique,
    aten_unique_consecutive,
    aten_unique_dim,
    aten_unique_dim_consecutive,
)
from onnx_ops.aten.masked import aten_masked_fill, aten_masked_scatter, aten_masked_select, aten_nonzero
from onnx_ops.aten.ordering import aten_argsort, aten_cummax, aten_cummin, aten_kthvalue, aten_median, aten_sort
from onnx_ops.aten.ragged import (
    aten_grouped_mm,
    aten_pad_sequence,
    aten_repeat_interleave,
    aten_repeat_interleave_positions,
    aten_segment_reduce,
)
from onnx_ops.aten.searching import aten_bucketize, aten_isin, aten_nonzero_static, aten_searchsorted
from onnx_ops.aten.standalone import to_function, to_model
from onnx_ops.aten.views import (
    aten_as_strided,
    aten_as_strided_scatter,
    aten_copy,
    aten_diagonal_scatter,
    aten_narrow,
    aten_select,
    aten_select_scatter,
    aten_slice,
    aten_slice_scatter,
)
from onnx_ops.errors import ExportWarning, LimitedExportWarning, TranslationError
from onnx_ops.kernels.library import kernels_path
from onnx_ops.models.checking import Finding, check
from onnx_ops.models.optimization import optimize
from onnx_ops.models.session import session
from onnx_ops.models.verification import Mismatch, Report, verify

if TYPE_CHECKING:
    from onnx_ops.exporter.export import dynamo_export as dynamo_export
    from onnx_ops.exporter.export import export as export
    from onnx_ops.exporter.translate.table import translation_table as translation_table

__version__ = "0.3.0"

aten_narrow_copy = aten_narrow
aten_unsafe_index = aten_index
aten_unsafe_index_put = aten_index_put

# The names that need torch are left out, so that `import *` works without it.
__all__ = [
    "ExportWarning",
    "Finding",
    "LimitedExportWarning",
    "Mismatch",
    "Report",
    "TranslationError",
    "aten_argsort",
    "aten_as_strided",
    "aten_as_strided_scatter",
    "aten_bincount",
    "aten_bucketize",
    "aten_copy",
    "aten_cummax",
    "aten_cummin",
    "aten_diagonal_scatter",
    "aten_embedding",
    "aten_embedding_bag",
    "aten_embedding_renorm",
    "aten_gather",
    "aten_grouped_mm",
    "aten_histc",
    "aten_index",
    "aten_index_add",
    "aten_index_copy",
    "aten_index_fill",
    "aten_index_put",
    "aten_index_reduce",
    "aten_index_select",
    "aten_isin",
    "aten_kthvalue",
    "aten_masked_fill",
    "aten_masked_scatter",
    "aten_masked_select",
    "aten_median",
    "aten_narrow",
    "aten_narrow_copy",
    "aten_nonzero",
    "aten_nonzero_static",
    "aten_pad_sequence",
    "aten_put",
    "aten_repeat_interleave",
    "aten_repeat_interleave_positions",
    "aten_scatter",
    "aten_scatter_add",
    "aten_scatter_reduce",
    "aten_scatter_value",
    "aten_searchsorted",
    "aten_segment_reduce",
    "aten_select",
    "aten_select_scatter",
    "aten_slice",
    "aten_slice_scatter",
    "aten_sort",
    "aten_take",
    "aten_take_along_dim",
    "aten_unique",
    "aten_unique_consecutive",
    "aten_unique_dim",
    "aten_unique_dim_consecutive",
    "aten_unsafe_index",
    "aten_unsafe_index_put",
    "aten_unsafe_masked_index",
    "aten_unsafe_masked_index_put_accumulate",
    "check",
    "kernels_path",
    "optimize",
    "session",
    "to_function",
    "to_model",
    "verify",
]

_NEEDS_TORCH = {"translation_table": "translate.table", "export": "export", "dynamo_export": "export"}


def __getattr__(name: str) -> Any:
    if name not in _NEEDS_TORCH:
        raise AttributeError(f"module 'onnx_ops' has no attribute {name!r}")
    return getattr(importlib.import_module(f"onnx_ops.exporter.{_NEEDS_TORCH[name]}"), name)
