"""Python's numbers stay exact beside float64, and none is taken for 0 or 1."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import check, export, run

PROGRAMS = {
    "arithmetic": lambda x: (x * 1e12 - 1e11, 0.7 / x, x**0.1, 0.3**x, x % 0.07, x * 16777217, x + 1e300),
    "comparisons": lambda x: (x > 0.1, x == 0.1, x <= 0.3, x.clamp(0.11, 0.29), F.hardtanh(x, 0.11, 0.29)),
    "fills": lambda x: (torch.where(x > 0.2, 0.1, x), torch.full_like(x, 0.1), x.clone().fill_(0.1)),
    "factors": lambda x: (x.add(x, alpha=0.1), x.addcmul(x, x, value=0.1), x.norm(p=2.1), x.log10()),
    "products": lambda x: (torch.addmm(x, x[None], x.diag(), beta=0.1, alpha=0.3), (x / 0.7) @ x.diag() * 0.1),
    "ranges": lambda x: (torch.arange(0, 0.3, 0.1, dtype=x.dtype) + x,),
    "near identities": lambda x: (x + 1e-12, x * 1.000000001, x.float() + 1e-9, x.float() * 1.000005),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_answer_has_all_its_digits(name, provider):
    inputs = (torch.tensor([0.1, 0.3, 1e-13], dtype=torch.float64),)
    got = run(export(PROGRAMS[name], [inputs], route="export"), inputs, provider)
    torch.testing.assert_close(got, list(PROGRAMS[name](*inputs)), rtol=1e-14, atol=0)


@pytest.mark.xfail(reason="torchlib makes each number a float32 first. Once it does not, precision.py can go")
def test_stock_export_has_all_its_digits():
    inputs, program = (torch.tensor([0.1, 0.3], dtype=torch.float64),), PROGRAMS["arithmetic"]
    got = run(export(program, [inputs], route="stock"), inputs)
    torch.testing.assert_close(got, list(program(*inputs)), rtol=1e-14, atol=0)


def test_a_reduction_in_float16_stays_in_float16():
    def program(x):
        total = x.sum(1)
        return total, x.amax(1), total * 2, x.cumsum(0), total

    check(program, [(torch.randn(3, 4).half(),)], route="export")
