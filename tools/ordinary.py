"""Everyday indexing that gives a translation little to work with: short rows, few targets, and writes to parts."""

from __future__ import annotations

import torch
from torch import Tensor, rand, randint, randn, randperm, zeros

from tools.workloads import ALL, Case, assigned, named, scaled


def _summed(x: Tensor, index: Tensor, values: Tensor) -> Tensor:
    return x.index_add(0, index, values)


def sum_into_few_targets(scale: float) -> Case:
    """The centres of k-means."""
    (points,) = scaled(scale, 100_000)
    return _summed, (zeros(16, 64), randint(16, (points,)), randn(points, 64))


def sum_by_sorted_index(scale: float) -> Case:
    """Pooling the nodes of each graph in a batch."""
    graphs, nodes = scaled(scale, 512, 50_000)
    return _summed, (zeros(graphs, 128), randint(graphs, (nodes,)).sort()[0], randn(nodes, 128))


def sum_rows_of_three(scale: float) -> Case:
    """Forces on atoms."""
    atoms, pairs = scaled(scale, 20_000, 500_000)
    return _summed, (zeros(atoms, 3), randint(atoms, (pairs,)), randn(pairs, 3))


def count_degrees(scale: float) -> Case:
    nodes, edges = scaled(scale, 50_000, 1_000_000)
    return (lambda x, i: x.scatter_add(0, i, x.new_ones(i.shape))), (zeros(nodes), randint(nodes, (edges,)))


def sum_wide_rows(scale: float) -> Case:
    """Experts' outputs added back to their tokens."""
    tokens, rows = scaled(scale, 2000, 4000)
    return _summed, (zeros(tokens, 1000), randint(tokens, (rows,)), randn(rows, 1000))


def sum_by_a_power_law(scale: float) -> Case:
    """Messages in a social graph."""
    nodes, edges = scaled(scale, 5000, 50_000)
    return _summed, (zeros(nodes, 64), (rand(edges) ** 4 * nodes).long(), randn(edges, 64))


def read_small_table(scale: float) -> Case:
    """The bias of each head for each pair of positions."""
    (tokens,) = scaled(scale**0.5, 196)
    return (lambda table, i: table[:, i]), (randn(12, 729), randint(729, (tokens, tokens)))


def write_pixels(scale: float) -> Case:
    """Points drawn into an image."""
    height, points = scaled(scale, 256, 20_000)
    places = randperm(height * 256)[:points]
    inputs = randn(3, height, 256), places // 256, places % 256, randn(3, len(places))
    return (lambda image, i, j, v: assigned(image, (ALL, i, j), v)), inputs


def write_strided(scale: float) -> Case:
    """Sines into every other column of a position encoding."""
    (rows,) = scaled(scale, 2048)
    return (lambda x, v: assigned(x, (ALL, slice(0, None, 2)), v)), (randn(rows, 512), randn(rows, 256))


def write_window(scale: float) -> Case:
    """A patch pasted into images."""
    (images,) = scaled(scale, 16)
    key = ALL, ALL, slice(32, 96), slice(64, 128)
    return (lambda x, v: assigned(x, key, v)), (randn(images, 3, 224, 224), randn(images, 3, 64, 64))


def _clip_boxes(boxes: Tensor) -> Tensor:
    boxes = boxes.clone()
    for column, limit in enumerate((640, 480, 640, 480)):
        boxes[:, column] = boxes[:, column].clamp(0, limit)
    return boxes


def write_box_columns(scale: float) -> Case:
    """Boxes clipped to the image, a column at a time."""
    (boxes,) = scaled(scale, 100_000)
    return _clip_boxes, (rand(boxes, 4) * 700,)


def _decode(head: Tensor, grid: Tensor) -> Tensor:
    y = head.sigmoid()
    y[..., 0:2] = (y[..., 0:2] * 2 - 0.5 + grid) * 8
    y[..., 2:4] = (y[..., 2:4] * 2) ** 2
    return y


def write_chain(scale: float) -> Case:
    """A detection head's writes in place."""
    (height,) = scaled(scale, 80)
    return _decode, (randn(2, 3, height, 80, 85), torch.rand(height, 80, 2))


ORDINARY = named(sum_into_few_targets, sum_by_sorted_index, sum_rows_of_three, count_degrees)
ORDINARY |= named(sum_wide_rows, sum_by_a_power_law, read_small_table, write_pixels)
ORDINARY |= named(write_strided, write_window, write_box_columns, write_chain)
