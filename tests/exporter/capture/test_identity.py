"""Python's `is` keeps its answer, though a symbol stands for a bool and a Loop's results are new objects."""

import pytest
import torch

import onnx_ops
from tests.exporter.capture import comparisons
from tests.helpers import assert_matches, check, export, op_types, run

POSITIVE = torch.arange(1.0, 7.0).view(2, 3)


def _of_a_size(x):
    return x + comparisons.is_true(len(x) > 2)


def _of_data(x):
    return x + comparisons.is_true((x[0, 0] > 0).item())


@pytest.mark.parametrize("function", [_of_a_size, _of_data])
def test_a_symbolic_bool_in_another_file(function, provider):
    check(function, [(-POSITIVE,), (POSITIVE.repeat(2, 1),)], provider=provider, route="export")


def _a_tensor_in_another_file(x):
    best = first = x.sum(0)
    for row in x[1:]:
        best = best + row
    return best + comparisons.are_one(best, first)


def _a_tuple(x):
    state = first = (x[0], x[0] * 2)
    for row in x[1:]:
        state = (state[1], state[0] + row)
    return state[0] + (state is first)


def _a_tuple_of_numbers(x):
    state = first = (0, 1)
    for _ in x[1:]:
        state = (state[1], state[0] + state[1])
    return x * state[1] + (state is first)


def _a_dict(x):
    state = first = {"total": x[0]}
    for row in x[1:]:
        state = {"total": state["total"] + row}
    return state["total"] + (state is first)


def _a_list(x):
    state = first = [x[0]]
    for row in x[1:]:
        state = [state[0] + row]
    return state[0] + (state is not first)


def _items_of_a_list(x):
    found = [row * 2 for row in x]
    return torch.stack(found) + (found[-1] is found[0])


@pytest.mark.parametrize(
    "function",
    [
        _a_tensor_in_another_file,
        _a_tuple,
        *(pytest.param(x, marks=pytest.mark.long) for x in (_a_tuple_of_numbers, _a_dict, _a_list, _items_of_a_list)),
    ],
)
def test_objects_that_are_one_for_a_single_row_keep_the_count_checked(function):
    runs = [(POSITIVE.repeat(2, 1),), (-POSITIVE.repeat(2, 1),), (POSITIVE[:1],)]
    with pytest.warns(onnx_ops.LimitedExportWarning, match="with `is`"):
        model = export(function, runs, route="export")
    assert_matches(model, function, runs[:2])
    with pytest.raises(Exception, match="the sizes must satisfy"):
        run(model, runs[2])


def test_a_comparison_of_other_objects_leaves_the_loop_converted(provider):
    def function(x):
        total, doubled = x.sum(0), x * 2
        for row in x:
            total = total * 0.5 + row
        return total + comparisons.are_one(x, doubled) + 2 * (total is not Ellipsis) + 4 * (total is x)

    runs = [(POSITIVE.repeat(2, 1),), (POSITIVE[:1],), (POSITIVE[:0],)]
    assert "Loop" in op_types(check(function, runs, provider=provider, route="export"))
