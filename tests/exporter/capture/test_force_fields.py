"""What force fields need: TorchScript modules, contractions under gradients, and small operators."""

import pytest
import torch
import torch.nn.functional as F
from torch import rand, randint, randn

from tests.helpers import assert_matches, check, export, op_types, run
from tools import sweep

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "error::onnx_ops.LimitedExportWarning")


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(randn(3, 4))

    def forward(self, x: torch.Tensor, powers: int = 3):
        rows = (x @ self.weight).reshape(x.shape[:-1] + [2, -1])  # noqa: RUF005
        parts = [rows.new_zeros([x.size(0) + 1, 2, 2])[1:]]
        for power in range(1, powers):
            parts.append(rows.pow(power).to(x.dtype) if power % 2 == 0 else rows / len(x))
        return torch.cat(parts, dim=-1)


def test_torchscript_keeps_its_sizes_dynamic(provider):
    model = torch.nn.Sequential(torch.nn.Tanh(), torch.jit.script(Scripted()))
    check(model, [(randn(n, 3),) for n in (5, 9, 1)], provider=provider, route="export")


def with_gradients(energy):
    def program(*inputs):
        with torch.enable_grad():
            inputs = [x.detach() for x in inputs]
            if not torch.compiler.is_compiling():
                inputs = [x.requires_grad_() for x in inputs]
            return torch.autograd.grad(energy(*inputs), inputs)

    return program


@pytest.mark.filterwarnings("ignore::onnx_ops.LimitedExportWarning")
def test_contractions_stay_whole_under_gradients(provider):
    def energy(x, y):
        coupled = torch.einsum("...ui,...j->...uij", x, y[:, :3]) + torch.einsum("zui,zk->zui", x[:1], y)[..., None]
        return torch.tensordot(coupled.sin(), x[0], ([1, 2], [0, 1])).square().sum()

    program, runs = with_gradients(energy), [(randn(n, 4, 2), randn(n, 5)) for n in (5, 9)]
    model = export(program, runs, route="export")
    assert op_types(model).count("Transpose") <= 4
    assert_matches(model, program, runs, provider)


@pytest.mark.filterwarnings("ignore::onnx_ops.LimitedExportWarning")
@pytest.mark.parametrize("size", [3, *(pytest.param(size, marks=pytest.mark.long) for size in (1, 2, 5))])
def test_inverses_and_their_gradients(size, provider):
    def energy(cells, points):
        volume = cells.det().abs().sum() if size <= 3 else 0
        return (points @ cells.inverse()).sin().sum() + torch.linalg.solve(cells, points[0]).sum() + volume

    runs = [((torch.eye(size).flip(0) * 3 + rand(n, size, size)).double(), randn(6, size).double()) for n in (2, 4)]
    check(with_gradients(energy), runs, provider=provider, route="export")


def test_a_singular_cell_is_an_error():
    with pytest.raises(Exception, match=r"linalg\.inv: the matrix is singular"):
        run(export(torch.linalg.inv, [(torch.eye(3),)], route="export"), (torch.ones(3, 3),))


@pytest.mark.parametrize("decompose", [torch.linalg.svd, torch.linalg.eigh])
def test_a_decomposition_is_refused_with_its_line(decompose):
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"(?s)test_force_fields\.py:\d+.*outside the model"):
        export(lambda x: decompose(x)[0], [(torch.eye(3),)], route="export")


def test_small_operators(provider):
    def program(grid, x):
        depth = int(grid.max()).bit_length()
        padded = F.pad(x, (1, 2, 0, 1), value=x.sum())
        return (grid + 1).cumprod(1), x.cumprod(0), grid >> depth // 2, grid << depth, padded

    check(
        program,
        [(randint(top, (n, 3)), randn(n, 2)) for n, top in ((5, 100), (40, 90_000), (1, 1))],
        provider=provider,
        route="export",
    )


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::onnx_ops.LimitedExportWarning")
def test_an_e3nn_convolution():
    pytest.importorskip("e3nn", reason="needs e3nn")
    assert sweep.outcome("Force fields", "e3nn convolution in float64", "portable") == sweep.OK
