"""`optimize` and `check`, on files that others made."""

import json
import warnings

import numpy as np
import onnx
import onnx.inliner
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator
from onnxscript import ir

import onnx_ops
from onnx_ops import runtime
from onnx_ops.cli import main
from onnx_ops.models.editable import Editable
from onnx_ops.passes.finishing import opsets
from onnx_ops.targets import TARGETS
from opinfo.backends import BACKENDS
from tests.helpers import ORT_TARGETS, TENSORRT, assert_matches, export, op_types, optimized, python_without
from tests.programs import founding, reported
from tests.texts import races
from tools.models import detection_head
from tools.workloads import WORKLOADS

RACE = 'y = ScatterND <reduction = "add"> (x, at, new)'
FLIPPED = "t = Transpose <perm = [1, 0]> (x)\n read = GatherND (t, at)\n y = Transpose <perm = [1, 0]> (read)"
FEED = {
    "x": np.float32(np.arange(16).reshape(4, 4)),
    "at": np.array([[1], [3], [1], [0]]),
    "new": np.ones((4, 4), np.float32),
}


def parsed(body, opset=18, outputs="float[4, 4] y", rest="", imports=""):
    header = f'<ir_version: 8, opset_import: ["": {opset}{imports}], producer_name: "them", metadata_props: ["a": "b"]>'
    graph = f"g (float[4, 4] x, int64[4, 1] at, float[4, 4] new) => ({outputs}) {{ {body} }}"
    return onnx.parser.parse_model(f"{header}\n{graph}\n{rest}")


def answers(model, feed=FEED):
    return runtime.run(runtime.session(model if isinstance(model, str) else model.SerializeToString(), threads=1), feed)


