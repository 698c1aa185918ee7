"""The private parts of onnxscript that the standalone functions use."""

import pytest
from onnxscript import FLOAT, evaluator

from onnx_ops.graph import internals


def test_onnxscripts_own_evaluators_are_no_tracers():
    with evaluator.default_as(evaluator.OnnxReferenceRuntimeEvaluator()):
        assert not internals.is_tracing()
    assert not internals.is_tracing()


@pytest.mark.parametrize("shape", [(), ("n",), ("n", 4)])
def test_annotations_round_trip(shape):
    assert internals.declared_type(internals.annotation(FLOAT.dtype, shape)) == (
        FLOAT.dtype,
        shape,
    )
    assert internals.declared_type(float) is None
