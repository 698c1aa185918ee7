"""Bad arguments fail at translation, and bad indices at run time on the CPU."""

import numpy as np
import pytest
import torch
from onnxscript import BOOL, FLOAT, INT64

import onnx_ops
from onnx_ops import TranslationError, to_model
from onnx_ops.targets import TARGETS, Strategy
from tests.helpers import ALL, T, assert_matches, assign, direct, export, forcing, run

aten = torch.ops.aten


@pytest.mark.parametrize(
    "function, args, cause",
    [
        (onnx_ops.aten_index, (FLOAT[3, 4], [INT64[2], INT64[3]]), r"shapes \[2\] and \[3\] do not broadcast"),
        (onnx_ops.aten_index, (FLOAT[3, 4], [None, None, INT64[1]]), "too many indices"),
        (onnx_ops.aten_index, (FLOAT[3, 4], [BOOL[4]]), r"mask bool\[4\] does not match"),
        (onnx_ops.aten_index, (FLOAT[3, 4], [FLOAT[2]]), "must be int64 or int32"),
        (onnx_ops.aten_index_put, (FLOAT[3, 4], [INT64[2]], FLOAT[3, 4]), "do not broadcast"),
        (onnx_ops.aten_index_put, (FLOAT[3, 4], [INT64[2]], INT64[2, 4]), "must have the dtype"),
        (onnx_ops.aten_index_add, (FLOAT[3, 4], 0, INT64[2], FLOAT[2, 1]), "must have the shape"),
        (onnx_ops.aten_gather, (FLOAT[3, 4], 2, INT64[3, 4]), r"dim must be in \[-2, 1\]"),
        (onnx_ops.aten_scatter, (FLOAT[3, 4], 0, INT64[2, 4], FLOAT[1, 4]), "larger than"),
        (onnx_ops.aten_scatter_reduce, (FLOAT[3, 4], 0, INT64[2, 4], FLOAT[2, 4], "median"), "reduce must be one of"),
        (onnx_ops.aten_narrow, (FLOAT[3, 4], 1, 3, 2), "does not fit"),
        (onnx_ops.aten_select_scatter, (FLOAT[3, 4], FLOAT[4], 0, 3), "out of range"),
        (onnx_ops.aten_slice_scatter, (FLOAT[3, 4], FLOAT[3, 4], 0, None, None, 0), "step must be positive"),
    ],
)
def test_the_error_names_the_op_the_shapes_and_the_cause(function, args, cause):
    op = function.__name__.replace("aten_", "aten::")
    with pytest.raises(TranslationError, match=rf"{op}\.\w+\(self=float32\[3, 4\].*{cause}"):
        to_model(function, *args)


def test_an_unknown_target_lists_the_known_ones():
    with pytest.raises(ValueError, match="unknown target 'gpu': choose from portable, cpu, cuda, tensorrt"):
        onnx_ops.translation_table("gpu")


@pytest.mark.parametrize("route", ["table", "export"])
def test_an_export_error_names_the_users_line(route):
    class Filter(torch.nn.Module):
        def forward(self, x, mask):
            return x[mask]

    with pytest.raises(Exception) as raised:
        export(Filter(), [(torch.randn(3, 4), T([True, False, True]))], "tensorrt", route)
    error = raised.value
    while route == "table" and error.__cause__:
        error = error.__cause__
    assert isinstance(error, TranslationError)
    assert "aten::index.Tensor(self=float32[3, 4], indices=[bool[3]])" in str(error)
    assert f"{__file__}:{Filter.forward.__code__.co_firstlineno + 1}: return x[mask]" in str(error)


OUT_OF_RANGE = {
    "index": lambda x, i: aten.index(x, [T([1]), i]),
    "separated": lambda x, i: aten.index(x.transpose(0, 1).contiguous(), [i, None, T([1])]),
    "grid": lambda x, i: aten.index(x, [T([[1], [0]]), i.repeat(2)]),
    "index_put": lambda x, i: aten.index_put(x, [T([1]), i], T(1.0)),
    "accumulate": lambda x, i: aten.index_put(x, [T([1, 1]), i.repeat(2)], T(1.0), True),
    "beside a mask": lambda x, i: aten.index_put(x, [T([False, True, True]), i], T(1.0)),
    "index_reduce": lambda x, i: x.index_reduce(1, i.repeat(2), torch.ones(3, 2, 8), "amax"),
    "index_copy": lambda x, i: x.index_copy(1, i.repeat(2), torch.ones(3, 2, 8)),
    "gather": lambda x, i: x.gather(1, i.view(1, 1, 1)),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i.view(1, 1, 1), x, "prod"),
    "narrow": lambda x, i: x.narrow(1, i.sum(), 1),
}


