"""Models of kernel nodes, and what the specification says of each. It needs no torch, so a sanitizer can run it."""

import ctypes
import hashlib
import itertools
import sys

import numpy as np
import onnx
from onnxscript import ir

import onnx_ops
from onnx_ops import runtime, targets
from onnx_ops.passes.pipeline import complete_kernels
from tests.native import points, programs

TYPES = {"float": np.float32, "double": np.float64, "int32": np.int32, "int64": np.int64}
_ENDINGS = [
    f"{dtype}{gathered}{scaled}"
    for dtype, gathered, scaled in itertools.product(("float", "double"), ("", "_gathered"), ("", "_scaled"))
]
REDUCTIONS = [
    *(
        f"ReduceRows_{op}_{start}_{end}"
        for op in ("sum", "mean", "amax", "amin")
        for start in ("zeros", "onto", "over")
        for end in _ENDINGS
    ),
    *(f"ReduceGroups_{op}_{end}" for op in ("sum", "mean", "amax", "amin") for end in _ENDINGS),
]
ORDERINGS = [
    f"{kind}_{dtype}"
    for kind in ("Sort_ascending", "Sort_descending", "Search_left", "Search_right")
    for dtype in TYPES
]
REPEATS = [f"RepeatRows_{dtype}" for dtype in TYPES]
JOINS = [f"Join_{along}_{dtype}" for along in ("first", "last") for dtype in TYPES]
SCANS = [f"CumSum_{dtype}" for dtype in TYPES]
CHECKS = [f"Within{way}_{dtype}" for way in ("", "_ascending") for dtype in ("int32", "int64")]
NAMES = REDUCTIONS + ORDERINGS + REPEATS + JOINS + SCANS + CHECKS + points.NAMES


def _type_of(name):
    return TYPES[next(word for word in name.split("_") if word in TYPES)]


def model_of(calls, with_bodies=False):
    """Each call is a node's name and its arrays. Every size is left open, so that only the kernel can object."""
    graph = ir.Graph([], [], nodes=[], name="kernels", opset_imports={"": 18, "onnx_ops": 1})
    feed = {}
    for name, arrays in calls:
        values = [ir.val(f"{name}_{i}", ir.DataType.from_numpy(x.dtype), [None] * x.ndim) for i, x in enumerate(arrays)]
        feed |= {value.name: x for value, x in zip(values, arrays, strict=True)}
        dtype = np.int64 if name.startswith("S") or name in points.NAMES else bool if name in CHECKS else _type_of(name)
        result = ir.val(f"{name}_result", ir.DataType.from_numpy(np.dtype(dtype)))
        graph.inputs.extend(values)
        graph.append(ir.node(name, values, domain="onnx_ops", outputs=[result]))
        graph.outputs.append(result)
    model = ir.Model(graph, ir_version=8)
    if with_bodies:
        with targets.selected(targets.resolve("portable", kernels=True)):
            complete_kernels(model, is_ours=False)
    return ir.to_proto(model), feed


def run(name, arrays, provider="cpu", threads=2):
    model, feed = model_of([(name, arrays)])
    options = runtime.onnxruntime().SessionOptions()
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # each tensor then has edges that can be watched
    return runtime.run(runtime.session(model.SerializeToString(), provider, threads, options, kernels=True), feed)[0]


def _limits_and_numbers(random, rows):
    if rows.size and random.random() < 0.5:
        rows.flat[random.integers(rows.size)] = random.integers(-4, 5)
    lows = random.choice([[-3, -3, -3], [-3, 0, -3], [-3, -3, 0]])[: random.choice([1, 3])]
    return [np.array([*lows, 3]), rows]


def arguments(name, random, length=5, terms=9, width=6, spread="even", special=True):
    """Small whole numbers, whose sums are exact in any order."""
    return (
        points.arguments(name, random)
        if name in points.NAMES
        else _arguments(name, random, length, terms, width, spread, special)
    )


