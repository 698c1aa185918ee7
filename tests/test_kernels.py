"""The kernels' nodes: what is fused into them, their functions, and the native library where it is installed."""

import collections
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import rand, randint, randn

import onnx_ops
from onnx_ops import runtime
from onnx_ops.exporter.arrays import to_array
from opinfo import backends
from tests.helpers import KERNELS, MODELS, NATIVE, assert_matches, export, op_types, optimized, python_without
from tests.nan_safety import assert_no_nan_in_spinning_scatters
from tests.native import nodes as kernel_nodes
from tools.pipelines import FUSED

BOTH_WAYS = [False, pytest.param(True, marks=NATIVE)]


def summed(rows, target, like):
    return like.new_zeros(len(like), *rows.shape[1:]).index_add(0, target, rows)


def spread(target, rows):
    return target.view(-1, *[1] * (rows.ndim - 1)).expand_as(rows)


def reduced(how, include_self):
    def program(x, s, t, w):
        rows = x[s] * w[:, :1]
        return x.scatter_reduce(0, spread(t, rows), rows, how, include_self=include_self)

    return program


SUM = "ReduceRows_sum_zeros_float_gathered_scaled"
# Each takes nodes x 12 features, sources, targets, and edges x 12 weights.
SPELLINGS = {
    "by edge": (lambda x, s, t, w: summed(x[s] * w[:, 0, None], t, x), SUM),
    "factor first": (lambda x, s, t, w: summed(w[:, 0].view(-1, 1) * x.index_select(0, s), t, x), SUM),
    "by element": (lambda x, s, t, w: summed(w * F.embedding(s, x), t, x), SUM),
    "by head": (lambda x, s, t, w: summed(x.view(-1, 3, 4)[s] * w[:, :3, None], t, x), SUM),
    "heads after": (lambda x, s, t, w: summed((x[s].view(-1, 3, 4) * w[:, :3, None]).flatten(1), t, x), SUM),
    "within heads": (lambda x, s, t, w: summed(x.view(-1, 3, 4)[s] * w[:, None, :4], t, x), SUM),
    "by feature": (lambda x, s, t, w: summed(x[s] * w[0], t, x), SUM),
    "two factors": (lambda x, s, t, w: summed(x[s] * w[:, :1] * 0.5 / w[:, 1:2], t, x), SUM),
    "expanded factor": (lambda x, s, t, w: summed(x[s] * w[:, :1].expand(-1, 12), t, x), SUM),
    "gather": (lambda x, s, t, w: summed(x.gather(0, spread(s, w)) * w[:, :1], t, x), SUM),
    "scatter_add": (lambda x, s, t, w: torch.zeros_like(x).scatter_add(0, spread(t, m := x[s] * w[:, :1]), m), SUM),
    "index_put": (lambda x, s, t, w: torch.zeros_like(x).index_put((t,), x[s] * w[:, :1], True), SUM),
    "single numbers": (lambda x, s, t, w: summed(x[:, 0][s] * w[:, 0], t, x), SUM),
    "half": (lambda x, s, t, w: summed(x.half()[s.int()] * w[:, :1].half(), t.int(), x.half()), SUM),
    "a batch": (
        lambda x, s, t, w: (y := torch.stack([x, -x])).new_zeros(y.shape).index_add(1, t, y[:, s] * w[:, :1]),
        SUM,
    ),
    "a batch of one": (lambda x, s, t, w: torch.zeros_like(x[None]).index_add(1, t, x[None][:, s] * w[:, :1]), SUM),
    "mean": (reduced("mean", True), "ReduceRows_mean_onto_float_gathered_scaled"),
    "amax": (reduced("amax", False), "ReduceRows_amax_over_float_gathered_scaled"),
    "double": (
        lambda x, s, t, w: x.double().index_reduce(0, t, x.double()[s], "amin"),
        "ReduceRows_amin_onto_double_gathered",
    ),
    "sparse": (lambda x, s, t, w: torch.sparse_coo_tensor(torch.stack([t, s]), w[:, 0], (x.shape[0],) * 2) @ x, SUM),
    "bags": (
        lambda x, s, t, w: F.embedding_bag(s, x, torch.tensor([0, 2, 2, 7]), mode="sum", per_sample_weights=w[:, 0]),
        "ReduceGroups_sum_float_gathered_scaled",
    ),
    "segments": (
        lambda x, s, t, w: torch.segment_reduce(x[s], "max", offsets=torch.tensor([0, 2, 7])),
        "ReduceGroups_amax_float_gathered",
    ),
}


def graphs(*sizes):
    return [
        (randn(nodes, 12), randint(nodes, (edges,)), randint(nodes, (edges,)), rand(edges, 12) + 1)
        for nodes, edges in sizes
    ]


