"""Neighbour searches under pyg-lib's names and torch_cluster's, and from `cdist`."""

import os
import random

import pytest
import torch
from torch import rand, randint, randn

import onnx_ops
from tests.helpers import INF, MODELS, NAN, T, assert_matches, export, op_types, run
from tests.passes.fusion.test_products import largest_result
from tools.measure import Program
from tools.zoo import pyg_lib

pyg_lib.provide()
pyg = torch.ops.pyg
SEEDS = range(3 * int(os.environ.get("ONNX_OPS_FILES", 1)))
BOTH_WAYS = pytest.mark.parametrize("kernels", [False, True])


def clouds(*sizes, axes=3):
    """On a lattice, so that distances tie."""
    return randint(8, (sum(sizes), axes)) / 8, T([0, *sizes]).cumsum(0)


def all_searches(x, bounds):
    centres = pyg.fps(x, bounds, 0.3, False)
    centre_bounds = torch.searchsorted(centres.sort()[0], bounds)
    return (
        pyg.knn(x, x[centres], bounds, centre_bounds, 5, False, 1),
        pyg.radius(x, x, bounds, bounds, 0.375, 4, 1, True),
        pyg.nearest(x, x[centres], bounds, centre_bounds),
        pyg.radius(x, x[:7] + 0.125, None, None, 0.25, 1000, 1, False),
    )


@BOTH_WAYS
@pytest.mark.parametrize("axes", [3, pytest.param(6, marks=pytest.mark.long)])
def test_searches_at_other_sizes(axes, kernels, provider):
    runs = [clouds(20, 9, axes=axes), clouds(140, 0, 3, 1, 170, axes=axes)]
    model = export(all_searches, runs, route="export", kernels=kernels)
    assert ("Loop" in op_types(model)) != kernels
    for has_library in {False, kernels}:
        assert_matches(model, all_searches, [*runs, clouds(8, axes=axes)], provider, kernels=has_library)


def test_memory_does_not_grow_with_the_square_of_the_points():
    def program(x):
        return torch.cdist(x, x).topk(4, largest=False), (torch.cdist(x, x) <= 0.02).nonzero()

    model = export(program, [(rand(9, 3),), (rand(12, 3),)], route="export")
    assert largest_result(model, (rand(3000, 3),)) <= 3000 * 140


@pytest.mark.parametrize(
    "given, cause",
    [((T([[0.0, NAN]] * 3), T([0, 3])), "NaN or infinite"), ((rand(3, 2), T([0, 2, 1, 3])), "must be sorted")],
)
@BOTH_WAYS
def test_bad_input_is_an_error(given, cause, kernels, provider):
    def program(x, bounds):
        return pyg.knn(x, x, bounds, bounds, 2, False, 1)

    model = export(program, [clouds(4, 3, axes=2), clouds(9, axes=2)], route="export", kernels=kernels)
    with pytest.raises(Exception, match=cause):
        run(model, given, provider, kernels=kernels)


def test_a_random_start_raises_no_false_alarm():
    model, given = Program(lambda x, bounds: x[pyg.fps(x, bounds, 0.5, True)]).eval(), (rand(30, 3), T([0, 30]))
    assert onnx_ops.verify(model, onnx_ops.export(model, given, verbose=False), [given], runs=1)


