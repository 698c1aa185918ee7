"""A Linear on gathered rows moves to the nodes, where that is faster and as exact."""

import pytest
import torch
from torch import nn, randint, randn

from onnx_ops.exporter.arrays import to_array
from opinfo import backends
from tests.helpers import assert_matches, export, op_types, optimized


class Layer(nn.Module):
    def __init__(self, columns, width, dtype=torch.float32):
        super().__init__()
        self.columns, self.linear = columns, nn.Linear(width, 32).to(dtype)

    def forward(self, x, i, j, e):
        return self.linear(self.columns(x, i, j, e))


def graph(nodes, edges, dtype=torch.float32):
    return randn(nodes, 32).to(dtype), randint(nodes, (edges,)), randint(nodes, (edges,)), randn(edges, 4).to(dtype)


def multiplications(model, inputs):
    events = backends.profiled(model, {f"input_{i}": to_array(x) for i, x in enumerate(inputs)}, "cpu", 2)[1]
    products = [event for event in events if event["op_name"] in ("Gemm", "MatMul", "FusedGemm")]
    return 32 * sum(torch.Size(*event["input_type_shape"][0].values()).numel() for event in products)


def joined(x, i, j, e):
    return torch.cat([x[i], e, x[j]], 1)


# With each are its width, and how much of that stays on the edges.
COLUMNS = {
    "alone": (lambda x, i, j, e: x[i], 32, 0),
    "joined": (joined, 68, 4),
    "a difference": (lambda x, i, j, e: torch.cat([x[i], x[j] - x[i]], 1), 64, 32),
    "a tower": (lambda x, i, j, e: torch.cat([(y := x.view(-1, 2, 16))[i], y[j]], -1)[:, 1], 32, 0),
    "neighbours": (lambda x, i, j, e: x[i.view(-1, 8)], 32, 0),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_the_product_moves_to_the_nodes(name, provider):
    (columns, width, left), runs = COLUMNS[name], [graph(50, 4000)]
    model = export(layer := Layer(columns, width), runs, route="export")
    assert multiplications(model, runs[0]) == 32 * (50 * (width - left) + 4000 * left)
    assert_matches(model, layer, runs, provider)


def test_in_a_stock_file_too():
    layer, runs = Layer(joined, 68), [graph(50, 4000)]
    model = optimized(export(layer, runs, route="stock"))
    assert multiplications(model, runs[0]) == 32 * (50 * 64 + 4000 * 4)
    assert_matches(model, layer, runs)


@pytest.mark.parametrize("kernels", [False, True])
def test_a_dynamic_size_never_makes_it_a_loss(kernels, provider):
    layer, runs = Layer(joined, 68), [graph(50, 4000), graph(9000, 10), graph(3, 0), graph(1, 1)]
    model = export(layer, runs[:2], route="export", kernels=kernels)
    left = 0 if kernels else 4  # columns for a Gemm on the edges, which a program takes in
    expected = [32 * (50 * 64 + 4000 * left), 32 * 10 * (64 + left)]
    assert [multiplications(model, inputs) for inputs in runs[:2]] == expected
    assert_matches(model, layer, runs, provider, kernels=kernels)
    with pytest.raises(Exception, match="ONNXRuntimeError"):  # which a sum would broadcast
        assert_matches(model, lambda *_: (), [(*runs[0][:3], randn(1, 4))])


@pytest.mark.parametrize(
    "columns, width, inputs",
    [
        (lambda x, i, j, e: x[i] - x[j], 32, graph(50, 4000)),
        (joined, 68, graph(9000, 4000)),
        (joined, 68, graph(50, 4000, torch.float16)),
    ],
    ids=["a difference", "a large table", "parts in float16"],
)
def test_it_stays_where_it_would_be_slower_or_less_exact(columns, width, inputs):
    model = export(Layer(columns, width, inputs[0].dtype), [inputs], route="export")
    assert op_types(model)[-1] == "Gemm" and op_types(model).count("Gemm") == 1
