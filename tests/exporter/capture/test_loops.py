"""Python's loops become Loops, and give eager PyTorch's answer after no steps, a few and many."""

import functools
import importlib.util
import itertools
import math
import os
import queue
import time
import warnings

import pytest
import torch
from torch import nn, randint, randn, tensor

import onnx_ops
from onnx_ops.exporter.capture.control.bodies import Tracing
from tests.exporter.capture import random_loops
from tests.helpers import assert_matches, check, export, nodes, op_types, profiled_elements, run

PROGRAMS = {}
W = torch.linspace(-1, 1, 90).view(10, 3, 3).sin()


def rows(*counts):
    return [(randn(count, 3),) for count in counts]


def program(least=0, is_long=False):
    """It takes rows of three numbers, and `least` or more of them."""

    def register(function):
        PROGRAMS[function.__name__] = pytest.param(function, least, marks=[pytest.mark.long] * is_long)
        return function

    return register


@pytest.fixture
def captures(monkeypatch):
    """It gets an entry for each."""
    found, capture = [], torch.export.export
    monkeypatch.setattr(torch.export, "export", lambda *args, **named: found.append(1) or capture(*args, **named))
    return found


def converted(function, runs, provider="cpu", **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", onnx_ops.LimitedExportWarning)
        model = export(function, runs, route="export", **options)
    assert_matches(model, function, runs, provider, kernels=options.get("kernels", False))
    return model


@program()
def a_total_that_starts_as_a_number(x):
    total = 0.0
    for row in x:
        total = total + row.sum()
    return total


@program(least=1, is_long=True)
def variables_that_outlive_the_loop(x):
    state = None
    for step, row in enumerate(x):
        state = row if state is None else state * 0.5 + row
        scaled = state * step
    return (scaled + step).view(3) if len(x) else x.sum(0)


@program(is_long=True)
def a_best_that_may_stay_a_number(x):
    best, at = -1, None
    for row in x:
        if row[0] > best:
            best, at = row[0], row
    return x.sum(0) * best if at is None else at * best


@program(is_long=True)
def numbers_flags_and_a_counter_in_a_tensor(x):
    count, whole, fraction, is_first = tensor(0), 0, 0.5, True
    for _ in x:
        count += 1
        whole, fraction = whole + (10 if is_first is True else 2), fraction * 1.1
        is_first = False
    return x * count + whole + fraction


@program()
def rows_that_read_the_next(x):
    out = x.clone()
    for t in reversed(range(len(x) - 1)):
        out[t] += out[t + 1] * 0.5
    return out


@program()
def columns_and_overlapping_windows(x):
    columns, windows, state = x.new_zeros(3, len(x)), x.new_zeros(2 * len(x) + 1), x.new_zeros(3)
    for t in range(len(x)):
        columns[:, t] = state = state.tanh() + x[t]
        windows[2 * t : 2 * t + 3] += x[t]
    return columns, windows


@program(is_long=True)
def later_writes_win(x):
    out = x.new_zeros(4, 3)
    for row in x:
        out[row.argmax().item() - 1] = row
    return out


@program(is_long=True)
def a_table_by_nested_loops(x):
    n = len(x)
    products, costs = x.new_zeros(n, n), x.new_zeros(n + 1, n + 1)
    for i in range(n):
        for j in range(i):
            products[i, j] = x[i] @ x[j]
            costs[i + 1, j + 1] = torch.minimum(costs[i, j + 1], costs[i + 1, j]) + (x[i] - x[j]).abs().sum()
    return products, costs


@program()
def a_list_that_is_filtered_counted_and_read(x):
    kept = [x.new_zeros(3)]
    for row in x:
        if row[0] < 0:
            continue
        kept.append((row * len(kept) + kept[-1]).sin())
    return torch.stack(kept), kept[-1]


@program(is_long=True)
def a_list_that_is_read_anywhere(x):
    found = [x.sum(0), x.new_ones(3)]
    for i in range(len(x)):
        found.insert(0, (found[i] + found[-2] * x[i]).tanh())
    return torch.stack(found[1:])


@program(least=1, is_long=True)
def a_list_that_is_assigned_to(x):
    found = [None] * len(x)
    for i in reversed(range(len(x))):
        found[i] = x[i, x[i] > 0] * i
    return torch.cat(found)


def _extend(found, x):
    for row in x:
        found += [row, -row]


@program()
def a_list_that_the_caller_holds(x):
    found = [x.sum(0)]
    _extend(found, x)
    return torch.vstack(found) * len(found)


@program(is_long=True)
def break_else_and_return(x):
    for row in x:
        if row[1] > 2:
            return row * 2
        if row[0] > 1.5:
            break
    else:
        return x.sum(0)
    return row


@program()
def a_while_on_sizes_and_one_on_data(x):
    i, total = 0, x.new_zeros(3)
    while i < len(x) and x[i, 0] < 1.5:
        total, i = total + x[i], i + 1
    while len(x) > 1:
        x = x[::2] * 2
    return total * i, x


@program()
def a_loop_that_only_a_return_ends(x):
    while True:
        if (x := x / 2).abs().sum() < 1:
            return x


@program(least=1)
def greedy_suppression(x):
    order, kept = x[:, 0].argsort(), []
    while order.numel() > 0:
        kept.append(first := order[0])
        order = order[1:][(x[order[1:]] - x[first]).norm(dim=1) > 1.5]
    return torch.stack(kept)


@program(least=1, is_long=True)
def builtins_on_generators(x):
    product = functools.reduce(torch.maximum, map(torch.sin, x))
    return sum(row * i for i, row in enumerate(x)) + max(row[0] for row in x) + product * any(row[1] > 1 for row in x)


@program(least=1, is_long=True)
def nested_comprehensions_of_ragged_pieces(x):
    pairs = torch.stack([a * b for a in x for b in x[:3] if b[0] < 9])
    corners = [x[: i + 1, : i % 3 + 1] for i in range(len(x))]
    return pairs, torch.cat([corner.flatten() for corner in corners[::-1]])


@program(least=1, is_long=True)
def windows_and_pieces(x):
    windows = [x[4 * i : 4 * i + 4].softmax(0) for i in range(math.ceil(len(x) / 4))]
    padded = nn.utils.rnn.pad_sequence([part[part[:, 0] > 0] for part in x.split(2)], batch_first=True)
    return torch.cat(windows), padded


@program(least=1, is_long=True)
def groups_and_an_iterator(x):
    coming, found = iter(x), []
    for is_positive, group in itertools.groupby((x[:, 0] > 0).long().tolist()):
        found.append(next(coming) * len(list(group)) + is_positive)
    return torch.stack(found)


@program(least=1, is_long=True)
def attention_within_pieces_that_may_be_empty(x):
    lengths = torch.bincount((x[:, 0] > 0).long() * 2).tolist()
    return torch.cat([torch.nn.functional.scaled_dot_product_attention(x, x, x) for x in x[None].split(lengths, 1)], 1)


@program(is_long=True)
def a_time_limit(x):
    start, total = time.time(), x.sum(0)
    for row in x:
        total = total.sin() + row
        if time.time() - start > 0.5 + 0.01 * len(x):
            break
    return total


@program(is_long=True)
def a_product_of_ranges(x):
    out = torch.zeros_like(x)
    for row, column, width in itertools.product(range(0, len(x), 4), range(3), [1, 2]):
        tile = x[row : row + 4, column : column + width]
        out[row : row + 4, column : column + width] += tile - tile.mean()
    return out


@program()
def until_two_tensors_are_equal(x):
    while not torch.equal(spread := torch.maximum(x, x.roll(1, 0)), x):
        x = spread
    return x


@program(is_long=True)
def until_two_tensors_are_close(x):
    while not (nearer := x * 0.5 + 1).allclose(x, atol=1e-6):
        x = nearer
    return x


@program(is_long=True)
def the_bits_of_a_size(x):
    total, rest = x.sum(0), len(x)
    while rest:
        total = total.sin() if rest & 1 else total * 0.5
        rest >>= 1
    return total


@program(is_long=True)
def a_write_between_a_continue_and_a_break(x):
    out = torch.full_like(x, 7.0)
    for t in range(len(x)):
        if x[t, 1] > 1:
            continue
        out[t] = x[t] + (out[t - 1] if t else 0)
        if x[t, 0] > 1:
            break
    return out


@program()
def generators_read_what_their_consumer_changes(x):
    def shifted(row):
        return row * 0.1 + total.sin()

    total = torch.zeros(3)
    for step, row in enumerate(map(shifted, x), 1):
        total = row / step
    return total


@program(least=1, is_long=True)
def a_generator_stops_with_its_consumer(x):
    seen = []
    is_found = any(seen.append(row) or row[0] > 1 for row in x)
    return torch.stack(seen).sum(0) + is_found + next((i for i in range(len(x)) if x[i, 1] > 1), -1)


@program(least=1, is_long=True)
def a_generator_reads_the_list_that_it_extends(x):
    found = [row * 2 for row in x]
    found.extend(found[-1].sin() + row for row in x)
    return torch.stack(found), torch.tensor(list(map(int, x[:, 0].tolist())))


@program(is_long=True)
def a_nested_generator_with_a_break(x):
    total = torch.zeros(3)
    for step, gap in enumerate(a - b + total * 0.1 for a in x for b in x):
        if gap[0] > 3:
            break
        total = total * 0.5 + gap * step * 0.01
    else:
        total = -total
    return total


@program(least=1, is_long=True)
def assignments_to_the_list_that_it_runs_over(x):
    found = [row * 2 for row in x]
    found[0] = found[-1] + 1
    for place, row in enumerate(found):
        found[place] = row * place
    return torch.stack(found)


@program(least=1, is_long=True)
def keys_that_the_first_step_adds(x):
    held = {}
    for row in x:
        if "first" not in held:
            held["first"], held["total"] = row, row * 2
        held["total"] = held["total"] + held["first"]
    return torch.stack(list(held.values()))


@program(is_long=True)
def state_in_a_queue_and_on_a_tensor(x):
    total, waiting, holder = x.sum(0), queue.LifoQueue(), torch.zeros(1)
    holder.scale = 1.0
    waiting.put(1.0)
    for row in x:
        total = total * holder.scale + (number := waiting.get())
        waiting.put(number + 1 if row[0] > 0 else number)
        holder.scale *= 0.9
    return total


@program()
def bools_that_are_tested_with_is(x):
    total = x.sum(0)
    for is_positive in (x[:, 0] > 0).tolist():
        if is_positive is True:
            total = total.sin()
    return total


START, ORDER, TABLE = torch.ones(3), tensor([2, 0, 1]), torch.linspace(-1, 1, 150).view(50, 3)


@program()
def a_state_that_starts_as_a_global(x):
    best, found = START, [START]
    for row in x:
        best = torch.maximum(best, row)
        found.append(found[-1] + row[ORDER[0]])
    return best, torch.stack(found)


@program(is_long=True)
def the_rows_of_a_global(x):
    total = x.sum(0)
    for weights, row in zip(TABLE, x, strict=False):
        total = total * 0.5 + weights * row * max(ORDER)
    return total


@pytest.mark.parametrize("function, least", PROGRAMS.values(), ids=PROGRAMS)
def test_at_any_count(function, least, provider):
    model = converted(function, rows(5, *range(least, 3), 14, 40), provider)
    assert "Loop" in op_types(model)


@pytest.mark.parametrize("seed", range(1, 1 + int(os.environ.get("ONNX_OPS_LOOPS", 3))))
def test_random_programs(seed, tmp_path, provider):
    (file := tmp_path / "generated.py").write_text(random_loops.text_of(seed))
    specification = importlib.util.spec_from_file_location("generated", file)
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    assert "Loop" in op_types(check(module.program, rows(5, 0, 1, 2, 13), provider=provider, route="export"))


def test_pieces_of_any_sizes_over_many_blocks(provider):
    def selected(x):
        found = [x.new_zeros(1)]
        for row in x:
            if row[0] > 7:
                break
            found.append(row[row > 0])
        return torch.cat(found)

    runs = rows(3, 0, 255, 256, 257, 1200, 1200)
    runs[-1][0][600, 0] = 8
    converted(selected, runs, provider)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.by_name = nn.ModuleDict({f"expert_{i}": nn.Linear(3, 3) for i in range(3)})
        self.by_number = nn.ModuleList(nn.Linear(3, 3) for _ in range(5))

    def forward(self, x, choices, is_by_name=False):
        out = torch.zeros_like(x)
        for e in choices.unique():
            (mine,) = torch.where(choices == e)
            out.index_add_(0, mine, (self.by_name[f"expert_{e}"] if is_by_name else self.by_number[e])(x[mine]))
        return out


@pytest.mark.parametrize("is_by_name, count", [(True, 3), pytest.param(False, 5, marks=pytest.mark.long)])
def test_a_number_from_data_picks_a_module(is_by_name, count, provider):
    experts = functools.partial(Experts().eval(), is_by_name=is_by_name)
    model = converted(experts, [(randn(n, 3), randint(count, (n,))) for n in (2, 0, 40)], provider)
    with pytest.raises(Exception, match="test_loops"):
        run(model, (randn(1, 3), tensor([count])))


def test_state_in_attributes_and_dicts_is_carried_and_put_back():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.state = nn.LSTMCell(3, 4), None

        def forward(self, x):
            self.state, log = (x.new_zeros(1, 4), x.new_zeros(1, 4)), {"steps": 1, "states": [x.new_ones(1, 4)]}
            for row in x[:, None]:
                self.state = self.cell(row, self.state)
                log["steps"] += 1
                log["states"].append(self.state[0])
            return torch.cat(log["states"]) / log["steps"]

    runs = rows(5, 0, 9)
    model = export(module := Recurrent().eval(), runs, route="export")
    assert module.state is None and "Loop" in op_types(model)
    assert_matches(model, module, runs)


def test_lists_of_an_unknown_length_are_sequences():
    def listed(x):
        return [row[row > 0] for row in x], x.sum(), list(x * 2), x.argmax(1).tolist()

    exported = onnx_ops.export(listed, (randn(4, 3),), dynamic_shapes=({0: "n"},), verbose=False)
    assert onnx_ops.verify(listed, exported, rows(4, 0, 1, 9), runs=1)
    (x,) = rows(6)[0]
    got, want = exported(x), listed(x)
    torch.testing.assert_close(got[:3], want[:3])
    assert got[3].tolist() == want[3]


def test_verify_names_the_sides_within_a_loop_that_no_step_took():
    function, ones = a_list_that_is_filtered_counted_and_read, torch.ones(4, 3)
    exported = onnx_ops.export(function, (ones,), dynamic_shapes=({0: "n"},), verbose=False)
    (side,) = onnx_ops.verify(function, exported, [(ones,), (ones[:0],)], runs=1).untaken
    assert side.startswith("the true side") and side.endswith("if row[0] < 0:")
    assert not onnx_ops.verify(function, exported, [(torch.cat([ones, -ones]),)], runs=1).untaken


def _for(x, count):
    found = []
    for step in range(count):
        found.append(x := (x @ W[0]).tanh() + step / count)
    return torch.stack(found, 1)


def _while(x, count):
    while count:
        x, count = x.sin() + 0.1, count - 1
    return x


@pytest.mark.parametrize("function", [_for, _while])
def test_a_long_fixed_count_is_rolled(function):
    short, long = (converted(functools.partial(function, count=count), rows(2, 4)) for count in (200, 2000))
    assert len(op_types(short)) == len(op_types(long)) < 50


def test_a_short_one_is_unrolled_and_so_are_steps_that_differ():
    layers = [functools.partial(torch.add, other=step) for step in range(30)]

    def unlike(x):
        for step in range(30):
            x = layers[step](x)
        return _for(x, 3)

    assert "Loop" not in op_types(converted(unlike, rows(2, 4)))


@pytest.mark.parametrize("function", [rows_that_read_the_next, columns_and_overlapping_windows])
def test_a_write_to_a_row_takes_the_time_of_that_row(function, tmp_path):
    model = export(function, rows(5, 6), route="export")
    few, many = (sum(profiled_elements(model, {"input_0": randn(count, 3).numpy()}, tmp_path)) for count in (100, 400))
    assert many < 4.2 * few


def test_checks_and_kernels_work_within_a_body(provider):
    def spread(x, edges, steps):
        for _ in range(steps):
            assert x.abs().max() < 1e6
            x = torch.zeros_like(x).index_add(0, edges[1], x[edges[0]].relu() * 0.1)
        return x

    runs = [(randn(n, 8), randint(n, (2, 9 * n)), tensor(steps)) for n, steps in ((50, 2), (90, 0), (70, 5))]
    model = converted(spread, runs, provider, kernels=True)
    (loop,) = (node for node in model.graph.node if node.op_type == "Loop")
    assert any(node.domain == "onnx_ops" for node in nodes(loop.attribute[0].g))
    with pytest.raises(Exception, match=r"assert x\.abs"):
        run(model, (runs[0][0] * 1e9, *runs[0][1:]))


def test_torchs_own_control_flow_gets_our_rewrites_and_branches(provider):
    def step(x):
        kept = x[x[:, 0] > 0]
        return x - kept.mean(0) + 0.1 if len(kept) > 1 else x + 0.1

    def by_torch(x):
        if not torch.compiler.is_exporting():
            return step(step(x)) if x.sum() > 0 else x.cos()
        looped = lambda x: torch.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, step(x)), (tensor(0), x))[1]  # noqa: E731
        return torch.cond(x.sum() > 0, looped, lambda x: x.cos(), (x,))

    converted(by_torch, [(randn(n, 3) + shift,) for n in (4, 1, 9) for shift in (1, -1)], provider)