@pytest.mark.parametrize("bad", [4, -5, 2**32 + 1])
@pytest.mark.parametrize("name", OUT_OF_RANGE)
@pytest.mark.long
def test_an_index_out_of_range_never_reaches_a_neighbour(name, bad):
    x, program = torch.randn(3, 4, 8), OUT_OF_RANGE[name]
    for target in (*TARGETS, *map(forcing, Strategy)):
        torch.testing.assert_close(direct(program, x, T([3]), target=target), program(x, T([3])))
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            direct(program, x, T([bad]), target=target)


@pytest.mark.parametrize(("first", "last"), [(3, 0), (-4, 0), (2**62, 0), (0, 256), (1, -257)])
def test_split_axes_that_share_a_table_check_each_index(first, last):
    x = np.arange(3 * 8 * 256).reshape(3, 8, 256)
    assert (onnx_ops.aten_index(x, [np.array([-3, 2]), None, np.array([255, -1])]) == x[[0, 2], :, 255]).all()
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        onnx_ops.aten_index(x, [np.array([first]), None, np.array([last])])


@pytest.mark.parametrize("way", ["mask by counting", "mask by origins", "mask by positions"])
def test_a_source_that_is_too_short_fails(way):
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        onnx_ops.aten_masked_scatter(np.zeros(3), np.ones(3, bool), np.ones(1), target=forcing(way))


@pytest.mark.parametrize("selected", [0, 2, 4])
def test_a_mask_that_does_not_broadcast_to_its_neighbour_fails(selected):
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        onnx_ops.aten_index(np.zeros((5, 5)), [np.arange(5) < selected, np.arange(3)])


def rows(count, *shape):
    return torch.zeros(count, *shape)


# The first run is valid. PyTorch rejects the second, whose sizes disagree.
MISFITS = {
    "narrow": (lambda x: x.narrow(0, 1, 3), [(rows(6),), (rows(3),)]),
    "mask": (lambda x, mask: x[mask], [(rows(4, 5), rows(4, 5) == 0), (rows(3, 2), rows(2, 3) == 0)]),
    "masked write": (
        lambda x, mask: assign(x, mask, 1.0),
        [(rows(4, 5), rows(4, 5) == 0), (rows(3, 2), rows(1, 2) == 0)],
    ),
    "assignment": (lambda x, v: assign(x, ALL, v), [(rows(4), rows(4)), (rows(1), rows(3))]),
    "index_copy": (
        lambda x, i, v: x.index_copy(0, i, v),
        [(rows(9, 8), torch.arange(n), rows(k, 8)) for n, k in ((4, 4), (2, 3), (2, 1))],
    ),
    "index_add": (
        lambda x, i, v: x.index_add(0, i, v),
        [(rows(9, 8), torch.arange(n), rows(k, 8)) for n, k in ((4, 4), (2, 3), (2, 1))],
    ),
    "scatter": (
        lambda x, i, v: x.scatter(0, i, v),
        [(rows(9), torch.arange(n), rows(k)) for n, k in ((4, 4), (3, 1))],
    ),
}


@pytest.mark.parametrize("route, target", [("table", "portable"), ("export", "cpu"), ("export", "cuda")])
@pytest.mark.parametrize("name", MISFITS)
def test_sizes_that_disagree_only_at_run_time_fail(name, route, target):
    program, (valid, *invalid) = MISFITS[name]
    model = export(program, [valid, *invalid], target, route)
    assert_matches(model, program, [valid])
    for inputs in invalid:
        with pytest.raises((RuntimeError, IndexError)):
            program(*inputs)
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(model, inputs)


def test_the_table_alone_fails_where_capture_assumed_equal_sizes():
    runs = [(rows(5, 2), rows(5, 2)), (rows(3, 2), rows(1, 2) + 1)]
    program = lambda x, values: assign(x, (ALL, slice(1, None)), values[:, 1:]) + x.shape[0]  # noqa: E731
    with pytest.raises(Exception, match="must stay equal"):
        run(export(program, runs), runs[1])


def test_a_misspelt_strategy_is_refused():
    with pytest.raises(ValueError, match="unknown strategy 'splise'"):
        forcing("splise")
