"""Layers that share a list of edges sort it once."""

import pytest
import torch
from torch import randint, randn

from tests.helpers import assert_matches, export, op_types, run
from tests.programs.networks import total


def given(nodes, edges):
    return randn(nodes, 6), randint(nodes, (2, edges)), randn(edges, 1) / 4, randn(edges, 6)


def hops(count):
    def program(x, pair, weights, features):
        for hop in range(count):
            messages = [x[pair[0]] * weights, (x[pair[0]] + features).tanh() * weights, features][hop % 3]
            x = (
                x.scatter_reduce(0, pair[1, :, None].expand(-1, 6), messages, "amax")
                if hop == 2
                else total(messages, pair[1], x)
            )
        return x

    return program


@pytest.mark.parametrize("count, sorts", [(2, 0), (5, 1)])
def test_many_layers_share_one_sort(count, sorts, provider):
    runs = [given(900, 17_000), given(7, 20)]
    for examples, others in ((runs[:1], []), (runs, [given(3, 0), given(1, 1)])):
        model = export(hops(count), examples, route="export", kernels=True)
        assert sum(op.startswith("Sort") for op in op_types(model)) == sorts
        for kernels in (False, True):
            assert_matches(model, hops(count), examples + others, provider, kernels=kernels)


@pytest.mark.parametrize("rows", [19, 21])
def test_operands_of_another_length_are_still_an_error(rows):
    model = export(hops(5), [given(9, 40), given(7, 20)], route="export", kernels=True)
    x, pair, _, features = given(7, 20)
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(model, (x, pair, randn(rows, 1), features), kernels=True)


def test_one_row_may_still_serve_all_edges(provider):
    def program(x, pair, weights, _):
        for _ in range(5):
            x = total(x[pair[0]] * weights, pair[1], x)
        return x

    def flattened(nodes, edges, weights):
        x, pair, *_ = given(nodes, edges)
        return x, pair, randn(weights, 1) / 4, torch.zeros(1)

    model = export(program, [flattened(9, 40, 40), flattened(7, 20, 20)], route="export", kernels=True, checks=False)
    assert_matches(model, program, [flattened(5, 30, 1)], provider, kernels=True)
