"""Long chains, and the reasons for which a node is left."""

import cProfile
import logging
import pstats

import pytest
import torch

import onnx_ops
from tests.helpers import ALL, assert_matches, assign, export, forcing, op_types, optimized
from tests.texts import FEED, kept, parse, races, ramp


def test_a_long_chain_between_two_transposes():
    chain = " ".join(f"a{i + 1} = Identity(a{i})" for i in range(1500))
    model = parse(f"""g (float[3,4] x, int64[2,1] at, float[2,3] v) => (float[3,4] y) {{
        t = Transpose(x)  a0 = ScatterND(t, at, v)  {chain}  y = Transpose(a1500) }}""")
    assert op_types(kept(model, FEED)).count("Transpose") <= 1  # that of the updates


def rows_of_one_cache(count):
    writes = (f"a{i} = Constant<value=int64[1,1]{{{i}}}>() c{i + 1} = ScatterND(c{i}, a{i}, v)" for i in range(count))
    return parse(f"g (float[300,64] c0, float[1,64] v) => (float[300,64] c{count}) {{ {' '.join(writes)} }}")


def a_cache_for_each_layer(count):
    step = "y{0} = ScatterND(c{0}, at, h{0})  r{0} = GatherND(c{0}, at)  h{1} = Add(h{0}, r{0})"
    caches, results = (", ".join(f"float[4096,8] {name}{i}" for i in range(count)) for name in "cy")
    body = " ".join(step.format(i, i + 1) for i in range(count))
    return parse(f"g ({caches}, int64[1,1] at, float[1,8] h0) => ({results}) {{ {body} }}")


@pytest.mark.long
@pytest.mark.parametrize("chain", [rows_of_one_cache, a_cache_for_each_layer])
def test_a_chain_of_writes_takes_linear_work(chain):
    def calls(count):
        with cProfile.Profile() as profile:
            assert any(finding.kind == "sharing" and finding.mended for finding in onnx_ops.check(chain(count)))
        return pstats.Stats(profile).total_calls

    assert calls(120) < 4 * 1.3 * calls(30)


def test_writes_in_several_bundles_are_one_scatter():
    assert op_types(kept(rows_of_one_cache(40), {"c0": ramp(300, 64), "v": -ramp(1, 64)})).count("ScatterND") == 1


def test_a_reduction_over_every_row_loses_its_race():
    model = parse("""g (float[2,3] x, float[2,3] v) => (float[2,3] y) {
        at = Constant<value=int64[2,1]{0,1}>()  y = ScatterND<reduction="add">(x, at, v) }""")
    assert not races(kept(model, {"x": ramp(2, 3), "v": ramp(2, 3)}))


def test_a_node_that_is_left_says_why(caplog):
    model = parse("""g (float[9,4] x, int64[k,d] at, float[k,4] v) => (float[9,4] y) {
        y = ScatterND<reduction="add">(x, at, v) }""")
    with caplog.at_level(logging.DEBUG, "onnx_ops"):
        race = onnx_ops.check(model)[0]
    assert not race.mended and race.message.endswith("it stays, as its tuples have no known, valid length")
    assert "reduce_by_tuples leaves ScatterND 'y', as its tuples" in caplog.text


def test_no_computed_reshape_feeds_a_fixed_one():
    """ONNX Runtime 1.30 would not load it."""

    def program(x, values):
        return assign(x, (ALL, 3, slice(2, 4), ALL), values)

    inputs = torch.randn(1, 4, 6, 2), torch.randn(1, 2, 2)
    model = export(program, [inputs], route="legacy", opset_version=11)
    for entry in (*model.graph.input, *model.graph.output):
        entry.type.tensor_type.shape.dim[-1].Clear()
    result = optimized(model, target=forcing("write by origins"))
    fixed = {node.output[0] for node in result.graph.node if node.op_type == "Constant"}
    reshapes = [node for node in result.graph.node if node.op_type == "Reshape"]
    computed = {node.output[0] for node in reshapes if node.input[1] not in fixed}
    assert not [node.name for node in reshapes if node.input[0] in computed and node.input[1] in fixed]
    assert_matches(result, program, [inputs])