# What is not converted


def _appends_what_it_then_changes(x):
    state, found = x.sum(0), []
    for row in x:
        state += row
        found.append(state)
        state = state if row[0] > 0 else state * 2
    return torch.stack(found)


def _changes_what_may_be_its_start(x):
    state = start = x.sum(0)
    for row in x[1:]:
        state = state + row
    state += 1
    return state * start


def _fills_a_set(x):
    seen = set()
    for i in range(len(x)):
        seen.add(len(seen))
        x = x * 0.5 + i
    return x * len(seen)


def _advances_an_iterator(x):
    coming = iter({1: 0, 2: 0, 4: 0, 8: 0, 9: 0})
    return torch.stack([row * next(coming) for row in x])


def _changes_an_item(x):
    found = [{"row": row} for row in x]
    for entry in found:
        entry["row"] = entry["row"] * 2 if entry["row"][0] > 1.5 else entry["row"]
    return torch.stack([entry["row"] for entry in found])


def _zips_a_generator(x):
    total = torch.zeros(3)
    for a, b in zip((row + total for row in x), x, strict=True):
        total = a * b
    return total


def _reads_a_text(x):
    return torch.stack([row * len(str(i * 5)) for i, row in enumerate(x)])


@pytest.mark.parametrize(
    "function, reason",
    [
        pytest.param(_appends_what_it_then_changes, "another name may stand for it", marks=pytest.mark.long),
        (_changes_what_may_be_its_start, "another name may stand for it"),
        pytest.param(_changes_an_item, "an item of a list", marks=pytest.mark.long),
        (_fills_a_set, "it changes the set `seen`"),
        (_advances_an_iterator, "the iterator `coming`"),
        (_zips_a_generator, "all of its items at once"),
        (_reads_a_text, "needs the value of a number"),
    ],
)
def test_what_cannot_be_proved_keeps_a_check_on_its_count(function, reason):
    runs = rows(3, 3, 4)
    with pytest.warns(onnx_ops.LimitedExportWarning, match=f"(?s)no Loop was made.*{reason}.*test_loops.py"):
        model = export(function, runs, route="export")
    assert_matches(model, function, runs[:2])
    with pytest.raises(Exception, match="the sizes must satisfy"):
        run(model, runs[2])


