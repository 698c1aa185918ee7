"""Each fix, and the fault of PyTorch's own export that it is for. Once that passes, the fix can go."""

import pytest
import torch

from tests.helpers import check

PROGRAMS = {
    "roll of nothing": (lambda x: x.roll(2, 0), (5, 0)),
    "remainder of a size": (lambda x: torch.arange(9) % x.shape[0], (5, 4)),
    "split by a size": (lambda x: x.split(x.shape[0] // 2 + 1), (6, 9)),
    "squeeze of an axis that is not 1": (lambda x: x.squeeze(0) + 1, (5, 4)),
}
AT_FAULT = pytest.param("stock", marks=pytest.mark.xfail(reason="torchlib's translation holds for only some sizes"))


@pytest.mark.parametrize("route", ["export", AT_FAULT])
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_holds_at_another_size(name, route):
    program, sizes = PROGRAMS[name]
    check(program, [(torch.randn(size, 3),) for size in sizes], route=route)
