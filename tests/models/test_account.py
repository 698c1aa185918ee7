"""What `check` and `optimize` tell a user who has only the file."""

import onnx
import pytest
import torch
import torch_geometric

import onnx_ops
from onnx_ops.cli import main
from tests.helpers import ALL, T, assert_matches, assign, export, op_types, optimized, scatter_count
from tests.models.test_optimize import FLIPPED, parsed
from tests.texts import parse
from tools import caches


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
        "slow: GatherND 'read' and 2 more: the rule 'read by tuples' has a faster replacement (optimize fixes it)",
        "rewrote GatherND 'read' and 2 more, by the rule 'read by tuples'",
        "left GatherElements 'w', as its index differs from element to element",
    ]


class Attention(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.layer = getattr(torch_geometric.nn, name)(8, 4, heads=2)

    def forward(self, x, edges):
        return self.layer(x, edges)


@pytest.mark.parametrize("name", ["GATConv", "GATv2Conv", "TransformerConv"])
def test_the_old_exporters_attention_gets_the_kernels(name, provider):
    layer, runs = Attention(name).eval(), [(torch.randn(n, 8), torch.randint(n, (2, 6 * n))) for n in (9, 30)]
    model = export(layer, runs, route="legacy", opset_version=18)
    found = kinds(model)
    assert ("kernels", False) in found and "unknown" not in {kind for kind, _ in found}
    result = optimized(model, kernels=True)
    assert any(node.domain == "onnx_ops" for node in result.graph.node) and not scatter_count(result)
    assert_matches(result, layer, runs, provider, kernels=True)


def windows(x):
    """The regions of a shifted window's mask, as in Swin."""
    regions, parts = torch.zeros_like(x), (slice(0, -7), slice(-7, -3), slice(-3, None))
    for number, (rows, columns) in enumerate((rows, columns) for rows in parts for columns in parts):
        regions[:, rows, columns] = x[:, rows, columns] * number
    return regions


@pytest.mark.long
@pytest.mark.parametrize("route", ["stock", "legacy"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_no_scatter_is_added_without_a_fault_to_mend(route, dynamic):
    runs = [(torch.randn(2, n, n, 1),) for n in (56, 28)][: 1 + dynamic]
    model = export(windows, runs, route=route)
    result = optimized(model, must_change=False)
    assert scatter_count(result) <= scatter_count(model)
    assert not [finding for finding in onnx_ops.check(result) if finding.mended]
    assert_matches(result, windows, runs)


@pytest.mark.parametrize(
    "program, is_flagged",
    [
        (lambda x, i: x.scatter_add(1, i, x), True),
        (lambda x, i: x + torch.zeros_like(x).scatter(1, i[:, :1], x[:, :1]), False),
        (lambda x, i: x + torch.zeros_like(x).scatter(1, x.topk(2)[1], x[:, :2]), False),
        (lambda x, i: x + torch.zeros_like(x).scatter(1, T([[0, 3], [3, 0], [4, 1]]), x[:, :2]), False),
        (lambda x, i: x.scatter_add(1, T([[0, 3], [3, 3], [4, 1]]), x[:, :2]), True),
    ],
)
def test_the_old_exporters_scatter_add_loses_duplicates_too(program, is_flagged):
    model = export(program, [(torch.randn(3, 5), torch.randint(5, (3, 5)))], route="legacy", opset_version=13)
    for file in (model, optimized(model, must_change=False, kernels=True)):
        assert (("duplicates", False) in kinds(file)) == is_flagged


@pytest.mark.parametrize("route", ["stock", "legacy"])
def test_rows_are_written_through_a_mask_as_rows(route, provider):
    masks = torch.rand(3, 300) < T([[0.5], [0.0], [1.0]])
    runs = [(torch.randn(300, 16), mask, torch.randn(int(mask.sum()), 16)) for mask in masks]
    model = export(assign, runs, route=route)
    assert ("slow", True) in kinds(model)
    assert_matches(optimized(model), assign, runs, provider)


@pytest.mark.parametrize("count, is_rewritten", [(600, True), (20_000, False)])
def test_transposes_stay_where_they_make_rows_of_many_pixels(count, is_rewritten):
    places = torch.randperm(256 * 256)[:count]
    inputs = torch.randn(3, 256, 256), places // 256, places % 256, torch.randn(3, count)
    model = export(lambda image, i, j, values: assign(image, (ALL, i, j), values), [inputs], route="stock")
    assert ("Transpose" not in op_types(optimized(model, must_change=is_rewritten))) == is_rewritten


@pytest.mark.parametrize(
    "program, make, lengths",
    [
        (caches.by_scatter, lambda n: (torch.randn(2, 3, n, 16), T([1]), torch.randn(2, 3, 1, 16)), [90]),
        (lambda x, v: x.select_scatter(v, 1, 2), lambda n: (torch.randn(n, 4, 16), torch.randn(n, 16)), [90, 7]),
        (
            lambda x, mask, v: x.masked_scatter(mask[:, None].expand_as(x), v),
            lambda n: (torch.randn(n, 16), torch.rand(n) < 0.5, torch.randn(n, 16)),
            [90, 7],
        ),
    ],
)
def test_a_write_that_only_a_cpu_would_gain_by_is_left_for_cuda(program, make, lengths):
    model = export(program, [make(n) for n in lengths], route="stock")
    assert optimized(model, must_change=False, target="cuda") == model != optimized(model, target="cpu")


def test_cuda_reads_around_a_kept_axis_by_tuples(provider):
    def program(x, i, j):
        return x[i, :, j]

    runs = [(torch.randn(n, 5, 2 * n), *torch.randint(-n, n, (2, count))) for n, count in ((9, 4), (3, 20), (2, 0))]
    model = optimized(export(program, runs, route="stock"), target="cuda")
    assert "GatherND" in op_types(model) and {"Transpose", "Mod"}.isdisjoint(op_types(model))
    assert_matches(model, program, runs, provider)


@pytest.mark.parametrize("width, promises", [(1, True), (4096, False)])
def test_speed_is_promised_only_for_nodes_that_matter(width, promises):
    model = parse(f"""g (float[n, 64] table, int64[e] at, float[e, 64] x, float[64, {width}] w)
        => (float[e, {width}] y) {{
        rows = Gather(table, at)  sum = Add(rows, x)  active = Relu(sum)  y = MatMul(active, w) }}""")
    assert any(finding.kind in ("slow", "kernels") for finding in onnx_ops.check(model)) == promises