def _assigns_ahead(x):
    total, found = x[0], [row * 2 for row in x]
    for row in found:
        total = total * 0.5 + row
        if row[0] > 0:
            found[-1] = row * 3
    return total


def _appends_to_what_it_enumerates(x):
    total, found = x[0], [row * 2 for row in x]
    for step, row in enumerate(found):
        total = total * 0.5 + row
        if step == 0 and row[0] > 0:
            found.append(row - 1)
    return total


def _changes_a_list_after_zipping_it(x):
    found = [row * 2 for row in x]
    pairs = zip(found, x, strict=True)
    found[0] = found[0] + found[0].relu()
    return torch.stack([a + b for a, b in pairs])


def _reorders_a_dict(x):
    held = {"one": x[0], "other": x[0] * 2}
    for row in x:
        if row[0] > 0:
            held["one"] = held.pop("one")
    return torch.stack(list(held.values()))


def _groups_by_what_it_changes(x):
    def key(number):
        return int(number > least)

    total, least = x[0], 0
    for is_above, _ in itertools.groupby((x[:, 0] * 3).long().tolist(), key):
        total, least = total * 0.5 + is_above, least + 9 * is_above
    return total


def _compares_tensors_with_is(x):
    total, last = x[0], (best := x[0] * 2)
    for row in x:
        total = total + (1 if best is not last else 0)
        last, best = best, row * 2 if row[0] > 0 else best
    return total


