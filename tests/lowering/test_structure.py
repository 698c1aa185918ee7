"""The shape of the graphs, which is what makes them fast."""

import pytest
import torch

from onnx_ops.exporter.arrays import to_array
from onnx_ops.targets import TARGETS
from tests.helpers import ALL, ORT_TARGETS, assign, check, export, nodes, op_types, unchecked
from tests.nan_safety import probed
from tools.ordinary import ORDINARY
from tools.workloads import WORKLOADS


def workload(name, target="portable", scale=0.25):
    program, inputs = WORKLOADS[name](scale)
    return export(program, [inputs], unchecked(target))


def largest_intermediate(model, inputs, types=None):
    """In elements, from a run: shape inference knows no size that depends on the data."""
    names = [
        name
        for node in model.graph.node
        if "Sequence" not in node.op_type + str(node.attribute)
        for name in node.output
    ]
    values = probed(model, {f"input_{i}": to_array(x) for i, x in enumerate(inputs)}, names)
    return max(value.numel() for value in values if types is None or value.dtype in types)


@pytest.mark.parametrize("name", ["read_rows", "read_middle_axis"])
def test_a_single_index_is_one_gather(name):
    assert op_types(workload(name)) == ["Gather"]


@pytest.mark.parametrize("value", [0.0, -1e9, float("-inf")])
def test_a_masked_constant_write_is_one_where(value):
    model = export(lambda x, mask: assign(x, mask, value), [(torch.randn(400, 50), torch.rand(400, 50) < 0.5)])
    assert op_types(model) == ["Where"]


@pytest.mark.parametrize("target", ORT_TARGETS)
def test_a_cache_is_read_by_one_scatter_alone(target):
    runs = [(torch.randn(2, 4, 512, 64), torch.arange(n), torch.randn(2, 4, n, 64)) for n in (3, 5)]
    for model in (
        export(lambda cache, at, new: assign(cache, (ALL, ALL, at), new), runs[:1], target),
        export(lambda cache, at, new: cache.index_copy(2, at, new), runs, target),
    ):
        readers = [node.op_type for node in model.graph.node if "input_0" in node.input]
        assert readers in (["ScatterElements"], ["ScatterND"])
        assert "Transpose" not in op_types(model)


@pytest.mark.parametrize("name", WORKLOADS)
def test_graphs_are_small_linear_and_free_of_races(name):
    program, inputs = WORKLOADS[name](0.25)
    model = export(program, [inputs])
    assert len(workload(name).graph.node) <= 25
    assert sum(tensor.ByteSize() for tensor in model.graph.initializer) < 4096
    assert "Transpose" not in op_types(model)
    assert largest_intermediate(model, inputs) <= 2 * max(x.numel() for x in (*inputs, program(*inputs)))
    assert not any(reduces(node) for node in nodes(model.graph) if node.op_type == "ScatterND")


def reduces(node):
    return any(attribute.name == "reduction" and attribute.s != b"none" for attribute in node.attribute)


@pytest.mark.parametrize("name", ["gather_expanded_index", "masked_scatter_tokens", "scatter_add_expanded_index"])
def test_expanded_indices_and_masks_are_never_materialized(name):
    program, inputs = WORKLOADS[name](0.25)
    model = export(program, [inputs], "cpu")
    assert largest_intermediate(model, inputs, (torch.int64, torch.int32, torch.bool)) < 8 * inputs[1].numel()


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_cuda_target_has_no_control_flow(name):
    assert not {"If", "Loop"} & set(op_types(workload(name, "cuda", scale=0.02)))


def test_a_gather_of_rows_in_batches_is_one_lookup():
    assert op_types(workload("gather_expanded_index")) == ["Unsqueeze", "GatherND"]


@pytest.mark.parametrize("name", ["index_add_rows", "scatter_max_expanded_index"])
def test_only_the_cpu_target_sorts(name):
    assert "TopK" in op_types(workload(name, "cpu"))
    assert "TopK" not in op_types(workload(name, "portable"))


@pytest.mark.parametrize("target", TARGETS)
def test_no_type_is_widened_to_one_that_also_lacks_a_kernel(target):
    for operator, wider in TARGETS[target].widening.items():
        assert not wider.keys() & wider.values(), operator


def test_a_small_table_is_read_by_rows_and_a_dense_write_by_origins():
    (read, table), (write, image) = (ORDINARY[name](1) for name in ("read_small_table", "write_pixels"))
    assert op_types(check(read, [table], unchecked())) == ["Transpose", "Gather", "Transpose"]
    assert op_types(check(write, [image], unchecked("cpu")))[-2:] == ["GatherElements", "Reshape"]
