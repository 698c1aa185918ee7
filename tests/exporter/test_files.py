"""What `export` writes, and what it refuses to."""

import onnx
import pytest
import torch
from torch import nn, randn

import onnx_ops
from tests.helpers import T, check, export

X = randn(6, 3)


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.register_buffer("total", torch.ones(3))
        self.step = step

    def forward(self, x):
        return self.step(self, x)


def test_a_file_without_parameters_holds_no_trace_of_them(tmp_path):
    model = nn.Sequential(nn.Conv1d(6, 4, 1), nn.BatchNorm1d(4), nn.Linear(3, 2), nn.LayerNorm(2)).eval()
    for tensor in (x for x in model.state_dict().values() if x.is_floating_point()):
        tensor.uniform_(0.6, 0.9)
    onnx_ops.export(model, (X[None],), tmp_path / "m.onnx", export_params=False, verbose=False)
    (file,) = tmp_path.iterdir()
    saved = onnx.load(file)
    constants = [x.t for node in saved.graph.node for x in node.attribute if x.HasField("t")]
    assert not saved.graph.initializer and all(x.data_type != onnx.TensorProto.FLOAT for x in constants)
    weights = {name: x.numpy() for name, x in model.state_dict().items() if x.is_floating_point()}
    (got,) = onnx_ops.session(file).run(None, weights | {saved.graph.input[0].name: X[None].numpy()})
    torch.testing.assert_close(T(got), model(X[None]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "step", [lambda self, x: self.total.add_(x.sum(0)) * 2, lambda self, x: (x * self.total, self.total.copy_(x[0]))[0]]
)
def test_state_that_a_later_call_would_read_is_refused(step):
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"keeps state in total(.|\n)*test_files.py"):
        onnx_ops.export(Stateful(step).eval(), (X,), verbose=False)


def test_a_buffer_that_is_only_scratch_space_is_no_state():
    check(Stateful(lambda self, x: x * self.total.copy_(x[0])), [(X,)], route="export")


def test_batch_norm_in_training_mode_takes_the_batchs_statistics():
    layer = nn.BatchNorm1d(3)
    program = onnx_ops.export(layer, (X,), verbose=False)
    assert not layer.running_mean.any()
    torch.testing.assert_close(program(X * 2 + 1)[0], layer(X * 2 + 1))


def test_a_module_that_converts_itself_beside_a_branch():
    class Router(nn.Linear):
        def forward(self, x):
            scores = nn.Linear.forward(self.to(torch.float32), x)
            return scores.softmax(0) if scores.sum() > 0 else scores

    check(Router(3, 4), [(X,), (-X,)], route="export")


def test_a_model_that_the_cpu_cannot_load_gets_a_warning():
    with pytest.warns(UserWarning, match=r"bfloat16.*model\.float\(\)"):
        onnx_ops.export(nn.Linear(3, 2).bfloat16().eval(), (X.bfloat16(),), verbose=False, validate=False)
    with pytest.warns(UserWarning, match=r"cannot load.*Conv"):
        onnx_ops.export(nn.Conv1d(6, 2, 1).double().eval(), (X[None].double(),), verbose=False)


def test_a_sparse_matrix_behaves_as_a_tensor():
    def program(values, x):
        matrix = torch.sparse_coo_tensor(T([[0, 0, 2], [1, 1, 0]]), values, (3, 3))
        assert torch.is_tensor(matrix) and isinstance(matrix, torch.Tensor)
        torch.addmm(x, matrix, x, out=(written := torch.zeros(3, 3)))
        return torch.mm(mat2=x, input=matrix), written, matrix.coalesce().to(torch.int64).to_dense()

    check(program, [(T([3.5, 4.5, 1.0]), X[:3])], route="export")
    with pytest.raises(ValueError, match="sparse matrix"):
        export(lambda x: x * (torch.sparse_coo_tensor(T([[0], [1]]), x[0, :1]) == 0), [(X,)], route="export")