def _sets_the_default_dtype(x):
    total = x[0].double()
    for row in x:
        total = total + (tensor(1e8 + 1) - 1e8)
        if row[0] > 0:
            torch.set_default_dtype(torch.float64)
    torch.set_default_dtype(torch.float32)
    return total


@pytest.mark.parametrize(
    "function",
    [
        _assigns_ahead,
        pytest.param(_appends_to_what_it_enumerates, marks=pytest.mark.long),
        pytest.param(_changes_a_list_after_zipping_it, marks=pytest.mark.long),
        pytest.param(_reorders_a_dict, marks=pytest.mark.long),
        pytest.param(_groups_by_what_it_changes, marks=pytest.mark.long),
        pytest.param(_compares_tensors_with_is, marks=pytest.mark.long),
        pytest.param(_sets_the_default_dtype, marks=pytest.mark.long),
    ],
)
def test_a_loop_is_not_converted_just_because_the_example_would_match(function):
    positive = torch.arange(1.0, 7.0).view(2, 3)
    runs = [(-positive,), (positive,), (positive.repeat(2, 1),)]
    with pytest.warns(onnx_ops.LimitedExportWarning):
        model = export(function, runs, route="export")
    assert_matches(model, function, runs[:2])
    with pytest.raises(Exception, match="the sizes must satisfy"):
        run(model, runs[2])


