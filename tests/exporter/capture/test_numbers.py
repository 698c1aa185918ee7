"""Python's operators on sizes and on numbers from data: the file gives Python's answer, or it fails."""

import contextlib
import functools
import math
import operator

import pytest
import torch
from torch import randn

import onnx_ops
from tests.helpers import NAN, T, check, check_names, export, run

pytestmark = pytest.mark.filterwarnings("error::onnx_ops.errors.LimitedExportWarning")
LONG = pytest.mark.long


def at_lengths(*lengths):
    return [(randn(length),) for length in lengths]


def as_tensors(*numbers):
    return [torch.full((1,), x, dtype=torch.int64 if isinstance(x, int) else torch.float64) for x in numbers]


def test_integers_of_sizes(provider):
    def program(x):
        n = len(x)
        return as_tensors(n & 1, n & 6, 9 | n, n ^ 5, -n >> 1, n << 3, round(n, -1), n**3, n // 0.1, n // 1.5)

    check(program, at_lengths(10, 1, 3, 15, 25, 26), provider=provider, route="export")


def test_floats_of_data(provider):
    def program(x):
        number = x.item()
        return as_tensors(number // 2, number // 0.1, number % 0.5, number**2, (number - 2) ** -3)

    runs = [(T(x, dtype=torch.float64),) for x in (3.25, 1.0, -1.7, 1e30, NAN)]
    check(program, runs, provider=provider, route="export")


def test_a_remainder_of_floats_is_no_integer(provider):
    def program(x):
        return x + 1 if len(x) * 0.7 % 2 > 1.5 else x - 1

    check(program, at_lengths(3, 4, 5, 8), provider=provider, route="export")


def _integer_powers(x):
    base, exponent = x.tolist()
    return as_tensors(base ** abs(exponent), base**2, base**3, (base % 50) ** 11, 1 << (exponent % 63))


def _float_powers(x):
    number, steps = x[0].item(), int(x[1])
    root = abs(number) ** 0.5
    return as_tensors(root if root % 1 == 0 else 0.0, 0.5**steps, (-1.5) ** steps, number**2, (-number) ** 3)


def _roots(x):
    cube, fifth_power = map(abs, x.tolist())
    roots = cube ** (1 / 3), cube ** (2 / 3), fifth_power**0.2
    return as_tensors(*[math.floor(root) for root in roots], *[math.ceil(root) for root in roots])


def _logarithms(x):
    number = x.item()
    natural = math.log(number)
    return as_tensors(math.log2(number), math.log10(number), math.log(number, 2), natural / math.log(10))


INTEGER_PAIRS = [(3, 4), (0, 0), (0, 64), (-1, 1001), (-1, 64), (2, 62), (3, 39), (-7, 21), (2**20 + 1, 3)]
EXACT = {
    "integer powers": (_integer_powers, [T(x) for x in INTEGER_PAIRS + [(n, n % 11) for n in range(-40, 40)]]),
    "float powers": (_float_powers, [T([n * n, n % 20], dtype=torch.float64) for n in range(3, 40)]),
    "roots": (_roots, [T([n**3, (n % 80) ** 5], dtype=torch.float64) for n in range(2, 400)]),
    "logarithms": (_logarithms, [T(float(b**k), dtype=torch.float64) for b in (2, 10) for k in range(-70, 70, 3)]),
}


@pytest.mark.parametrize("name", EXACT)
def test_powers_and_logarithms_are_exact_where_int_would_show_the_last_bit(name, provider):
    program, inputs = EXACT[name]
    model = export(program, [(x,) for x in inputs], route="export")
    for x in inputs:
        assert torch.cat(run(model, (x,), provider)).tolist() == torch.cat(program(x)).tolist()


def test_the_nearest_powers_of_two_are_sizes(provider):
    def program(x):
        above, below = 2 ** math.ceil(math.log(len(x), 2)), 2 ** int(math.log2(len(x)))
        return torch.nn.functional.pad(x, (0, above - len(x))), x[:below]

    check(program, at_lengths(20, 1, 2, 7, 8, 9, 1024), provider=provider, route="export")


def test_bases_and_exponents_of_either_sign(provider):
    def program(x):
        count = int((x > 0).sum())
        return as_tensors(float((len(x) % 5 - 7) ** (len(x) % 4 - 2)), float(2 ** (count - 3)), (count - 50) ** -3)

    check(program, at_lengths(20, *range(1, 12)), provider=provider, route="export")


def _hash(x):
    code = 1
    for i in range(len(x)):
        code = code * 31 + i
    return as_tensors(code % 1000)


def _fibonacci(x):
    last, following = 1, 1
    for _ in x:
        last, following = following, last + following
    return as_tensors(last % 1000)


def _factorial(x):
    return as_tensors(functools.reduce(operator.mul, range(1, len(x) + 1), 1) % 1009)


def _powers_of_the_index(x):
    total = 0
    for i in range(len(x)):
        total = (total + 3**i) % 1009
    return as_tensors(total)


@pytest.mark.parametrize(
    "program, fitting, too_many",
    [
        (_hash, 12, 13),
        pytest.param(_fibonacci, 88, 92, marks=LONG),
        pytest.param(_factorial, 20, 21, marks=LONG),
        pytest.param(_powers_of_the_index, 40, 41, marks=LONG),
    ],
)
def test_an_integer_that_outgrows_int64_in_a_loop_is_an_error(program, fitting, too_many, provider):
    model = check(program, at_lengths(5, 0, fitting), provider=provider, route="export")
    with pytest.raises(Exception, match=r"a Python integer must not exceed 2\*\*\d+, because of .*test_numbers.py"):
        run(model, (randn(too_many),), provider)


def test_so_is_a_product_of_numbers_from_data(provider):
    def program(x):
        return as_tensors(int(x[0]) * int(x[1]) % 7)

    model = check(program, [(T([3, 4]),), (T([-(2**31), 2**30 + 1]),)], provider=provider, route="export")
    with pytest.raises(Exception, match="a Python integer must not exceed"):
        run(model, (T([-(2**40), 2**41 + 1]),), provider)


def test_a_size_as_an_exponent_limits_the_file(provider):
    with pytest.warns(onnx_ops.LimitedExportWarning, match="a Python integer must not exceed"):
        model = check(lambda x: as_tensors((1 << len(x)) % 7), at_lengths(5, 1, 62), provider=provider, route="export")
    with pytest.raises(Exception, match="a Python integer must not exceed"):
        run(model, (randn(63),), provider)


def test_arithmetic_on_shapes_and_counters_needs_no_check():
    def program(x):
        batch, height, width = x.shape
        count = 0
        for i in range(batch):
            count += 2 * i + width if i % 2 else 1
        return as_tensors(batch * height * width * 64, count + 1, height * height // (width + 1))

    model = check(program, [(randn(3, 4, 5),), (randn(2, 7, 6),)], route="export")
    assert not [name for name in check_names(model) if "Python" in name]


def _sum_of_reciprocals(n):
    return sum(1 / (i - 8) for i in range(n))


@pytest.mark.parametrize(
    "compute, bad_length, reason",
    [
        (lambda n: 1 / n, 0, "divided by zero"),
        pytest.param(lambda n: 100 // (n - 2), 2, "divided by zero", marks=LONG),
        pytest.param(lambda n: 7.5 % (n - 2), 2, "divided by zero", marks=LONG),
        pytest.param(_sum_of_reciprocals, 9, "divided by zero", marks=LONG),
        pytest.param(lambda n: n**-0.5, 0, "negative power", marks=LONG),
        pytest.param(lambda n: math.sqrt(n - 3), 2, "negative number", marks=LONG),
        pytest.param(lambda n: math.log(n - 3), 3, "within its domain", marks=LONG),
        pytest.param(lambda n: math.exp(n), 800, "within its domain and range", marks=LONG),
    ],
)
def test_an_error_that_python_would_catch_is_not_passed_over(compute, bad_length, reason, provider):
    def program(x):
        number = 5.0
        with contextlib.suppress(ArithmeticError, ValueError):
            number = compute(len(x))
        return as_tensors(number * 1.0)

    model = check(program, at_lengths(6, 4, 8), provider=provider, route="export")
    with pytest.raises(Exception, match=reason):
        run(model, (randn(bad_length),), provider)


def test_a_division_behind_a_test_serves_every_size(provider):
    def program(x):
        kept = len(x[x > 0])
        return as_tensors(1 / len(x) if len(x) else 0.0, 1 / max(len(x), 1), 1 / kept if kept else 0.0)

    check(program, [(T([1.0, -2.0, 3.0]),), (T([-1.0]),), (T([]),)], provider=provider, route="export")


def test_a_bool_from_a_size_or_from_data_is_true_or_false(provider):
    def of_a_size(x):
        is_long = len(x) > 2
        return x + 1 if is_long is False else x

    def of_data(x):
        return x + 1 if (x[0] > 0).item() is True else x

    for program in (of_a_size, of_data):
        check(program, [(T([-1.0, 2.0, 3.0]),), (T([1.0, 2.0]),)], provider=provider, route="export")


def test_max_and_min_of_tensors_keep_the_first_where_one_is_nan(provider):
    def program(x):
        a, b, c = x
        found = max(x), min(x), max(a, b), min([a, b, c]), max(0, a), min(b, 0.5), max(y * 2 for y in (c, b))
        return torch.stack([torch.as_tensor(y, dtype=x.dtype) for y in found])

    runs = [(T(x),) for x in ([1.0, 3, 2], [NAN, 1, 2], [1, NAN, 2], [-1, -2, NAN])]
    check(program, runs, provider=provider, route="export")


def test_equal_and_allclose_are_branches(provider):
    def program(a, b):
        is_close = len(a) > 0 and torch.allclose(a[:1], a[-1:], rtol=0, atol=0.1, equal_nan=True)
        return a.nansum() + torch.equal(a, b) + 2 * is_close + 4 * a.equal(b[None])

    pairs = [([1, 2], [1, 2, 3]), ([1, 2], [1, 2]), ([1, 1.05], [1, 3]), ([1], [1, 1]), ([], []), ([], [1])]
    runs = [tuple(T(x, dtype=torch.float32) for x in pair) for pair in [*pairs, ([NAN], [NAN])]]
    check(program, runs, provider=provider, route="export")
