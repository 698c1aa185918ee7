"""Products, norms, neighbourhoods and sampled maps are fused, however they are written."""

import logging
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn

import onnx_ops
from tests.helpers import INF, NAN, assert_matches, export, op_types, optimized, run
from tests.passes.fusion.test_products import largest_result
from tests.programs.networks import NEIGHBOURS, NETWORKS, WIDTH, Layers, inputs
from tests.texts import parse

SEEDS = 4 * int(os.environ.get("ONNX_OPS_FILES", 2))


def with_specials(given):
    x, *others = given
    x = x.clone()
    x[1, 3], x[2, 5], x[4, 0] = NAN, INF, -INF
    return x, *others


@pytest.mark.parametrize(
    "network", [pytest.param(x, marks=[pytest.mark.long] * bool(i % 3), id=x.__name__) for i, x in enumerate(NETWORKS)]
)
@pytest.mark.parametrize("is_dynamic", [pytest.param(False, marks=pytest.mark.long), True])
def test_no_row_is_stored_for_an_edge_or_a_neighbour(network, is_dynamic, provider, monkeypatch):
    monkeypatch.setattr(torch.backends.opt_einsum, "enabled", False)  # whose order can turn an infinity into NaN
    model, runs = Layers(network).eval(), [inputs(50, 700), inputs(31, 90)][: 1 + is_dynamic]
    exported = export(model, runs, route="export", kernels=True)
    runs += [inputs(1, 1), inputs(3, 0)] * is_dynamic
    assert_matches(exported, model, runs, provider)
    assert_matches(exported, model, runs, provider, kernels=True)
    assert largest_result(exported, runs[0]) <= 50 * NEIGHBOURS * WIDTH / 2
    monkeypatch.setenv("ONNX_OPS_COMPILE", "always")
    assert_matches(exported, model, [with_specials(runs[0])], provider, kernels=True)


def test_a_stock_file_is_fused_too():
    model, runs = Layers(NETWORKS[-5]).eval(), [inputs(50, 700)]
    result = optimized(export(model, runs, route="stock"), kernels=True)
    assert "Conv" not in op_types(result)
    assert_matches(result, model, runs, kernels=True)


def test_parts_that_a_concatenation_refuses_are_not_broadcast():
    def program(x, table, extra):
        return torch.cat([x[table], extra], -1).amax(2).permute(0, 2, 1).relu()

    def given(count, others):
        return randn(9, 4), randint(9, (2, count, 3)), randn(2, others, 3, 5)

    model = export(program, [given(5000, 5000), given(7, 7)], route="export", kernels=True)
    assert_matches(model, program, [given(6, 6)], kernels=True)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(model, given(6, 1), kernels=True)


