"""Writes to a cache: what they cost with one buffer, and when one buffer is safe."""

import math

import onnx
import pytest
import torch
from torch import randn

import onnx_ops
from onnx_ops.exporter.arrays import to_array
from opinfo import backends
from tests.dice import Dice
from tests.helpers import NEWEST_OPSET, ORT_TARGETS, T, assert_matches, export, op_types, optimized
from tools import caches

SCATTERS = ("ScatterND", "ScatterElements", "TensorScatter")


def steps(*lengths, count=1):
    return [(randn(4, 2, length, 16), torch.arange(count) * 2 + 5, randn(4, 2, count, 16)) for length in lengths]


def verdict(program, model, runs, tmp_path, provider="cpu", output=0, source="input_0"):
    onnx.save(model, path := tmp_path / "step.onnx")
    pair = {source: model.graph.output[output].name}
    return onnx_ops.verify(program, path, runs, in_place=pair, runs=2, provider=provider)


def assert_in_place(program, model, runs, tmp_path, provider="cpu", allowed=0):
    """One scatter takes the cache to the output, and all else is as small at any length."""
    report = verdict(program, model, runs, tmp_path, provider)
    assert report, report
    feed = {f"input_{i}": to_array(x) for i, x in enumerate(runs[-1])}
    events = backends.profiled(model, feed, "cpu", 1)[1]
    large = [
        e["op_name"] for e in events for x in e["output_type_shape"] if math.prod(*x.values()) >= runs[-1][0].shape[-2]
    ]
    assert len(large) == 1 + allowed and sum(op in SCATTERS for op in large) >= 1, large


@pytest.mark.parametrize("spelling", caches.SPELLINGS)
@pytest.mark.parametrize("target", ORT_TARGETS)
def test_every_spelling_is_one_scatter_in_place(spelling, target, provider, tmp_path):
    runs = steps(5000, count=1 + (target != "portable"))
    reshapes = target == "cuda" and spelling is caches.reading_each_layer  # the input, which copies nothing
    assert_in_place(spelling, export(spelling, runs, target, "export"), runs, tmp_path, provider, allowed=reshapes)


@pytest.mark.parametrize("spelling", caches.SPELLINGS)
def test_with_a_dynamic_length(spelling, tmp_path):
    runs = steps(700, 5000)
    assert_in_place(spelling, export(spelling, runs, route="export"), runs, tmp_path)


@pytest.mark.parametrize("spelling", caches.SPELLINGS)
def test_in_a_stock_file(spelling, tmp_path):
    runs = steps(5000)
    assert_in_place(spelling, optimized(export(spelling, runs, route="stock")), runs, tmp_path)


def at_a_position_from_data(cache, position, new):
    start = position.item()
    cache[: new.shape[0], :, start : start + new.shape[2]] = new
    return cache


def in_nested_views(cache, position, new):
    for layer in range(2):
        cache[layer][0].index_copy_(0, position, new[layer, 0])
        cache[layer, 1, position] = new[layer, 1]
    return cache


def by_narrow(cache, position, new):
    cache[1].narrow(1, 9, new.shape[2]).copy_(new[0])
    return cache


@pytest.mark.parametrize("program", [at_a_position_from_data, in_nested_views, by_narrow])
def test_further_spellings(program, tmp_path):
    runs = [(cache, position, new[:3]) for cache, position, new in steps(5000)]
    assert_in_place(program, export(program, runs, route="export"), runs, tmp_path)


def test_the_table_alone_folds_a_write_through_a_view(tmp_path):
    def program(cache, position, new):
        cache[2].index_copy_(1, position, new[0])
        return cache

    assert_in_place(program, export(program, steps(5000)), steps(5000), tmp_path)


def test_each_layer_is_read_after_its_write(tmp_path):
    def attend(cache, position, new):
        for layer in range(len(cache)):
            cache[layer].index_copy_(1, position, new[0])
            new = new + cache[layer].mean(1, keepdim=True) + cache[0, 0, 0]
        return cache, new, cache[1] * 2

    runs = steps(600)
    model = export(attend, runs, route="export")
    assert [node.op_type for node in model.graph.node if node.op_type in SCATTERS and "input_0" in node.input] == [
        "ScatterND"
    ]
    assert verdict(attend, model, runs, tmp_path)


