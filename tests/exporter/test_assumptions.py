"""What capture assumes, the file checks. And what it need not assume is right for empty tensors too."""

import pytest
import torch

import onnx_ops
from tests.helpers import T, assert_matches, check, export, op_types, run

X, MASK = torch.arange(1.0, 19.0).reshape(6, 3), torch.arange(6) < 4
ANY_LENGTH = torch.export.Dim("n", min=0)
opaque = torch.compiler.disable(lambda x: x + 1)  # closed to strict capture


def assert_checked(program, example, other, cause, **options):
    model = export(program, [example], route="export", **options)
    assert_matches(model, program, [example])
    assert len(model.graph.output) == 1
    with pytest.raises(Exception, match=cause):
        run(model, other)


@pytest.mark.parametrize("optimize", [False, True])
def test_a_maximum_that_only_decides_a_branch(optimize):
    def program(x, labels):
        count = labels.max().item() + 1
        return x + x.new_zeros(count, 3).new_ones(3) if count > 0 else x

    assert_checked(program, (X, torch.arange(6)), (X, torch.full((6,), -1)), "from 1 to 2", optimize=optimize)


def test_a_maximum_that_strict_capture_drops_is_not_taken_for_an_index():
    with pytest.raises(torch.onnx.OnnxExporterError, match="branches on a value"):
        onnx_ops.export(lambda x: x * 2 if int(x.max()) + 1 > 0 else x, (T([1, 2]),))


def test_an_input_that_is_taken_for_not_empty():
    def program(x, mask):
        both = torch.cat([x, x[mask]])
        return both.new_ones(3) if both.shape[0] == 0 else both.sum(0)

    shapes = (({0: ANY_LENGTH}, {0: ANY_LENGTH}),)
    assert_checked(program, (X, MASK), (X[:0], MASK[:0]), "not empty", dynamic_shapes=shapes)


@pytest.mark.parametrize(
    "is_special, length",
    [
        (lambda x: x.shape[0] == 0, 0),
        (lambda x: not x.numel(), 0),
        (lambda x: x.shape[0] == 1, 1),
        (lambda x: x.shape[0] // 2 > 50, 200),
        (lambda x: x.shape[0] % 2 == 1, 7),
    ],
)
@pytest.mark.parametrize("is_strict", [False, True])
def test_a_branch_on_an_inputs_size(is_special, length, is_strict):
    def program(x, count):
        x = x * x.new_ones(int(count)).sum() if is_strict else opaque(x) * count
        return x.new_ones(3) if is_special(x) else x.sum(0)

    shapes = (({0: torch.export.Dim.AUTO}, None),)
    cause = r"branch that the example took, at .*test_assumptions\.py:\d+"
    assert_checked(program, (X, T(2)), (torch.ones(length, 3), T(2)), cause, dynamic_shapes=shapes)


def test_a_branch_that_no_size_can_take_costs_nothing():
    model = export(lambda x: -x if x.shape[0] >= 0 and x.shape[1] == 3 else x, [(X,), (X[:2],)], route="export")
    assert op_types(model) == ["Neg"]


library = torch.library.Library("onnx_ops_tests", "DEF")
library.define("peak(Tensor x) -> Tensor")
library.impl("peak", lambda x: x.new_zeros(3) if x.shape[0] == 0 else x.sum(0) + 1, "CompositeImplicitAutograd")


def test_a_decomposition_that_takes_a_selection_for_not_empty():
    def program(x, mask):
        return torch.ops.onnx_ops_tests.peak(x[mask])

    assert_checked(program, (X, MASK), (X, MASK & False), "translated for other sizes")


def test_paths_whose_constants_differ_in_the_sign_of_zero():
    with pytest.raises(torch.onnx.OnnxExporterError, match="branches on a value"):
        onnx_ops.export(lambda x, mask: x / (T([0.0]) if mask.any() else T([-0.0])), (X, MASK))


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
