"""Models that differentiate in `forward`, and weights that require gradients."""

import pytest
import torch
from torch import nn, randn

import onnx_ops
from tests.helpers import T, check


class Forces(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.slope, self.layers = slope, nn.Sequential(nn.Linear(1, 8), nn.Softplus(), nn.Linear(8, 1))

    def forward(self, positions, pairs):
        def energy(x):
            terms = self.layers((x[pairs[0]] - x[pairs[1]]).norm(dim=1, keepdim=True))
            return x.new_zeros(x.shape[0], 1).index_add(0, pairs[0], terms).tanh().sum()

        forces = -self.slope(energy, positions)
        return forces / forces.abs().max() if forces.abs().max() > 0.01 else forces


def by_autograd(energy, x):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return torch.autograd.grad(energy(x), x)[0]


@pytest.mark.parametrize("slope", [by_autograd, lambda energy, x: torch.func.grad(energy)(x)], ids=["autograd", "func"])
def test_forces_export_with_dynamic_numbers_of_atoms(slope, provider):
    model, runs = Forces(slope).eval(), [(randn(n, 3), torch.triu_indices(n, n, 1)) for n in (4, 7, 30)]
    program = onnx_ops.export(model, runs[0], dynamic_shapes=({0: "atoms"}, {1: "pairs"}), verbose=False)
    assert onnx_ops.verify(model, program, runs, runs=1, provider=provider)


def test_the_gradients_of_the_usual_layers():
    names = "SiLU Mish GELU ELU SELU CELU ReLU LeakyReLU Sigmoid LogSigmoid Hardswish Hardtanh Softsign Tanhshrink"
    layers = [getattr(nn, name)() for name in names.split()] + [nn.Softmax(1), nn.LogSoftmax(1), nn.GLU()]
    layers += [nn.LayerNorm(4, elementwise_affine=False), nn.RMSNorm(4, elementwise_affine=False)]

    def slopes(x):
        return [by_autograd(lambda x, layer=layer: layer(x).sin().sum(), x) for layer in layers]

    program = onnx_ops.export(slopes, (randn(3, 4),), dynamic_shapes=({0: "atoms"},), verbose=False)
    assert onnx_ops.verify(slopes, program, [(randn(9, 4) * 3,)], runs=1)


def test_slices_with_tensor_bounds_beside_weights():
    class ByType(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.Parameter(randn(2, 4, 3))

        def forward(self, x, ends):
            y = x.new_empty(x.shape[0], 3)
            for kind in range(2):
                y[ends[kind] : ends[kind + 1]] = x[ends[kind] : ends[kind + 1]] @ self.weights[kind]
            return y

    check(layer := ByType(), [(randn(n, 4), T([0, k, n])) for n, k in ((7, 3), (12, 8), (5, 0))], route="export")
    assert layer.weights.requires_grad
