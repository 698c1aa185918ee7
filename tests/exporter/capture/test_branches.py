"""Python that branches on data becomes Ifs, and each path that fails becomes a check."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn, randint, randn

import onnx_ops
from tests.helpers import NAN, T, assert_matches, check, export, nodes, op_types, run

SIGNS = [(T([a, b, c, 2.0]),) for a, b, c in itertools.product((1.0, -1.0), repeat=3)]
W = torch.linspace(-1, 1, 64).view(4, 4, 4)


def branches(model):
    return [node for node in nodes(model.graph) if any(x.key == "onnx_ops.branch" for x in node.metadata_props)]


def line_of(function, offset):
    return f"test_branches.py:{function.__code__.co_firstlineno + offset}"


def failure(program, *inputs, **options):
    with pytest.raises(torch.onnx.OnnxExporterError) as raised:
        export(program, [inputs], route="export", **options)
    return str(raised.value)


def test_early_returns_with_sizes_that_differ(provider):
    def program(x):
        kept = x[x > 0]
        if len(kept) == 0:
            return x[:2], T(0)
        if len(kept) > 2:
            kept = kept.topk(2)[0]
        return kept / kept.max(), T(1)

    runs = [(T(x),) for x in ([1.0, 5, -1, 2], [-1.0, -2, -3], [3.0, -1], [1.0] * 9)]
    assert len(branches(check(program, runs, provider=provider, route="export"))) == 2


def test_the_file_grows_with_the_code_and_not_with_the_paths(provider):
    def program(x):
        features, y = (x @ W[3]).tanh(), x
        for expert in range(3):
            if x[expert] < 0:
                continue
            y = y + (features @ W[expert]).softmax(0)
        return y.erf()

    model = check(program, SIGNS, provider=provider, route="export")
    assert len(branches(model)) == 3 and [op_types(model).count(op) for op in ("MatMul", "Tanh", "Erf")] == [4, 1, 1]
    assert {"Tanh", "Erf"} <= {node.op_type for node in model.graph.node}


def test_a_later_branch_on_what_two_earlier_ones_set():
    def program(x):
        count = int(bool(x[0] > 0)) + int(bool(x[1] > 0))
        x = (x @ W[0]).tanh()
        return x * 7 if count == 2 else x + count

    assert op_types(check(program, SIGNS, route="export")).count("MatMul") == 1


def test_weights_are_stored_once_and_the_kernels_work_within_a_branch(provider):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(64, 64)

        def forward(self, x, s, t):
            if (s == t).any():
                return self.linear(x).relu()
            return x.index_add(0, t, (self.linear(x)[s] - x[t]).tanh())

    layer, s = Layer(), randint(5, (9,))
    runs = [(randn(5, 64), s, (s + 1) % 5), (randn(7, 64), s[:4], s[:4])]
    model = export(layer, runs, route="export", kernels=True)
    assert (
        "EdgeProgram_float_0" in op_types(model)
        and model.SerializeToString().count(layer.linear.weight.detach().numpy().tobytes()) == 1
    )
    for kernels in (False, True):
        assert_matches(model, layer, runs, provider, kernels=kernels)


def test_capture_has_no_side_effects_and_paths_see_only_their_own():
    calls = []

    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(4))
            self.steps, self.seen = 0, {}

        def forward(self, x):
            if x[0] > 0:
                self.steps += 1
                self.seen["first"] = calls.append(1)
                self.total.add_(x)
                x.mul_(2)
            return x + (1 + self.steps + len(self.seen) + len(calls)), x

    model = export(counter := Counter(), SIGNS[:1], route="export")
    assert (counter.steps, counter.seen, calls, counter.total.tolist()) == (0, {}, [], [1] * 4)
    assert_matches(model, lambda x: (calls.clear(), Counter()(x))[1], SIGNS[::4])


def test_numbers_from_data_stay_symbolic(provider):
    @torch.no_grad()
    def program(x, index):
        kept = x[x > 0]
        if len(kept) > 1 and kept.max().item() > 1.5:
            assert isinstance(int(index.max()), int)
            return kept[: int(kept.max())] * float(kept.min()), index % len(kept)
        return x.new_zeros(int(index.max()) + 1) + len(kept), index % x.shape[0]

    runs = [(T(x), T([4, -1, 2])) for x in ([1.0, 2, 3, -1], [1.0] * 5, [-1.0, 2], [NAN, -2.0])]
    check(program, runs, provider=provider, route="export")
    assert not {"len", "int", "float"} & set(globals())


@pytest.mark.parametrize("asks", [lambda x: x[0].item() <= 0.5, lambda x: not x[0].item() > 0.5, lambda x: x[0]])
def test_nan_takes_the_side_that_it_takes_in_python(asks):
    check(lambda x: x[1:] if asks(x) else -x, [(T([x, 1.0]),) for x in (0.0, 0.7, NAN)], route="export")


def test_a_number_that_was_read_before_its_tensor_changed():
    def program(x):
        total = x.sum()
        before = total.item()
        total += 100
        return x + total if before > 0 else x - total

    check(program, SIGNS[::7], route="export")


def test_what_one_side_takes_for_granted_does_not_reach_the_other():
    def program(x):
        kept = x[x > 0].reshape(-1, 1) * 2
        return kept + T([[1.0], [2], [3]]) if kept.sum() > 5 and kept.shape[0] == 3 else kept

    check(program, [*SIGNS, (T([0.5, 0.5, 0.5, 0]),)], route="export")


def test_two_random_draws_stay_two():
    def program(x):
        one, other = torch.rand_like(x), torch.rand_like(x)
        return (one - other, one) if x[0] > 0 else (other - one, one)

    assert op_types(export(program, SIGNS[:1], route="export")).count("RandomUniformLike") == 2


def raises(table, label):
    if (label >= table.shape[0]).any():
        raise ValueError(f"label {label.max():03d} is too large: {label.tolist()}")
    return table[label.clamp(max=2)]


def asserts(table, label):
    assert (label < 3).all(), label
    return table[label.clamp(max=2)]


def asserts_a_size(table, label):
    if len(small := label[label < 3]) == 2:
        return table[small + T([0, 0])]
    raise IndexError


@pytest.mark.parametrize("program", [raises, asserts, asserts_a_size])
def test_a_path_that_raises_becomes_a_check_with_its_line(program, provider):
    model = check(program, [(randn(3, 2), T([0, 2]))], provider=provider, route="export")
    assert not branches(model)
    with pytest.raises(Exception, match=line_of(program, 1)):
        run(model, (randn(3, 2), T([1, 3])), provider)
    assert line_of(program, {raises: 2, asserts: 1, asserts_a_size: 3}[program]) in failure(
        program, randn(3, 2), T([1, 3])
    )


def test_a_check_within_one_side_binds_only_that_side_and_comes_before_the_work():
    def program(table, label):
        if label[0] > 0:
            assert (label < 3).all()
            return table[label]
        return table

    model = check(program, [(randn(5, 2), T(x)) for x in ([1, 2], [0, 9])], route="export")
    with pytest.raises(Exception, match=line_of(program, 2)):
        run(model, (randn(5, 2), T([1, 4])))
    with pytest.raises(Exception, match=f"{line_of(program, 2)}|an index is out of range"):  # and not the Gather
        run(model, (randn(5, 2), T([1, 9])))


def test_a_path_that_cannot_be_captured_warns_unless_the_example_takes_it():
    def program(x):
        if x[0] < 0:
            return torch.from_numpy(np.sort(x.numpy()))
        return x * 2

    with pytest.warns(UserWarning, match=f"(?s)one path cannot be captured.*{line_of(program, 2)}"):
        model = check(program, SIGNS[:1], route="export")
    with pytest.raises(Exception, match="cannot be captured"):
        run(model, SIGNS[-1])


def test_an_error_of_capture_that_the_model_passes_on_is_not_its_own():
    def program(x):
        try:
            return x[: [1, 2, 3][int(x.argmax())]] if x.sum() < 0 else x
        except RuntimeError as error:
            raise error

    with pytest.warns(UserWarning, match="one path cannot be captured"):
        onnx_ops.export(program, (torch.ones(3),), verbose=False)


def test_a_path_that_the_example_takes_must_be_captured():
    def program(x, count):
        if count > 1:
            return x * [1, 2, 3][count]
        return x

    assert line_of(program, 2) in failure(program, randn(2), T(2))


def has_many_paths(x):
    taken = ""
    for step in range(20):
        taken += "a" if x[0] > step else "b"
    return x, taken


def differs_in_type(x):
    if x[0] > 0:
        return x.long()
    return x


def differs_in_structure(x):
    if x[0] > 0:
        return x, None
    return x, x


@pytest.mark.parametrize(
    "program, offset, advice",
    [
        pytest.param(has_many_paths, 3, "more than 128 paths", marks=pytest.mark.long),
        (differs_in_type, 1, "1-d int64"),
        (differs_in_structure, 1, "same structure"),
    ],
)
def test_what_cannot_be_joined_names_the_line_and_the_rewrite(program, offset, advice, capfd):
    text = failure(program, *SIGNS[0])
    assert line_of(program, offset) in text and advice in text and len(text.splitlines()) <= 5
    assert "def forward" not in "".join(capfd.readouterr())


def test_a_target_with_no_if():
    text = failure(lambda x: x if x[0] > 0 else -x, *SIGNS[0], target="tensorrt")
    assert "has no If" in text and "test_branches.py" in text and "torch.where" in text


def test_verify_names_the_sides_that_no_input_took():
    def program(x):
        if x[0] > 0:
            return x if x[1] > 0 else x * 2
        return -x

    exported = onnx_ops.export(program, SIGNS[0], verbose=False)
    assert onnx_ops.verify(program, exported, SIGNS, runs=1).untaken == ()
    report = onnx_ops.verify(program, exported, SIGNS[:1], runs=1)
    assert report and len(report.untaken) == 2
    assert all(
        f"no input took the false side of {__file__}:{program.__code__.co_firstlineno + n}" in str(report)
        for n in (1, 2)
    )


def random_program(seed):
    """Python source, so that its branches are those of a user's."""
    pick = random.Random(seed).choice
    tests = iter(
        random.Random(seed).sample(["s[0] > 0", "s[1] > 0", "s[2] > 0", "len(s[s > 0]) > 2", "a.sum() > 0"], 4)
    )
    steps = ["a = (a @ W[1]).tanh()", "b = b + a", "a = a * 2 - b", "b[1] = a[0]", "flag = not flag", "a, b = b, a"]
    steps += ["a = a.cos() if flag else a", "b = b.index_add(0, at, a[at])", "kept = a[a > 0]", "b = b + kept.sum()"]

    def block(depth):
        lines = []
        for _ in range(pick([2, 3])):
            lines.append(pick(steps))
            if depth < 2 and pick([True, True, False]) and (test := next(tests, None)):
                ending = pick([[], [], ["return b, kept"]])
                lines += [f"if {test}:", *("    " + line for line in [*block(depth + 1), *ending])]
                lines += pick([[], ["else:", "    " + pick(steps)]])
        return lines

    body = ["a, b, kept, flag, at = s * 1, s + 1, s[:2], False, T([1, 1, 3])", *block(0), "return a + b, kept"]
    names = {"W": W, "T": T}
    exec(compile("def program(s):\n    " + "\n    ".join(body), f"program_{seed}.py", "exec"), names)
    return names["program"]


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 6))])
def test_random_programs_match_on_every_path(seed, provider):
    check(random_program(seed), [*SIGNS, (T([-1.0, -2, -3, -4]),)], provider=provider, route="export")
