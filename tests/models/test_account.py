"""What `check` and `optimize` tell a user who has only the file."""

import onnx
import pytest
import torch

import onnx_ops
from onnx_ops.cli import main
from tests.helpers import ALL, T, export, optimized
from tests.models.test_optimize import FLIPPED, parsed


def kinds(model, **options):
    return {(x.kind, x.mended) for x in onnx_ops.check(model, **options) if x.kind != "sharing"}


def test_message_passing_is_pointed_to_the_kernels():
    def layer(x, source, destination):
        return torch.zeros_like(x).scatter_add(0, destination[:, None].expand(-1, 8), x[source])

    model = export(layer, [(torch.randn(9, 8), *torch.randint(9, (2, 40)))], route="legacy", opset_version=17)
    assert kinds(model) == {("slow", True), ("kernels", False)}
    assert "--kernels" in str(onnx_ops.check(model))
    assert kinds(optimized(model)) == {("kernels", False)}
    assert not kinds(optimized(model, kernels=True))


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_old_exporters_sum_loses_duplicates_and_stays_flagged(opset, dynamic):
    runs = [(torch.randn(n, 3), T([1, 1, 2]), torch.randn(3, 3)) for n in (4, 6)][: 1 + dynamic]
    model = export(lambda x, at, new: x.index_put((at,), new, True), runs, route="legacy", opset_version=opset)
    for file in (model, onnx_ops.optimize(model, kernels=True)):
        assert [(x.kind, x.mended) for x in onnx_ops.check(file) if x.wrong] == [("duplicates", False)]


@pytest.mark.parametrize("key", [lambda x: (ALL, slice(1, 3)), lambda x: x > 0], ids=["slices", "mask"])
def test_a_write_into_zeros_that_cannot_repeat_is_no_sum(key):
    def program(x):
        zeros = torch.zeros_like(x)
        zeros[key(x)] = x[key(x)]
        return x + zeros

    model = export(program, [(torch.randn(3, 4),)], route="legacy", opset_version=17)
    assert not any(finding.wrong for finding in onnx_ops.check(model))


@pytest.mark.parametrize("length, expected", [(3840, set()), (3841, {("refused", True)})])
def test_a_long_sort_of_the_old_exporter(length, expected):
    model = export(lambda x: x.sort().values, [(torch.randn(length),)], route="legacy", opset_version=17)
    assert kinds(model, target="tensorrt") == expected


def test_a_node_that_cannot_be_read_is_not_passed_in_silence():
    (finding,) = onnx_ops.check(parsed("t = their.Thing (x)\n y = GatherND (t, at)", imports=', "their": 1'))
    assert finding.kind == "unknown" and "a type or a rank is unknown" in finding.message


def test_the_commands_group_what_repeats(tmp_path, capsys):
    again = "u = Transpose <perm = [1, 0]> (new)\n other = GatherND (u, at)\n z = GatherND (x, at)"
    model = parsed(f"{FLIPPED}\n {again}\n w = GatherElements (x, at)", outputs="float[4, 4] y, float[4, 4] other")
    onnx.save(model, path := tmp_path / "model.onnx")
    assert main(["check", str(path)]) == 0 and main(["optimize", str(path), "-o", str(tmp_path / "new.onnx")]) == 0
    assert capsys.readouterr().out.splitlines()[:3] == [
        "slow: GatherND 'read' and 2 more: the rule 'read by tuples' has a faster spelling (optimize mends it)",
        "rewrote GatherND 'read' and 2 more, by the rule 'read by tuples'",
        "left GatherElements 'w', as its index differs from element to element",
    ]
