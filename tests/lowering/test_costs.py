"""With sizes unknown at export, what a graph computes must still follow its inputs and its result."""

import pytest
import torch

from onnx_ops.targets import TARGETS
from tests.helpers import ORT_TARGETS, T, assign, check_names, computed_elements, export, op_types


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "program",
    [
        lambda x, rows, columns: x[rows[:, None], columns],
        lambda x, rows, columns: x.t().contiguous()[columns[:, None], rows],
        lambda x, rows, columns: x[:, None].take_along_dim(rows[:1, None, None].expand(1, 500, 1), 0),
    ],
)
def test_a_small_read_stays_small(program, target, tmp_path):
    inputs = torch.randn(20_000, 4), T([7, -1]), torch.randint(4, (1000,))
    assert max(computed_elements(program, *inputs, target=target, folder=tmp_path)) <= 8000


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("reduce", ["mean", "prod", "amax"])
@pytest.mark.parametrize("rows", [False, True])
def test_few_updates_cost_about_one_copy(rows, reduce, target, tmp_path):
    x, index, values = torch.randn(100_000, 8), torch.randint(1000, (50, 8)), torch.randn(50, 8)
    picks = index[:, 0].clone()

    def program(x):
        return x.index_reduce(0, picks, values, reduce) if rows else x.scatter_reduce(0, index, values, reduce)

    assert sum(computed_elements(program, x, target=target, folder=tmp_path)) <= 4 * x.numel()


@pytest.mark.parametrize("route", ["table", "export"])
def test_sizes_that_are_declared_equal_are_not_checked(route):
    def program(x, index, values):
        return x.index_copy(0, index, values), assign(values, slice(None), values * 2)

    count = torch.export.Dim("count")
    inputs = torch.zeros(9, 2), T([3, 1, 2]), torch.ones(3, 2)
    declared = export(program, [inputs], route=route, dynamic_shapes=((None, {0: count}, {0: count}),))
    apart = export(program, [inputs, (inputs[0], T([1, 0]), torch.ones(2, 2))], route=route)
    assert all("an index is" in name for name in check_names(declared))
    assert not all("an index is" in name for name in check_names(apart))


@pytest.mark.parametrize("target", ORT_TARGETS)
def test_static_sizes_are_not_checked(target):
    assert op_types(export(lambda x: x.narrow(0, 1, 3), [(torch.zeros(6),)], target)) == ["Slice"]
