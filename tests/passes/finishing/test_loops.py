"""The steps of a Loop get cheaper, and keep their answers."""

import math

import pytest
import torch
from torch import rand, randint, randn, tensor

from tests.helpers import check, nodes, run
from tools.loops import farthest_points, viterbi


def steps(model):
    """The operators that each Loop runs at every step."""
    loops = [node for node in nodes(model.graph) if node.op_type == "Loop"]
    return [[node.op_type for node in loop.attribute[0].g.node] for loop in loops]


def with_special_values(*shape, dtype):
    x = randn(shape)
    for number in (math.nan, math.inf, -math.inf):
        x[rand(shape) < 0.04] = number
    return x.to(dtype)


@pytest.mark.parametrize(("dtype", "target"), [(torch.float32, "portable"), (torch.float64, "cpu")])
def test_extremes_are_corrected_only_in_steps_with_a_nan(dtype, target, provider):
    def extremes(x):
        largest, places, least, kept = [], [], [], []
        for step in x:
            values, indices = step.max(1)
            largest.append(values)
            places.append(indices)
            least.append(step.amin(0))
            kept.append(step.argmin(1, keepdim=True))
        return [torch.stack(found) for found in (largest, places, least, kept)]

    runs = [(randn(3, 2, 5).to(dtype),), (with_special_values(40, 3, 4, dtype=dtype),), (randn(1, 1, 1).to(dtype),)]
    (body,) = steps(check(extremes, runs, target, provider, "export"))
    assert body.count("If") == body.count("IsNaN") == 1


def test_an_empty_batch_has_no_nan(provider):
    def places(x):
        return torch.stack([step.argmax(1) for step in x])

    check(places, [(randn(3, 2, 5),), (randn(4, 0, 5),)], provider=provider, route="export")


def test_a_short_row_is_expanded(provider):
    def moved(points, shifts):
        for shift in shifts:
            points = (shift[:, None] - points) / shift[0].exp()
        return points

    runs = [(randn(2, points, 3), randn(count, 2, 3)) for points, count in ((9, 2), (3000, 3), (0, 1), (1, 4), (5, 0))]
    (body,) = steps(check(moved, runs, provider=provider, route="export"))
    assert body.count("Expand") == 2


def test_positions_from_argmax_need_no_check_in_a_later_loop(provider):
    decode, _ = viterbi(1)
    model = check(decode, [(randn(length, 2, 17),) for length in (5, 1, 30)], provider=provider, route="export")
    assert not {"Less", "Greater", "Where"} & {op for body in steps(model) for op in body}


def test_sizes_that_the_graph_around_it_checks_are_not_compared_again(provider):
    runs = [(randn(2, 60, 3),), (randn(3, 50, 3),)]
    (body,) = steps(check(lambda points: farthest_points(points, 40), runs, "cpu", provider, "export"))
    assert "Equal" not in body


def _from_a_table(table, start, count):
    position = start.argmax(1, keepdim=True)
    for _ in range(count):
        position = table.gather(1, position)
    return position


def _shifted(table, start, count):
    position, total = start.argmax(1, keepdim=True), 0
    for _ in range(count):
        total, position = total + table.gather(1, position), position - 1
    return total + position


def _from_a_longer_axis(table, start, count):
    position, total = start.argmax(1, keepdim=True), 0
    for _ in range(count):
        total, position = total + table.gather(1, position), torch.cat([start, start + 1], 1).argmax(1, keepdim=True)
    return total + position


@pytest.mark.parametrize("function", [_from_a_table, _shifted, _from_a_longer_axis])
def test_a_state_that_may_leave_the_range_keeps_its_check(function):
    start = tensor([[9.0, 0, 0, 0]] * 2)
    model = check(function, [(randint(4, (2, 4)), start, tensor(1))], route="export")
    with pytest.raises(Exception, match="an index is"):
        run(model, (torch.full((2, 4), -1), start, tensor(2)))


def test_a_mask_of_other_sizes_is_refused_within_a_loop():
    def doubled(x, masks):
        x = x.clone()
        for mask in masks:
            x[mask] = x[mask] * 2
        return x

    model = check(doubled, [(randn(4), rand(2, 4) < 0.5), (randn(6), rand(3, 6) < 0.5)], route="export")
    for sizes in ((4, 1), (1, 4), (4, 5)):
        with pytest.raises(Exception, match="must"):
            run(model, (randn(sizes[0]), rand(2, sizes[1]) < 0.5))
