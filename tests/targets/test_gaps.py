"""The table of gaps, against what the installed runtime really loads and runs."""

import pytest

import onnx_ops
from onnx_ops import runtime
from onnx_ops.targets import gaps
from tests.targets import probes
from tests.texts import parse

# The table is exact for these. An older runtime lacks more.
MEASURED_ON = {"cpu": (1, 32), "cuda": (1, 30)}


@pytest.mark.parametrize("call", probes.CALLS)
def test_the_table_is_what_the_runtime_lacks(call, provider):
    operator, reduction = (*call.split(), "none")[:2]
    listed = {dtype for dtype in probes.TYPES if gaps.lacks(provider, operator, reduction, dtype)}
    lacking = {dtype for dtype in probes.TYPES if not probes.works(call, dtype, provider)}
    assert listed == lacking if runtime.version() >= MEASURED_ON[provider] else listed <= lacking


@pytest.mark.parametrize("dtype, call", [("int32", "Unique (x)"), ("bfloat16", "CumSum (x, axis)")])
def test_check_reports_a_gap(dtype, call):
    model = parse(f"g ({dtype}[4] x, int64 axis) => ({dtype}[n] y) {{ y = {call} }}")
    assert [(finding.kind, finding.mended) for finding in onnx_ops.check(model)] == [("fails", False)]
