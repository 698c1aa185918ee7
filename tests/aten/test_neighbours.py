"""Sorting, searching, counting and ragged data: whole programs, errors and costs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnxscript import FLOAT, INT64

import onnx_ops
from onnx_ops import TranslationError, to_model
from tests.helpers import NAN, ORT_TARGETS, T, check, computed_elements, direct, export, op_types
from tests.programs import cases, neighbours
from tools.pipelines import HARD_ORDERS, PIPELINES


@pytest.mark.parametrize("target", ORT_TARGETS)
@pytest.mark.parametrize("case", cases(neighbours))
@pytest.mark.long
def test_through_the_table(case, target, provider):
    check(*case(), target, provider)


@pytest.mark.parametrize("case", cases(neighbours, prefix="need_export_"))
def test_through_export(case, provider):
    check(*case(), provider=provider, route="export")


def test_nan_in_a_sequence_a_bag_and_a_median_is_handled_as_in_pytorch(provider):
    x = T([[1.0, NAN], [NAN, 2.0], [0.0, 3.0]])
    for program in (
        lambda x: torch.searchsorted(x.flatten().sort()[0], T([0.5, 2.5, 9.0, NAN])),
        lambda x: F.embedding_bag(T([0, 1, 2, 1, 2]), x, T([0, 3]), mode="max"),
        lambda x: x.median(0),
        lambda x: x.cummin(0),
    ):
        torch.testing.assert_close(direct(program, x, provider=provider), program(x), equal_nan=True)


def test_histc_of_integers_which_pytorch_has_only_on_cuda():
    assert onnx_ops.aten_histc(np.int32([0, 3, 3, 1, 9]), 4, 0, 3).tolist() == [1, 1, 0, 2]


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: onnx_ops.aten_bincount(np.array([1, -1])), "must not be negative"),
        (lambda: onnx_ops.aten_repeat_interleave(np.zeros(2), np.array([3, -1])), "must not be negative"),
        (lambda: onnx_ops.aten_repeat_interleave(np.zeros(2), np.array([1, 1]), output_size=3), "not the sum"),
        (lambda: onnx_ops.aten_segment_reduce(np.zeros(3), "sum", lengths=np.array([1, 1])), "must add up"),
        (lambda: onnx_ops.aten_embedding_bag(np.zeros((2, 2)), np.array([0]), np.array([0, 2])), "stay within"),
        (lambda: onnx_ops.aten_histc(np.array([0, np.inf])), "not finite"),
        (lambda: onnx_ops.aten_grouped_mm(np.ones((3, 1)), np.ones((2, 1, 1)), np.int32([2, 1])), "must ascend"),
    ],
)
def test_bad_data_fails_the_run_with_the_op_and_the_cause(call, cause):
    with pytest.raises(Exception, match=f"aten::.*{cause}"):
        call()


@pytest.mark.parametrize(
    "function, args, cause",
    [
        (onnx_ops.aten_unique, (INT64[4],), "depends on the data"),
        (onnx_ops.aten_repeat_interleave, (FLOAT[4], INT64[4]), "depends on the data"),
    ],
)
def test_tensorrt_refuses_with_the_reason(function, args, cause):
    with pytest.raises(TranslationError, match=cause):
        to_model(function, *args, target="tensorrt")


def test_results_that_serve_only_training_are_refused():
    with pytest.raises(TranslationError, match="only its first result"):
        export(torch.embedding_bag, [(torch.randn(3, 2), T([0, 1]), T([0]))], route="export")


def test_another_use_of_a_sparse_matrix_is_refused_with_its_line():
    def program(edges, weight):
        return torch.sparse_coo_tensor(edges, weight, (2, 2)).coalesce().values()

    with pytest.raises(TranslationError, match=r"Tensor.values of a sparse matrix(.|\n)*coalesce\(\).values\(\)"):
        export(program, [(T([[0, 0], [1, 1]]), T([1.0, 2.0]))], route="export")


@pytest.mark.parametrize("name", PIPELINES | HARD_ORDERS)
def test_work_and_memory_follow_the_size(name, tmp_path):
    def counted(scale):
        program, inputs = (PIPELINES | HARD_ORDERS)[name](scale)
        return computed_elements(program, *inputs, target="cpu", folder=tmp_path)

    small, large = counted(0.02 if name in PIPELINES else 0.25), counted(0.2 if name in PIPELINES else 2.5)
    assert sum(large) <= 13 * sum(small) and max(large) <= 11 * max(small)


def test_stored_experts_are_taken_apart_once():
    class Experts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(4, 64, 64))

        def forward(self, x, ends):
            return torch._grouped_mm(x, self.weight.mT, offs=ends)

    found = op_types(check(Experts(), [(torch.randn(5, 64), T([0, 2, 2, 5]).int())], route="export"))
    assert found.count("MatMul") == 4 and "Loop" not in found


@pytest.mark.parametrize("value, dtype", [(1e8, torch.float32), (-(2.0**24), torch.float32), (1e17, torch.float64)])
def test_histc_of_equal_values_too_large_to_move_by_one(value, dtype, provider):
    x = torch.full((2,), value, dtype=dtype)
    assert direct(lambda x: x.histc(5), x, provider=provider).tolist() == x.histc(5).tolist()


@pytest.mark.parametrize("shapes", [((1,), ()), ((1,), (1,)), ((), (9,)), ((), (10,)), ((), ())])
@pytest.mark.parametrize("types", [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_isin_promotes_as_pytorch(shapes, types):
    x, known = (torch.full(shape, 0.1, dtype=dtype) for shape, dtype in zip(shapes, types, strict=True))
    assert torch.equal(direct(torch.isin, x, known), torch.isin(x, known))


@pytest.mark.parametrize("mode", range(3))
def test_a_negative_index_in_a_bag_fails(mode):
    with pytest.raises(Exception, match=r"embedding_bag.*an index is negative"):
        onnx_ops.aten_embedding_bag(np.ones((3, 2)), np.array([0, -1]), np.array([0]), mode=mode)
