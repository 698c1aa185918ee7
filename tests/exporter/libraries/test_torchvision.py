"""Non-maximum suppression keeps exactly torchvision's boxes, and a detector exports as it is."""

import pytest
import torch
from torch import rand, randint, randn

from tests.helpers import INF, NAN, T, check, export

ops = pytest.importorskip("torchvision.ops")


def crowded(count, classes):
    corners = rand(count // 10, 2).repeat(10, 1) * 1333 + randn(count, 2) * 2
    boxes = torch.cat([corners, corners + 12 + rand(count, 2) * 3], 1)
    return boxes, torch.randperm(count) / 1e4, randint(classes, (count // 10,)).repeat(10)


def test_many_classes_on_both_sides_of_torchvisions_threshold(provider):
    runs = [crowded(count, 1203) for count in (3000, 1000, 1010, 10, 0)]
    runs += [crowded(count, 5) for count in (2000, 500, 2000)]
    runs[-3][0][7, 2] = runs[-2][0][7, 2] = INF
    runs[-1][0][3, 1], runs[-1][1][5] = NAN, NAN
    check(lambda *inputs: ops.batched_nms(*inputs, 0.5), runs, provider=provider, route="export")


@pytest.mark.parametrize("threshold", [0.3, 0.5, 0.0, 1.0])
def test_odd_boxes_and_an_overlap_at_the_threshold(threshold, provider):
    boxes = T([[0, 0, 10, 1], [0, 0, 3, 1], [0, 0, 5, 1], [10, 0, 0, 1], [0, 0, INF, 1], [NAN, 0, 9, 1], [0, 0, 10, 1]])
    runs = [(boxes, T([0.9, 0.8, 0.8, 0.95, 1.0, 0.99, -INF])), (boxes[:0], rand(0)), (boxes.flip(0), torch.ones(7))]
    check(lambda *inputs: ops.nms(*inputs, threshold), runs, provider=provider, route="export")


def test_float64_boxes_are_refused():
    with pytest.raises(ValueError, match=r"torchvision::nms.*float32"):
        export(lambda *inputs: ops.nms(*inputs, 0.5), [(rand(3, 4).double(), rand(3).double())], route="export")
