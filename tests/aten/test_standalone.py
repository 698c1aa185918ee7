"""The functions with no exporter. docs/guides/functions.md holds an example of each way, which test_docs runs."""

import inspect

import ml_dtypes
import numpy as np
import onnx
import onnxscript
import pytest
from onnxscript import FLOAT, INT64, GraphBuilder, ir

import onnx_ops
from onnx_ops import runtime
from tests.helpers import nodes


def run(model, **feed):
    onnx.checker.check_model(model, full_check=True)
    return runtime.run(runtime.session(model.SerializeToString()), feed)[0]


def test_they_are_onnxscript_functions_of_opset_18():
    assert isinstance(onnx_ops.aten_index, onnxscript.TracedOnnxFunction)
    model = onnx_ops.to_model(onnx_ops.aten_index_add, FLOAT["n", 64], 0, INT64["k"], FLOAT["k", 64], target="cpu")
    assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", 18)]
    assert {node.domain for node in nodes(model.graph)} == {""}


@pytest.mark.parametrize("dtype", [np.bool_, np.int16, ml_dtypes.bfloat16, np.float64])
def test_arrays_keep_their_type_and_are_not_written(dtype):
    x = np.zeros((3, 2), dtype).T  # not contiguous
    y = onnx_ops.aten_index_fill(x, np.int64(1), np.array([-1]), 1)
    assert (y.dtype, y.astype(int).tolist(), x.any()) == (dtype, [[0, 0, 1]] * 2, False)


def test_a_start_known_only_at_run_time():
    model = onnx_ops.to_model(onnx_ops.aten_narrow, FLOAT["n"], 0, INT64, 2)
    assert run(model, self=np.arange(5, dtype="f"), start=np.array(-3)).tolist() == [2, 3]


def test_several_looping_calls_share_one_graph():
    graph = ir.Graph([], [], nodes=[], name="g", opset_imports={"": 21})
    builder = GraphBuilder(graph)
    x, index = builder.input("x", ir.DataType.FLOAT, ["n", 8]), builder.input("index", ir.DataType.INT64, ["n"])
    for target in ("cpu", "cpu", "tensorrt", "tensorrt"):
        x = builder.op.Neg(onnx_ops.aten_index_add(x, 0, index, x, target=target))
    builder.add_output(x, "y")
    y = run(ir.to_proto(ir.Model(graph, ir_version=10)), x=np.ones((2, 8), "f"), index=np.array([1, 1]))
    assert y[:, 0].tolist() == [1, 31]


def test_a_function_with_a_loop_can_be_called_twice():
    add = onnx_ops.to_function(onnx_ops.aten_index_add, FLOAT["n", 8], 0, INT64["k"], FLOAT["k", 8], target="cpu")
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18, "onnx_ops" : 1]>
        main (float[n, 8] x, int64[n] index) => (float[n, 8] z) {
            y = onnx_ops.aten_index_add(x, index, x)
            z = onnx_ops.aten_index_add(y, index, y)
        }
    """)
    model.functions.append(add)
    assert run(model, x=np.ones((2, 8), "f"), index=np.array([1, 1]))[:, 0].tolist() == [1, 7]


def test_lists_are_not_taken_for_tensors():
    with pytest.raises(onnx_ops.TranslationError, match="index must be a tensor"):
        onnx_ops.aten_index_select(np.zeros(3), 0, [0, 1])
    with pytest.raises(TypeError, match="NumPy arrays"):
        onnx_ops.aten_nonzero([1, 0])


def host(opset=18, **shapes):
    inputs = [ir.val(name, ir.DataType.FLOAT, shape) for name, shape in shapes.items()]
    return ir.Graph(inputs, [], nodes=[], name="host", opset_imports={"": opset}), *inputs


def finished(graph, result):
    graph.outputs.append(result)
    return ir.to_proto(ir.Model(graph, ir_version=8))


@pytest.mark.parametrize("unknown", ["?", None, "*"])
def test_two_sizes_of_no_name_are_not_equal(unknown):
    graph, x, src = host(x=[unknown, 2], src=[unknown, 2])
    model = finished(graph, onnx_ops.aten_slice_scatter(x, src, 0, 0, 2))
    assert run(model, x=np.zeros((3, 2), "f"), src=np.ones((2, 2), "f"))[:, 0].tolist() == [1, 1, 0]


def test_an_older_opset_is_refused_and_the_graph_is_untouched():
    graph, x = host(13, x=[4])
    with pytest.raises(onnx_ops.TranslationError, match=r"aten::slice.*opset 13.*need opset 18"):
        onnx_ops.aten_slice(x, 0, 1)
    assert len(graph) == 0


def test_names_stay_apart_after_a_node_is_removed():
    graph, x = host(x=[4])
    graph.append(spare := ir.node("Neg", [x]))
    y = onnx_ops.aten_slice(x, 0, 1)
    graph.remove(spare, safe=True)
    assert run(finished(graph, onnx_ops.aten_slice(y, 0, 1)), x=np.arange(4, dtype="f")).tolist() == [2, 3]


def test_nodes_can_go_before_a_given_one():
    graph, x = host(x=[4])
    graph.append(last := ir.node("Neg", [x], outputs=[ir.val("y", ir.DataType.FLOAT, [2])]))
    last.replace_input_with(0, onnx_ops.aten_slice(x, 0, 2, before=last))
    assert run(finished(graph, last.outputs[0]), x=np.arange(4, dtype="f")).tolist() == [-2, -3]


def test_eager_tensors_give_eager_tensors():
    x, index = (onnxscript.tensor.Tensor(np.array(given)) for given in ([5, 7, 6], [2, 0]))
    assert (onnx_ops.aten_index(x, [index]) + 1).value.tolist() == [7, 6]
    assert [part.value.tolist() for part in onnx_ops.aten_sort(x)] == [[5, 6, 7], [0, 2, 1]]


def test_the_signature_shows_the_shared_keywords():
    parameters = inspect.signature(onnx_ops.aten_index_select).parameters
    assert list(parameters) == ["self", "dim", "index", "target", "before"] and parameters["target"].default is None
