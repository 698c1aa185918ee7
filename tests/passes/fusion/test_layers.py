"""Whatever a layer computes between its gathers and its reductions becomes one program."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import rand, randint, randn
from torch.utils import _pytree as pytree

from opinfo import backends
from tests.conftest import needs_cuda
from tests.helpers import INF, MODELS, NAN, NATIVE, assert_matches, export, op_types, optimized
from tests.passes.fusion.test_products import graphs, largest_result, spread, summed


def reduced(rows, target, like, how):
    return like.new_zeros(like.shape[0], *rows.shape[1:]).scatter_reduce(
        0, spread(target, rows), rows, how, include_self=False
    )


def forces(x, s, t, w):
    apart = x[s] - x[t]
    pull = apart * (-apart.norm(dim=1, keepdim=True)).exp()
    return x.index_add(0, s, pull).index_add(0, t, -pull)


def moments(x, s, t, w):
    m = x[s] * w
    return summed(m, t, x), summed(m * m, t, x), reduced(m, t, x, "amax"), reduced(m, s, x, "mean")


def gated(x, s, t, w):
    gate, value = torch.cat([x[s], w], 1).chunk(2, 1)
    return summed(gate.sigmoid() * F.softplus(value), t, x)


def softmax(scores, t, x):
    raised = (scores - reduced(scores, t, x, "amax")[t]).exp()
    return raised / summed(raised, t, x)[t]


def attention(x, s, t, w):
    heads = x.view(-1, 3, 4)
    return summed(heads[s] * softmax((heads[s] * heads[t]).sum(-1), t, x)[..., None], t, x)


def splat(x, s, t, w):
    rows = (x[:, :6, None] * x[:, None]).reshape(-1, 12).relu()
    return summed(rows, (x[:, 6:].abs() * 2).long().clamp(max=3).flatten(), x)


# Each takes nodes x 12 features, sources, targets, and edges x 12 weights. With each is the number of its programs.
LAYERS = {
    "features added": (lambda x, s, t, w: summed((x[s] + w).relu(), t, x), 1),
    "link scores": (lambda x, s, t, w: (x[s] * x[t]).sum(1), 1),
    "cosines": (lambda x, s, t, w: F.cosine_similarity(x[s], x[t]), 1),
    "distances": (lambda x, s, t, w: (x[s] - x[t] + w).norm(p=1, dim=-1) + (x[s] ** 2).mean(1) ** 0.5, 1),
    "maxima of differences": (lambda x, s, t, w: reduced(x[s] - x[t], t, x, "amax"), 1),
    "a cutoff": (lambda x, s, t, w: summed(torch.where((w < 1.5) & ~(x[t] >= 0), x[s] / w, 0.25), t, x), 1),
    "a mask": (lambda x, s, t, w: summed(x[s].masked_fill((s == t)[:, None], 2.0).clamp(-1, 1), t, x), 1),
    "activations": (lambda x, s, t, w: summed(F.silu(F.selu(F.elu(x[s], 0.5) - w)).tanh() + F.mish(x[t]), t, x), 1),
    "more activations": (lambda x, s, t, w: summed(F.hardswish(F.leaky_relu(x[s]) * w) + F.softsign(w), t, x), 1),
    "columns": (lambda x, s, t, w: summed(torch.stack([x[s][:, 0], (x[t] * w)[:, -2]], 1).exp(), t, x), 1),
    "an outer product": (lambda x, s, t, w: summed(x[s][:, :, None] * w[:, None, :3], t, x), 1),
    "a grid": (splat, 1),
    "part of a grid": (lambda x, s, t, w: summed((x[:, :6, None] * x[:, None]).reshape(-1, 12)[s * 6], t, x), 1),
    "candidates": (lambda x, s, t, w: (x[torch.stack([s, t], 1)] * w[:, None]).sum(-1), 1),
    "a batch": (lambda x, s, t, w: (y := torch.stack([x, -x])).index_add(1, t, (y[:, s] - y[:, t]).abs()), 1),
    "forces": (forces, 1),
    "moments": (moments, 1),
    "gates": (gated, 1),
    "attention": (attention, 3),
    "softmax aggregation": (lambda x, s, t, w: summed((m := x[s] + w) * softmax(m, t, x), t, x), 3),
}
QUICK = ("link scores", "part of a grid", "forces", "moments", "attention")


def programs_in(model):
    return [name for name in op_types(model) if name.startswith("EdgeProgram")]


def assert_matches_both_ways(model, program, runs, provider="cpu"):
    for kernels in (False, True):
        assert_matches(model, program, runs, provider, kernels=kernels)


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.long) for x in LAYERS])
def test_a_layer_stores_no_wide_row_for_each_edge(name, provider):
    (program, count), runs = LAYERS[name], graphs((7, 90), (5, 61), (4, 1), (6, 0))
    model = export(program, runs[:2], route="export", kernels=True)
    assert len(programs_in(model)) == count
    assert_matches_both_ways(model, program, runs, provider)
    assert name == "candidates" or largest_result(model, runs[0]) <= 90 * 3


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
@pytest.mark.parametrize("name", ["features added", "link scores", "a cutoff", "gates", "activations"])
def test_other_types(name, dtype, provider):
    (program, _), runs = LAYERS[name], [(x.to(dtype), s, t, w.to(dtype)) for x, s, t, w in graphs((7, 12))]
    model = export(program, runs, route="export", kernels=True)
    assert programs_in(model)
    assert_matches_both_ways(model, program, runs, provider)


@pytest.mark.parametrize("name, route", [("link scores", "legacy"), ("maxima of differences", "stock")])
def test_another_exporters_file_gets_programs(name, route):
    (program, _), runs = LAYERS[name], graphs((7, 90), (5, 61))
    model = optimized(export(program, runs, route=route), kernels=True, checks=False)
    assert programs_in(model) and "Sub" not in op_types(model) and "ReduceSum" not in op_types(model)
    assert_matches_both_ways(model, program, runs)


@pytest.mark.parametrize("lengths", [(90,), (90, 61)])
def test_an_unpacked_index_is_read_where_it_lies(lengths, provider):
    def program(x, pairs):
        source, target = pairs
        return summed((x[source] - x[target]).relu(), target, x)

    runs = [(randn(7, 20), randint(7, (2, length))) for length in lengths]
    model = export(program, runs, route="export", kernels=True)
    assert programs_in(model) and {"Slice", "Split"}.isdisjoint(op_types(model))
    assert_matches_both_ways(model, program, runs, provider)


@NATIVE
@pytest.mark.parametrize("width", [17, 32, 50])
def test_series_in_a_chain_of_wide_rows(width, provider):
    def program(x, s, t, w):
        gated = (x[s] + x[t]).sigmoid() * w
        return reduced(gated, t, x, "amin"), (1 - (x[s] - w).exp()).sum(1)

    runs = [(randn(7, width), randint(7, (count,)), randint(7, (count,)), randn(count, width)) for count in (90, 3)]
    assert_matches(export(program, runs, route="export", kernels=True), program, runs, provider, kernels=True)


def test_widths_that_are_known_only_at_run_time(provider):
    def program(x, s, t, w):
        return summed((x[s] - w) * (x[s] * x[t]).sum(1, keepdim=True), t, x)

    runs = [(randn(7, width), randint(7, (9,)), randint(7, (9,)), rand(9, width)) for width in (5, 40, 1)]
    model = export(program, runs[:2], route="export", kernels=True)
    assert len(programs_in(model)) == 1
    assert_matches_both_ways(model, program, runs, provider)


@NATIVE
def test_float16_overflows_where_it_does_in_pytorch(provider):
    def program(x, s):
        return (x[s] * x[s] / 64).sum(1)

    runs = [(torch.tensor([[300, 1], [3, 1], [NAN, 0], [-INF, 1]]).half(), torch.arange(4))]
    assert_matches(export(program, runs, route="export", kernels=True), program, runs, provider, kernels=True)


def test_a_message_that_is_also_a_result_is_computed_once():
    def program(x, s, t, w):
        return (m := (x[s] + w).tanh()), summed(m, t, x)

    model = export(program, runs := graphs((7, 30)), route="export", kernels=True, checks=False)
    assert [name.partition("_")[0] for name in op_types(model) if name != "Constant"] == ["EdgeProgram", "ReduceRows"]
    assert_matches_both_ways(model, program, runs)


@pytest.mark.long
def test_a_long_computation_is_cut_and_many_run_out_of_names():
    """They loop over lists, as a long range would become a Loop."""

    def long(x, s, t, w):
        m = x[s]
        for step in list(range(70)):
            m = (m * 0.5 + w).tanh() - step
        return summed(m, t, x)

    def many(x, s, t, w):
        for width in list(range(66)):
            x = x + (x[s][:, : width % 11 + 1] * w[:, width // 11, None]).sum(1).mean() * 1e-3
        return x

    for program in (long, many):
        model = export(program, runs := graphs((7, 30)), route="export", kernels=True)
        assert 1 < len(set(programs_in(model))) <= 64
        assert_matches_both_ways(model, program, runs)


def random_layer(seed):
    """Its messages are drawn from a pool, so that they fork and meet again."""

    def program(x, s, t, w):
        pick, pool = random.Random(seed).choice, [x[s], x[t], w, w[:, :1], x[0]]
        ways = [torch.add, torch.sub, torch.mul, torch.maximum, lambda a, b: torch.where(a < b, a, b * 2)]
        ways += [lambda a, b: (a + b).sum(-1, keepdim=True), lambda a, b: (a * b).relu().sigmoid()]
        ways += [lambda a, b: (a + x[s]).view(-1, 3, 4).mean(2, True).expand(-1, 3, 4).flatten(1) - b]
        ways += [lambda a, b: reduced(a + w, t, x, pick(["sum", "amin"]))[s] * b, lambda a, b: (a + w).cumsum(1) + b]
        for _ in range(6):
            pool.append(pick(ways)(pool[-1] if len(pool) > 5 else pool[0], pick(pool)))
        return pick(pool[5:]), *(reduced(m, pick([s, t]), x, pick(["sum", "mean", "amax"])) for m in pool[-3:])

    return program


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 10))])
def test_random_layers(seed, provider):
    program, runs = random_layer(seed), graphs((7, 40), (5, 21))[: 1 + seed % 2]
    model = export(program, runs, route="export", kernels=True)
    assert programs_in(model)
    assert_matches_both_ways(model, program, runs, provider)


@MODELS
@NATIVE
@pytest.mark.long
@pytest.mark.parametrize("name", ["GINEConv", "GATv2Conv", "TransformerConv"])
def test_library_layers_hold_no_tensor_of_edges_by_features(name):
    from torch_geometric import nn

    layer = nn.GINEConv(torch.nn.Linear(12, 12)) if name == "GINEConv" else getattr(nn, name)(12, 6, heads=2)
    runs = [(x, torch.stack([s, t]), w)[: 2 + (name == "GINEConv")] for x, s, t, w in graphs((7, 90), (5, 61))]
    model = export(layer.eval(), runs, route="export", kernels=True)
    assert_matches(model, layer, runs, kernels=True)
    assert largest_result(model, runs[0]) <= (90 + 7) * 2


@NATIVE
@needs_cuda
@pytest.mark.parametrize("name", ["attention", "moments", "activations"])
def test_programs_can_be_captured_as_a_cuda_graph(name):
    (program, _), (inputs,) = LAYERS[name], graphs((7, 90))
    model = export(program, [inputs], "cuda", "export", kernels=True, checks=False)
    got, problems = backends.BACKENDS["cuda_graph"](model, {f"input_{i}": x.numpy() for i, x in enumerate(inputs)})
    assert not problems
    torch.testing.assert_close(list(map(torch.tensor, got)), pytree.tree_leaves(program(*inputs)), rtol=1e-4, atol=1e-4)