@pytest.mark.long
def test_branches_that_cannot_meet_again_are_given_up_without_trying_each_block_for_each_path(monkeypatch):
    def function(x):
        total = start = x.sum(0)
        for step in range(9):
            if x[0, step % 3] > step:
                total = total * 1.5
        total += 1
        return total, start

    traced, trace = [], Tracing._path
    monkeypatch.setattr(Tracing, "_path", lambda *args: traced.append(1) or trace(*args))
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"more than 128 paths.*\n  at .*: if x\[0"):
        export(function, rows(3), route="export")
    assert len(traced) < 4 * 128


def test_with_a_count_from_data_that_is_a_quick_error_that_names_the_line(captures):
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"changes the set `seen`.\n  at .*: for i in range\(len"):
        export(lambda x: _fills_a_set(x[x[:, 0] > 0]), rows(4), route="export")
    assert len(captures) == 2  # the second has the converted code


def test_layers_that_share_a_body_each_read_their_own_constant(provider):
    class Layer(nn.Module):
        def __init__(self, count):
            super().__init__()
            self.counts = tensor([count, 0])  # not a buffer

        def forward(self, x):
            return torch.stack([row * self.counts[0].item() + row[: self.counts[0]].sum() + 1 for row in x])

    converted(nn.Sequential(*map(Layer, (1, 2, 3, 1))).eval(), rows(4, 1, 9), provider)


