"""Sizes and bounds from data, and what an export says when it cannot work."""

import pytest
import torch

from tests.helpers import ALL, T, assign, check, export, python_without, run

opaque = torch.compiler.disable(lambda x: x + 1)


def failure(program, *inputs):
    with pytest.raises(torch.onnx.OnnxExporterError) as raised:
        export(program, [inputs], route="export")
    return str(raised.value)


def test_slices_written_with_tensor_bounds_beside_code_closed_to_strict_capture():
    def program(x, ends):
        window = slice(ends[0], ends[1])
        return (
            assign(opaque(x), (window, window), 1.0),
            assign(x, (ALL, window), x[:, :1]),
            assign(x, window, -x[window]),
        )

    check(
        program,
        [(torch.randn(n, n), T(ends)) for n, ends in ((5, [1, 3]), (8, [2, 70]), (4, [-3, -1]))],
        route="export",
    )


def test_a_size_from_item_beside_code_closed_to_strict_capture():
    def program(x, group):
        return opaque(x).new_zeros(group.max().item() + 1, 3).index_add(0, group, x)

    check(program, [(torch.randn(len(g), 3), T(g)) for g in ([0, 1, 1], [4, 0, 2, 2, 1])], route="export")


def test_a_size_from_int_is_taken_for_not_empty_and_that_is_checked():
    def program(x, group):
        totals = x.new_zeros(int(group.max()) + 1)
        return totals.index_add(0, group.clamp(min=0), x) if totals.numel() > 0 else totals + 5

    model = check(program, [(torch.randn(3), T(g)) for g in ([0, 1, 1], [4, 0, 2])], route="export")
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(model, (torch.randn(3), T([-1, -1, -1])))


def test_a_guard_on_a_size_that_holds_an_input_size():
    def program(x, mask):
        both = torch.cat([x[mask], x])
        return x if both.numel() == 0 else both

    check(program, [(torch.randn(len(m)), T(m)) for m in ([True, False, True], [False], [True] * 5)], route="export")


def test_a_branch_whose_sides_are_the_same_is_no_obstacle(capfd):
    def program(x):
        is_large = int(x.max()) > 3
        return x.flip(0) if is_large and not torch.compiler.is_compiling() and x.ndim == 9 else x * 2

    check(program, [(T([1, 2]),), (T([7, 2, 9]),)], route="export")
    assert "def forward" not in "".join(capfd.readouterr())


def test_a_checked_count_before_masked_scatter():
    def program(x, mask, rows):
        torch._check_tensor_all(mask.sum() == rows.shape[0])
        return x.masked_scatter(mask[:, None], rows)

    check(program, [(torch.randn(n, 3), torch.arange(n) % 2 == 0, torch.randn(n // 2, 3)) for n in (4, 10)])


def test_a_packed_sequence_names_the_way_round():
    layer = torch.nn.GRU(3, 4)

    def program(x, lengths):
        return layer(torch.nn.utils.rnn.pack_padded_sequence(x, lengths))[1]

    assert "padded batch" in failure(program, torch.randn(5, 2, 3), T([5, 2]))


def test_every_op_with_no_translation_is_listed_with_its_line():
    class Unusual(torch.nn.Module):
        def forward(self, x):
            y = torch.mode(x)[0]
            return torch.linalg.qr(x)[0] + y

    text, line = failure(Unusual(), torch.randn(3, 3)), Unusual.forward.__code__.co_firstlineno
    assert f"aten.mode.default\n  at {__file__}:{line + 1}" in text
    assert f"aten.linalg_qr.default\n  at {__file__}:{line + 2}" in text


@pytest.mark.long
def test_transformers_is_not_imported():
    code = "import onnx_ops, torch; onnx_ops.export(lambda x: x[0], (torch.zeros(2),), verbose=False)"
    assert python_without("transformers", code).returncode == 0
