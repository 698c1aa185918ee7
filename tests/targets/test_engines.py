"""TensorRT, TVM and OpenVINO. Each needs the extra of its name."""

import dataclasses
import functools

import onnx
import pytest
import torch
from onnxscript import DOUBLE, FLOAT, INT64

from onnx_ops import TranslationError, aten_index_add, to_model
from onnx_ops.exporter.arrays import to_array, to_tensor
from onnx_ops.targets import TARGETS, Tuning, resolve
from opinfo.backends import BACKENDS
from tests.helpers import (
    ALL,
    INF,
    NAN,
    OPENVINO,
    TENSORRT,
    TVM,
    T,
    assert_matches,
    assign,
    check,
    direct,
    export,
    nodes,
    optimized,
)
from tests.programs import cases, founding, reported

ENGINES = [
    pytest.param(name, marks=mark) for name, mark in (("tensorrt", TENSORRT), ("tvm", TVM), ("openvino", OPENVINO))
]


def check_engine(engine, program, runs, route="table", checks=True):
    target = resolve("tensorrt" if engine == "tensorrt" else "portable", checks=checks and engine != "tvm")
    model = export(program, runs, target, route)
    for inputs in runs:
        outputs, _ = BACKENDS[engine](model, {f"input_{i}": to_array(x) for i, x in enumerate(inputs)})
        expected = program(*inputs)
        for got, want in zip(outputs, expected if isinstance(expected, tuple) else [expected], strict=True):
            torch.testing.assert_close(to_tensor(got), want, equal_nan=True)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("case", cases(founding))
def test_founding_programs(case, engine):
    program, runs = case()
    runs = runs[:1]
    if engine == "tensorrt" and runs[0][0].dtype == torch.float64:
        with pytest.raises(TranslationError, match=r"lacks the type of float64"):
            check_engine(engine, program, runs, "export")
        runs = [(runs[0][0].float(), *runs[0][1:])]
    check_engine(engine, program, runs)


@pytest.mark.parametrize("engine", ENGINES)
def test_graphs_that_only_large_inputs_get(engine):
    def program(x, index, values, mask, picks):
        cube = x.view(4, 10, 64)
        return (
            x.scatter_reduce(0, index[:, None].expand_as(values), values, "amax", include_self=False),
            assign(values, mask, x[0, 0]),
            cube.gather(1, picks[..., None].expand(-1, -1, 64)),
            values.view(2, 25, 256)[picks[0] % 4 - 2, :, picks[1] - 5],
        )

    torch.manual_seed(0)
    x, index, values = torch.randn(40, 64), torch.randint(40, (200,)), torch.randn(200, 64)
    runs = [(x, index, v, v > 0, torch.randint(10, (4, 6))) for v in (values, values.masked_fill(values > 3, NAN))]
    check_engine(engine, program, runs)


@pytest.mark.parametrize("engine", ENGINES)
def test_an_index_smaller_than_the_data_off_its_axis(engine):
    def program(x, index, src):
        return x.scatter_reduce(0, index, src, "mean"), x.scatter_add(0, index, src), x.gather(0, index)

    check_engine(engine, program, [(torch.randn(5, 4, 5), torch.randint(5, (3, 2, 1)), torch.randn(3, 4, 5))])


@pytest.mark.parametrize("engine", ENGINES)
def test_one_value_for_each_selected_element(engine):
    def program(x, mask, rows, values):
        return assign(x, mask, values), x.index_put((rows, mask[0] | mask[1]), values)

    check_engine(engine, program, [(torch.randn(3, 2), torch.eye(3, 2) > 0, T([True, False, True]), T([7.0, 8.0]))])


@pytest.mark.parametrize("engine", ENGINES)
def test_values_outlive_a_test_for_nan(engine):
    """Their arithmetic is fused with that test, which in OpenVINO with AVX2 would overwrite them."""

    def program(x, index):
        return (
            x.index_reduce(0, index, x * 2, "prod", include_self=False),
            x.index_reduce(0, index, x * 3, "amax"),
            (x * 4).sort(0)[1],
            (x * 5).cummax(0)[1],
            (x * 6).median(0)[0],
        )

    check_engine(engine, program, [(torch.randn(7, 3), T([3, 3, 0, 1, 3, 1, 6]))])


