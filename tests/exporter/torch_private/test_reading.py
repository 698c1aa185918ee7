"""The private parts of torch that we read: each is pinned here, and stands in one folder."""

import re
from pathlib import Path

import pytest
import torch
from onnxscript import ir

import onnx_ops
from onnx_ops.exporter import torch_private
from onnx_ops.exporter.torch_private import frames, graphs, symbols
from onnx_ops.graph import internals
from tests.helpers import T
from tools.measure import Program

aten = torch.ops.aten
ROOT = Path(__file__).parents[3]
# aten's own op names may start with an underscore, and texts name `torch._check` and the like.
PRIVATE = re.compile(
    r"(?<![`\"])\b(torch|onnxscript)(?!\.ops\.)(\.\w+)*(\.| import )_(?!_|check[._])|shape_env|\._schema\b"
)


def test_private_parts_stay_in_their_modules():
    files = [path for folder in ("onnx_ops", "opinfo", "tools", "examples") for path in (ROOT / folder).rglob("*.py")]
    elsewhere = [path for path in files if path.parent.name != "torch_private" and PRIVATE.search(path.read_text())]
    assert set(elsewhere) <= {Path(internals.__file__)}


def test_all_patches_stand_in_one_module():
    patching = re.compile(r"\bmock\b|setattr\((torch|sys|builtins)")
    found = [path.name for path in (ROOT / "onnx_ops").rglob("*.py") if patching.search(path.read_text())]
    assert found == ["patches.py"]


def test_an_entry_sees_its_node_the_program_and_the_declared_shapes():
    seen = []

    def spy(*args):
        seen.append((frames.current_translation(), internals.is_tracing()))
        return onnx_ops.aten_slice(*args)

    shapes = (({0: "rows"},),)
    model = Program(lambda x: x.narrow(0, 1, 2)).eval()
    torch.onnx.export(
        model, (torch.zeros(5),), dynamic_shapes=shapes, custom_translation_table={aten.slice.Tensor: spy}
    )
    ((translation, tracing),) = seen
    assert tracing and translation.node in list(graphs.nodes(translation.program))
    assert graphs.was_traced_as(translation.node, "narrow") and not graphs.was_traced_as(translation.node, "add")
    assert isinstance(translation.values[translation.node.args[0].name], ir.Value)
    assert symbols.declared_axes(translation.dynamic_shapes) == [([0, 0], {0: "rows"})]


def test_an_entry_that_cannot_see_its_node_refuses():
    with pytest.raises(onnx_ops.TranslationError, match="cannot see the node"):
        onnx_ops.translation_table()[aten.as_strided.default](ir.Value(), [1], [1])


def test_sizes_merged_with_data_are_found():
    def program(x, mask, values):
        count = x[mask].shape[0]
        torch_private.assume(count == values.shape[0])
        return x[mask] + values

    inputs = torch.zeros(4), T([True, True, False, True]), torch.zeros(3)
    captured = torch.export.export(Program(program), inputs, dynamic_shapes=((None, None, {0: torch.export.Dim.AUTO}),))
    size = captured.graph.find_nodes(op="placeholder")[-1].meta["val"].shape[0]
    assert symbols.merged_with_data(size) == {str(size)}


def test_capture_tells_libraries_that_it_is_for_onnx():
    model = Program(lambda x: x + torch.onnx.is_in_onnx_export())
    assert graphs.capture(model, (T(1),), {}, None, False).module()(T(1)) == 2


def test_an_error_of_strict_capture_tells_a_branch_and_its_place():
    with pytest.raises(Exception) as raised:
        graphs.capture(Program(lambda x: x + 1 if x.sum() > 0 else x), (T([1]),), {}, None, True)
    assert frames.branches_on_data(raised.value) and frames.traced_stack(raised.value)[-1].filename == __file__


def test_schemas():
    assert torch_private.result_count(aten.sort.default) == 2
    assert torch_private.parameter_names(aten.index_select.default) == ["self", "dim", "index"]
    written = torch_private.written_tensors(aten.add_.Tensor, (x := T(1), T(2)), {})
    assert len(written) == 1 and written[0] is x


def test_a_saved_program_keeps_its_guards_as_python(tmp_path):
    model = Program(lambda x: x + 1 if x.shape[0] % 4 else x)
    program = torch.export.export(model, (torch.zeros(5),), dynamic_shapes=(({0: torch.export.Dim.AUTO},),))
    torch.export.save(program, tmp_path / "program.pt2")
    loaded = torch.export.load(tmp_path / "program.pt2")
    (guard,), (names,) = symbols.guards_as_python(loaded), symbols.input_sources(loaded)
    assert "% 4" in guard and any(f"{name}.size()[0]" in guard for name in names)
