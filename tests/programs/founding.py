"""The examples that the library was founded on."""

import torch

from tests.helpers import T


def case_index_after_select_and_slice():
    return (lambda x, i: x[0, :, 1:2, i]), [(torch.randn(7, 3, 4, 6, 6), T([[4, 5]]))]


def case_index_none_between_indices():
    def runs(n):
        return torch.randn(5, n, 5, 5), torch.randint(-5, 5, (6, 2)), torch.randint(-5, 5, (2,))

    return (lambda x, i, j: x[i, :, j]), [runs(3), runs(4)]


def case_index_put_partial_indices_broadcast_values():
    x, i, j = torch.zeros(4, 4, 4, 4, dtype=torch.int32), T([0, 1, 2, 3]), T([2, 3, 1, 0])
    return (lambda x, i, j, v: x.index_put((i, j), v)), [(x, i, j, T([10, 20, 30, 40], dtype=torch.int32))]


def case_index_put_accumulate_duplicates():
    run = torch.zeros(2, 3), T([0, 0, 1, 0]), T([1, 1, 2, -2]), T([1.0, 2.0, 3.0, 4.0])
    return (lambda x, i, j, v: x.index_put((i, j), v, accumulate=True)), [run]


def case_index_put_accumulate_many_duplicates():
    run = torch.zeros(4, 64), torch.randint(0, 4, (200_000,)), torch.ones(200_000, 64)
    return (lambda x, i, v: x.index_put((i,), v, accumulate=True)), [run] * 5


def case_scatter_with_indices_from_another_op():
    def program(data, rows, columns):
        return torch.zeros(2, 7, 3, dtype=data.dtype).index_put(torch.stack([rows, columns]).unbind(), data, True)

    return program, [(torch.ones(5, 3, dtype=torch.float64), T([0, 1, 1, 0, 1]), T([6, 2, 2, 0, 5]))]


def case_select_scatter_each_dim_and_negative_index():
    def program(x, a, b):
        return x.select_scatter(a, 1, 2), x.select_scatter(b, -1, -1)

    return program, [(torch.zeros(n, 3, 4), torch.ones(n, 4), torch.ones(n, 3)) for n in (2, 5)]


def case_slice_scatter_steps_and_open_ends():
    def program(x, a, b):
        return x.slice_scatter(a, 1, None, None, 3), x.slice_scatter(b, -1, -2, 64)

    return program, [(torch.zeros(n, 8), torch.randn(n, 3), torch.randn(n, 2)) for n in (2, 5)]


def case_scatter_src_larger_than_index():
    return (lambda x, i, s: x.scatter(0, i, s)), [(torch.zeros(3, 5), T([[0, 1, 2, 0]]), torch.randn(2, 5))]


def case_scatter_reduce_mean_duplicates():
    def program(x, i, s):
        return x.scatter_reduce(0, i, s, "mean"), x.scatter_reduce(0, i, s, "mean", include_self=False)

    return program, [(T([1.0, 2.0, 3.0, 4.0]), T([0, 1, 0, 1, 2, 1]), torch.arange(6.0))]


def case_narrow_negative_start_to_the_end():
    return (lambda x: x.narrow(1, -2, 2)), [(torch.randn(3, n),) for n in (5, 7)]