def test_a_body_keeps_the_check_that_a_like_one_does_not_need():
    def column(x, k):
        return torch.stack([row.index_select(0, torch.arange(k, k + 1)) for row in x])

    def function(x, numbers):
        known = numbers[0].item()
        torch._check(known >= 0)
        return column(x, known), column(x * 2, known), column(x * 3, numbers[1].item())

    model = converted(function, [(randn(count, 3), tensor([1, 2])) for count in (4, 2)])
    with pytest.raises(Exception, match="index_select: an index is negative"):
        run(model, (randn(2, 3), tensor([1, -1])))


def test_a_vector_that_grows_until_a_break(provider):
    def function(words):
        for _ in range(100):
            words = torch.cat([words, (words.sum() * 3 % 7)[None]])
            if words[-1] < 2:
                break
        return words

    assert "Loop" in op_types(converted(function, [(tensor(x),) for x in ([2, 1, 6], [1], [3, 3], [5, 0])], provider))


def test_a_long_loop_over_a_global_is_rolled():
    def function(x):
        for weights in TABLE:
            x = x * 0.5 + weights
        return x

    assert "Loop" in op_types(converted(function, rows(4, 0, 2)))


def test_code_without_source_keeps_a_check():
    function = eval("lambda x: torch.stack([row * 2 for row in x])")
    with pytest.warns(onnx_ops.LimitedExportWarning, match="its source code is not available"):
        check(function, rows(3), route="export", dynamic_shapes=(({0: torch.export.Dim.DYNAMIC},),))


