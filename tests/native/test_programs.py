"""EdgeProgram in the library and as its standard body, both held against the specification."""

import dataclasses
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_ops import runtime
from tests.conftest import needs_cuda
from tests.helpers import NATIVE
from tests.nan_safety import assert_no_nan_in_spinning_scatters
from tests.native import programs

FILES = Path(__file__).parents[1] / "files"
BOTH_WAYS = [True, pytest.param(False, marks=NATIVE)]


@NATIVE
@pytest.mark.parametrize("seeds", [range(150), pytest.param(range(150, 600), marks=pytest.mark.long)], ids=str)
def test_random_programs_in_the_library(seeds, provider):
    programs.check_random(seeds, provider)


@NATIVE
@needs_cuda
@pytest.mark.parametrize("first", range(0, 320, 20))
def test_random_programs_compiled_for_cuda(first, monkeypatch):
    monkeypatch.setenv("ONNX_OPS_COMPILE", "always")
    programs.check_random(range(first, first + 20), "cuda")


def test_random_programs_through_their_bodies():
    programs.check_random(range(64), by_body=True)


@NATIVE
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_functions_keep_their_digits(dtype, provider):
    programs.check_functions(dtype, provider)


@NATIVE
def test_rounding_to_half_is_exact(provider):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with np.errstate(all="ignore"):
        ties = halves[1:] / 2 + halves[:-1] / 2
        x = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [65519.99, 65520, 1e38]])
        x, want = x.astype(np.float32), x.astype(np.float32).astype(np.float16)
    np.testing.assert_array_equal(programs.run(programs.of_one_function("half", x), provider)[0], want)


@NATIVE
def test_a_product_is_rounded_before_it_is_added():
    a, b = np.random.default_rng(0).normal(size=(2, 9, 50)).astype(np.float32)
    draft = programs.Draft(np.float32)
    product = draft.add(a * b, "mul", [draft.source("input", a), draft.source("input", b)])
    draft.add(0, "store", [draft.add(0, "add", [product, draft.source("input", -(a * b))])])
    assert not programs.run(draft)[0].any()


@NATIVE
@pytest.mark.parametrize("ending", ["sum", "sum_zeros"])
def test_a_product_is_rounded_before_it_is_summed(ending):
    a, b = np.random.default_rng(0).normal(size=(2, 8)).astype(np.float32)
    signs = np.float32([[1, -1], [-1, 1]])  # the terms cancel along both axes
    draft = programs.Draft(np.float32)
    negated = draft.add(0, "neg", [draft.source("input", np.kron(signs, a))])
    product = draft.add(0, "mul", [negated, draft.source("input", np.kron(abs(signs), b))])
    if ending == "sum":
        draft.add(0, "store", [draft.add(0, "sum", [product], [1])])
    else:
        shape, index = draft.source("shape", np.array([1, 16])), draft.source("index", np.array([0, 0]))
        draft.add(0, ending, [shape, index, product])
    assert not programs.run(draft)[0].any()


@NATIVE
@pytest.mark.long
def test_damage_is_an_error():
    programs.check_damage(range(150))


@NATIVE
@pytest.mark.parametrize(
    "text, cause",
    [
        ("input 1\nsin 0\nstore 1", "at step 1: its word is unknown"),  # in format 2
        ("input 1\nstore 0\nstore 0", "a store must be the only result"),
        ("input 1\nneg 1\nstore 1", "no earlier step"),
        ("input 1\nneg 0\nstore 0", "not used"),
        ("input 1\nneg 0", "not used"),
        ("input 6\nstore 0", "out of range"),
        ("input 2\nstore 0", "the rank that the program says"),
        ("input 1\ngather 0 0\nstore 1", "wrong kind"),
        ("input 1\nsum 0 1\nstore 1", "an axis that its operand lacks"),
        ("input 1\nreshape 0 1 1\nexpand 1 65536 65536\nstore 2", r"2\*\*28 elements"),
        ("input 1\n" + "neg 0\n" * 200, "only 128 steps"),
        (" " * 20_000, "too long"),
        ("", "must have 1 to 8 results"),
    ],
    ids=lambda x: x[:20],
)
def test_a_malformed_program_is_told_what_is_wrong(text, cause):
    with pytest.raises(Exception, match=cause):
        programs.run(programs.of_one_function("neg", np.ones(3, np.float32)), text=text)


@pytest.mark.parametrize("by_body", BOTH_WAYS)
@pytest.mark.parametrize("size", [(5, 9, 3), (5, 9, 0), (900, 4000, 16)])
def test_a_bad_index_is_an_error(size, by_body):
    for seed in range(4):
        draft = programs.Author(seed, [size]).written()
        for place in (place for place in draft.arrays if draft.steps[place].word == "index"):
            bad = draft.arrays[place].copy()
            bad.flat[-1] = size[0]
            with pytest.raises(Exception, match=r"out of data bounds|invalid indice|Out of range"):
                programs.run(dataclasses.replace(draft, arrays=draft.arrays | {place: bad}), by_body=by_body)


@NATIVE
@pytest.mark.parametrize("size", [(3000, 60_000, 20), (6, 60_000, 20), (3000, 90_000, 1)])
def test_any_number_of_threads_gives_the_same_bits(size):
    for seed, author in enumerate([programs.Author, programs.DenseAuthor] * 2):
        draft = programs.with_fractions(author(seed, [size]).written())
        assert len({b"".join(x.tobytes() for x in programs.run(draft, threads=n)) for n in (1, 2, 3, 16)}) == 1


@pytest.mark.parametrize("by_body", BOTH_WAYS)
@pytest.mark.parametrize("version", [pytest.param(2, marks=pytest.mark.long), 3])
def test_a_stored_file_still_runs(version, by_body, provider):
    """It has every word that its version added. Its inputs and results are stored beside it."""
    model, arrays = onnx.load(FILES / f"kernels_{version}.onnx"), dict(np.load(FILES / f"kernels_{version}.npz"))
    feed = {entry.name: arrays[entry.name] for entry in model.graph.input}
    assert_no_nan_in_spinning_scatters(model, feed)
    session = runtime.session(model.SerializeToString(), provider, kernels=not by_body)
    for entry, got in zip(model.graph.output, runtime.run(session, feed), strict=True):
        np.testing.assert_allclose(got, arrays[entry.name], rtol=1e-5, err_msg=entry.name)
