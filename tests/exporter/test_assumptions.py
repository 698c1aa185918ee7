"""What capture assumes, the file checks. And what it need not assume is right for empty tensors too."""

import warnings

import pytest
import torch
from torch.export import Dim

import onnx_ops
from onnx_ops.errors import LimitedExportWarning
from tests.helpers import T, assert_matches, check, export, op_types, optimized, run
from tools.measure import Program

X, MASK = torch.arange(1.0, 19.0).reshape(6, 3), torch.arange(6) < 4
ROWS = {"dynamic_shapes": (({0: "rows"},),)}


def assert_checked(program, example, other, cause, provider="cpu", **options):
    model = export(program, [example], route="export", **options)
    assert_matches(model, program, [example], provider)
    assert len(model.graph.output) == 1
    with pytest.raises(Exception, match=cause):
        run(model, other, provider)
    return model


def in_fours(x):
    return sum({number: part.max() for number, part in enumerate([*x.split(4)])}.values())


def test_a_limit_is_said_once_and_again_when_the_model_runs(provider):
    said = (
        rf"max\(1, \(rows \+ 3\) // 4\) == 2, .*because of .*test_assumptions.py:{in_fours.__code__.co_firstlineno + 1}"
    )
    with pytest.warns(LimitedExportWarning, match=said) as caught:
        model = assert_checked(in_fours, (X,), (X.repeat(2, 1),), said, provider, **ROWS)
    assert [x.category for x in caught].count(LimitedExportWarning) == 1
    assert_matches(model, in_fours, [(X[:5],)], provider)
    with pytest.raises(Exception, match=said):
        run(optimized(model, must_change=False, kernels=True), (X[:4],), provider)


def test_a_check_copies_no_tensor():
    checked, plain = (export(in_fours, [(X,)], route="export", checks=x, **ROWS) for x in (True, False))
    on_sizes = {"Shape", "Add", "Sub", "Mod", "Div", "Equal", "GreaterOrEqual", "LessOrEqual", "Where", "Concat"}
    assert (
        set()
        < set(op_types(checked)) - set(op_types(plain))
        <= {"Constant", "Reshape", "Squeeze", "Greater", "Less", *on_sizes}
    )


def test_without_checks_the_warning_says_so():
    with pytest.warns(LimitedExportWarning, match="has no checks and so may be wrong"):
        model = export(in_fours, [(X,)], route="export", checks=False, **ROWS)
    assert not any("onnx_ops::check" in node.name for node in model.graph.node)


def test_a_target_that_cannot_fail_refuses_a_limit_unless_it_was_declared():
    def program(x):
        return x * 2 if len(x) > 4 else x - 1

    with pytest.raises(torch.onnx.OnnxExporterError, match=r"(?s)'tensorrt' cannot fail on others.*rows > 4"):
        export(program, [(X,)], "tensorrt", "export", **ROWS)
    check(program, [(X,), (X[:5],)], "tensorrt", route="export", dynamic_shapes=(({0: Dim("rows", min=5)},),))


def test_an_assertion_on_sizes_is_checked_but_is_no_limit(provider):
    def program(x):
        assert len(x) % 2 == 0, "pairs"
        return x + 1

    with warnings.catch_warnings():
        warnings.simplefilter("error", LimitedExportWarning)
        assert "If" not in op_types(assert_checked(program, (X,), (X[:5],), "rows % 2 == 0", provider, **ROWS))


def test_too_many_branches_on_sizes_fall_back_on_checks(monkeypatch):
    def program(x):
        for limit in range(1, 6):
            x = x * 2 if len(x) > limit else x + limit
        return x

    monkeypatch.setattr("onnx_ops.exporter.capture.exploration.MOST_OPTIONAL_PATHS", 1)
    with pytest.warns(LimitedExportWarning):
        model = export(program, [(X,)], route="export", **ROWS)
    outcomes = set()
    for size in range(7):
        try:
            outcomes.add(torch.equal(run(model, [X[:size]])[0], program(X[:size])))
        except Exception as error:
            outcomes.add("the sizes must satisfy" in str(error) and "refused")
    assert outcomes == {True, "refused"}


