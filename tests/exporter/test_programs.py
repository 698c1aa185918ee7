"""Whole programs through the real exporter and its optimizer, rerun at other sizes."""

import onnx
import pytest
import torch

from onnx_ops import TranslationError
from onnx_ops.targets import TARGETS
from tests.helpers import ALL, NAN, ORT_TARGETS, T, assert_matches, assign, check, export, forcing
from tests.programs import capture, cases, deployed, edges, founding, reported


@pytest.mark.parametrize("target", ORT_TARGETS)
@pytest.mark.parametrize("case", cases(founding))
def test_founding(case, target, provider):
    check(*case(), target, provider)


@pytest.mark.long
@pytest.mark.parametrize("case", cases(reported, deployed))
def test_reported_and_deployed(case, provider):
    check(*case(), "portable", provider)


@pytest.mark.parametrize("case", [deployed.case_voxel_max_by_index_reduce, deployed.case_experts_routed_by_index_add])
def test_sorted_reductions_in_deployed_programs(case, provider):
    check(*case(), "cpu", provider)


@pytest.mark.parametrize("case", cases(capture))
def test_programs_that_need_export(case, provider):
    check(*case(), "portable", provider, route="export")


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", cases(edges))
@pytest.mark.long
def test_edges(case, target, provider):
    program, runs = case()
    if runs[0][0].dtype == torch.float64 and target == "tensorrt":
        with pytest.raises(TranslationError, match="lacks the type"):
            export(program, runs, target, "export")
    else:
        check(program, runs, target, provider, route="export")


@pytest.mark.parametrize("opset", [18, 21, 23])
@pytest.mark.parametrize("way", ["reduce by buckets", "reduce by scan"])
def test_loops_survive_opset_conversion(opset, way):
    def twice(x, index, values):
        return x.index_add(0, index, values).index_reduce(0, index, values, "amax")

    runs = [(torch.randn(5, 8), torch.randint(5, (n,)), torch.randn(n, 8)) for n in (9, 4, 0)]
    model = check(twice, runs, forcing(way), opset_version=opset)
    assert onnx.helper.make_opsetid("", opset) in model.opset_import


def test_a_descending_range_is_not_fused_into_a_slice():
    def program(x):
        n = x.shape[0]
        return x[torch.arange(n - 1, -1, -1)], x[torch.arange(-n + 1, 0)], x.index_select(0, torch.arange(n - 1))

    check(program, [(torch.randn(n, 8),) for n in (5, 3)])


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
def test_constant_folding_gives_the_same_answer(reduce):
    def program(x):
        values = T([2.0, NAN, 3.0, 0.5, 4.0])
        return x + T([1.0, 2.0, 3.0, 4.0]).scatter_reduce(0, T([0, 0, 1, 1, 3]), values, reduce, include_self=False)

    check(program, [(torch.zeros(4),)])


def test_sizes_as_bounds_and_positions():
    def program(x, y):
        n = y.shape[0]
        return x.narrow(0, n - 1, 2), x.slice_scatter(y, 0, 1, n + 1), x.select_scatter(y[0], 0, -n), x[n : 2 * n : 2]

    check(program, [(torch.randn(m, 3), torch.randn(n, 3)) for m, n in ((9, 4), (12, 5))])


def test_bounds_read_from_tensors():
    def program(x, y, start):
        first = start.item()
        torch._check(first >= 0)
        torch._check(first + 2 <= x.shape[0])
        return x.slice_scatter(y, 0, first, first + 2), x.narrow(0, first, 2)

    check(program, [(torch.randn(6, 3), torch.randn(2, 3), T(start)) for start in (1, 4, 0)])


@pytest.mark.parametrize("target", ORT_TARGETS)
def test_an_expanded_index_narrower_than_the_rows(target, provider):
    def program(x, index, values):
        spread = index[:, None].expand_as(values)
        return x.scatter_add(0, spread, values), x.scatter_reduce(0, spread, values, "amin"), x.gather(0, spread)

    sizes = ((9, 7, 5), (4, 6, 6), (6, 3, 2))
    check(
        program, [(torch.randn(4, w), torch.randint(4, (n,)), torch.randn(n, k)) for n, w, k in sizes], target, provider
    )


def test_a_repeated_index_is_seen_through():
    def program(x, index):
        return x.gather(1, index[..., None].repeat(1, 1, x.shape[2])), x.gather(1, index[..., None].repeat(1, 2, 3))

    check(program, [(torch.randn(2, n, 8), torch.randint(n, (2, n - 1))) for n in (5, 7)])


def test_a_write_that_changes_nothing_keeps_the_input_name():
    program = lambda x: assign(x, (ALL, T([], dtype=torch.long)), 1.0)  # noqa: E731
    model = export(program, runs := [(torch.randn(2, 3),)])
    assert [entry.name for entry in model.graph.input] == ["input_0"]
    assert_matches(model, program, runs)
