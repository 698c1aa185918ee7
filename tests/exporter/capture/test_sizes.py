"""Python that computes with sizes, or branches on them: the file simply works, with no warning."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from tests.helpers import NAN, T, check, op_types, python_without

pytestmark = pytest.mark.filterwarnings("error::onnx_ops.errors.LimitedExportWarning")


def at_lengths(*lengths):
    return [(randn(length),) for length in lengths]


def from_file(file, source):
    names = {"torch": torch, "__name__": "some_library"}
    exec(compile(source, file, "exec"), names)
    return names["f"]


NUMBERS = {
    "int": lambda x: x.topk(int(len(x) * 0.29)).values,
    "round": lambda x: x[: round(len(x) / 2)],
    "ceiling division": lambda x: F.pad(x, (0, -(-len(x) // 3) * 3 - len(x))),
    "math": lambda x: x[: math.ceil(math.sqrt(len(x)))] * math.log(len(x) + 1),
    "a tensor of sizes": lambda x: x[:, None] * torch.as_tensor([[len(x), len(x) // 2]]),
    "linspace": lambda x: x + torch.linspace(0.5, len(x) - 0.5, len(x)),
    "all pairs": lambda x: x[torch.triu_indices(len(x), len(x), 1)],
    "tensor_split": lambda x: x.tensor_split(3),
    "chunk": lambda x: torch.cat(x.chunk(3)[::-1]),
    "adaptive pooling": lambda x: F.adaptive_avg_pool1d(x[None], 3),
    "area resizing": lambda x: F.interpolate(x[None, None], size=4, mode="area"),
    "int is still int": lambda x: x[: int(len(x) / 2)] * (2 if type(len(x)) is int and isinstance(len(x), int) else 9),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_follows_its_size(name, provider):
    check(NUMBERS[name], at_lengths(12, 1, 5, 100), provider=provider, route="export")


def test_a_scale_is_computed_in_float64():
    def program(x):
        return F.interpolate(x, scale_factor=80 / min(x.shape[2:]), mode="bilinear", recompute_scale_factor=True)

    check(program, [(randn(1, 1, 40, 50),), (randn(1, 1, 77, 93),)], route="export")


def test_numbers_from_data_behave_as_in_python(provider):
    def program(time, count):
        first = time[0].item()
        return time - (0.0 if first != first else first), count * 0 + int(count.item() * 0.29)

    runs = [(T([start, 1.7e9 + 5], dtype=torch.float64), T(100)) for start in (1.7e9 + 1, NAN)]
    check(program, runs, provider=provider, route="export")


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_a_recurrent_layer_keeps_its_length_and_its_batch(layer, provider):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = layer(4, 3, batch_first=True), nn.Linear(3, 2)

        def forward(self, x):
            return self.head(self.layer(x)[0]).flip(1).cumsum(1)

    check(Model(), [(randn(batch, n, 4),) for batch, n in ((2, 6), (1, 9), (3, 1))], provider=provider, route="export")


@pytest.mark.parametrize("file", ["model.py", "/venv/lib/site-packages/some_library.py", "<stdin>", "<string>"])
def test_a_branch_on_a_size_becomes_an_if_wherever_its_code_lies(file, provider):
    program = from_file(file, "def f(x):\n    return x.roll(2, 0) if x.shape[0] > 8 else x + 1")
    assert "If" in op_types(check(program, at_lengths(12, 6, 0, 9, 8), provider=provider, route="export"))


@pytest.mark.long
def test_code_given_to_python_on_its_command_line():
    code = """import torch, onnx_ops
def f(x):
    assert x.isfinite().all(), "finite"
    return x[x > 0][: int(len(x) / 2)] if x.sum() > 0 else -x
program = onnx_ops.export(f, (torch.ones(4),), dynamic_shapes=({0: "n"},), verbose=False)
assert onnx_ops.verify(f, program, [(torch.ones(7),), (-torch.ones(3),)])"""
    done = python_without("transformers", code)
    assert done.returncode == 0, done.stderr


def test_sizes_that_were_equal_in_the_example():
    def program(x, y):
        return x.sum() + 1 if len(x) == len(y) else x.sum() - y.sum()

    check(program, [(randn(a), randn(b)) for a, b in ((4, 4), (4, 2), (3, 3))], route="export")


def test_padding_only_if_needed_takes_no_if(provider):
    def program(x):
        for step in (2, 3, 4, 5, 6, 7):
            if extra := -len(x) % step:
                x = F.pad(x, (0, extra))
            x = F.pad(x.view(-1, step).cumsum(1).flatten(), (1, 0))
        return x

    assert "If" not in op_types(check(program, at_lengths(11, 12, 13, 60), provider=provider, route="export"))


def test_a_body_that_does_more_than_pad_is_a_branch():
    def program(x):
        if len(x) % 4:
            x = F.pad(x, (0, 4 - len(x) % 4))
        return x

    check(program, at_lengths(11, 12, 13, 0), route="export")


def test_a_cache_by_shape_starts_afresh_on_each_path():
    class Head(nn.Module):
        seen = None

        def forward(self, x):
            if self.seen != x.shape:
                self.seen, self.columns = x.shape, torch.arange(x.shape[1]).repeat(x.shape[0])
            return x.flatten() + self.columns

    check(Head(), [(randn(8, 12),), (randn(12, 8),)], route="export")


def test_an_empty_input_takes_its_own_side():
    check(lambda x: x.sum() / max(len(x), 1) + (x.max() if len(x) else 7), at_lengths(4, 0, 1), route="export")


def test_a_rank_that_follows_from_data():
    def program(x):
        return x.sum() if (x > 0).nonzero().squeeze().dim() == 0 else x.sum() * 100

    check(program, [(T([1.0, 2, 3]),), (T([1.0, -1, -2]),)], route="export")


def test_one_tensor_for_two_inputs_stays_two_inputs():
    x = randn(3)
    check(lambda a, b: a - 2 * b, [(x, x), (x, x + 1)], route="export")
