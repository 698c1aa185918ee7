"""A gather times a factor. It takes a program only where the factor is cut out or computed."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import rand, randint, randn

from onnx_ops.exporter.arrays import to_array
from opinfo import backends
from tests.helpers import MODELS, NATIVE, assert_matches, export, optimized
from tests.texts import kept, outputs, parse, ramp
from tools.pipelines import FUSED


def summed(rows, target, like):
    return like.new_zeros(len(like), *rows.shape[1:]).index_add(0, target, rows)


def spread(target, rows):
    return target.view(-1, *[1] * (rows.ndim - 1)).expand_as(rows)


def reduced(how, include_self):
    def program(x, s, t, w):
        rows = x[s] * w[:, :1]
        return x.scatter_reduce(0, spread(t, rows), rows, how, include_self=include_self)

    return program


PROGRAM, SUM = "EdgeProgram_float_0", "ReduceRows_sum_zeros_float_gathered_scaled"
# Each takes nodes x 12 features, sources, targets, and edges x 12 weights.
SPELLINGS = {
    "by edge": (lambda x, s, t, w: summed(x[s] * w[:, 0, None], t, x), SUM),
    "factor first": (lambda x, s, t, w: summed(w[:, 0].view(-1, 1) * x.index_select(0, s), t, x), SUM),
    "by element": (lambda x, s, t, w: summed(w * F.embedding(s, x), t, x), SUM),
    "by head": (lambda x, s, t, w: summed(x.view(-1, 3, 4)[s] * w[:, :3, None], t, x), SUM),
    "heads after": (lambda x, s, t, w: summed((x[s].view(-1, 3, 4) * w[:, :3, None]).flatten(1), t, x), SUM),
    "within heads": (lambda x, s, t, w: summed(x.view(-1, 3, 4)[s] * w[:, None, :4], t, x), SUM),
    "by feature": (lambda x, s, t, w: summed(x[s] * w[0], t, x), SUM),
    "factors first": (lambda x, s, t, w: summed(x[s] * (w[:, :1] * 0.5 / w[:, 1:2]), t, x), SUM),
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
    computing = [event for event in events if event["op_name"] not in ("Reshape", "Squeeze")]
    return max(np.prod(*shape.values()) for event in computing for shape in event["output_type_shape"])


@pytest.mark.long
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_message_passing_is_fused_however_it_is_spelled(spelling, provider):
    (program, name), runs = SPELLINGS[spelling], graphs((7, 90), (5, 61))
    model = export(program, runs, route="export", kernels=True)
    without_checks = [function.name for function in model.functions if not function.name.startswith("Within")]
    assert without_checks in ([name], [PROGRAM])
    assert_matches(model, program, runs, provider)
    assert_matches(model, program, runs, provider, kernels=True)
    assert largest_result(model, runs[0]) < 90 * 12


@pytest.mark.parametrize("spelling", ["by head", "scatter_add", "index_put", "amax", "a batch"])
def test_a_stock_file_gets_the_kernels(spelling):
    (program, name), runs = SPELLINGS[spelling], graphs((7, 90), (5, 61))
    model = optimized(export(program, runs, route="stock"), kernels=True)
    assert {function.name for function in model.functions} & {name, PROGRAM}
    assert_matches(model, program, runs, kernels=True)
    assert largest_result(model, runs[0]) < 90 * 12


@pytest.mark.parametrize("factor", [(9, 1, 1), (9, 3, 1), (9, 3, 4), (3, 1), ()])
def test_a_factor_that_is_given_needs_no_program(factor):
    def program(x, s, t, w):
        return summed(x[s] * w, t, x)

    runs = [(randn(5, 3, 4), randint(5, (9,)), randint(5, (9,)), randn(factor))]
    model = export(program, runs, route="export", kernels=True)
    assert [function.name for function in model.functions] == ["Within_int64", SUM]
    assert_matches(model, program, runs, kernels=True)


@pytest.mark.parametrize("target, joins", [("portable", {"Join_last_int64", "Join_first_float"}), ("cpu", set())])
def test_self_loops_are_joined_by_a_kernel_where_a_gpu_may_run(target, joins, provider):
    def program(x, s, t, w):
        loops = torch.arange(x.shape[0], device=x.device)
        s, t = torch.cat([torch.stack([s, t]), loops.expand(2, -1)], 1)
        return summed(x[s] * torch.cat([w, x]), t, x)

    runs = graphs((7, 90), (5, 0), (3, 3))
    model = export(program, runs, target, "export", kernels=True)
    assert {function.name for function in model.functions} == {"Within_int64", SUM, *joins}
    for kernels in (False, True):
        assert_matches(model, program, runs, provider, kernels=kernels)


def test_a_factor_that_widens_the_rows_is_left_outside():
    def program(x, s, t, w):
        return summed(x[s][:, :1] * w, t, x), summed(x[:, None][s] * w[:, :3, None], t, x)

    runs = graphs((7, 30), (5, 11))
    assert_matches(export(program, runs, route="export", kernels=True), program, runs, kernels=True)


def test_other_types_and_the_default_keep_to_standard_operators():
    def program(x, s, t, w):
        return (
            summed(x.long()[s], t, x.long()),
            summed(x.bfloat16()[s], t, x.bfloat16()),
            x.index_reduce(0, t, w, "prod"),
        )

    assert not export(program, graphs((7, 9)), route="export", kernels=True, checks=False).functions
    assert {node.domain for node in export(SPELLINGS["by edge"][0], graphs((7, 9)), route="export").graph.node} == {""}


@MODELS
@NATIVE
@pytest.mark.parametrize("name", ["fused_gcn", "fused_graph_attention"])
def test_a_graph_network_holds_no_row_for_each_edge(name):
    (model, inputs), other = FUSED[name](0.01), FUSED[name](0.02)[1]
    exported = export(model.eval(), [inputs, other], route="export", kernels=True)
    assert_matches(exported, model, [inputs, other], kernels=True)
    assert largest_result(exported, inputs) <= inputs[0].numel()


def messages(body, widths=(2, 1, 2)):
    rows, factor, result = widths
    return parse(f"""g (float[N,{rows}] x, int64[S] s, int64[E,1] t, float[E,{factor}] a, float[E,1] b,
                        float[N,{result}] z) => (float[N,{result}] y) {{
        r = Gather(x, s)  {body}  y = ScatterND<reduction="add">(z, t, m) }}""")


def feed(x, a, b=1.0, width=2):
    numbers = {"x": x, "a": a, "b": np.full((2, 1), b), "z": np.zeros((2, width))}
    return {name: np.array(given, "f") for name, given in numbers.items()} | {
        "s": np.array([0, 1]),
        "t": np.array([[0], [1]]),
    }


@pytest.mark.parametrize(
    "body, inputs",
    [
        ("m = Div(r, a)", feed([[0, 1e-39], [1e-39, 2e-39]], [[1e-39]] * 2)),
        ("m = Div(r, a)", feed(ramp(2, 2), [[49], [3]])),
        ("p = Mul(r, a)  m = Mul(p, b)", feed([[0, 1e-30]] * 2, [[1e30]] * 2, 1e30)),
        ("p = Mul(a, b)  m = Mul(r, p)", feed([[0, 1e-30]] * 2, [[1e30]] * 2, 1e30)),
    ],
)
def test_the_arithmetic_keeps_its_written_order(body, inputs):
    assert kept(messages(body), inputs, kernels=True).functions[-1].name == PROGRAM


def test_a_width_that_is_known_only_at_run_time_broadcasts_as_written():
    kept(messages("m = Mul(r, a)", ("F", 3, 3)), feed(ramp(2, 1), ramp(2, 3), width=3), kernels=True)
    model = kept(
        messages("m = Mul(r, a)", (4, "K", 4)), *(feed(ramp(2, 4), ramp(2, k), width=4) for k in (1, 4)), kernels=True
    )
    with pytest.raises(Exception, match="ONNXRuntimeError"):  # two columns are not taken for heads
        outputs(model, feed(ramp(2, 4), ramp(2, 2), width=4), kernels=True)
