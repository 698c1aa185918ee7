"""What the passes do not understand comes through `optimize` unchanged."""

import numpy as np
import onnx
import pytest

import onnx_ops
from tests.helpers import nodes
from tests.texts import FEED, beside, kept, outputs


def sparse(name):
    values, places = np.array([5], np.float32), np.array([1])
    return onnx.helper.make_sparse_tensor(*map(onnx.numpy_helper.from_array, (values, places), (name, "places")), [4])


def assert_passes_through(model, feed=FEED):
    """Unlike `kept`, it does not ask ONNX's checker, which refuses some of these."""
    result = onnx_ops.optimize(model)
    assert "ScatterElements" in [node.op_type for node in nodes(result.graph)]
    assert list(result.graph.output) == list(model.graph.output) and b"set_aside" not in result.SerializeToString()
    np.testing.assert_equal(outputs(result, feed), outputs(model, feed))
    return result


@pytest.mark.parametrize("strings", ['value_strings=["a","b"]', 'value=string[2]{"a","b"}'])
def test_strings(strings):
    model = beside(", string[2] s", "string[4] o", f"c = Constant<{strings}>() o = Concat<axis=0>(s, c)")
    kept(model, FEED | {"s": np.array(["x", "y"], object)})


def test_a_sparse_initializer_of_a_branch():
    body = """o = If(c) <then_branch = a () => (float[4] p) { p = Neg(few) },
                         else_branch = b () => (float[4] q) { q = Constant<value=float[4]{1,2,3,4}>() }>"""
    model = beside(", bool c", "float[4] o", body)
    model.graph.node[-1].attribute[0].g.sparse_initializer.append(sparse("few"))
    assert_passes_through(model, FEED | {"c": np.array(True)})


def test_a_sparse_constant():
    model = beside("", "float[4] o", "")
    model.graph.node.append(constant := onnx.helper.make_node("Constant", [], ["few"], sparse_value=sparse("few")))
    model.graph.node.append(onnx.helper.make_node("Neg", ["few"], ["o"]))
    assert constant in assert_passes_through(model).graph.node


def test_a_map():
    body = "o = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2,3]>(y)"
    assert_passes_through(beside("", "seq(map(int64,float)) o", body, imports=', "ai.onnx.ml": 1'))


def test_an_optional_that_is_empty():
    model = beside("", "bool o", "")
    like = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [2])
    model.graph.node.append(onnx.helper.make_node("Optional", [], ["nothing"], type=like))
    model.graph.node.append(onnx.helper.make_node("OptionalHasElement", ["nothing"], ["o"]))
    assert_passes_through(model)