def largest_result(model, inputs):
    """Of any node, with the kernels."""
    events = backends.profiled(model, {f"input_{i}": to_array(x) for i, x in enumerate(inputs)}, "cpu", 2)[1]
    assert {event["op_name"] for event in events} >= {function.name for function in model.functions}
    return max(np.prod(*shape.values()) for event in events for shape in event["output_type_shape"])


@pytest.mark.long
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_message_passing_is_fused_however_it_is_spelled(spelling, provider):
    (program, name), runs = SPELLINGS[spelling], graphs((7, 90), (5, 61))
    model = export(program, runs, route="export", kernels=True)
    assert [function.name for function in model.functions] == [name]
    assert_matches(model, program, runs, provider)
    if KERNELS:
        assert_matches(model, program, runs, provider, kernels=True)
        assert largest_result(model, runs[0]) < 90 * 12 or spelling == "within heads"


@pytest.mark.parametrize("spelling", ["by head", "scatter_add", "index_put", "amax", "a batch"])
def test_a_stock_file_gets_the_kernels(spelling):
    (program, name), runs = SPELLINGS[spelling], graphs((7, 90), (5, 61))
    model = optimized(export(program, runs, route="stock"), kernels=True)
    assert [function.name for function in model.functions] == [name]
    assert_matches(model, program, runs, kernels=KERNELS)
    assert not KERNELS or largest_result(model, runs[0]) < 90 * 12


@pytest.mark.parametrize("counts", [([2, 0, 1, 3], [0, 0, 0, 0]), ([2, 0, 1, 3], [0, 0, 0], [1, 40])])
def test_slices_are_repeated_by_a_kernel(counts, provider):
    def program(x, counts):
        rows = [y.repeat_interleave(counts, 0) for y in (x, x.half(), x[:, 0] > 0)]
        return *rows, x.T.repeat_interleave(counts, 1), counts.int().repeat_interleave(counts)

    runs = [(randn(len(each), 3), torch.tensor(each)) for each in counts]
    model = export(program, runs, route="export", kernels=True)
    assert "RepeatRows_int64" in {function.name for function in model.functions}
    for kernels in {False, KERNELS}:
        assert_matches(model, program, runs, provider, kernels=kernels)


@pytest.mark.parametrize("kernels", BOTH_WAYS)
@pytest.mark.parametrize(
    "program",
    [
        lambda x, counts: x[:3].repeat_interleave(counts, 0),
        lambda x, counts: torch.segment_reduce(x, "sum", lengths=counts, unsafe=True),
        lambda x, counts: F.embedding_bag(torch.arange(4), x, F.pad(counts.cumsum(0), (1, 0)), mode="mean"),
    ],
    ids=["repeat", "segments", "bags"],
)
def test_a_negative_count_is_an_error_with_or_without_the_library(program, kernels):
    x = randn(4, 2)
    model = onnx_ops.export(program, (x, torch.tensor([1, 2, 1])), kernels=True).model_proto
    session = runtime.session(model.SerializeToString(), kernels=kernels)
    with pytest.raises(Exception, match=r"negative|must ascend"):
        runtime.run(session, {"x": x.numpy(), "counts": np.array([3, -1, 2])})


@pytest.mark.parametrize("target, joins", [("portable", {"Join_last_int64", "Join_first_float"}), ("cpu", set())])
def test_self_loops_are_joined_by_a_kernel_where_a_gpu_may_run(target, joins, provider):
    def program(x, s, t, w):
        loops = torch.arange(x.shape[0], device=x.device)
        s, t = torch.cat([torch.stack([s, t]), loops.expand(2, -1)], 1)
        return summed(x[s] * torch.cat([w, x]), t, x)

    runs = graphs((7, 90), (5, 0), (3, 3))
    model = export(program, runs, target, "export", kernels=True)
    assert {function.name for function in model.functions} == {SUM, *joins}
    for kernels in {False, KERNELS}:
        assert_matches(model, program, runs, provider, kernels=kernels)


def test_a_factor_that_widens_the_rows_is_left_outside():
    def program(x, s, t, w):
        return summed(x[s][:, :1] * w, t, x), summed(x[:, None][s] * w[:, :3, None], t, x)

    runs = graphs((7, 30), (5, 11))
    assert_matches(export(program, runs, route="export", kernels=True), program, runs, kernels=KERNELS)


def test_other_types_and_the_default_keep_to_standard_operators():
    def program(x, s, t, w):
        return (
            summed(x.long()[s], t, x.long()),
            summed(x.bfloat16()[s], t, x.bfloat16()),
            x.index_reduce(0, t, w, "prod"),
        )

    assert not export(program, graphs((7, 9)), route="export", kernels=True).functions
    assert {node.domain for node in export(SPELLINGS["by edge"][0], graphs((7, 9)), route="export").graph.node} == {""}