def assert_same(model, result):
    for got, want in zip(answers(result), answers(model), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.parametrize("target", ORT_TARGETS)
@pytest.mark.parametrize(
    "case", [founding.case_index_put_accumulate_many_duplicates, reported.case_index_add_many_duplicates_repeatable]
)
def test_a_race_is_found_and_mended(case, target, provider):
    program, runs = case()
    stock = export(program, runs, route="stock")
    assert [(x.kind, x.mended) for x in onnx_ops.check(stock, target=target, provider="cpu") if x.wrong] == [
        ("race", True)
    ]
    model = optimized(stock, target=target)
    assert_matches(model, program, runs[:2], provider)
    assert not any(finding.wrong for finding in onnx_ops.check(model))


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.long
def test_the_workloads_lose_their_transposes(name):
    program, inputs = WORKLOADS[name](0.02)
    model = optimized(export(program, [inputs], route="stock"))
    assert "Transpose" not in op_types(model) and not races(model)
    assert_matches(model, program, [inputs])


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("opset", [12, 17])
def test_a_detection_head_of_the_old_exporter_has_no_scatter_left(opset, dynamic):
    program, (head, grid, anchors) = detection_head(0.1)
    runs = [(head, grid, anchors), (head[:1], grid, anchors)][: 1 + dynamic]
    model = optimized(export(program, runs, route="legacy", opset_version=opset))
    assert not {"ScatterND", "ScatterElements"} & set(op_types(model)) and model.opset_import[0].version == opset
    assert_matches(model, program, runs)


@pytest.mark.parametrize("opset", [11, 17])
def test_a_program_alone_raises_an_old_opset(opset):
    def scores(x, source, destination):
        return (x[source] * x[destination]).sum(1).sigmoid()

    runs = [(torch.randn(n, 8), *torch.randint(n, (2, 5 * n))) for n in (9, 20)]
    model = optimized(export(scores, runs, route="legacy", opset_version=opset), kernels=True)
    assert model.functions and model.opset_import[0].version == 18
    assert_matches(model, scores, runs)


@pytest.fixture(scope="module")
def node_tests():
    return [case for case in collect_testcases(None) if case.name.startswith(("test_gather", "test_scatter"))]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.long
def test_onnx_own_node_tests(node_tests, target):
    cases = [case for case in node_tests if case.model.opset_import[0].version >= 11]
    assert len(cases) >= 20
    for case in cases:
        reduces = case.name.startswith(("test_scatternd_add", "test_scatternd_mul", "test_scatternd_max"))
        model = optimized(case.model, reduces, target=target, kernels=target == "cpu")
        for inputs, outputs in case.data_sets:
            feed = {entry.name: x for entry, x in zip(model.graph.input, inputs, strict=True)}
            # They are written for the newest opset, which ONNX Runtime may not know yet.
            got = ReferenceEvaluator(onnx.inliner.inline_local_functions(model)).run(None, feed)
            np.testing.assert_allclose(got[0], outputs[0], rtol=case.rtol, err_msg=case.name)


@TENSORRT
def test_a_file_that_tensorrt_refused_builds():
    model = parsed(RACE)
    assert [(x.kind, x.mended) for x in onnx_ops.check(model, target="tensorrt")][:1] == [("refused", True)]
    with pytest.raises(RuntimeError, match="refused"):
        BACKENDS["tensorrt"](model, FEED)
    for source in (model, optimized(model)):
        np.testing.assert_array_equal(
            BACKENDS["tensorrt"](optimized(source, target="tensorrt"), FEED)[0], answers(model)
        )


def test_a_model_with_nothing_to_mend_comes_back_as_it_is():
    model = parsed("unused = Neg (x)\n y = ScatterND (x, at, new)", opset=11)
    assert optimized(model, must_change=False, kernels=True) == model


def test_subgraphs_functions_metadata_and_unknown_domains_survive():
    branch = f"inner () => (float[4, 4] z) {{ {RACE.replace('y', 'z')} }}"
    body = f"""yes = Constant <value = bool {{1}}> ()
        picked = If (yes) <then_branch = {branch}, else_branch = {branch}>
        y = local.Rows <axes = [1]> (picked)"""
    function = """<domain: "local", opset_import: ["": 16]>
        Rows <axes> (a) => (b) { top = ReduceMax <axes: ints = @axes> (a)\n b = Sub (a, top) }"""
    model = parsed(body, 16, rest=function, imports=', "local": 1, "theirs": 3')
    model.doc_string = model.graph.doc_string = model.graph.node[0].doc_string = "<b>text</b>"
    with pytest.warns(UserWarning, match="raised from 16 to 18"):
        result = optimized(model, kernels=True)
    assert_same(model, result)
    assert not races(result) and result.metadata_props == model.metadata_props and result.producer_name == "them"
    assert result.doc_string == result.graph.doc_string == result.graph.node[0].doc_string == "<b>text</b>"
    model.graph.node.append(foreign := onnx.helper.make_node("Log", ["y"], ["logged"], domain="theirs", level=2))
    result = onnx_ops.optimize(model)
    assert foreign in result.graph.node and onnx.helper.make_opsetid("theirs", 3) in result.opset_import


def test_a_loop_whose_state_grows():
    body = """n = Constant <value = int64 {3}> ()
        y = Loop (n, "", x) <body = step (int64 i, bool go, float[?, 4] s) => (bool on, float[?, 4] grown) {
            on = Identity (go)\n summed = ScatterND <reduction = "add"> (s, at, new)
            grown = Concat <axis = 0> (summed, x)
        }>"""
    model = parsed(body, outputs="float[?, 4] y")
    result = optimized(model)
    assert not races(result)
    assert_same(model, result)


def test_raising_the_opset_keeps_each_meaning():
    body = f"""{FLIPPED}
        cube = Unsqueeze <axes = [0]> (y)\n soft = Softmax <axis = 1> (cube)\n flat = Squeeze <axes = [0]> (soft)
        top, bottom = Split (flat)\n left, right = Split <axis = 1, split = [1, 3]> (top)
        total = ReduceSum <axes = [0]> (right)\n most = ReduceMax <axes = [1]> (bottom)
        kept = Dropout <ratio = 0.5> (most)
        none = Constant <value = float[0] {{}}> ()\n size = Constant <value = int64[2] {{2, 6}}> ()
        wide = Resize (total, none, none, size)\n sum = Add (wide, kept)
        column = Constant <value = int64[1] {{1}}> ()\n z, ranks = TopK (sum, column)"""
    model = parsed(body, 11, "float[2, 1] z, float[2, 6] sum")
    opened = Editable(model, None).model
    opsets.raise_to(opened, 18, set(opened.graph))
    onnx.checker.check_model(raised := ir.to_proto(opened), full_check=True)
    assert_same(model, raised)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert op_types(optimized(parsed(FLIPPED, 13), checks=False))[-1] == "Gather"


def test_an_initializer_that_is_also_an_input_may_change():
    model = parsed("t = Transpose (x)\n put = ScatterND (t, at, new)\n y = Transpose (put)")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(4)[:, None], "at"))
    session = runtime.session(optimized(model).SerializeToString())
    feed = FEED | {"at": np.array([[3], [2], [0], [1]]), "new": FEED["x"]}
    np.testing.assert_array_equal(session.run(None, feed)[0], FEED["x"][[2, 3, 1, 0]].T)


def test_many_nodes_take_linear_work():
    def steps(count):
        step = "t{0} = Transpose (v{0})\n s{0} = ScatterND (t{0}, two, part)\n u{0} = Transpose (s{0})"
        step += "\n v{1} = Relu (u{0})"
        lines = [step.format(i, i + 1) for i in range(count)]
        start = "v0 = Neg (x)\n two = Constant <value = int64[1, 1] {2}> ()\n part = ReduceSum (new, zero)"
        return parsed("\n".join(["zero = Constant <value = int64[1] {0}> ()", start, *lines, f"y = Neg (v{count})"]))

    small, large = optimized(steps(10)), onnx_ops.optimize(model := steps(300))
    assert len(large.graph.node) <= 30 * len(small.graph.node) and "ScatterND" not in op_types(large)
    assert_same(model, large)