@TVM
@pytest.mark.xfail(raises=ValueError, reason="TVM's importer refuses arithmetic on the output of Shape")
def test_tvm_multiplies_a_size():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 18]>
        main (float[n] x) => (int64[1] square) {
            size = Shape(x)
            square = Mul(size, size)
        }
    """)
    assert BACKENDS["tvm"](model, {"x": to_array(torch.zeros(3))})[0][0].tolist() == [9]


def dynamic_writes(x, index, values, mask):
    spread = index.abs()[:, None].expand_as(values)
    return (
        x[index],
        x.index_put((index,), values, accumulate=True),
        x.index_put((index[:1],), values[0]),
        x.scatter_reduce(0, spread, values, "mean", include_self=False),
        x.scatter(0, spread, 2.0),
        x.select_scatter(values[0], 0, -1),
        x.slice_scatter(values[:2], 0, -2),
        assign(x, mask, values[0]),
        assign(x, (mask, 1), 3.0),
        x.masked_scatter(mask[:, None], x * 2),
    )


DYNAMIC_RUNS = [
    (torch.randn(n, 4), torch.arange(k) % 5 - 2, torch.randn(k, 4), torch.arange(n) % 2 == 0)
    for n, k in ((5, 9), (7, 3))
]


@TENSORRT
def test_tensorrt_builds_dynamic_shapes():
    check_engine("tensorrt", dynamic_writes, DYNAMIC_RUNS)


@TENSORRT
def test_tensorrt_builds_sorts_searches_and_groups_of_dynamic_length():
    def program(x, offsets):
        ordered, order = x[:, 0].sort(stable=True)
        bags = torch.nn.functional.embedding_bag(order, x, offsets, mode="mean")
        return order, torch.bucketize(x, ordered), x.cummax(0)[1], bags

    check_engine("tensorrt", program, [(torch.randn(n, 4), T([0, 2, 3])) for n in (5, 9)])


@TENSORRT
def test_tensorrt_builds_a_start_known_only_at_run_time():
    def program(x, start):
        return x.narrow(1, start, 2), assign(x, (ALL, start), 1.0)

    runs = [(torch.randn(3, n), T(start)) for n, start in ((6, 2), (5, -2))]
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"input_0.shape\[1\] >= 2"):
        check_engine("tensorrt", program, runs, "export")
    check_engine("tensorrt", program, runs, "export", checks=False)


@TENSORRT
@pytest.mark.parametrize(
    "case",
    [
        reported.case_mask_assign_beside_index_tensor,
        reported.case_mask_assign_into_bool_tensor,
        reported.case_slice_bounds_from_one_element_tensors,
        reported.case_index_put_accumulate_bfloat16,
        reported.case_scatter_reduce_amax_integer_matrix,
    ],
)
def test_tensorrt_builds_masks_bounds_and_other_types(case):
    check_engine("tensorrt", *case())


def test_the_tensorrt_target_avoids_what_the_parser_refuses():
    model = check(dynamic_writes, DYNAMIC_RUNS, "tensorrt")
    for node in nodes(model.graph):
        assert node.op_type not in ("NonZero", "Compress", "TopK")
        assert "reduction" not in [attribute.name for attribute in node.attribute]


@pytest.mark.parametrize(
    "args, cause",
    [
        ((DOUBLE[4], 0, INT64[2], DOUBLE[2]), "lacks the type"),
        ((FLOAT[9, 64], 0, INT64[2**25], FLOAT[2**25, 64]), "2147483647 elements"),
        ((FLOAT[(2,) * 9], 0, INT64[2], FLOAT[(2,) * 9]), "8 axes"),
    ],
)
def test_what_tensorrt_cannot_hold_is_refused(args, cause):
    with pytest.raises(TranslationError, match=f"aten::index_add.*{cause}"):
        to_model(aten_index_add, *args, target="tensorrt")


def test_combining_duplicates_keeps_special_values_in_their_row():
    values = T([1.0, INF, 2.0, NAN, 1e30, 3.0])[:, None].repeat(1, 2)
    run = torch.zeros(5, 2), T([4, 0, 4, 1, 2, 3]), values
    check(lambda x, index, values: x.index_add(0, index, values), [run], "tensorrt")


def long_sorts(x, index):
    rest = x[0].nan_to_num(0, 9, -9)
    return (
        *x.sort(stable=True, descending=True),
        x.T.argsort(dim=0, stable=True),
        rest.topk(4000, largest=False)[0],
        rest.topk(3)[0],
        rest.median(),
        rest.kthvalue(4000)[0],
        torch.isin(index[:9], index[9:]),
    )


def with_ties(length):
    x = torch.randint(-99, 99, (2, length)) / 2
    x[:, ::7], x[:, 1::50], x[:, 2::90] = NAN, INF, -INF
    return x, torch.randint(2 * length, (length,))


@TENSORRT
@pytest.mark.parametrize("lengths", [(9001,), pytest.param((9001, 4096), marks=pytest.mark.long)])
def test_tensorrt_builds_long_sorts(lengths):
    check_engine("tensorrt", long_sorts, [with_ties(length) for length in lengths], "export")


@TENSORRT
@pytest.mark.parametrize("route, lengths", [("stock", (5000,)), ("legacy", (5000,)), ("legacy", (5000, 9))])
def test_tensorrt_builds_the_long_sorts_of_a_file(route, lengths):
    def program(x):
        return *x.sort(0), x.topk(3, 0)[0]

    runs = [(torch.randperm(2 * length).view(length, 2).float(),) for length in lengths]
    model = optimized(export(program, runs, route=route), target="tensorrt")
    BACKENDS["tensorrt"](model, {"input_0": to_array(runs[0][0])})
    assert_matches(model, program, runs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.bool])
@pytest.mark.parametrize("descending", [False, True])
def test_merged_runs_are_stable_at_every_length(dtype, descending, provider):
    target = dataclasses.replace(TARGETS["tensorrt"], tuning=Tuning(sorted_run_bits=2, most_unrolled=0))
    limits = [INF, -INF, NAN, -0.0] if dtype.is_floating_point else [2**63 - 1, -(2**63)]
    values = T([*limits, 0, 1, 2], dtype=torch.float64 if dtype.is_floating_point else torch.int64).to(dtype)
    for shape in [(2, 0), (0, 9), (1,), (3,), (4,), (2, 5), (3, 2, 16), (17,), (2, 100)]:
        x = values[torch.randint(len(values), shape)]
        program = functools.partial(torch.sort, stable=True, descending=descending)
        assert torch.equal(direct(program, x, target=target, provider=provider, dynamic=True)[1], program(x)[1])
