import pytest

from onnx_ops.graph.expression import constant


@pytest.mark.parametrize("ask", [lambda a, b: a == b, lambda a, b: bool(a < b), lambda a, b: not a.equals(b)])
def test_python_cannot_branch_on_a_tensor(ask):
    with pytest.raises(TypeError, match="`is"):
        ask(constant(1), constant(2))