def random_step(dice, x):
    """A function for a tensor like this one, whose first axis may change its size."""
    axis, other = dice.randrange(1, x.ndim), dice.randrange(1, x.ndim)
    width, order = x.shape[-1], dice.sample(range(1, x.ndim), x.ndim - 1)
    weight, bias = randn(dice.choice([1, 3, 16, 21]), width) / width**0.5, randn(width)
    filters, factor = randn(dice.choice([2, 17]), x.shape[1], *[1] * (x.ndim - 2)), randn(x.shape[axis:])
    keeps, letters = x.ndim < 3 or dice.random() < 0.3, "abcdef"[: x.ndim]
    steps = [
        lambda x: F.linear(x, weight),
        lambda x: F.linear(x.flatten(0, -2), weight).view(-1, *x.shape[1:-1], len(weight)),
        lambda x: F.layer_norm(x, [width], bias, bias, 0.1),
        lambda x: x.softmax(axis),
        lambda x: x.log_softmax(axis),
        lambda x: x.amax(axis, keeps),
        lambda x: x.mean(axis, keeps),
        lambda x: x - x.amin(axis, True),
        lambda x: x.permute(0, *order),
        lambda x: x.sin() * factor,
        lambda x: F.silu(x) + x.cos(),
        lambda x: torch.cat([x, x.narrow(axis, 0, 1).abs()], axis),
        lambda x: x.unsqueeze(axis) if x.ndim < 4 else x.flatten(min(axis, other), max(axis, other)),
        lambda x: torch.stack([x, -x], axis).sum(other),
        lambda x: torch.einsum(f"{letters},z{letters[-1]}->az{letters[1:-1]}", x, weight),
        lambda x: (x.transpose(0, 1).tanh() * 2).transpose(0, 1),
    ]
    if x.ndim in (3, 4):
        steps += [lambda x: getattr(F, f"conv{x.ndim - 2}d")(x, filters / x.shape[1]), lambda x: x @ x.mT / width] * 2
    return dice.choice(steps)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_work_on_neighbourhoods(seed, provider, monkeypatch, recwarn):
    dice, steps = random.Random(seed), []
    row, neighbours = dice.choice([(5,), (24,), (2, 16)]), dice.choice([(), (4,), (9,)])
    ending = dice.choice(["store", "reduce", "both"])

    def given(nodes, count):
        return randn(nodes, *row), randint(nodes, (count, *neighbours)), randint(nodes, (count,)), randn(count, *row)

    def start(x, table, to, own):
        return x[table] - (own[:, None] if neighbours else own)

    sample = start(*given(3, 2))
    for _ in range(dice.randint(2, 7)):
        steps.append(random_step(dice, sample))
        sample = steps[-1](sample)

    def program(x, table, to, own):
        rows = start(x, table, to, own)
        for step in steps:
            rows = step(rows)
        totals = rows.new_zeros(x.shape[0], *rows.shape[1:]).index_add(0, to, rows)
        return {"store": rows, "reduce": totals, "both": (rows.tanh(), totals)}[ending]

    runs = [given(7, 70), given(11, 3)][: dice.choice([1, 2, 2])]
    model = export(program, runs, dice.choice(["portable", provider]), route="export", kernels=True)
    if len(runs) > 1 and not any(x.category is onnx_ops.LimitedExportWarning for x in recwarn):
        runs.append(given(1, 1))
    monkeypatch.setenv("ONNX_OPS_COMPILE", "always")
    for kernels in (False, True):
        assert_matches(model, program, runs, provider, kernels=kernels)


def test_the_declared_shapes_after_a_program_are_kept():
    """The runtime's own fusions compare them. The Concat takes one more round of inference."""
    text = """g (float[90, 8] table, int64[1, n] ids, float[m] more) => (float[k] y) <float[1, tokens, 8] after> {
        rows = Gather(table, ids)  a = Abs(rows)  b = Exp(a)  after = Atan(b)  flat = Constant<value_ints=[-1]>()
        line = Reshape(after, flat)  joined = Concat<axis=0>(line, more)  y = Atan(joined) }"""
    (declared,) = (x for x in optimized(parse(text), kernels=True).graph.value_info if x.name == "after")
    assert declared.type.tensor_type.shape.dim[1].dim_param == "tokens"


WIDE = """g ({0}[n, 300] x, int64[e] at, int64[e, 1] to, {0}[300, 300] w) => ({0}[n, 300] y) {{
    rows = Gather(x, at)  a = Abs(rows)  b = MatMul(a, w)  c = Abs(b)  y = ScatterND<reduction="add">(x, to, c) }}"""


def test_the_log_and_check_say_where_a_program_ends(caplog):
    reason = "the runtime's own product is faster for a matrix this large"
    with caplog.at_level(logging.INFO, "onnx_ops"):
        findings = onnx_ops.check(parse(WIDE.format("float")))
    assert [(x.op, reason in x.message) for x in findings if x.kind == "unfused"] == [("MatMul", True)]
    assert f"fusion ends at MatMul 'b', as {reason}" in caplog.text


def test_check_names_a_type_that_has_no_kernel():
    findings = onnx_ops.check(parse(WIDE.format("int32")))
    assert [x.op for x in findings if x.kind == "unfused" and "no kernel computes on INT32" in x.message] == [
        "ScatterND"
    ]