@pytest.mark.parametrize(
    "dtype, body, options, kinds",
    [
        ("float16", RACE, {}, {"race": True, "fails": True}),
        ("double", RACE, {"provider": "cuda"}, {"fails": True}),
        ("int32", "y = GatherND (x, at)", {"target": "cuda"}, {"falls back": True}),
        ("float", "y = Unique (x)", {"provider": "cuda"}, {"falls back": False}),
        ("float", "z = NonZero (x)\n y = Cast <to = 1> (z)", {"target": "tensorrt"}, {"refused": False}),
        ("float", 'y = ScatterElements <reduction = "max"> (x, at, new)', {}, {"nan": False}),
        ("float", FLIPPED, {}, {"slow": True}),
    ],
)
def test_findings(dtype, body, options, kinds):
    model = onnx.parser.parse_model(onnx.printer.to_text(parsed(body)).replace("float[", f"{dtype}["))
    assert {x.kind: x.mended for x in onnx_ops.check(model, **options) if x.kind not in ("sharing", "kernels")} == kinds


def test_a_cache_write_is_a_copy_until_it_is_optimized():
    program, inputs = WORKLOADS["write_kv_cache"](0.1)
    stock = export(program, [inputs], route="stock")
    assert [(x.kind, x.mended, x.wrong) for x in onnx_ops.check(stock)] == [
        ("copy", True, False),
        ("sharing", True, False),
    ]
    assert [(x.kind, x.mended) for x in onnx_ops.check(optimized(stock))] == [("sharing", False)]


@pytest.fixture
def saved(tmp_path):
    model = parsed(f"{RACE.replace('y', 'z')}\n y = Add (z, weights)", opset=16)
    model.graph.initializer.append(onnx.numpy_helper.from_array(FEED["x"], "weights"))
    (folder := tmp_path / "my models").mkdir()
    onnx.save(
        model, folder / "modèle (1).ONNX", "protobuf", save_as_external_data=True, location="w.bin", size_threshold=0
    )
    return folder / "modèle (1).ONNX"


def test_the_commands_need_no_torch(saved, tmp_path):
    before, output = {path: path.read_bytes() for path in saved.parent.iterdir()}, tmp_path / "out.onnx"
    arguments = ["optimize", str(saved), "-o", str(output), "--kernels"]
    done = python_without(
        "torch", f"from onnx_ops.cli import main; main({arguments}); main(['check', {str(output)!r}])"
    )
    assert done.stdout.splitlines() == [
        "rewrote ScatterND 'z', for the kernels",
        "the opset was raised from 16 to 18, which the new nodes need",
        f"wrote {output}",
        "no findings",
    ]
    assert before == {path: path.read_bytes() for path in saved.parent.iterdir()}
    assert (tmp_path / "out.onnx.data").stat().st_size == 64
    assert_same(str(saved), str(output))
    assert_same(str(saved), onnx_ops.optimize(saved))


def test_check_exits_with_1_for_a_wrong_answer(saved, capsys):
    assert main(["check", str(saved), "--json"]) == 1
    finding, _ = json.loads(capsys.readouterr().out)
    assert finding | {"message": ""} == {
        "kind": "race",
        "node": "z",
        "op": "ScatterND",
        "message": "",
        "wrong": True,
        "mended": True,
    }
    assert main(["check", str(saved), "--provider", "cuda"]) == 0


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda path: path.unlink(), "no ONNX file"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:90]), "truncated"),
        (lambda path: torch.save(torch.ones(2), path), "not an ONNX model"),
        (lambda path: path.write_bytes(POINTER), "git lfs pull"),
        (lambda path: path.with_name("w.bin").unlink(), "w.bin, which is missing"),
        (lambda path: path.with_name("w.bin").write_bytes(b"0"), "is truncated"),
        (lambda path: path.with_name("w.bin").write_bytes(POINTER), "git lfs pull"),
        (lambda path: onnx.save(parsed("y = Neg (x)", 9), path, "protobuf"), "opset 11 or later"),
    ],
)
def test_a_damaged_file_gets_one_line_and_the_output_stays(damage, cause, saved, tmp_path, capsys):
    damage(saved)
    (output := tmp_path / "out.onnx").write_text("mine")
    for arguments in (["optimize", str(saved), "-o", str(output)], ["check", str(saved)]):
        assert main(arguments) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line and output.read_text() == "mine"


@pytest.mark.parametrize("name", ["modèle (1).ONNX", "w.bin"])
def test_the_input_is_never_the_output(name, saved, capsys):
    assert main(["optimize", str(saved), "-o", str(saved.with_name(name))]) == 1
    assert "the input itself" in capsys.readouterr().err
