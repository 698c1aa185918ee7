"""Values as PyTorch gives them, in every way of reducing and writing."""

import onnx
import pytest
import torch

from tests.helpers import INF, NAN, ORT_TARGETS, T, assign, check, direct, export, forcing, op_types, run
from tests.nan_safety import assert_no_nan_in_spinning_scatters
from tools.ordinary import ORDINARY

WAYS = pytest.mark.parametrize(
    "way", ["reduce by scatter", "reduce in an excerpt", "reduce by buckets", "reduce by scan"]
)
SPECIAL = [NAN, INF, -INF, 0.0, -0.0, 1.5, -2.0]


def rows(x, index, values, reduce, include_self=True):
    return x.scatter_reduce(0, index[:, None].expand_as(values), values, reduce, include_self=include_self)


@WAYS
@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "amax", "amin"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_every_triple_of_special_values(way, reduce, dtype, provider):
    old, first, second = torch.cartesian_prod(*[T(SPECIAL, dtype=dtype)] * 3).unbind(1)
    x = torch.cat([old, T(SPECIAL, dtype=dtype)])[:, None].repeat(1, 2)  # the last rows are left alone
    index, values = torch.arange(len(old)).repeat(2), torch.cat([first, second])[:, None].repeat(1, 2)
    options = {"target": forcing(way), "provider": provider, "inspect": assert_no_nan_in_spinning_scatters}
    programs = [lambda x, own=own: rows(x, index, values, reduce, own) for own in (True, False)]
    if reduce != "sum":
        programs += [
            lambda x, own=own: x.index_reduce(0, index, values, reduce, include_self=own) for own in (True, False)
        ]
    else:
        programs += [lambda x: x.index_add(0, index, values)]
    for program in programs:
        torch.testing.assert_close(direct(program, x, **options), program(x), equal_nan=True)


@pytest.mark.parametrize("reduce", ["amax", "amin"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16])
def test_an_extreme_is_right_whatever_the_look_for_nan_finds(reduce, dynamic, dtype, provider):
    x, target = T([[NAN, 1.0], [2.0, -INF], [INF, 3.0]], dtype=dtype), forcing("extreme after a look")
    options = {"dynamic": dynamic, "provider": provider, "inspect": assert_no_nan_in_spinning_scatters}
    for first in ([], [1.0], [NAN, 5.0], [5.0, NAN], [INF, -INF], [INF], [-INF]):
        values = T([[value, 4.0] for value in first], dtype=dtype).view(-1, 2).repeat(2, 1)
        index = T([0, 1]).repeat_interleave(len(first))
        for own in (True, False):
            program = lambda x: x.index_reduce(0, index, values, reduce, include_self=own)  # noqa: B023, E731
            torch.testing.assert_close(direct(program, x, target=target, **options), program(x), equal_nan=True)


@pytest.mark.parametrize("first, expected", [(0.0, 0.0), (-INF, INF)])
def test_a_product_that_overflows_or_underflows_after_a_zero_or_infinity(first, expected, provider):
    index, values = T([0, 0, 0]), T([first, -1e30, 1e30] if first == 0 else [first, -1e-30, 1e-30])
    program = lambda x: x.scatter_reduce(0, index, values, "prod")  # noqa: E731
    got = direct(program, T([1.0]), provider=provider, inspect=assert_no_nan_in_spinning_scatters)
    assert got.tolist() == program(T([1.0])).tolist() == [expected]


@pytest.mark.parametrize("way", ["reduce by scatter", "reduce by scan"])
@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_int64_never_passes_through_a_float(way, reduce, provider):
    x, index = T([[2**60 + 1], [-(2**60) - 3], [7]]), T([0, 1, 0, 1])
    values = T([[2**60 + 3], [-(2**59) - 1], [2**31], [-(2**60) - 4]])
    program = lambda x: x.scatter_reduce(0, index[:, None], values, reduce)  # noqa: E731
    assert torch.equal(direct(program, x, target=forcing(way, "elements by plan"), provider=provider), program(x))


@pytest.mark.parametrize("include_self", [True, False])
def test_an_excerpt_picks_the_last_repeats_once(include_self, provider):
    """On a GPU any repeat of an index may win, so a second pick inside an If could disagree with the first."""

    def inspect(model, feed):
        assert_no_nan_in_spinning_scatters(model, feed)
        (branching,) = (node for node in model.graph.node if node.op_type == "If")
        scatters = [node for branch in branching.attribute for node in branch.g.node if "Scatter" in node.op_type]
        assert [onnx.helper.get_node_attr_value(node, "reduction") for node in scatters] == [b"max"] * 2

    x, index, values = torch.randn(500, 8), torch.randint(500, (20_000,)), torch.randn(20_000, 8)
    program = lambda x: x.index_reduce(0, index, values, "amax", include_self=include_self)  # noqa: E731
    got = direct(program, x, target=forcing("reduce in an excerpt"), provider=provider, inspect=inspect)
    assert torch.equal(got, program(x))