def test_a_side_whose_translation_is_refused_falls_back_on_a_check():
    def program(x):
        if len(x) > 3:
            return x * 2
        return x + 1 if round(len(x) / 7, 1) > 0.35 else x - 1

    with pytest.warns(LimitedExportWarning, match="the file could not check"):
        assert_checked(program, (X,), (X[:3],), "rows > 3", **ROWS)


def test_a_declared_range_is_checked():
    shapes = (({0: Dim("rows", min=3, max=8)},),)
    assert_checked(lambda x: x[2] + 1, (X,), (X.repeat(2, 1),), "rows <= 8, as dynamic_shapes", dynamic_shapes=shapes)


def test_sizes_that_capture_merged_are_checked_where_one_is_read(provider):
    shapes = (({0: "n"}, {0: "m"}),)
    with pytest.warns(LimitedExportWarning, match="n == m|m == n"):
        mean = lambda a, b: (a + b).sum(0) / b.shape[0] / a.shape[0]  # noqa: E731
        assert_checked(mean, (X, X + 1), (X, X[:1]), "n == m|m == n", provider, dynamic_shapes=shapes)


def test_a_size_that_only_the_other_path_fixes():
    def program(x):
        return sum([*x.unbind()]) if x.sum() > 0 else x.sum(0)

    model = assert_checked(program, (-X,), (X[:2],), "== 6", dynamic_shapes=(({0: Dim.AUTO},),))
    assert_matches(model, program, [(X,), (-X[:2],)])


@pytest.mark.parametrize("is_saved", [False, True])
def test_what_an_exported_program_assumes(is_saved, tmp_path):
    function = lambda x: x * 2 if x.shape[0] > 4 and x.shape[0] % 4 else x - 1  # noqa: E731
    program = torch.export.export(Program(function), (X,), dynamic_shapes=(({0: Dim.DYNAMIC},),))
    if is_saved:
        torch.export.save(program, tmp_path / "program.pt2")
        program = torch.export.load(tmp_path / "program.pt2")
    with pytest.warns(LimitedExportWarning):
        model = onnx_ops.export(program, input_names=["input_0"], verbose=False).model_proto
    assert_matches(model, function, [(torch.ones(7, 3),)])
    for size, cause in ((3, "> 4|>= 5"), (8, "% 4 != 0")):
        with pytest.raises(Exception, match=cause):
            run(model, [torch.ones(size, 3)])


def promised(x, count):
    torch._check(count.item() <= 3)
    return x + 1


def asserted(x, count):
    torch._assert_async(count <= 3, "at most three")
    return x + 1


def asserted_without_a_message(x, count):
    torch._assert_async(count <= 3)
    return x + 1


def within_a_cond(x, count):
    return torch.cond(x.sum() > 0, asserted, lambda x, count: x - 1, (x, count))


@pytest.mark.parametrize("program", [promised, asserted, asserted_without_a_message, within_a_cond])
def test_an_assertion_on_data(program, provider):
    assert_checked(program, (X, T(2)), (X, T(5)), "<= 3|at most three|an assertion must hold", provider)


@pytest.mark.parametrize("optimize", [False, True])
def test_a_maximum_that_only_decides_a_branch(optimize):
    def program(x, labels):
        count = labels.max().item() + 1
        return x + x.new_zeros(count, 3).new_ones(3) if count > 0 else x

    assert_checked(program, (X, torch.arange(6)), (X, torch.full((6,), -1)), "from 1 to 2", optimize=optimize)


def test_a_maximum_that_strict_capture_drops_is_not_taken_for_an_index():
    runs = [(X, MASK), (X, MASK & False)]
    check(lambda x, mask: x / (T([0.0]) if mask.any() else T([-0.0])), runs, route="export")


@pytest.mark.parametrize(
    "ops",
    [
        lambda y: (y.roll(2, 0), y.roll((-7, 1), (0, 1))),
        lambda y: y.roll(4),
        lambda y: (y.mean(0), y.mean(), y.var(0), y.mean(1), (y > 3).any(), (y > 3).any(0), (y > 3).all(), y.sum(0)),
    ],
)
def test_ops_on_an_empty_selection(ops, provider):
    check(lambda x, mask: ops(x[mask]), [(X, MASK), (X, MASK & False)], provider=provider, route="export")
