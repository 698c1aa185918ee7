"""Seeded random calls against the real library, which .ci/run builds."""

import os
import random

import pytest
import torch
from torch import randint, randn

from tests.helpers import INF, NAN, T, assert_matches, export, op_types, run

library = pytest.importorskip("torch_scatter", reason="needs torch_scatter")
SEEDS = range(8 * int(os.environ.get("ONNX_OPS_FILES", 1)))
GROUPS = 6


def terms(dice, *shape, dtype):
    """With many ties."""
    x = randint(-2, 3, shape).to(dtype)
    for special in (NAN, INF, -INF) if dtype.is_floating_point and dice.random() < 0.5 else ():
        x[torch.rand(shape) < 0.05] = special
    return x


@pytest.mark.parametrize("seed", SEEDS)
def test_random_scatters(seed):
    dice = random.Random(seed)
    before, after = dice.choice([(), (2,)]), dice.choice([(), (3,), (2, 2)])
    dtype, length = dice.choice([torch.float32, torch.float64, torch.int64]), dice.choice([None, GROUPS + 1])
    dim, has_out = dice.choice([len(before), -1 - len(after)]), dice.random() < 0.3
    around = dice.choice([((), ()), (before, ()), (before, after)])
    names = ["sum", "mean", "mul", "max", "min"]
    composites = ["softmax", "log_softmax", "std", "logsumexp"] if dtype.is_floating_point else []

    def program(x, index, start):
        found = [
            getattr(library, f"scatter_{name}")(x, index, dim, out := start.clone() if has_out else None, length)
            for name in names
        ]
        finite = x.nan_to_num(0.5, 3, -3)
        return (
            found,
            [out] * has_out,
            [getattr(library, f"scatter_{name}")(finite, index, dim, dim_size=length) for name in composites],
        )

    def given(count):
        index = randint(GROUPS, (*around[0], count, *around[1]))
        return (
            terms(dice, *before, count, *after, dtype=dtype),
            index,
            terms(dice, *before, GROUPS + 1, *after, dtype=dtype),
        )

    runs, kernels = [given(9), given(40), given(1)], dice.random() < 0.5
    model = export(program, runs[:2], dice.choice(["portable", "cpu"]), route="export", kernels=kernels)
    assert_matches(model, program, runs + [given(0)] * bool(length), kernels=kernels)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_segments(seed):
    dice = random.Random(seed)
    before, after = dice.choice([(), (), (2,)]), dice.choice([(), (3,)])
    dtype, length = dice.choice([torch.float32, torch.float64, torch.int64]), dice.choice([None, GROUPS + 1])
    lines = dice.choice([before, (1,) * len(before)])

    def program(x, index, bounds):
        reductions = "sum", "mean", "min", "max"
        by_index = [library.segment_coo(x, index, dim_size=length, reduce=name) for name in reductions]
        by_bounds = [library.segment_csr(x, bounds, reduce=name) for name in reductions]
        finite, out = x.nan_to_num(0.5, 3, -3), torch.full_like(x, 7)
        positions = library.segment_max_coo(finite, index, None, length)[1], library.segment_min_csr(finite, bounds)[1]
        spread = (
            library.gather_coo(by_index[0], index.expand(*before, -1)),
            library.gather_csr(by_bounds[0], bounds, out),
        )
        return by_index, by_bounds, positions, spread, out

    def given(count, groups):
        index, bounds = randint(GROUPS, (*lines, count)), randint(count + 1, (*lines, groups + 1))
        return terms(dice, *before, count, *after, dtype=dtype), index.sort()[0], bounds.sort()[0]

    runs, kernels = [given(9, 3), given(40, 8), given(2, 1)], dice.random() < 0.5
    model = export(program, runs[:2], dice.choice(["portable", "cpu"]), route="export", kernels=kernels)
    assert_matches(model, program, runs, kernels=kernels)


def test_gradients_go_to_the_first_of_equal_extremes():
    def program(x, index, bounds):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            energy = library.scatter_max(x, index, 0, dim_size=GROUPS)[0].square().sum()
            energy += library.scatter_softmax(x, index, 0, GROUPS).square().sum()
            energy += sum(library.segment_csr(x, bounds, reduce=name).sin().sum() for name in ("mean", "min"))
            return torch.autograd.grad(energy, x)[0]

    runs = [(randint(3, (n, 2)).float(), randint(GROUPS, (n,)), T([0, 3, 3, n])) for n in (9, 30)]
    assert_matches(export(program, runs, route="export"), program, runs)


def test_a_maximum_of_messages_fuses():
    def program(x, pair):
        return library.scatter(x[pair[0]] - x[pair[1]], pair[1], 0, dim_size=x.shape[0], reduce="max")

    runs = [(randn(n, 8), randint(n, (2, 9 * n))) for n in (9, 30)]
    model = export(program, runs, route="export", kernels=True)
    assert not {"ScatterElements", "IsNaN"} & set(op_types(model))
    assert any(op.startswith("EdgeProgram") for op in op_types(model))
    assert_matches(model, program, runs, kernels=True)


def test_unsorted_segments_are_an_error():
    runs = [(randn(n), torch.arange(n) // 2) for n in (4, 7)]
    with pytest.raises(Exception, match="segment_coo: the index must be sorted"):
        run(export(library.segment_coo, runs, route="export"), (randn(3), T([1, 0, 1])))