# Branches


def _in_turn(x):
    for step in range(12):
        if x.sum() > step - 6:  # noqa: SIM108
            x = x - 0.3
        else:
            x = x * 0.9 + 0.1
    return x


def _skipping(x):
    out, choices = torch.zeros_like(x), x.abs().sum(1).mul(7).long() % 8
    for expert in range(8):
        if len(mine := (choices == expert).nonzero()[:, 0]) == 0:
            continue
        out[mine] = x[mine] @ W[expert]
    return out


class _Returning(nn.Linear):
    def forward(self, x):
        if x.mean() > 0:
            return super().forward(x)
        return x + 1


def _for_each_row(x):
    return [row.topk(2).values if (row > 0).sum() > 1 else row[row > 0] for row in x.sum(0).sin() * W.flatten(0, 1)[:9]]


@pytest.mark.parametrize(
    "make, count",
    [
        pytest.param(lambda: _in_turn, 12, marks=pytest.mark.long),
        pytest.param(lambda: _skipping, 8, marks=pytest.mark.long),
        (lambda: nn.Sequential(*(_Returning(3, 3) for _ in range(10))), 10),
        (lambda: _for_each_row, 9),
    ],
)
def test_independent_branches_cost_the_sum_of_their_sides(make, count, provider, captures):
    model = converted(make(), rows(5, 1, 2, 9), provider)
    assert len(captures) <= 3
    assert count <= op_types(model).count("If") <= 2 * count
