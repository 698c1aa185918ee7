"""Raising a model's opset keeps each node's meaning, or leaves the model as it is."""

import pytest

import onnx_ops
from tests.texts import FEED, beside, kept, ramp

SQUEEZE = '<domain: "l", opset_import: ["": 11]> F <ax> (p) => (q) { q = Squeeze<axes: ints = @ax>(p) }'


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax", "Hardmax"])
def test_a_softmax_over_several_axes_that_may_be_empty(operator):
    model = beside(", float[p,q,r] s", "float[p,q,r] o", f"o = {operator}(s)", 11)
    result = kept(model, *(FEED | {"s": ramp(*shape)} for shape in ((2, 3, 4), (2, 3, 0), (0, 3, 2))))
    assert result.opset_import[0].version > 12


def test_a_functions_attribute_becomes_an_input():
    model = beside(", float[1,4] s", "float[4] o", "o = l.F<ax=[0]>(s)", 11, SQUEEZE, ', "l": 1')
    assert kept(model, FEED | {"s": ramp(1, 4)}).functions[0].opset_import[0].version > 12


@pytest.mark.parametrize(
    "body, functions, reason",
    [
        ("o = l.F(s)", SQUEEZE, "may be left out"),
        ("kept, mask = Dropout(s)  o = Cast<to=1>(mask)", "", "training mode"),
    ],
)
def test_a_model_that_cannot_be_raised_is_left_with_the_reason(body, functions, reason):
    model = beside(", float[1,4] s", "float[4] o", body, 11, functions, ', "l": 1')
    with pytest.warns(UserWarning, match=f"left as it is.*{reason}"):
        assert onnx_ops.optimize(model) == model
    assert not any(finding.mended for finding in onnx_ops.check(model))
