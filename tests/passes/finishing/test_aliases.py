"""No node merely points into the result of a Shape or a Size, which CUDA may free too early."""

import numpy as np
import onnx
import pytest
import torch
from torch import randn

import onnx_ops
from onnx_ops import runtime
from tests.helpers import NATIVE, assert_matches, export, nodes, optimized
from tests.texts import FEED, beside, parse
from tools.loops import farthest_points

# `length` takes over the buffer of `first`, and `count` is still needed when `later` is made.
LATE_READ = """
    zero = Constant <value = int64 {0}> ()  one = Constant <value = int64 {1}> ()
    first = Shape(a)  ones = Expand(one, first)  twice = Concat <axis = 0> (ones, ones)
    length = Shape(twice)
    %s
    numbers = Range(zero, count, one)  longer = Concat <axis = 0> (numbers, ones)
    later = Shape(longer)  total = Add(later, count)
"""
AS_A_NUMBER = {
    "squeezed": "count = Squeeze(length)",
    "unsqueezed": "axes = Constant <value = int64[1] {0}> () wide = Unsqueeze(length, axes) count = Squeeze(wide)",
    "through an Identity": "same = Identity(length) count = Squeeze(same)",
    "through a Cast": "same = Cast <to = 7> (length) count = Squeeze(same)",
    "times one": "same = Mul(one, length) count = Squeeze(same)",
    "minus zero": "same = Sub(length, zero) count = Squeeze(same)",
    "expanded": "shape = Constant <value = int64[1] {1}> () same = Expand(length, shape) count = Squeeze(same)",
    "sliced": """starts = Constant <value = int64[1] {0}> () ends = Constant <value = int64[1] {9223372036854775807}> ()
        same = Slice(length, starts, ends) count = Squeeze(same)""",
}
LATE_READ_OF_A_SIZE = """
    zero = Constant <value = int64 {0}> ()  one = Constant <value = int64 {1}> ()
    axes = Constant <value = int64[1] {0}> ()
    first = Size(a)  few = Range(zero, first, one)  twice = Concat <axis = 0> (few, few)
    length = Size(twice)  count = Unsqueeze(length, axes)
    ones = Expand(one, count)  longer = Concat <axis = 0> (ones, few)
    later = Size(longer)  total = Add(later, count)
"""
LATE_READS = {name: LATE_READ % text for name, text in AS_A_NUMBER.items()} | {"from a Size": LATE_READ_OF_A_SIZE}


def aliased_shapes(model, folder):
    """The nodes that only reshape the result of a Shape or a Size, once the runtime has made its own rewrites."""
    options = runtime.onnxruntime().SessionOptions()
    options.optimized_model_filepath = str(folder / "loaded.onnx")
    runtime.session(model.SerializeToString(), options=options)
    loaded = list(nodes(onnx.load(folder / "loaded.onnx").graph))
    shapes = {node.output[0] for node in loaded if node.op_type in ("Shape", "Size")}
    return [node for node in loaded if node.op_type in ("Reshape", "Squeeze", "Unsqueeze") and node.input[0] in shapes]


@pytest.mark.parametrize("late_read", LATE_READS.values(), ids=LATE_READS)
def test_a_size_outlives_later_ones(late_read, provider, tmp_path):
    model = optimized(beside(", float[n] a", "int64[1] total", late_read))
    assert not aliased_shapes(model, tmp_path)
    session = runtime.session(model.SerializeToString(), provider)
    for length in (3, 7):
        assert session.run(["total"], FEED | {"a": np.zeros(length, np.float32)})[0] == [5 * length]


def test_a_file_with_nothing_else_to_rewrite_stays_as_it_is(tmp_path):
    model = parse(f"g (float[n] a) => (int64[1] total) {{ {LATE_READ % AS_A_NUMBER['squeezed']} }}")
    assert aliased_shapes(model, tmp_path)
    assert onnx_ops.optimize(model) == model


def test_a_loop_keeps_its_trip_count(provider, tmp_path):
    def places(x):
        return torch.stack([step.argmax(1) for step in x])

    runs = [(randn(3, 2, 5),), (randn(7, 4, 5),)]
    model = export(places, runs, route="export")
    assert not aliased_shapes(model, tmp_path)
    assert_matches(model, places, runs, provider)


@pytest.mark.parametrize("route", ["table", "export"])
def test_a_size_that_is_used_as_a_number(route, provider, tmp_path):
    def counted(x):
        twice = torch.cat([x[x > 0], x])
        longer = torch.cat([torch.arange(twice.shape[0]), x])
        return longer * twice.shape[0] + longer.shape[0] + x.shape[0]

    runs = [(randn(3),), (randn(7),)]
    model = export(counted, runs, route=route)
    assert not aliased_shapes(model, tmp_path)
    assert_matches(model, counted, runs, provider)


@NATIVE
def test_a_body_reads_sizes_from_outside(provider, tmp_path):
    def sample(points):
        return farthest_points(points, 40)

    runs = [(randn(2, 300, 3),), (randn(3, 50, 3),)]
    model = export(sample, runs, "cuda", "export", kernels=True)
    assert not aliased_shapes(model, tmp_path)
    assert_matches(model, sample, runs, provider, kernels=True)
