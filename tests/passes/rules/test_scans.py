import pytest
import torch

from tests.helpers import assert_matches, export, op_types


@pytest.mark.parametrize("dtype, axis", [(torch.float32, 1), (torch.int64, 0)])
def test_a_long_cumulative_sum_gets_a_kernel_where_a_gpu_counts(dtype, axis, provider):
    def program(x):
        return x.cumsum(axis)

    runs = [(torch.randint(-9, 9, (3, length)).movedim(1, axis).to(dtype).contiguous(),) for length in (5000, 2, 0)]
    model = export(program, runs, route="export", kernels=True)
    assert [op for op in op_types(model) if op.startswith("CumSum")] == [model.functions[0].name]
    assert_matches(model, program, runs, provider)
    assert_matches(model, program, [*runs, (runs[0][0].repeat_interleave(70, axis),)], provider, kernels=True)
    assert not export(program, runs, "cpu", route="export", kernels=True).functions