@MODELS
@NATIVE
@pytest.mark.parametrize("name", ["fused_gcn", "fused_graph_attention"])
def test_a_graph_network_holds_no_row_for_each_edge(name):
    (model, inputs), other = FUSED[name](0.01), FUSED[name](0.02)[1]
    exported = export(model.eval(), [inputs, other], route="export", kernels=True)
    assert_matches(exported, model, [inputs, other], kernels=True)
    assert largest_result(exported, inputs) <= inputs[0].numel()


@pytest.mark.parametrize("kernels", BOTH_WAYS)
def test_the_file_of_version_1_still_runs(kernels, provider):
    model, random = onnx.load(Path(__file__).with_name("files") / "kernels_1.onnx"), np.random.default_rng(0)
    calls = [(node.op_type, kernel_nodes.feed_for(model, node.op_type, random)) for node in model.graph.node]
    feed = kernel_nodes.model_of(calls)[1]
    assert_no_nan_in_spinning_scatters(model, feed)
    session = runtime.session(model.SerializeToString(), provider, kernels=kernels)
    for got, call in zip(runtime.run(session, feed), calls, strict=True):
        np.testing.assert_allclose(got, kernel_nodes.expected(*call), rtol=1e-6)


def test_every_function_follows_the_specification():
    random = np.random.default_rng(0)
    calls = [(name, kernel_nodes.arguments(name, random)) for name in kernel_nodes.NAMES]
    model, feed = kernel_nodes.model_of(calls, with_bodies=True)
    assert not collections.Counter(op_types(model)) - collections.Counter(f.name for f in model.functions)
    for got, call in zip(runtime.run(runtime.session(model.SerializeToString()), feed), calls, strict=True):
        np.testing.assert_allclose(got, kernel_nodes.expected(*call), rtol=1e-6, err_msg=call[0])


@NATIVE
def test_every_kernel_follows_the_specification(provider):
    kernel_nodes.check_sizes(kernel_nodes.NAMES, provider)


@NATIVE
def test_bad_indices_and_shapes_are_errors():
    kernel_nodes.check_refusals()


@NATIVE
@pytest.mark.parametrize("spread", ["even", "hubs", "sorted"])
@pytest.mark.parametrize("length, width", [(3000, 40), (6, 40), (3000, 1)])
def test_any_number_of_threads_gives_the_same_bits(spread, length, width):
    name, random = "ReduceRows_mean_onto_float_gathered_scaled", np.random.default_rng(0)
    arrays = kernel_nodes.arguments(name, random, length, 150_000, width, spread)
    arrays = [random.standard_normal(x.shape).astype(x.dtype) if x.dtype.kind == "f" else x for x in arrays]
    assert len({kernel_nodes.run(name, arrays, threads=threads).tobytes() for threads in (1, 2, 3, 16)}) == 1


@NATIVE
def test_every_float16_is_read_exactly(provider):
    rows = np.arange(2**16, dtype=np.uint16).view(np.float16)[None]
    got = kernel_nodes.run("ReduceGroups_amax_float", [np.array(rows.shape), np.array([0, 1]), rows], provider)
    np.testing.assert_array_equal(got, rows.astype(np.float32))


@NATIVE
def test_the_harness_would_notice_a_body_in_place_of_a_kernel():
    name = "Sort_ascending_float"
    model, feed = kernel_nodes.model_of([(name, [np.ones((2, 3), np.float32)])], with_bodies=True)
    assert backends.cpu(model, feed)[1] == []
    model.functions[0].name = model.graph.node[0].op_type = "Unknown"
    assert backends.cpu(model, feed)[1] == ["a function's body ran in place of its kernel"]


@NATIVE
def test_verify_with_kernels():
    program, (inputs,) = SPELLINGS["amax"][0], graphs((7, 90))
    report = onnx_ops.verify(program, onnx_ops.export(program, inputs, kernels=True), [inputs], kernels=True)
    assert report and "with kernels" in str(report) and isinstance(onnx_ops.kernels_path(), str)


def test_without_the_library_the_message_says_how_to_get_it():
    assert (
        "pip install ./native" in python_without("onnx_ops_kernels", "import onnx_ops; onnx_ops.kernels_path()").stderr
    )


@pytest.mark.parametrize(
    "options, cause", [({"target": "tensorrt"}, "for ONNX Runtime"), ({"opset_version": 17}, "18 or later")]
)
def test_kernels_are_refused_where_they_cannot_work(options, cause):
    with pytest.raises(ValueError, match=cause):
        onnx_ops.export(torch.relu, (randn(2),), kernels=True, **options)
