"""The private parts of torch and onnxscript that we use: each is pinned here, and stands in one module."""

import re
from pathlib import Path

import pytest
import torch
from onnxscript import FLOAT, evaluator, ir

import onnx_ops
from onnx_ops.exporter import internals
from onnx_ops.graph import internals as onnxscript_internals
from tests.helpers import T
from tools.measure import Program

aten = torch.ops.aten
ROOT = Path(__file__).parents[2]
# aten's own op names may start with an underscore, and messages name `torch._check`.
PRIVATE = re.compile(
    r"\b(torch|onnxscript)(?!\.ops\.)(\.\w+)*(\.| import )_(?!_|check[._])|f_locals|shape_env|\._schema\b"
)


def test_private_parts_stay_in_the_two_modules():
    files = [path for folder in ("onnx_ops", "opinfo", "tools", "examples") for path in (ROOT / folder).rglob("*.py")]
    assert {path.name for path in files if PRIVATE.search(path.read_text())} == {"internals.py"}


def test_an_entry_sees_its_node_the_program_and_the_declared_shapes():
    seen = []

    def spy(*args):
        seen.append((internals.current_translation(), onnxscript_internals.is_tracing()))
        return onnx_ops.aten_slice(*args)

    shapes = (({0: "rows"},),)
    model = Program(lambda x: x.narrow(0, 1, 2)).eval()
    torch.onnx.export(
        model, (torch.zeros(5),), dynamic_shapes=shapes, custom_translation_table={aten.slice.Tensor: spy}
    )
    ((translation, tracing),) = seen
    assert tracing and translation.node in list(internals.nodes(translation.program))
    assert internals.was_traced_as(translation.node, "narrow") and not internals.was_traced_as(translation.node, "add")
    assert isinstance(translation.values[translation.node.args[0].name], ir.Value)
    assert internals.declared_axes(translation.dynamic_shapes) == [([0, 0], {0: "rows"})]


def test_an_entry_that_cannot_see_its_node_refuses():
    with pytest.raises(onnx_ops.TranslationError, match="cannot see the node"):
        onnx_ops.translation_table()[aten.as_strided.default](ir.Value(), [1], [1])


def test_sizes_merged_with_data_are_found():
    def program(x, mask, values):
        count = x[mask].shape[0]
        internals.assume(count == values.shape[0])
        return x[mask] + values

    inputs = torch.zeros(4), T([True, True, False, True]), torch.zeros(3)
    captured = torch.export.export(Program(program), inputs, dynamic_shapes=((None, None, {0: torch.export.Dim.AUTO}),))
    size = captured.graph.find_nodes(op="placeholder")[-1].meta["val"].shape[0]
    assert internals.merged_with_data(size) == {str(size)}


def test_capture_tells_libraries_that_it_is_for_onnx():
    model = Program(lambda x: x + torch.onnx.is_in_onnx_export())
    assert internals.capture(model, (T(1),), {}, None, False).module()(T(1)) == 2


def test_capture_asks_before_it_gives_up():
    asked = []

    def answer(question):
        ((symbol, limits),) = question.ranges().items()
        asked.append((question.is_from_data(symbol), limits, question.answer_within({symbol: (1, 2)})))
        return True

    model = Program(lambda x: x + 1 if x.nonzero().shape[0] > 0 else x)
    with internals.answering(answer):
        assert internals.capture(model, (T([1, 0]),), {}, None, False).module()(T([3, 0])).tolist() == [4, 1]
    assert asked[0] == (True, (0, 2), True)


def test_an_error_of_strict_capture_tells_a_branch_and_its_place():
    with pytest.raises(Exception) as raised:
        internals.capture(Program(lambda x: x + 1 if x.sum() > 0 else x), (T([1]),), {}, None, True)
    assert internals.branches_on_data(raised.value) and internals.traced_stack(raised.value)[-1].filename == __file__


def test_schemas():
    assert internals.result_count(aten.sort.default) == 2
    assert internals.parameter_names(aten.index_select.default) == ["self", "dim", "index"]


def test_onnxscripts_own_evaluators_are_no_tracers():
    with evaluator.default_as(evaluator.OnnxReferenceRuntimeEvaluator()):
        assert not onnxscript_internals.is_tracing()
    assert not onnxscript_internals.is_tracing()


@pytest.mark.parametrize("shape", [(), ("n",), ("n", 4)])
def test_annotations_round_trip(shape):
    assert onnxscript_internals.declared_type(onnxscript_internals.annotation(FLOAT.dtype, shape)) == (
        FLOAT.dtype,
        shape,
    )
    assert onnxscript_internals.declared_type(float) is None
