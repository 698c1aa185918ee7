"""`onnx_ops.export` and `onnx_ops.dynamo_export`."""

import types

import numpy as np
import onnx
import pytest
import torch
from onnxscript import opset18

import onnx_ops
from tests.helpers import ALL, T, assign, check, export, op_types, run
from tools.measure import Program

aten = torch.ops.aten
YES, NO = True, False


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(6, 3))

    def forward(self, rows, *, start):
        return self.weight[rows].narrow(1, start, 2)


def check_export(program, runs, **options):
    return check(program, runs, route="export", **options)


def test_a_mask_beside_an_index_holds_for_any_count():
    masks = [T([YES, NO, YES, NO]), T([NO, NO, YES]), T([YES] * 3 + [NO] * 2), T([YES, YES])]
    runs = [(torch.randn(len(m), 3, 5), m, torch.randint(5, (n,))) for m, n in zip(masks, (2, 4, 3, 1), strict=True)]
    check_export(lambda x, mask, index: x[mask, :, index], runs)


def test_two_masks_hold_for_any_count():
    pairs = [([1, 0, 1], [1, 1, 0]), ([0, 0, 1], [1, 1, 1]), ([0, 0, 0], [0, 1, 0])]
    check_export(lambda x, a, b: x[a, b], [(torch.randn(3, 3), T(a).bool(), T(b).bool()) for a, b in pairs])


def test_awkward_masks_in_reads_and_writes():
    def program(x, flag, bytes_):
        return x[:, flag], x[..., bytes_], assign(x, flag, 2.0), assign(x, (ALL, bytes_), x[:, :1] * 2)

    runs = [(torch.randn(n, 3), T(flag), T([1, flag, 0], dtype=torch.uint8)) for n, flag in ((4, YES), (2, NO))]
    check_export(program, runs)


def test_a_0d_tensor_acts_as_an_integer():
    def program(x, at, index):
        y = x.clone()
        y[at, :, index] += 1
        y[..., at] = 7
        y[None, 1:, at] = x[1:, 0]
        return y, x[index, at], x[index, :, at], x[at, :, index], x[at, at, index]

    check_export(program, [(torch.randn(n, 4, 5), T(at), T([2, 0])) for n, at in ((3, 1), (6, -2))])


@pytest.mark.parametrize("read", [lambda start: start, lambda start: start.item()], ids=["tensor", "number"])
def test_narrow_from_a_tensor_holds_for_other_sizes_and_checks_its_range(read):
    runs = [(torch.randn(3, n), T(start)) for n, start in ((6, 2), (9, 7), (4, -4), (5, -3), (5, -2))]
    model = check_export(lambda x, start: x.narrow(1, read(start), 2), runs)
    for start in (5, -7, -9, -1):
        with pytest.raises(Exception, match="ONNXRuntimeError"):
            run(model, (torch.randn(3, 6), T(start)))


def test_narrow_with_a_tensor_length_or_as_a_copy():
    runs = [(torch.randn(2, 8), T(start), T(length)) for start, length in ((1, 2), (-4, 3))]
    check_export(lambda x, start, length: (x.narrow(1, start, length), x.narrow_copy(1, start, 2)), runs)


def test_take_along_dim_broadcasts_an_axis_that_was_left_to_the_tracer():
    model, inputs = Program(lambda x, index: x.take_along_dim(index, 1)), (torch.randn(1, 5), torch.randint(5, (5, 2)))
    every_axis = dict.fromkeys((0, 1), torch.export.Dim.AUTO)
    exported = onnx_ops.export(model.eval(), inputs, dynamic_shapes=((every_axis, every_axis),), verbose=False)
    assert onnx_ops.verify(model, exported, [inputs, (torch.randn(1, 7), torch.randint(7, (3, 4)))])


