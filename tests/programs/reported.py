"""Faults of the kinds that users of ONNX exporters report."""

import torch

from tests.helpers import INF, NAN, T, assign


def every(n, step):
    return torch.arange(n) % step == 0


def case_masked_scatter_mask_broadcast_over_features():
    runs = [(torch.randn(2, n, 3), every(2 * n, 3).view(2, n, 1), torch.randn(8, 3)) for n in (4, 7)]
    return (lambda x, m, s: x.masked_scatter(m, s)), runs


def case_mask_assign_beside_constant_column():
    def program(x, score):
        keep = score > 0.5
        return assign(x, (keep, 2), score[keep])

    scores = T([0.9, 0.1, 0.7]), T([0.2, 0.8, 0.3, 0.6, 0.9]), T([0.1, 0.2])
    return program, [(torch.randn(len(s), 4), s) for s in scores]


def case_mask_assign_beside_index_tensor():
    run = torch.randn(4, 5), T([False, True, True, False]), T([3, 0]), T([7.0, 8.0])
    return (lambda x, m, j, v: assign(x, (m, j), v)), [run]


def case_mask_assign_mask_of_lower_rank():
    run = torch.randn(3, 2, 4), every(6, 2).view(3, 2), torch.randn(3, 4)
    return (lambda x, m, v: assign(x, m, v)), [run]


def case_mask_assign_into_bool_tensor():
    return (lambda flags, ids: assign(flags, ids < 0, False)), [(every(n, 2), torch.arange(n) - 3) for n in (6, 9)]


def case_masked_select_above_threshold():
    return (lambda x, s: x.masked_select(s > 0)), [(torch.randn(n, 4), torch.randn(n, 1)) for n in (6, 9)]


def case_masked_fill_bfloat16():
    return (lambda x, m: x.masked_fill(m, -INF)), [(torch.randn(3, 4).bfloat16(), every(4, 2))]


def case_nonzero_of_zero_dim_tensor():
    return (lambda x: x.nonzero()), [(T(2.5),), (T(0.0),)]


def case_index_int32_beside_int64():
    return (lambda x, i, j: x[i, j]), [(torch.randn(4, 5), T([3, 0, 1], dtype=torch.int32), T([2, 2, 4]))]


def case_index_put_three_indices_of_dynamic_length():
    def program(x, slot, v):
        return assign(x, (slot, slot.new_zeros(1), torch.arange(v.shape[0])), v)

    return program, [(torch.randn(3, 2, 8), T([s]), torch.randn(n)) for s, n in ((2, 5), (0, 1), (1, 8))]


def case_index_put_slice_between_indices():
    run = torch.randn(3, 4, 5), T([2, 0, 2]), T([1, 1, 4]), torch.randn(3, 4)
    return (lambda x, i, j, v: assign(x, (i, slice(None), j), v)), [run]


def case_index_put_true_into_bool_tensor():
    return (lambda seen, i: assign(seen, i, True)), [(every(9, 4), T([7, 1, 2]))]


def case_index_put_accumulate_constant_index_over_all_rows():
    return (lambda x, v: x.index_put((torch.arange(4),), v, True)), [(torch.randn(4, 2), torch.randn(4, 2))]


def case_index_put_accumulate_float16():
    run = torch.randn(3, 2).half(), T([2, 0, 2]), torch.randn(3, 2).half()
    return (lambda x, i, v: x.index_put((i,), v, True)), [run]


def case_index_add_duplicates():
    return (lambda x, i, s: x.index_add(1, i, s)), [(torch.randn(2, 4), T([3, 1, 3, 3, 0]), torch.randn(2, 5))]


def case_index_add_many_duplicates_repeatable():
    run = torch.zeros(8, 32), torch.randint(0, 8, (200_000,)), torch.ones(200_000, 32)
    return (lambda x, i, s: x.index_add(0, i, s)), [run] * 5


def case_index_copy_into_float16_cache():
    runs = [(torch.randn(2, 3, 6, 4).half(), T([p]), torch.randn(2, 3, 1, 4).half()) for p in (4, 0)]
    return (lambda cache, at, new: cache.clone().index_copy_(2, at, new)), runs


