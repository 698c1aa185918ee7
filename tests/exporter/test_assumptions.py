"""What capture assumes, the file checks. And what it need not assume is right for empty tensors too."""

import pytest
import torch

from tests.helpers import T, assert_matches, check, export, run

X, MASK = torch.arange(1.0, 19.0).reshape(6, 3), torch.arange(6) < 4
ANY_LENGTH = torch.export.Dim("n", min=0)
opaque = torch.compiler.disable(lambda x: x + 1)  # closed to strict capture


def assert_checked(program, example, other, cause, **options):
    model = export(program, [example], route="export", **options)
    assert_matches(model, program, [example])
    assert len(model.graph.output) == 1
    with pytest.raises(Exception, match=cause):
        run(model, other)


@pytest.mark.parametrize("optimize", [False, True])
def test_a_maximum_that_only_decides_a_branch(optimize):
    def program(x, labels):
        count = labels.max().item() + 1
        return x + x.new_zeros(count, 3).new_ones(3) if count > 0 else x

    assert_checked(program, (X, torch.arange(6)), (X, torch.full((6,), -1)), "from 1 to 2", optimize=optimize)


def test_a_maximum_that_strict_capture_drops_is_not_taken_for_an_index():
    runs = [(X, MASK), (X, MASK & False)]
    check(lambda x, mask: x / (T([0.0]) if mask.any() else T([-0.0])), runs, route="export")


@pytest.mark.parametrize(
    "ops",
    [
        lambda y: (y.roll(2, 0), y.roll((-7, 1), (0, 1))),
        lambda y: y.roll(4),
        lambda y: (y.mean(0), y.mean(), y.var(0), y.mean(1), (y > 3).any(), (y > 3).any(0), (y > 3).all(), y.sum(0)),
    ],
)
def test_ops_on_an_empty_selection(ops, provider):
    check(lambda x, mask: ops(x[mask]), [(X, MASK), (X, MASK & False)], provider=provider, route="export")