def test_an_integer_mean_floors(provider):
    got = direct(lambda x: x.index_reduce(0, T([0, 1]), T([-4, 4]), "mean"), T([-1, 1]), provider=provider)
    assert got.tolist() == [-3, 2]


@pytest.mark.parametrize("target", [*ORT_TARGETS, "tensorrt", forcing("fill by gather")])
@pytest.mark.parametrize("negation", [lambda mask: mask, lambda mask: ~mask, lambda mask: (mask != 1).view(4)])
def test_negative_zero_keeps_its_sign(target, negation, provider):
    def program(x, mask, value):
        mask = negation(mask)
        return x.masked_fill(mask, -0.0), x.masked_fill(mask, 0.0), assign(x, mask, value), assign(x, mask, -0.0)

    def reciprocals(*inputs):
        return [1 / result for result in program(*inputs)]

    x, mask = T([-0.0, 0.0, -0.0, 1.0]), T([False, False, True, True])
    check(reciprocals, [(x, mask, T(-0.0)), (x, mask, T(0.0)), (x, mask, T(2.0))], target, provider)


@pytest.mark.parametrize("target", ["portable", "cpu"])
def test_several_large_extremes_of_inputs_and_constants(target, provider):
    def program(x, index, values):
        ones = torch.ones(values.shape)
        results = [rows(x, index, v, reduce) for reduce in ("amax", "amin") for v in (values, ones)]
        return *results, torch.cond(x.sum() > 0, lambda: rows(x, index, values, "amax"), lambda: x + 1)

    count = 300 if target == "cpu" else 100  # enough to be sorted; few enough for the optimizer to fold
    runs = [(torch.rand(9, 64), torch.randint(9, (n,)), torch.randn(n, 64)) for n in (count, count + 20)]
    runs[1][2][7, 3] = NAN
    check(program, runs, target, provider)
    check(program, runs[1:], target, provider)


def test_a_gather_of_rows_in_batches_of_any_size(provider):
    def program(x, rows):
        return x.gather(1, (rows + (x[:, :2, 0] > 0))[..., None].expand(-1, -1, 8))

    model = check(program, [(torch.randn(n, 5, 8), T([3, 0])) for n in (3, 1, 0)], provider=provider)
    assert "GatherND" in op_types(model)


def test_alpha_close_to_one_survives_the_optimizer():
    run = torch.zeros(2, dtype=torch.float64), T([1, 1]), T([1e6, 1e6], dtype=torch.float64)
    check(lambda x, i, v: x.index_add(0, i, v, alpha=1.000005), [run])


@pytest.mark.parametrize("target", ORT_TARGETS)
@pytest.mark.parametrize("threads", [1, 2, 8])
def test_no_race_on_duplicates(target, threads):
    index, values = torch.randint(3, (4000,)), torch.randint(-9, 9, (4000, 256)).float()
    programs = [
        lambda x: x.index_add(0, index, values),
        lambda x: x.index_put((index,), values, accumulate=True),
        lambda x: x.index_reduce(0, index, values, "amax"),
        lambda x: x.index_copy(0, index, values),  # the last row wins, whole
    ]
    for program in programs:
        assert torch.equal(
            direct(program, torch.zeros(3, 256), target=target, threads=threads), program(torch.zeros(3, 256))
        )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("length, count", [(7, 5000), (300, 5001), (5000, 300), (1, 70_000)])
def test_sorting_at_every_ratio_of_updates_to_rows(length, count, dynamic, provider):
    index = torch.where(torch.rand(count) < 0.5, 0, torch.randint(-length, length, (count,)))
    values, x = torch.randint(-9, 9, (2, count, 8)).float(), torch.ones(2, length, 8)
    program = lambda x: torch.ops.aten.index_put(x, [None, index], values, True)  # noqa: E731
    for way in ("reduce by buckets", "reduce by scan"):
        assert torch.equal(direct(program, x, target=forcing(way), dynamic=dynamic, provider=provider), program(x))


@pytest.mark.parametrize("target", ["portable", "cpu"])
@pytest.mark.parametrize("name", ORDINARY)
def test_the_shortcuts_for_large_ordinary_programs(name, target):
    program, inputs = ORDINARY[name](0.3)
    got = run(export(program, [inputs], target), inputs)[0]
    torch.testing.assert_close(got, program(*inputs), rtol=1e-3, atol=1e-3)


def test_a_sum_in_lanes_keeps_an_untouched_negative_zero():
    x, index = T([-0.0, 1.0]), torch.ones(8, dtype=torch.long)
    got = direct(lambda x: x.index_add(0, index, torch.ones(8)), x, target=forcing("sum in lanes"))
    assert got.tolist() == [0, 9] and got[0].signbit()