def _arguments(name, random, length, terms, width, spread, special):
    dtype = _type_of(name)

    def numbers(*shape, dtype=dtype):
        x = random.integers(-3, 4, shape).astype(dtype)
        if special and x.dtype.kind == "f":
            x = np.where(random.random(shape) < 0.02, random.choice([np.nan, np.inf, -np.inf, -0.0], shape), x)
        return x.astype(dtype)

    def index(x):
        return x.astype(random.choice([np.int32, np.int64]))

    if name.startswith(("Sort", "CumSum")):
        return [numbers(length, terms) * dtype(random.choice([1, 2**28]))]
    if name in CHECKS:
        return _limits_and_numbers(random, np.sort(numbers(3 * terms)).reshape(3, terms))
    if name in JOINS:
        return [numbers(count, width) if "first" in name else numbers(width, count) for count in (length, terms)]
    if name.startswith("Search"):
        return [np.sort(random.integers(-3, 4, (length, terms))).astype(dtype), numbers(length, width)]
    keys = random.integers(-length, max(length, 1), terms)
    keys = {
        "hubs": np.where(random.random(terms) < 0.9, length // 3, keys),
        "sorted": np.sort(keys % max(length, 1)),
    }.get(spread, keys)
    if name in REPEATS:
        bounds = np.searchsorted(np.sort(keys % max(length, 1)), np.arange(length + 1))
        return [bounds[-1:], bounds, numbers(length, width)]
    if "Groups" in name:
        keys = np.searchsorted(np.sort(keys % max(length, 1))[: terms - 1], np.arange(length + 1))
    start = numbers(length, width) if "onto" in name or "over" in name else np.array([length, width])
    rows = numbers(
        7 if "gathered" in name else terms,
        width,
        dtype=random.choice([dtype, np.float16 if "float" in name else dtype]),
    )
    heads = random.choice([n for n in (1, 2, 3, 4, width) if n and width % n == 0])
    extra = [index(random.integers(-7, 7, terms))] * ("gathered" in name)
    return [start, index(keys), rows, *extra, *[numbers(random.choice([1, terms]), heads)] * ("scaled" in name)]


def expected(name, arrays):
    kind, way = name.split("_")[:2]
    if kind == "Sort":
        ranks = np.unique(arrays[0], return_inverse=True, equal_nan=True)[1].reshape(arrays[0].shape)
        return np.argsort(-ranks if way == "descending" else ranks, kind="stable")
    if kind == "CumSum":
        with np.errstate(invalid="ignore"):
            return np.cumsum(arrays[0], 1, arrays[0].dtype)
    if kind == "Within":
        limits, rows = arrays
        ascends = way != "ascending" or (np.diff(rows.ravel()) >= 0).all()
        return np.array([ascends and ((limits[:-1, None] <= rows) & (rows <= limits[-1])).all()])
    if kind == "Join":
        return np.concatenate(arrays, 0 if way == "first" else -1)
    if kind == "Search":
        return np.array([np.searchsorted(*line, way) for line in zip(*arrays, strict=True)], np.int64).reshape(
            arrays[1].shape
        )
    repeats = kind == "RepeatRows"
    return (
        np.repeat(arrays[2], np.diff(arrays[1]), 0)
        if repeats
        else (points.expected if name in points.NAMES else _reduced)(name, arrays)
    )


def _reduced(name, arrays):
    start, keys, rows, *extra = arrays
    kind, way = name.split("_")[:2]
    dtype = _type_of(name)
    old = start if start.dtype.kind == "f" else np.zeros(start, dtype)
    rows = (rows[extra[0]] if "gathered" in name else rows).astype(dtype)
    combine, identity = {"amax": (np.maximum, -np.inf), "amin": (np.minimum, np.inf)}.get(way, (np.add, 0))
    with np.errstate(invalid="ignore", divide="ignore"):
        if "scaled" in name:
            rows = rows * np.repeat(extra[-1], rows.shape[1] // extra[-1].shape[1], 1)
        if kind == "ReduceGroups":
            rows, keys = rows[keys[0] : keys[-1]], np.repeat(np.arange(len(old)), np.diff(keys))
        totals, counts = old.copy() if "onto" in name else np.full_like(old, identity), np.zeros((len(old), 1), dtype)
        combine.at(totals, keys, rows)
        np.add.at(counts, keys, 1)
        totals = totals / (counts + ("onto" in name)) if way == "mean" else totals
    return totals if kind == "ReduceGroups" and way != "mean" else np.where(counts > 0, totals, old)


def check_sizes(names, provider="cpu"):
    """Sizes on both sides of each choice that a kernel makes."""
    random = np.random.default_rng(0)
    sizes = [
        (5, 9, 6),
        (0, 0, 3),
        (4, 0, 2),
        (3, 4, 0),
        (1, 1, 1),
        (3000, 40_000, 31),
        (50, 70_000, 3),
        (90_000, 900, 2),
    ]
    sizes += [(9, 9000, 48), (700, 30_000, 64), (9, 3000, 180)]
    for name in (name for name in names if name in points.NAMES):
        for arrays in points.of_many_sizes(name, random):
            np.testing.assert_array_equal(run(name, arrays, provider), expected(name, arrays), err_msg=name)
    for number, name in enumerate(name for name in names if name not in points.NAMES):
        for length, terms, width in (
            sizes if name not in REDUCTIONS else (sizes[number % 5], sizes[5 + number // 3 % 6])
        ):
            length = min(length, 100_000 // max(terms, 1)) if name.startswith(("S", "C")) else length
            arrays = arguments(
                name, random, length, terms, width, random.choice(["even", "hubs", "sorted"]), terms < 1000
            )
            np.testing.assert_allclose(run(name, arrays, provider), expected(name, arrays), rtol=1e-6, err_msg=name)


# A file that we write has the right types and ranks, so a body does not check them.
FIXED_BY_THE_FILE = {"must have an axis", "must be 1-d", "must be 2-d", "int32 or int64", "wrong type", "one number"}
FIXED_BY_THE_FILE |= {"same rank"}


def _unused_indices():
    """Bad ones, where there are no terms or no columns to use them for."""
    name, groups = "ReduceRows_sum_zeros_float_gathered_scaled", "ReduceGroups_sum_float_gathered"
    none, bad, rows = np.zeros(0, np.int64), np.array([-6]), np.ones((5, 2), np.float32)
    yield name, [np.array([5, 2]), none, rows, bad, rows[:0, :1]], "out of data bounds"
    yield name, [np.array([5, 0]), bad, rows[:, :0], np.array([0]), rows[:1, :1]], "out of data bounds"
    yield name, [np.array([5, 0]), np.array([0]), rows[:, :0], bad, rows[:1, :1]], "out of data bounds"
    yield groups, [np.array([1, 2]), np.array([0, 1]), rows, np.array([0, 9])], "out of data bounds"
    yield groups, [np.array([1, 0]), np.array([1, 0]), rows[:, :0], np.array([0])], "must ascend"
    yield "Join_first_float", [rows[:, :0], rows], "agree in their other axes"


def bad_calls():
    """Each with a part of its message."""
    yield from _unused_indices()
    yield from points.bad_calls()
    name, groups = "ReduceRows_sum_zeros_float_gathered_scaled", "ReduceGroups_sum_float"
    for length, terms, width in ((5, 9, 2), (5, 9, 24), (4000, 50_000, 24)):
        good = arguments(name, np.random.default_rng(0), length, terms, width)
        for position, value in ((1, length), (1, -length - 1), (3, 7), (3, -8), (1, 2**62), (3, -(2**63))):
            index = good[position].astype(np.int64)
            index[-2] = value
            yield name, [*good[:position], index, *good[position + 1 :]], f"{value} is out of data bounds"
    shape, keys, rows, sources, scale = good
    for position, x, cause in (
        (0, np.array([-1, 24]), "shape is invalid"),
        (0, np.array([4000, 2**62, 2**62]), "shape is invalid"),
        (0, np.array([], np.int64), "must have an axis"),
        (0, np.array([0, 24]), "has no rows"),
        (0, shape[None], "must be 1-d"),
        (1, keys[1:], "one for each destination"),
        (1, keys.astype(np.int8), "int32 or int64"),
        (2, rows[:, 1:], "as wide as"),
        (2, rows[:0], "out of data bounds"),
        (2, rows.astype(np.float64), "wrong type"),
        (3, sources[None], "must be 1-d"),
        (4, np.ones((2, 1), np.float32), "one for each term"),
        (4, np.ones((1, 5), np.float32), "must divide"),
        (4, np.ones((1, 0), np.float32), "must divide"),
        (4, scale.ravel(), "must be 2-d"),
    ):
        yield name, [*good[:position], x, *good[position + 1 :]], cause
    for bounds, cause in (
        ([0, 8, 7], "must ascend"),
        ([-1, 2, 3], "must ascend"),
        ([0, 2, 8], "must ascend"),
        ([0, 2], "one more bound"),
    ):
        yield groups, [np.array([2, 24]), np.array(bounds), rows], cause
    for total, bounds, cause in (
        ([-1], [0, 1, -1], "count is negative"),
        ([1], [0, 2, 1], "count is negative"),
        ([3], [0, 1, 2], "from 0 to"),
        ([3], [1, 2, 3], "from 0 to"),
        ([3], [0, 3], "one more bound"),
        ([3, 3], [0, 1, 3], "one number"),
    ):
        yield "RepeatRows_float", [np.array(total), np.array(bounds), np.ones((2, 3), np.float32)], cause
    yield "Join_first_float", [np.ones((2, 3), np.float32), np.ones((2, 4), np.float32)], "agree in their other axes"
    yield "Join_last_float", [np.ones((2, 3), np.float32), np.ones(2, np.float32)], "same rank"
    yield "Within_int64", [np.array([[0, 1]]), keys.astype(np.int64)], "must be 1-d"
    yield "Within_int64", [np.array([0, 0, 9]), np.ones((3, 1), np.int64)], "one for each row"
    yield "CumSum_float", [scale.ravel()], "must be 2-d"
    yield "Sort_ascending_float", [scale.ravel()], "must be 2-d"
    yield "Search_left_float", [np.ones((2, 3), np.float32), np.ones((3, 3), np.float32)], "equally many lines"


def check_refusals():
    for name, arrays, cause in bad_calls():
        try:
            run(name, arrays)
        except Exception as error:
            assert cause in str(error) and name in str(error), (cause, str(error))
        else:
            raise AssertionError(f"{name} accepted a call that should fail with: {cause}")


def feed_for(model, name, random):
    """Arguments for a stored node, in the types that the file declares."""
    types = {entry.name: entry.type.tensor_type.elem_type for entry in model.graph.input}
    return [
        x.astype(onnx.helper.tensor_dtype_to_np_dtype(types[f"{name}_{i}"]))
        for i, x in enumerate(arguments(name, random))
    ]


def vectors():
    """The instructions that the library uses in this process."""
    name = ctypes.CDLL(onnx_ops.kernels_path()).OnnxOpsVectors
    name.restype = ctypes.c_char_p
    return name().decode()


def digest():
    """Of sums whose bits depend on the order of their terms, and on any fused multiply-add."""
    random, total = np.random.default_rng(0), hashlib.sha256()
    for name in ("ReduceRows_sum_onto_float_gathered_scaled", "ReduceGroups_sum_double_scaled"):
        arrays = arguments(name, random, 300, 5000, 127)
        arrays = [random.random(x.shape).astype(x.dtype) if x.dtype.kind == "f" else x for x in arrays]
        total.update(run(name, arrays).tobytes())
    for seed in range(8):
        draft = programs.with_fractions(programs.Author(seed, [(300, 2000, 37)]).written())
        total.update(b"".join(x.tobytes() for x in programs.run(draft)))
    return total.hexdigest()[:12]


if __name__ == "__main__":
    runtime.onnxruntime().set_default_logger_severity(4)
    check_sizes(
        NAMES
        if "--all" in sys.argv
        else REDUCTIONS[::7] + ORDERINGS[::3] + REPEATS[:2] + JOINS[::5] + SCANS[::2] + CHECKS + points.NAMES[::2]
    )
    check_refusals()
    programs.check_random(range(400 if "--all" in sys.argv else 48))
    programs.check_damage(range(600 if "--all" in sys.argv else 40))
    programs.check_functions(np.float32)
    programs.check_functions(np.float64)
    print(f"the kernels passed with {vectors()} on ONNX Runtime {runtime.onnxruntime().__version__}; sums {digest()}")