def test_a_mask_beside_a_list_or_an_array():
    runs = [(torch.randn(3, 4), T(mask)) for mask in ([YES, NO, YES], [NO, YES, NO])]
    check_export(lambda x, mask: (x[mask, [0, 3]], x[mask, np.array([2, 1])]), runs)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_values_move_and_add(dtype):
    def program(x, index, values):
        mask = torch.view_as_real(x)[:, 0, 0] > 0
        return (
            x[index],
            x[mask],
            x.index_add(0, index, values, alpha=2 - 1j),
            assign(x, (ALL, 1), 3j),
            x.nonzero(as_tuple=True),
        )

    sizes = ((4, 5), (6, 2))
    check_export(
        program,
        [(torch.randn(n, 3, dtype=dtype), torch.randint(n, (k,)), torch.randn(k, 3, dtype=dtype)) for n, k in sizes],
    )


@pytest.mark.parametrize(("shape", "mask_shape"), [((), ()), ((1, 1), (1,)), ((3,), (2, 1))])
def test_complex_masked_select(shape, mask_shape):
    x = torch.randn(shape, dtype=torch.complex64)
    check_export(torch.masked_select, [(x, torch.full(mask_shape, chosen)) for chosen in (True, False)])


def test_a_complex_product_is_refused():
    x = torch.randn(3, dtype=torch.complex64)
    with pytest.raises(onnx_ops.TranslationError, match=r"scatter.*complex64\[3\].*not multiplied"):
        export(lambda x: x.scatter(0, T([0]), x, reduce="multiply"), [(x,)], route="export")


def chunks(x):
    """Overlapping windows of transposed heads, as Longformer's attention takes them."""
    heads = x.transpose(0, 1)
    blocks = heads.view(heads.size(0), heads.size(1) // 4, 4, heads.size(2))
    size, stride = list(blocks.size()), list(blocks.stride())
    size[1], stride[1] = size[1] * 2 - 1, stride[1] // 2
    return blocks.as_strided(size, stride)


@pytest.mark.parametrize(
    "program",
    [
        chunks,
        lambda x: x[2:, 1].as_strided((2, 3), (1, 2)),
        lambda x: (x.permute(2, 0, 1) * 2).as_strided((4, 2), (3, 1), 1),
        lambda x: x.transpose(0, 2).as_strided_scatter(torch.ones(2, 2), (2, 2), (1, 7)),
    ],
)
def test_as_strided_follows_the_storage(program):
    check_export(program, [(torch.randn(8, 2, 3),)])
    check_export(program, [(torch.randn(n, 2, 3),) for n in (12, 16)])


def test_the_table_alone_refuses_as_strided_of_a_transposed_tensor():
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"export with onnx_ops\.export"):
        export(chunks, [(torch.randn(8, 2, 3),)])


def test_it_takes_the_exporters_options_and_keeps_input_names(tmp_path):
    model, path = Lookup().eval(), tmp_path / "lookup.onnx"
    shapes = {"rows": {0: "count"}, "start": None}
    program = onnx_ops.export(
        model, (T([4, 0, 1]),), path, kwargs={"start": T(1)}, dynamic_shapes=shapes, output_names=["y"]
    )
    assert isinstance(program, torch.onnx.ONNXProgram)
    graph = onnx.load(path).graph
    assert [entry.name for entry in (*graph.input, *graph.output)] == ["rows", "start", "y"]
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_param == "count"
    assert "weight" in [tensor.name for tensor in graph.initializer]
    torch.testing.assert_close(program(T([5, 2]), start=T(0))[0], model(T([5, 2]), start=T(0)))


class Strided(torch.nn.Module):
    def forward(self, x):
        return x.t().as_strided((2, 2), (1, 2)) + x.sum()


@pytest.mark.parametrize("options", [{"dynamic_axes": {"x": {0: "rows"}}}, {"dynamic_shapes": {"x": {0: "rows"}}}])
def test_dynamic_dims_keep_their_names_when_the_graph_is_edited(options):
    program = onnx_ops.export(Strided().eval(), (torch.randn(4, 3),), input_names=["x"], **options)
    assert program.model.graph.inputs[0].shape[0].value == "rows"
    assert onnx_ops.verify(Strided(), program, [(torch.randn(7, 3),)])


def test_an_exported_program_is_taken_and_left_as_it_was():
    captured = torch.export.export(Strided(), (torch.randn(4, 3),))
    before = str(captured)
    assert onnx_ops.verify(captured, onnx_ops.export(captured), [(torch.randn(4, 3),)])
    assert str(captured) == before