def layer_steps(dice):
    """Random writes and reads of two layers, at positions that often meet."""
    writes = [
        lambda layer, at, new: layer.index_copy_(1, at, new),
        lambda layer, at, new: layer.index_add_(1, at, new),
        lambda layer, at, new: layer.index_reduce_(1, at, new, "amax", include_self=False),
        lambda layer, at, new: layer.index_put_((torch.arange(2)[:, None], at - layer.shape[1]), new, accumulate=True),
        lambda layer, at, new: layer.scatter_(1, at[None, :, None].expand_as(new), new),
        lambda layer, at, new: layer[:, 3:5].copy_(new[:, :1]),
        lambda layer, at, new: layer[1].index_copy_(0, at, new[0]),
    ]
    reads = [
        lambda layer, at: layer[:, at - layer.shape[1]],
        lambda layer, at: layer[:, 1:7:2],
        lambda layer, at: layer[:, 4],
        lambda layer, at: layer[at % 2, at],
        lambda layer, at: layer[1, :6],
        lambda layer, at: layer[:, : at[0].item() + 1],
    ]
    chosen = [(dice.int(0, 1), dice.pick(writes), dice.int(0, 1), dice.pick(reads)) for _ in range(dice.int(2, 4))]

    def program(cache, positions, new):
        seen = []
        for step, (written, write, layer, read) in enumerate(chosen):
            write(cache[written], positions[step], new[step])
            seen.append(read(cache[layer], positions[step - 1]) * 2)
        return cache, *seen

    return program


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 10))])
def test_reads_and_writes_of_a_layer_see_each_other(seed, provider):
    dice = Dice(seed)
    sizes = [(700, 3), (900, 3), (800, 5)][: dice.int(1, 3)]
    runs = [
        (randn(3, 2, length, 16), torch.rand(4, 7).argsort()[:, :count], randn(4, 2, count, 16))
        for length, count in sizes
    ]
    program = layer_steps(dice)
    assert_matches(export(program, runs, dice.pick(ORT_TARGETS), "export"), program, runs, provider)


def test_a_bad_position_fails_even_if_the_cache_is_not_returned():
    def program(cache, position, new):
        return cache.clone()[1].index_copy_(1, position, new[0])[:, :4]

    (run,) = steps(5000)
    model = export(program, [run], route="export")
    with pytest.raises(Exception, match=r"(?i)out of"):
        assert_matches(model, lambda *x: x[0], [(run[0], T([5000]), run[2])])


def test_a_check_survives_the_folding():
    def program(cache, position, new):
        cache[1].index_copy_(1, position, new[0])
        return cache

    runs = [*steps(40, count=2), (randn(4, 2, 50, 16), T([1, 2, 3]), randn(4, 2, 3, 16))]
    model = export(program, runs)
    assert_matches(model, program, runs)
    with pytest.raises(Exception, match="must"):
        assert_matches(model, lambda *x: x[0], [(runs[0][0], T([1, 2]), randn(4, 2, 1, 16))])


@pytest.mark.skipif(NEWEST_OPSET < 24, reason="needs ONNX Runtime 1.24")
@pytest.mark.parametrize("spelling", [caches.by_index_copy, caches.by_index, caches.by_scatter])
def test_opset_24_has_tensor_scatter(spelling, provider, tmp_path):
    runs = steps(5000)
    model = export(spelling, runs, opset_version=24)
    assert "TensorScatter" in op_types(model)
    for other in (export(spelling, runs, opset_version=23), export(spelling, runs, "cuda", opset_version=24)):
        assert "TensorScatter" not in op_types(other)
    assert_in_place(spelling, model, runs, tmp_path, provider)


@pytest.mark.parametrize(
    "program, cause",
    [
        (lambda cache, beams, new: cache[beams], "may read the input while it does"),
        (lambda cache, beams, new: cache.flip(0), "may read the input while it does"),
        (lambda cache, beams, new: cache.index_copy(0, beams, cache), "may read the input while it does"),
        (lambda cache, beams, new: (cache.index_copy(1, beams[:1], new), cache.sum()), "may read the input after"),
        (lambda cache, beams, new: (cache.index_copy(1, beams[:1], new), cache.view(-1)), "input's buffer"),
    ],
)
def test_an_unsafe_pair_fails_even_if_the_runs_match(program, cause, tmp_path):
    runs = [(torch.zeros(3, 4), T([0, 1, 2]), torch.zeros(3, 1))]
    model = export(program, runs, route="export")
    report = verdict(program, model, runs, tmp_path)
    assert not report and len(report.mismatches) == 1 and cause in str(report)
    assert not [finding for finding in onnx_ops.check(model) if finding.kind == "sharing"]


@pytest.mark.parametrize(
    "program",
    [
        lambda cache, beams, new: cache[beams].index_copy(1, beams[:1], new),
        lambda cache, beams, new: torch.cat([cache[:, 1:], new], 1),
        lambda cache, beams, new: cache + new,
    ],
)
def test_other_safe_pairs(program, tmp_path):
    runs = [(randn(3, 4), T([2, 0, 0]), randn(3, 1))]
    assert verdict(program, export(program, runs), runs, tmp_path)


def test_sharing_really_happens(tmp_path):
    program, runs = (lambda cache, beams: cache[beams]), [(randn(3, 4), T([2, 0, 1]))]
    assert len(verdict(program, export(program, runs), runs, tmp_path).mismatches) == 2


def test_an_unknown_name_is_an_error(tmp_path):
    with pytest.raises(ValueError, match=r"inputs \['input_0'"):
        verdict(caches.by_index, export(caches.by_index, steps(9)), steps(9), tmp_path, source="cache")