@MODELS
def test_an_unsorted_batch_of_pytorch_geometric_is_an_error():
    from torch_geometric.nn import knn_graph

    runs = [(rand(n, 3), torch.arange(n) * 2 // n) for n in (9, 14)]
    model = export(lambda x, batch: knn_graph(x, 20, batch), runs, route="export")
    assert_matches(model, lambda x, batch: knn_graph(x, 20, batch), runs)
    with pytest.raises(Exception, match="must be sorted"):
        run(model, (rand(4, 3), T([1, 0, 1, 1])))


def exactly(x, y, p=2.0):
    return torch.cdist(x, y, p, compute_mode="donot_use_mm_for_euclid_dist")


def filled_diagonal(distances):
    return distances.add_(torch.eye(*distances.shape[-2:]) * 99).topk(2, largest=False)


PICKS = {
    "topk": (lambda d: d.topk(3, largest=False), "Nearest"),
    "negated squares": (lambda d: torch.topk(-(d**2), k=2, dim=-1), "Nearest"),
    "threshold": (lambda d: torch.where((d < 0.9) & (d > 0.3)), "Radius"),
    "nonzero": (lambda d: (d <= 0.7).nonzero(), "Radius"),
    "farthest": (lambda d: d.topk(2), None),
    "after a write": (filled_diagonal, None),
}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.long] * (i % 2 == 0)) for i, x in enumerate(PICKS, 1)]
)
@pytest.mark.parametrize("batch", [(), pytest.param((2, 3), marks=pytest.mark.long)])
def test_picks_from_cdist_take_the_search(name, batch, provider):
    (pick, kernel), runs = PICKS[name], [(randn(*batch, n, 3), randn(*batch, n + 4, 3)) for n in (5, 40)]
    model = export(lambda x, y: pick(torch.cdist(x, y)), runs, route="export", kernels=True)
    assert [op.split("_")[0] for op in op_types(model) if op.startswith(("Nearest", "Radius"))] == [kernel] * bool(
        kernel
    )
    if name != "negated squares" and kernel:
        runs[1][1][..., 2, 0] = NAN
    for kernels in (False, True):
        assert_matches(model, lambda x, y: pick(exactly(x, y)), runs, provider, kernels=kernels)


@pytest.mark.parametrize("axes", [3, *(pytest.param(axes, marks=pytest.mark.long) for axes in (1, 9))])
def test_cdist_in_every_norm(axes, provider):
    def program(x, y, cdist=torch.cdist):
        return [cdist(x, y, p) for p in (0, 0.5, 1, 2, 3, INF)], cdist(x.double(), x.double())

    runs = [(randn(2, n, axes), randn(m, axes).round()) for n, m in ((4, 3), (40, 31), (1, 1))]
    assert_matches(export(program, runs[:2], route="export"), lambda x, y: program(x, y, exactly), runs, provider)


def test_forces_pass_through_cdist(provider):
    def program(x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            energy = torch.cdist(x, x).sin().sum() + torch.cdist(x, x).topk(3, largest=False).values.sum()
            return torch.autograd.grad(energy, x)[0]

    runs = [(randn(n, 3),) for n in (5, 12)]
    assert_matches(export(program, runs, route="export"), program, runs, provider)


def by_columns(pairs):
    return pairs[:, (pairs[0] * 10**6 + pairs[1]).argsort()]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_calls_of_torch_cluster(seed):
    cluster = pytest.importorskip("torch_cluster", reason="needs torch_cluster")
    dice = random.Random(seed)
    axes, dtype, is_batched = dice.choice([1, 2, 3, 3, 8]), dice.choice([torch.float32, torch.float64]), seed % 3
    k, loop, flow = dice.choice([1, 4, 50]), dice.random() < 0.5, dice.choice(["source_to_target", "target_to_source"])
    reach, ratio, kernels = dice.uniform(0.1, 0.4) * axes**0.5, dice.choice([0.1, 0.5, 1.0]), dice.random() < 0.5

    def program(x, y, x_batch, y_batch):
        x_batch, y_batch = (x_batch, y_batch) if is_batched else (None, None)
        return (
            cluster.knn(x, y, k, x_batch, y_batch),
            cluster.knn_graph(x, k, x_batch, loop, flow),
            by_columns(cluster.radius(x, y, reach, x_batch, y_batch, 500)),
            by_columns(cluster.radius_graph(x, reach, x_batch, loop, 500, flow)),
            cluster.radius(x, y, reach, x_batch, y_batch, 3)[0],
            cluster.fps(x, x_batch, ratio, random_start=False),
            cluster.nearest(x, y, x_batch, y_batch),
            cluster.grid_cluster(x, x.new_full((axes,), 0.3)),
        )

    def given(count, parts):
        sizes = count, count // 2 + parts
        return *(rand(n, axes, dtype=dtype) for n in sizes), *(torch.arange(n) * parts // n for n in sizes)

    runs = [given(30, 2), given(200, 5), given(3, 1)]
    model = export(program, runs[:2], dice.choice(["portable", "cpu"]), route="export", kernels=kernels)
    assert_matches(model, program, runs, kernels=kernels)
