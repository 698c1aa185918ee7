"""Programs that a translation table alone cannot mend."""

import torch

from tests.helpers import T, assign


def case_mask_read_beside_index_tensor():
    return (lambda x, m, j: x[m, j]), [(torch.randn(4, 5), T([True, False, True, True]), T([4, 0, 2]))]


def case_mask_read_uint8_matrix():
    return (lambda x, m: x[m]), [(torch.randn(2, 3, 4), T([[1, 0, 1], [0, 0, 1]], dtype=torch.uint8))]


def case_mask_read_zero_dim():
    return (lambda x, m: x[m]), [(torch.randn(3), T(True)), (torch.randn(3), T(False))]


def case_index_put_with_zero_dim_tensor():
    runs = [(torch.randn(2, 5, 3), T(i), torch.randn(2, 3)) for i in (3, -1)]
    return (lambda x, i, v: assign(x, (slice(None), i), v)), runs


def case_index_of_complex():
    return (lambda x, i: torch.view_as_real(torch.view_as_complex(x)[i])), [(torch.randn(5, 3, 2), T([4, 0]))]


def case_index_mask_beside_integer_index():
    return (lambda x, m, j: x[m, :, j]), [(torch.randn(4, 3, 5), T([True, False, True, False]), T([4, 0]))]


def case_narrow_tensor_start():
    return (lambda x, s: torch.narrow(x, 1, s, 2)), [(torch.randn(3, 6), T(s)) for s in (2, 0, -2)]


def case_as_strided_of_a_transposed_tensor():
    return (lambda x: x.t().as_strided((3, 2), (1, 6))), [(torch.arange(24.0).view(4, 6),)]


def case_index_with_zero_dim_tensor():
    """The table alone is enough from torch 2.13."""
    return (lambda x, i: x[i]), [(torch.randn(5, 3), T(i)) for i in (3, 0, -1)]
