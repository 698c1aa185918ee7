"""Edges of value and shape, where a graph is easily wrong with no error. They need `onnx_ops.export`."""

import torch

from tests.helpers import ALL, T, assign


def case_float64_scalars_keep_their_digits():
    def program(x, at, flag, mask):
        fine = 1700000001.5
        keys = (at, flag, mask, (0, at), (ALL, at), (at, ALL), 1, (1, 2), slice(1, None), (ALL, [0, 2]))
        results = [assign(x, key, fine) for key in keys]
        results += [x.masked_fill(mask, fine), x.index_fill(0, at, fine), x.scatter(0, at.view(1, 1), fine)]
        return [y - x for y in results], assign(x, flag, 1e60)

    return program, [(torch.full((2, 3), 1.7e9, dtype=torch.float64), T(1), T(True), torch.eye(2, 3) > 0)]


def case_constants_close_to_an_identity():
    def program(x, at):
        tiny, near_one = T(1e-9), T(1.000005)
        return (
            x.index_put((at,), tiny, accumulate=True) * 1e9,
            x.index_add(0, at, tiny[None]) * 1e9,
            x.put(at, tiny, accumulate=True) * 1e9,
            x[0].scatter_add(0, at * 0, tiny) * 1e9,
            ((x + 1).index_reduce(0, at, near_one[None], "prod") - 1) * 1e6,
            (x.index_add(0, at, x[:1] + 1, alpha=1.000005) - 1) * 1e6,
        )

    return program, [(torch.zeros(2), T(0))]


def case_assignments_that_broadcast_only_at_run_time():
    def program(x, whole, part):
        return assign(x, ALL, whole), assign(x, (ALL, slice(1, None)), part), x.clone().copy_(whole)

    return program, [(torch.randn(n, 4), torch.randn(k, 4), torch.randn(k, 3)) for n, k in ((5, 5), (3, 1))]


def case_masks_that_broadcast_only_at_run_time():
    def program(x, mask):
        source = torch.arange(100.0, 200.0)
        return x.masked_scatter(mask, source), x.clone().masked_scatter_(mask, source), x.masked_fill(mask, 7.0)

    return program, [(torch.randn(5, 6), torch.randn(5, 6) > 0), (torch.randn(3, 2), T([[True], [False], [True]]))]


def case_indices_and_values_that_broadcast_only_at_run_time():
    def program(x, rows, columns, values):
        return x[rows, columns], x.index_put((rows, columns), values, accumulate=True)

    runs = [(torch.randn(4, 5), torch.arange(n), torch.arange(k), torch.randn(k)) for n, k in ((3, 3), (4, 1))]
    return program, runs


def case_masked_scatter_of_rows_that_are_empty():
    runs = [(torch.randn(2, n, 4), T([True, False]), torch.randn(n, 4)) for n in (3, 0)]
    return (lambda x, mask, source: x.masked_scatter(mask[:, None, None], source)), runs


def case_two_masks_accumulate_beside_an_empty_axis():
    def program(x, first, second, value):
        return x.index_put((first, second), value, accumulate=True)

    runs = [
        (torch.randn(n, k, w), torch.arange(n) < count, torch.arange(k) < count, T(2.0))
        for n, k, w, count in ((3, 4, 2, 2), (2, 3, 0, 2), (0, 2, 3, 0))
    ]
    return program, runs


def case_take_along_dim_wraps():
    def program(x, index):
        return x.take_along_dim(index if torch.__version__ >= "2.13" else index % 4, 1)

    return program, [(torch.randn(2, 4), T([[0, -1, 5], [3, 4, -6]]))]
