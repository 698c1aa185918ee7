"""The native library. .ci/run also builds it for CUDA and for the sanitizers."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import onnx_ops
from onnx_ops.formats import families
from tests.helpers import NATIVE
from tests.native import nodes

pytestmark = NATIVE
ROOT = Path(__file__).parents[2]


def test_the_specification_and_the_families_have_the_same_names():
    numbered = [
        f"EdgeProgram{version}_{dtype}_{number}"
        for version in ("", "V3")
        for dtype in ("float", "double")
        for number in range(64)
    ]
    assert sorted(nodes.NAMES + numbered) == sorted(families.by_name())


def test_both_packages_have_one_version():
    assert f'__version__ = "{onnx_ops.__version__}"' in (ROOT / "native/onnx_ops_kernels/__init__.py").read_text()


@pytest.mark.long
def test_every_kernel_follows_the_specification(provider):
    nodes.check_sizes(nodes.NAMES, provider)


def test_bad_indices_and_shapes_are_errors():
    nodes.check_refusals()


def supported_vectors():
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return ["neon"]
    features = np._core._multiarray_umath.__cpu_features__
    return ["sse2", *["avx2"] * features["AVX2"], *["avx512"] * features["AVX512BW"]]


@pytest.mark.long
@pytest.mark.parametrize("vectors", supported_vectors())
def test_each_kind_of_vectors_gives_the_same_bits(vectors):
    command, settings = [sys.executable, "-m", "tests.native.nodes"], os.environ | {"ONNX_OPS_VECTORS": vectors}
    done = subprocess.run(command, env=settings, cwd=ROOT, capture_output=True, text=True)
    assert re.fullmatch(f"the kernels passed with {vectors} .* sums {nodes.digest()}\n", done.stdout), done.stderr
    assert nodes.vectors() == supported_vectors()[-1]


@pytest.mark.parametrize("spread", ["even", "hubs", "sorted"])
@pytest.mark.parametrize("length, width", [(3000, 40), (6, 40), (3000, 1)])
def test_any_number_of_threads_gives_the_same_bits(spread, length, width):
    name, random = "ReduceRows_mean_onto_float_gathered_scaled", np.random.default_rng(0)
    arrays = nodes.arguments(name, random, length, 150_000, width, spread)
    arrays = [random.standard_normal(x.shape).astype(x.dtype) if x.dtype.kind == "f" else x for x in arrays]
    assert len({nodes.run(name, arrays, threads=threads).tobytes() for threads in (1, 2, 3, 16)}) == 1


def test_every_float16_is_read_exactly(provider):
    rows = np.arange(2**16, dtype=np.uint16).view(np.float16)[None]
    got = nodes.run("ReduceGroups_amax_float", [np.array(rows.shape), np.array([0, 1]), rows], provider)
    np.testing.assert_array_equal(got, rows.astype(np.float32))
