"""Only a model's inputs are believed."""

import numpy as np

import onnx_ops
from tests.texts import kept, outputs, parse, ramp

AT = "at = Constant<value=int64[1,1]{1}>()"


def test_sizes_from_before_the_input_was_made_dynamic():
    model = parse(f"""g (float[n,4] x, float[1,4] v) => (float[n,4] y) <float[3,4] r> {{
        r = Relu(x)  {AT}  y = ScatterND<reduction="add">(r, at, v) }}""")
    result = kept(model, *({"x": ramp(n, 4), "v": -ramp(1, 4)} for n in (2, 3, 5)))
    (declared,) = (entry for entry in result.graph.value_info if entry.name == "r")
    assert not declared.type.tensor_type.shape.dim[0].HasField("dim_value")


def test_sizes_of_a_state_that_grows():
    model = parse(f"""g (float[3,4] x, float[1,4] v, int64 n) => (float[?,4] y) {{
        y = Loop(n, "", x) <body = step (int64 i, bool go, float[3,4] s) => (bool on, float[?,4] grown)
            <float[3,4] r> {{
            on = Identity(go)  r = Relu(s)  {AT}
            w = ScatterND<reduction="add">(r, at, v)  grown = Concat<axis=0>(w, v) }}> }}""")
    kept(model, {"x": ramp(3, 4), "v": -ramp(1, 4), "n": np.array(3)})


def test_a_rank_that_depends_on_a_size_is_unknown():
    model = parse(f"""g (float[n,3,4] x, float[1,4] v) => (float[3,4] y) <float[3,4] r> {{
        r = Squeeze(x)  {AT}  y = ScatterND<reduction="add">(r, at, v) }}""")
    assert onnx_ops.optimize(model) == model


def test_an_output_with_the_examples_sizes_is_not_measured():
    model = parse("""g (float[n,4] x, int64[k,1] at, float[k,4] v) => (float[3,4] r, float[n,4] y) {
        r = Relu(x)  y = ScatterND<reduction="max">(r, at, v) }""")
    feed = {"x": ramp(5, 4), "at": np.array([[4]]), "v": 9 * ramp(1, 4)}
    np.testing.assert_equal(outputs(onnx_ops.optimize(model), feed), outputs(model, feed))
    assert all("sizes that may change" in finding.message for finding in onnx_ops.check(model))


def test_a_slice_of_repeated_zeros_is_no_range():
    model = parse("""g (float[1,4] x, float[1,4] v) => (float[1,4] y) {
        z = Constant<value=int64[3]{0,0,0}>()  a = Constant<value=int64[1]{1}>()  b = Constant<value=int64[1]{2}>()
        i = Slice(z, a, b)  at = Unsqueeze(i, a)  y = ScatterND(x, at, v) }""")
    assert onnx_ops.optimize(model) == model  # its coordinates are no slice of the whole axis


def test_the_names_of_sizes_stay_for_the_runtimes_own_fusions():
    model = parse(f"""g (float[n,4] x, float[1,4] v) => (float[n,4] y) <float[rows,4] r> {{
        r = Relu(x)  {AT}  y = ScatterND<reduction="add">(r, at, v) }}""")
    assert model.graph.value_info[0] in onnx_ops.optimize(model).graph.value_info