def test_the_module_of_an_exported_program_is_taken():
    module = torch.export.export(torch.nn.Embedding(6, 3), (T([4, 0]),)).module()
    inputs = (T([5, 2]),)
    assert onnx_ops.verify(module, onnx_ops.export(module, inputs), [inputs])


def test_a_users_own_entry_wins():
    table = {aten.index.Tensor: lambda self, indices: opset18.Neg(opset18.Gather(self, indices[0]))}
    options = {"kwargs": {"start": T(0)}, "custom_translation_table": table, "validate": False}
    program = onnx_ops.export(Lookup().eval(), (T([1]),), **options)
    assert "Neg" in op_types(program.model_proto)
    assert list(table) == [aten.index.Tensor]


@pytest.mark.parametrize("target", ["portable", "tensorrt"])
def test_the_model_and_torch_are_untouched_even_after_an_error(target):
    class Counting(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(3))

        def forward(self, x, mask):
            self.seen[mask] += 1
            return x[mask]

    def state():
        modes = torch.overrides._get_current_function_mode_stack()
        return sorted(vars(model)), model.training, model.seen.tolist(), type(model.seen), modes, torch.Tensor.narrow

    model = Counting()
    before, failed = state(), False
    try:
        onnx_ops.export(model, (torch.randn(3), T([YES, NO, YES])), target=target)
    except onnx_ops.TranslationError:
        failed = True
    assert (state(), failed) == (before, target == "tensorrt")


def test_dynamo_export_takes_the_models_own_arguments():
    model = Lookup().eval()
    program = onnx_ops.dynamo_export(model, T([4, 0]), start=T(1))
    torch.testing.assert_close(program(T([5, 2]), start=T(0))[0], model(T([5, 2]), start=T(0)))


def test_dynamo_export_takes_what_the_old_call_took():
    def function(x, batch):
        return x[batch["at"]]

    program = onnx_ops.dynamo_export(function, torch.arange(5), {"at": T([1, 2])}, export_options=None)
    assert program(torch.arange(5), {"at": T([4, 0])})[0].tolist() == [4, 0]
    options = types.SimpleNamespace(dynamic_shapes=True)
    program = onnx_ops.dynamo_export(function, torch.arange(5), {"at": T([1, 2])}, export_options=options)
    assert program(torch.arange(9), {"at": T([8, 0, 1])})[0].tolist() == [8, 0, 1]


def test_dynamic_axes_with_keywords():
    model = Lookup().eval()
    options = {"input_names": ["rows", "start"], "dynamic_axes": {"rows": {0: "count"}}}
    program = onnx_ops.export(model, (T([4, 0, 1]), {"start": T(1)}), **options)
    torch.testing.assert_close(program(T([5, 2]), start=T(0))[0], model(T([5, 2]), start=T(0)))


def test_leaving_out_the_weights_keeps_our_own_constants(tmp_path):
    model, inputs = torch.nn.Sequential(torch.nn.Embedding(9, 2000), Program(lambda x: x[:, 1::2])).eval(), (T([4, 0]),)
    onnx_ops.export(
        model, inputs, path := tmp_path / "bare.onnx", export_params=False, keep_initializers_as_inputs=True
    )
    session = onnx_ops.session(path)
    assert [entry.name for entry in session.get_inputs()] == ["input", "0.weight"]
    weight = torch.randn(9, 2000).numpy()
    assert (session.run(None, {"input": inputs[0].numpy(), "0.weight": weight})[0] == weight[[4, 0], 1::2]).all()


def test_a_users_entry_that_calls_our_functions_gets_the_exports_target():
    def by_entry(x, dim, index, rows, alpha=1):
        return onnx_ops.aten_index_add(x, dim, index, rows)

    inputs = torch.zeros(9, 64), torch.randint(9, (500,)), torch.randn(500, 64)
    options = {"custom_translation_table": {aten.index_add.default: by_entry}, "kernels": True, "verbose": False}
    program = onnx_ops.export(lambda x, index, rows: x.index_add(0, index, rows), inputs, **options)
    assert any(node.op_type.startswith("ReduceRows") for node in program.model.graph)
