"""`x[mask] = f(x[mask])` with no NonZero, through `export` and through `optimize`."""

import numpy as np
import pytest
import torch
from torch import randn
from torch.nn.functional import gelu

import onnx_ops
from onnx_ops.exporter.arrays import to_array
from opinfo.backends import BACKENDS
from tests.helpers import INF, NAN, TENSORRT, T, assert_matches, export, op_types, optimized, run
from tests.texts import kept, parse, ramp

SIZED_BY_DATA = {"NonZero", "Compress"}


def added(x, mask, other):
    x = x.clone()
    x[mask] += other.flatten()[0]
    return x


def scaled_by_another(x, mask, other):
    x = x.clone()
    x[mask] *= other[mask]
    return x


def through_a_function(x, mask, other):
    x = x.clone()
    picked = x[mask]
    x[mask] = torch.where(picked > 0, gelu(picked).clamp(max=1), torch.ones_like(picked)) - other[mask].sin()
    return x


def with_its_mask_spelt_twice(x, mask, other):
    x = x.clone()
    x[other < 0] = x[other < 0] * 0.1
    x[mask] = -x[mask]
    return x


def by_a_weight_for_each_row(x, mask, other):
    x, rows = x.clone(), other[:, 0, 0] > 0
    x[rows] *= other[:, 0, 0][rows][:, None, None] + other[0, 0]
    return x


PROGRAMS = [added, scaled_by_another, through_a_function, with_its_mask_spelt_twice, by_a_weight_for_each_row]


def runs_of(covered, *lengths):
    """The first mask selects several rows, as the old exporter would take a single one for granted."""
    shapes = [(length, 5, 4) for length in lengths]
    turns = [torch.arange(np.prod(shape[:covered])).view(shape[:covered]) % 3 for shape in shapes]
    return [(randn(s), turn < most, randn(s)) for s, turn in zip(shapes, turns, strict=True) for most in (2, 0, 3)]


def made(program, runs, route, target="portable"):
    if route == "export":
        return export(program, runs, target, route)
    return optimized(export(program, runs, route=route), target=target)


@pytest.mark.parametrize("route", ["export", "stock", "legacy"])
@pytest.mark.parametrize(
    "covered, lengths",
    [(2, (6,)), pytest.param(1, (6, 3), marks=pytest.mark.long), pytest.param(3, (6, 3), marks=pytest.mark.long)],
)
@pytest.mark.parametrize("program", PROGRAMS)
def test_no_size_depends_on_the_data(program, covered, lengths, route, provider):
    runs = runs_of(covered, *lengths)
    model = made(program, runs, route)
    assert SIZED_BY_DATA.isdisjoint(op_types(model))
    assert_matches(model, program, runs, provider)


@TENSORRT
@pytest.mark.parametrize("route", ["export", "stock", "legacy"])
@pytest.mark.parametrize("covered, lengths", [(3, (6,)), (1, (6, 3))])
def test_tensorrt_builds_them(covered, lengths, route):
    runs = runs_of(covered, *lengths)
    model = made(scaled_by_another, runs, route, "tensorrt")
    (got,), _ = BACKENDS["tensorrt"](model, {f"input_{i}": to_array(x) for i, x in enumerate(runs[0])})
    np.testing.assert_array_equal(got, scaled_by_another(*runs[0]))


@pytest.mark.parametrize("route", ["export", "stock"])
def test_every_bit_is_kept(route, provider):
    signalling_nan = T([0x7FA00001], dtype=torch.int32).view(torch.float32)
    x = torch.cat([T([-0.0, 0.0, 0.0, INF, NAN, 1e-42]), signalling_nan])
    inputs = x, T([False, True, False, False, False, False, False]), torch.full((7,), -1.0)
    (got,) = run(made(scaled_by_another, [inputs], route), inputs, provider)
    assert got.view(torch.int32).tolist() == scaled_by_another(*inputs).view(torch.int32).tolist()


@pytest.mark.parametrize("route", ["export", "stock"])
def test_what_lies_outside_the_mask_is_never_a_divisor(route, provider):
    def divided(x, mask, other):
        x = x.clone()
        x[mask] = x[mask] // other[mask] + 100 % (other[mask] - 1)
        return x

    x, other = T([7, -(2**63), 9, -7]), T([2, -1, 0, 1])
    runs = [(x, T([True, False, False, False]), other), (x, T([False] * 4), other)]
    model = made(divided, runs, route)
    assert SIZED_BY_DATA.isdisjoint(op_types(model))
    assert_matches(model, divided, runs, provider)


def test_a_mask_on_a_later_axis_or_in_a_view(provider):
    def program(x, mask):
        x = x.clone()
        x[:, mask] += 1
        x[0, mask, 1] *= 2
        return x

    runs = [(randn(3, 5, 4), T([True, False, True, False, False]))]
    model = export(program, runs, "tensorrt", "export")
    assert_matches(model, program, runs, provider)


def centred(x, mask, other):
    x = x.clone()
    x[mask] = x[mask] - x[mask].mean()
    return x


def reversed_among_themselves(x, mask, other):
    x = x.clone()
    x[mask] = x[mask].flip(0) + x[mask]
    return x


def moved_to_other_places(x, mask, other):
    x = x.clone()
    x[mask.flip(0)] = x[mask] * 2
    return x


@pytest.mark.parametrize("program", [centred, reversed_among_themselves, moved_to_other_places])
def test_what_is_not_elementwise_keeps_its_answer(program):
    runs = runs_of(2, 6)[::2]
    assert_matches(export(program, runs, route="export"), program, runs)
    assert_matches(optimized(export(program, runs, route="legacy")), program, runs)
    with pytest.raises(onnx_ops.TranslationError, match=r"aten::index.*depends on the data.*\n  at "):
        export(program, runs, "tensorrt", "export")


def test_an_export_rejects_a_mask_of_another_shape():
    runs = runs_of(2, 6, 3)
    with pytest.raises(Exception, match="mask does not match"):
        run(export(added, runs, route="export"), (runs[0][0], *runs[-1][1:]))


def test_in_a_file_the_mask_may_be_of_another_size():
    model = parse("""g (float[a, b] x, bool[c, d] mask, float[e, f] z) => (float[a, b] y) {
        found = NonZero (mask)  at = Transpose (found)  old = GatherND (x, at)  step = GatherND (z, at)
        new = Add (old, step)  y = ScatterND (x, at, new)
    }""")
    masks = [np.eye(2, 3) > 0, np.pad(np.eye(2) > 0, (0, 4)), np.zeros((0, 2), bool)]
    result = kept(model, *({"x": ramp(3, 4), "mask": mask, "z": ramp(2, 7)} for mask in masks))
    assert "NonZero" not in op_types(result)
