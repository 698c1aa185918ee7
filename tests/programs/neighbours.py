"""The ops that make and consume indices, at several sizes. Those of `need_export` fail before any table is asked."""

import torch
import torch.nn.functional as F

from tests.helpers import INF, NAN, T


def tied(*shape):
    return torch.randint(4, shape).float()


def case_stable_sorts_at_every_length():
    """ONNX Runtime's CUDA TopK has three algorithms, which change at 256 and at 4,096."""

    def program(x):
        whole = x.nan_to_num(9, 8, -8)
        return (
            *x.sort(stable=True),
            *x.sort(descending=True, stable=True),
            x.double().argsort(dim=0, stable=True),
            whole[0].int().argsort(descending=True, stable=True),
            (whole.long() * 2**59).argsort(stable=True),
            (whole > 0).argsort(stable=True),
        )

    picked = T([NAN, INF, -INF, 0.0, -0.0, 1, -1])
    runs = [(picked[torch.randint(7, size)],) for size in ((3, 9), (2, 1000), (1, 5000), (2, 1), (2, 0))]
    return program, runs


def case_the_extremes_of_a_type_are_sorted():
    def program(x, y):
        return x.argsort(stable=True), x.argsort(descending=True, stable=True), y.argsort(stable=True), y.unique()

    floats = T([NAN, INF, torch.finfo().max, torch.finfo().min, -INF, 1e-45, 0.0])
    integers = T([-(2**63), 2**63 - 1, 2**53 + 1, 2**53, 0])
    return program, [(floats[torch.randint(7, (n,))], integers[torch.randint(5, (n,))]) for n in (30, 1000, 5000)]


def case_order_statistics():
    def program(x):
        return *x.kthvalue(2, 1), *x.median(1), x.median(), *x.round().cummax(1), *x.round().cummin(0)

    return program, [(torch.randn(3, 6),), (torch.randn(1, 33),)]


def case_searches_in_sequences_of_any_length():
    def program(sequences, x):
        return (
            torch.searchsorted(sequences, x),
            torch.searchsorted(sequences, x, right=True, out_int32=True),
            torch.bucketize(x, sequences.flatten().sort()[0]),
            torch.isin(x, sequences),
            torch.nonzero_static(x > 1, size=6),
        )

    return program, [(tied(b, n).sort()[0], tied(b, m)) for b, n, m in ((2, 5, 3), (3, 70, 8), (1, 1, 1), (2, 0, 4))]


def case_distinct_values_and_rows():
    def program(x):
        both = {"return_inverse": True, "return_counts": True}
        return *x.unique(**both), *x.unique(dim=0, **both), *(x * 2**40).unique(**both), x.unique_consecutive()

    return program, [(torch.randint(-2, 2, size),) for size in ((6, 3), (400, 2), (1, 1))]


def case_counts():
    def program(index, x):
        return index.bincount(), index.bincount(x, minlength=5), x.histc(5), x.histc(3, -1, 1)

    return program, [(torch.randint(k, (n,)), torch.randn(n)) for n, k in ((9, 3), (400, 12), (1, 1))]


def case_segments_and_repeats():
    def program(x, lengths):
        names = ("sum", "mean", "max", "min", "prod")
        totals = [torch.segment_reduce(x, name, lengths=lengths, unsafe=True) for name in names]
        return *totals, totals[0].repeat_interleave(lengths, dim=0), torch.repeat_interleave(lengths)

    return program, [(torch.randn(sum(n), 8), T(n)) for n in ([2, 3, 1], [4, 0, 1, 5], [1], [0, 0])]


def case_bags_with_padding_and_an_empty_one():
    def program(picks, table, offsets):
        bags = [F.embedding_bag(picks, table, offsets, mode=mode, padding_idx=2) for mode in ("sum", "mean", "max")]
        return *bags, torch.ops.aten._embedding_bag(table, picks * 0 + 6, offsets, padding_idx=-1)[0]

    sizes = ((6, [0, 2, 5]), (11, [0, 3, 3, 8]), (0, [0]))
    return program, [(torch.randint(7, (n,)), torch.randn(7, 8), T(offsets)) for n, offsets in sizes]


def need_export_runs_along_the_last_dim():
    return (lambda x: x.unique_consecutive(dim=-1).sum(0)), [(torch.randint(2, (2, n)),) for n in (5, 20)]


def need_export_rows_that_a_mask_has_chosen():
    def program(x, counts):
        rows, times = x[x[:, 0] > 0], counts[x[:, 0] > 0]
        return rows.repeat_interleave(times, 0), *rows.cummax(0), rows[:, 1].sort()[0], times.unique(), times.bincount()

    return program, [(torch.randn(n, 4) - shift, torch.randint(4, (n,))) for n, shift in ((6, 0), (15, 0), (3, 9))]


def need_export_padding():
    def program(x, y, lengths):
        pad = torch.nn.utils.rnn.pad_sequence
        return pad([x, y], batch_first=True, padding_value=-1.0), pad(x.split(lengths.tolist()))

    return program, [(torch.randn(sum(n), 2), torch.randn(m, 2), T(n)) for n, m in (([3, 2], 3), ([1, 3], 9))]


def need_export_grouped_products():
    stored = torch.nn.Parameter(torch.randn(3, 16, 8))

    def program(x, weights, ends):
        return torch._grouped_mm(x, weights, offs=ends), torch._grouped_mm(x, stored.transpose(1, 2), offs=ends)

    return program, [(torch.randn(n[-1], 8), torch.randn(3, 8, 4), T(n).int()) for n in ([2, 5, 8], [7, 7, 12])]


def need_export_sparse_matrices_built_in_forward():
    def program(edges, weight, x):
        size = (x.size(0), x.size(0))
        coo = torch.sparse_coo_tensor(edges, weight, size)
        pointers = torch.searchsorted(edges[0].sort()[0], torch.arange(x.size(0) + 1))
        csr = torch.sparse_csr_tensor(pointers, edges[1], weight, size)
        return (
            torch.sparse.mm(coo, x),
            coo.coalesce().t() @ x,
            x.t() @ coo,
            torch.sparse.addmm(x, coo * 2, x, beta=0.5),
            csr @ x[:, 0],
            torch.sparse.mm(csr, x, "mean"),
        )

    return program, [(torch.randint(n, (2, e)), torch.randn(e), torch.randn(n, 4)) for n, e in ((5, 12), (9, 40))]


def need_export_sparse_buffers():
    class Smoothing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            dense = torch.randn(5, 6).relu()
            self.register_buffer("coo", dense.to_sparse())
            self.register_buffer("csr", dense.to_sparse_csr())
            self.plain, self.linear = dense.to_sparse(), torch.nn.Linear(6, 6)

        def forward(self, x):
            x = self.linear(x).t()
            return torch.sparse.mm(self.coo, x), self.csr @ x, torch.mm(self.plain, x)

    return Smoothing(), [(torch.randn(n, 6),) for n in (3, 7)]
