"""The target for WebGPU. The tests that run there need its extra and a device: see docs/guides/webgpu.md."""

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st
from onnxscript import FLOAT, INT32, INT64

import onnx_ops
from onnx_ops import TranslationError, to_model
from onnx_ops.exporter.arrays import to_array, to_tensor
from onnx_ops.targets import gaps
from opinfo.backends import BACKENDS
from opinfo.routes import Direct
from tests import families
from tests.dice import Dice
from tests.helpers import ALL, NAN, WEBGPU, T, assign, check, check_names, direct, export, forcing
from tests.lowering.test_random_programs import EXAMPLES, check_family, seeded
from tests.targets import probes
from tests.texts import parse


def on_the_gpu(model, feed):
    outputs, left_to_the_cpu = BACKENDS["webgpu"](model, feed)
    assert not left_to_the_cpu
    return outputs


@WEBGPU
@pytest.mark.parametrize("family", [family for family in families.FAMILIES if family is not families.products])
@seeded(EXAMPLES // 10)
@given(seed=st.sampled_from(range(10 * EXAMPLES)))
def test_random_programs_stay_on_the_gpu(family, seed):
    dice = Dice(seed, target="webgpu")
    dice.dtype, dice.settings = torch.float32, forcing(target="webgpu")
    note(f"dynamic: {dice.is_dynamic}")
    check_family(family, dice, on_the_gpu)


def layer(x, edges, mask):
    source, target = edges
    messages = x[source] * 2
    spread = target[:, None].expand_as(messages)
    return (
        x.index_add(0, target, messages),
        x.scatter_reduce(0, spread, messages, "amax", include_self=False),
        x.scatter_reduce(0, spread, messages, "mean"),
        assign(x, (source, ALL), messages),
        assign(x, mask, 0.5),
        x[mask],
        edges[:, mask[source]],
        *x.sort(dim=0, stable=True),
        torch.searchsorted(x[:, 0].sort()[0], x[:, 1]),
        x.repeat_interleave(mask.long() * 2, dim=0),
    )


@WEBGPU
@pytest.mark.parametrize("sizes", [[(300, 2000)], [(300, 2000), (7, 20)]], ids=["static", "dynamic"])
def test_an_exported_layer_stays_on_the_gpu(sizes):
    runs = [(torch.randn(n, 4), torch.randint(n, (2, k)), torch.rand(n) < 0.5) for n, k in sizes]
    runs[0][0][3, 2] = NAN
    model = export(layer, runs, "webgpu", "export")
    for inputs in runs:
        got = on_the_gpu(model, {f"input_{i}": to_array(x) for i, x in enumerate(inputs)})
        torch.testing.assert_close(list(map(to_tensor, got)), list(layer(*inputs)), equal_nan=True, atol=1e-4, rtol=0)


@WEBGPU
@pytest.mark.parametrize("call", probes.CALLS)
def test_the_table_is_what_webgpu_lacks(call):
    operator, reduction = (*call.split(), "none")[:2]
    listed = {dtype for dtype in probes.TYPES if gaps.lacks("webgpu", operator, reduction, dtype)}
    assert listed == {dtype for dtype in probes.TYPES if not probes.works(call, dtype, "webgpu")}


def test_the_users_int64_data_is_never_narrowed():
    def program(x, index):
        return x.gather(0, index), x.scatter(0, index, x + 1), x.index_add(0, index[:, 0], x), x[1:]

    inputs = T([[2**40, -(2**50)], [3, 2**31]]), T([[1, 1], [0, 0]])
    torch.testing.assert_close(direct(program, *inputs, target="webgpu"), program(*inputs))


@pytest.mark.parametrize(
    "function, args, cause",
    [
        (onnx_ops.aten_sort, (INT64[4],), "convert to int32"),
        (onnx_ops.aten_grouped_mm, (FLOAT[8, 4], FLOAT["groups", 4, 4], INT32["groups"]), "needs a Loop"),
        (onnx_ops.aten_grouped_mm, (FLOAT[4, 8], FLOAT[8, 4], INT32[2]), "cut the shared axis"),
    ],
)
def test_what_webgpu_would_get_wrong_is_refused(function, args, cause):
    with pytest.raises(TranslationError, match=cause):
        to_model(function, *args, target="webgpu")


def test_the_kernels_are_not_for_webgpu():
    with pytest.raises(ValueError, match="not for target 'webgpu'"):
        onnx_ops.optimize(parse("g (float[2] x) => (float[2] y) { y = Neg (x) }"), target="webgpu", kernels=True)


def test_check_finds_what_falls_back_but_not_the_work_on_shapes():
    model = parse("""g (float[n, 3] x, int64[n, 3] at) => (int64[n, 3] y, int64[1] rows, bool[n, 3] bad) {
        y = GatherElements (at, at)
        bad = IsNaN (x)
        shape = Shape (x)
        zero = Constant <value = int64[1] {0}> ()
        one = Constant <value = int64[1] {1}> ()
        rows = Slice (shape, zero, one)
    }""")
    found = [(finding.kind, finding.op) for finding in onnx_ops.check(model, target="webgpu")]
    assert found == [("falls back", "GatherElements"), ("falls back", "IsNaN")]
    assert not onnx_ops.check(model)


def test_check_finds_nothing_in_our_own_export():
    runs = [(torch.randn(n, 4), torch.randint(n, (2, k)), torch.rand(n) < 0.5) for n, k in ((9, 30), (7, 20))]
    found = onnx_ops.check(export(layer, runs, "webgpu", "export"), target="webgpu")
    assert not [finding for finding in found if finding.kind in ("falls back", "fails", "nan")]


@pytest.mark.parametrize("length", [0, 1, 9])
def test_steps_that_are_written_out_suit_any_length(length):
    inputs = torch.randn(2, length).sort()[0], torch.randn(2, 3)
    assert torch.equal(direct(torch.searchsorted, *inputs, target="webgpu", dynamic=True), torch.searchsorted(*inputs))


def test_a_constant_index_of_one_is_wrapped_in_a_dynamic_length():
    x, row, values = torch.randn(2, 3, 3), T(0), torch.randn(3)
    mode = Direct("webgpu", True, lambda model, feed: BACKENDS["cpu"](model, feed)[0])
    mode.is_constant = lambda name: name == "indices_1"
    torch.testing.assert_close(mode(lambda x: x.index_put((row, T(1)), values), x), x.index_put((row, T(1)), values))


def test_a_check_on_sizes_measures_no_int64_input():
    runs = [(torch.randn(10, n + 1), torch.randint(10, (n, n))) for n in (5, 4)]
    model = check(lambda x, index: x.gather(0, index), runs, "webgpu", route="export")
    assert check_names(model) and not [x for x in model.graph.node if x.op_type == "Shape" and "input_1" in x.input]
