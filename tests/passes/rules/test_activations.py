"""Softplus is spelled out, or run by a program."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import INF, NAN, export, op_types, run


@pytest.mark.parametrize("kernels", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_softplus_keeps_its_digits_everywhere(dtype, kernels, provider):
    x = torch.cat([torch.linspace(-80, 80, 5000), torch.tensor([INF, -INF, NAN, 0, 1e4, -1e4])]).to(dtype)
    model = export(F.softplus, [(x,)], route="export", kernels=kernels)
    assert "Softplus" not in op_types(model) and ("Where" in op_types(model)) == (
        dtype == torch.float64 and not kernels
    )
    (got,) = run(model, [x], provider, kernels=kernels)
    limits = torch.finfo(dtype)
    torch.testing.assert_close(got, F.softplus(x), rtol=4 * limits.eps, atol=limits.tiny, equal_nan=True)


@pytest.mark.parametrize("kernels", [False, True])
def test_a_low_threshold_and_a_slope_are_kept(kernels):
    def program(x):
        return F.softplus(x, threshold=2), F.softplus(x, beta=3)

    x = torch.linspace(-9, 9, 5000).view(2, 5, 500)
    model = export(program, [(x,)], route="export", kernels=kernels)
    torch.testing.assert_close(run(model, [x], kernels=kernels), list(program(x)))