def case_index_fill_vector():
    return (lambda x, i: x.clone().index_fill_(0, i, 9)), [(torch.randn(5), T([3]))]


def case_take_flat_positions():
    return (lambda x, i: x.take(i)), [(torch.randn(3, 4), T([[11, 0], [-2, 5]]))]


def case_scatter_integer_value_into_float():
    return (lambda x, i: x.scatter(1, i, 3)), [(torch.randn(2, 4), T([[3], [1]]))]


def case_scatter_legacy_reduce_multiply():
    run = torch.randn(2, 3), T([[0, 0], [2, 1]]), torch.randn(2, 2)
    return (lambda x, i, s: x.clone().scatter_(1, i, s, reduce="multiply")), [run]


def case_scatter_add_src_larger_than_index():
    return (lambda x, i, s: x.scatter_add(1, i, s)), [(torch.randn(3, 4), T([[3, 3], [0, 1]]), torch.randn(3, 3))]


def case_scatter_reduce_amax_without_self():
    runs = [(torch.zeros(4), torch.randint(0, 3, (n,)), -torch.rand(n)) for n in (6, 9)]
    return (lambda x, i, s: x.scatter_reduce(0, i, s, "amax", include_self=False)), runs


def case_scatter_reduce_amax_integer_matrix():
    run = T([[5, -1, 0], [2, 2, 9]]), T([[1, 0, 1], [1, 0, 0]]), T([[7, -4, 3], [1, 6, 8]])
    return (lambda x, i, s: x.scatter_reduce(0, i, s, "amax")), [run]


def case_scatter_reduce_amax_float16():
    run = torch.randn(3).half(), T([2, 0, 2, 2]), torch.randn(4).half()
    return (lambda x, i, s: x.scatter_reduce(0, i, s, "amax")), [run]


def case_scatter_reduce_amax_amin_keep_nan():
    def program(x, i, s):
        return x.scatter_reduce(0, i, s, "amax"), x.scatter_reduce(0, i, s, "amin")

    return program, [(T([1.0, 2.0, NAN, 4.0]), T([0, 0, 1, 1, 2]), T([NAN, 5.0, 6.0, NAN, 7.0]))]


def case_slice_scatter_without_bounds():
    return (lambda x, s: x.slice_scatter(s, dim=1, step=2)), [(torch.randn(2, 5), torch.randn(2, 3))]


def case_slice_bounds_from_one_element_tensors():
    return (lambda x, a, b: x[:, a:b]), [(torch.randn(2, 9), T([a]), T([b])) for a, b in ((2, 6), (1, 3))]


def case_slice_of_complex():
    return (lambda x: torch.view_as_real(torch.view_as_complex(x)[..., 1:3])), [(torch.randn(2, 5, 2),)]


def case_fill_diagonal_in_place():
    return (lambda x: x.clone().fill_diagonal_(-2.0)), [(torch.randn(4, 4),)]


def case_mask_assign_after_full_slice():
    return (lambda x, m: assign(x, (slice(None), m), 0.0)), [(torch.randn(3, 4), every(4, 2))]


def case_masked_fill_bool():
    return (lambda x, m: x.masked_fill(m, True)), [(every(6, 2), every(6, 3))]


def case_index_int32():
    return (lambda x, i: x[i]), [(torch.randn(4, 2), T([3, -1, 0], dtype=torch.int32))]


def case_index_put_accumulate_bfloat16():
    run = torch.randn(3, 2).bfloat16(), T([2, 0, 2]), torch.randn(3, 2).bfloat16()
    return (lambda x, i, v: x.index_put((i,), v, True)), [run]


def case_index_reduce_mean_and_amax():
    def program(x, i, s):
        return x.index_reduce(0, i, s, "mean"), x.index_reduce(0, i, s, "amax", include_self=False)

    return program, [(torch.randn(3, 2), T([2, 0, 2, 2]), torch.randn(4, 2))]


def case_put_accumulate():
    return (lambda x, i, v: x.put(i, v, accumulate=True)), [(torch.randn(2, 3), T([5, 1, -1]), torch.randn(3))]
