"""Random programs for EdgeProgram, and what the specification says of each. It needs no torch."""

import dataclasses
import math

import numpy as np
from onnxscript import ir

from onnx_ops import runtime
from onnx_ops.formats.families import Edges
from onnx_ops.formats.programs import Program, Step
from onnx_ops.kernels import bodies, steps
from onnx_ops.targets import resolve

# On small whole numbers these give the same bits in any implementation.
EXACT = {
    "neg": np.negative,
    "abs": np.abs,
    "relu": lambda a: np.maximum(a, 0),
    "half": lambda a: a.astype(np.float16).astype(a.dtype),
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "max": lambda a, b: np.maximum(a, b),
    "min": lambda a, b: np.minimum(a, b),
    "leaky_relu": lambda a, b: np.where(a > 0, a, a * b),
    "less": lambda a, b: (a < b).astype(a.dtype),
    "less_or_equal": lambda a, b: (a <= b).astype(a.dtype),
    "equal": lambda a, b: (a == b).astype(a.dtype),
    "where": lambda a, b, c: np.where(a != 0, b, c),
}
ROUNDED = {
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "sin": np.sin,
    "cos": np.cos,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    "tanh": np.tanh,
    "sigmoid": lambda a: 1 / (1 + np.exp(-a)),
    "softplus": lambda a: np.maximum(a, 0) + np.log1p(np.exp(-abs(a))),
    "elu": lambda a: np.where(a < 0, np.expm1(a), a),
    "div": lambda a, b: a / b,
    "pow": lambda a, b: a**b,
}
SIZES = [(5, 9, 3), (4, 0, 2), (1, 1, 1), (7, 300, 17), (3000, 9000, 1), (900, 4000, 16), (3, 40, 1100), (5, 9, 0)]
SIZES += [(6, 37, 64), (5, 22, 96), (4, 7, 11)]  # runs that are taken four pieces, two and none at a time


def arity(function):
    return function.__code__.co_argcount if hasattr(function, "__code__") else 1


@dataclasses.dataclass
class Draft:
    """A program, with the value of each step for its inputs."""

    dtype: type
    steps: list = dataclasses.field(default_factory=list)
    values: list = dataclasses.field(default_factory=list)
    arrays: dict = dataclasses.field(default_factory=dict)  # by the step that reads each

    def add(self, value, word, operands=(), numbers=()):
        self.steps.append(Step(word, tuple(map(int, operands)), tuple(map(int, numbers))))
        self.values.append(np.asarray(value))
        return len(self.steps) - 1

    def source(self, word, array):
        self.arrays[len(self.steps)] = array
        numbers = {"input": [array.ndim], "index": [], "indices": [], "shape": [array.size]}[word]
        return self.add(array.astype(self.dtype) if word == "input" else array, word, (), numbers)

    def used(self):
        """Without the steps that no result needs."""
        needed = {place for place, step in enumerate(self.steps) if step.is_result}
        for place in reversed(range(len(self.steps))):
            needed.update(self.steps[place].operands if place in needed else ())
        places = {old: new for new, old in enumerate(sorted(needed))}
        steps = [self.steps[old] for old in places]
        steps = [dataclasses.replace(x, operands=tuple(places[old] for old in x.operands)) for x in steps]
        arrays = {places[old]: array for old, array in self.arrays.items() if old in places}
        return Draft(self.dtype, steps, [self.values[old] for old in places], arrays)

    @property
    def program(self):
        return Program(ir.DataType.from_numpy(np.dtype(self.dtype)), tuple(self.steps))

    @property
    def inputs(self):
        shapes = [x for place, x in self.arrays.items() if self.steps[place].word == "shape"]
        others = [x for place, x in self.arrays.items() if self.steps[place].word != "shape"]
        return [np.concatenate([np.zeros(0, np.int64), *shapes]), *others]

    @property
    def results(self):
        return [value for step, value in zip(self.steps, self.values, strict=True) if step.is_result]


class Author:
    """Writes one random program. Every value that it computes on has the shape [edges, heads, width], or broadcasts."""

    def __init__(self, seed, sizes=SIZES):
        self.random = np.random.default_rng(seed)
        self.draft = Draft(self.pick([np.float32, np.float32, np.float64]))
        self.nodes, self.edges, self.width = sizes[seed % len(sizes)]
        self.heads, self.has_specials = self.pick([1, 2, 3]), self.edges < 1000
        self.indices = [self.draft.source("index", self.positions()) for _ in range(2)]
        self.draft.arrays[len(self.draft.steps)] = pairs = np.stack([self.positions(), self.positions()])
        self.indices.append(self.draft.add(pairs[1], "index", (), [1]))
        self.terms = [self.gather()]

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def numbers(self, shape, dtype):
        x = self.random.integers(-2, 3, shape).astype(np.float64)
        specials = self.random.choice([np.nan, np.inf, -np.inf], shape)
        return np.where(self.has_specials & (self.random.random(shape) < 0.01), specials, x).astype(dtype)

    def positions(self):
        x = self.random.integers(-self.nodes, self.nodes, self.edges)
        hubs = np.where(self.random.random(self.edges) < 0.7, 0, x)
        return self.pick([x, hubs, np.sort(x % self.nodes)]).astype(self.pick([np.int32, np.int64]))

    def tensor(self, count):
        row = self.pick([(self.heads, self.width)] * 3 + [(self.heads, 1), (1, self.width), (1, 1)])
        dtype = self.pick([self.draft.dtype] * 4 + [np.float16, np.bool_])
        return self.draft.source("input", self.numbers((count, *row), dtype))

    def gather(self):
        table, index = self.tensor(self.nodes), self.pick(self.indices)
        return self.draft.add(self.draft.values[table][self.draft.values[index]], "gather", (table, index))

    def operand(self):
        ways = [self.gather, lambda: self.tensor(self.edges), lambda: self.tensor(1), lambda: self.pick(self.terms)]
        return self.pick([*ways, lambda: self.draft.source("input", self.numbers((), self.draft.dtype))])()

    def function(self, last):
        word = self.pick([*(word for word in EXACT if word != "half" or self.draft.dtype == np.float32), "mul"])
        operands = self.random.permutation([last, *(self.operand() for _ in range(arity(EXACT[word]) - 1))])
        operands = [last, *operands[operands != last], last][:2] if word == "leaky_relu" else operands
        return self.draft.add(EXACT[word](*(self.draft.values[x] for x in operands)), word, operands)

    def total(self, last):
        axis = self.pick([1, 2, 2])
        return self.draft.add(self.draft.values[last].sum(axis, keepdims=True), "sum", [last], [axis])

    def distance(self, last):
        draft, other = self.draft, self.operand()
        apart = draft.add(draft.values[last] - draft.values[other], "sub", [last, other])
        word, operands = self.pick([("abs", [apart]), ("mul", [apart, apart])])
        return self.total(draft.add(EXACT[word](*(draft.values[x] for x in operands)), word, operands))

    def rotated(self, last):
        """Two slices, joined the other way round."""
        axis, x, add = self.pick([1, 2]), self.draft.values[last], self.draft.add
        cut = self.random.integers(x.shape[axis] + 1)
        front, back = np.split(x, [cut], axis)
        parts = add(back, "slice", [last], [axis, cut, 2**31 - 1]), add(front, "slice", [last], [axis, 0, cut])
        return add(np.concatenate([back, front], axis), "join", parts, [axis])

    def reshaped(self, last):
        x = self.draft.values[last]
        if not x.size:
            return last
        turned = self.draft.add(x.reshape(len(x), x.shape[2], 1, x.shape[1]), "reshape", [last], [-2, 1, x.shape[1]])
        return self.draft.add(x, "reshape", [turned], [-3, -1])

    def expanded(self, last):
        x = self.draft.values[last]
        return self.draft.add(np.repeat(x, self.heads // x.shape[1], 1), "expand", [last], [self.heads, 1])

    def reduce(self, term):
        draft, index = self.draft, self.pick(self.indices)
        how, manner = self.pick(["sum", "sum", "mean", "amax", "amin"]), self.pick(["zeros", "onto", "over"])
        shape = (self.nodes, *draft.values[term].shape[1:])
        old = np.zeros(shape, draft.dtype) if manner == "zeros" else self.numbers(shape, draft.dtype)
        start = draft.source("shape", np.array(shape)) if manner == "zeros" else draft.source("input", old)
        combine, identity = {"amax": (np.maximum, -np.inf), "amin": (np.minimum, np.inf)}.get(how, (np.add, 0))
        totals, counts = old.copy() if manner == "onto" else np.full_like(old, identity), np.zeros((self.nodes, 1, 1))
        combine.at(totals, draft.values[index], draft.values[term])
        np.add.at(counts, draft.values[index], 1)
        totals = totals / (counts + (manner == "onto")) if how == "mean" else totals
        draft.add(np.where(counts > 0, totals, old), f"{how}_{manner}", (start, index, term))

    def store(self, term):
        self.draft.add(self.draft.values[term], "store", [term])

    def ways(self):
        return [self.function] * 6 + [self.total, self.distance, self.rotated, self.reshaped, self.expanded]

    def finish(self):
        if count := self.pick([0, 1, 1, 3, 8]):
            for term in [self.terms[-1], *(self.pick(self.terms) for _ in range(count - 1))]:
                self.reduce(term)
        else:
            self.store(self.terms[-1])

    def written(self):
        with np.errstate(all="ignore"):
            for _ in range(self.pick([1, 3, 6, 20])):
                made = self.pick(self.ways())(self.terms[-1])
                x = self.draft.values[made]
                if (
                    abs(x[np.isfinite(x)]).max(initial=0) <= 500 and not (x[np.isfinite(x)] * 4 % 1).any()
                ):  # so that every sum is exact
                    self.terms.append(made)
            self.finish()
        return self.draft.used()


class DenseAuthor(Author):
    """It also takes the steps of format 3. Those that change the shape of a row go on until it broadcasts again."""

    def step(self, word, function, operands, numbers=()):
        return self.draft.add(function(*(self.draft.values[x] for x in operands)), word, operands, numbers)

    def extreme(self, last):
        word, axis = self.pick(["amax", "amin"]), self.pick([1, 2])
        function, identity = (np.max, -np.inf) if word == "amax" else (np.min, np.inf)
        return self.step(word, lambda x: function(x, axis, keepdims=True, initial=identity), [last], [axis])

    def transposed(self, last, order=(2, 1)):
        return self.step("transpose", lambda x: x.transpose(0, *order), [last], order)

    def matrix(self, rows, columns):
        """Shared by all edges, gathered, or computed."""
        count = self.pick([1, 1, self.nodes] if self.edges * rows * columns < 10**6 else [1])
        sparse = np.where(self.random.random((count, rows, columns)) * rows < 3, 1, 0)
        with np.errstate(invalid="ignore"):
            array = (self.numbers(sparse.shape, np.float64) * sparse).astype(
                self.pick([self.draft.dtype] * 3 + [np.float16])
            )
        matrix = self.draft.source("input", array)
        matrix = matrix if count == 1 else self.step("gather", lambda x, at: x[at], [matrix, self.pick(self.indices)])
        return self.pick([lambda: matrix] * 3 + [lambda: self.step("neg", np.negative, [matrix])])()

    def product(self, rows, columns):
        matrix = self.matrix(self.draft.values[rows].shape[-1], columns)
        return self.step("matmul", lambda a, b: (a[..., None] * b[:, None]).sum(2), [rows, matrix])

    def mlp(self, last):
        hidden = self.pick([1, 3, 8, 12, 17, 48, 64, 70] if self.edges * self.width < 40_000 else [5])
        return self.product(self.step("relu", EXACT["relu"], [self.product(last, hidden)]), self.width)

    def across_heads(self, last):
        return self.transposed(self.product(self.transposed(last), self.heads))

    def neighbourhood(self, last):
        """Each neighbour's row, times the last value, and a reduction of those with the axes in any order."""
        count, x = self.pick([1, 2, 5, 12] if self.edges < 1000 else [2]), self.draft.values[last]
        table = self.draft.source("indices", np.stack([self.positions() for _ in range(count)], 1))
        rows = self.step("gather", lambda x, at: x[at], [self.tensor(self.nodes), table])
        if not (x.size and self.draft.values[rows].size):
            return last
        own = self.draft.add(x[:, None], "reshape", [last], [1, *x.shape[1:]])
        axis = self.pick([1, 2, 3])
        order = {1: [1, 2, 3], 2: [2, 1, 3], 3: [2, 3, 1]}[axis]
        products = self.transposed(self.step("mul", np.multiply, [own, rows]), order)
        word = self.pick(["sum", "amax"])
        total = self.step(word, lambda x: getattr(np, word)(x, axis, keepdims=True), [products], [axis])
        kept = self.draft.values[total].squeeze(axis)
        return self.draft.add(kept, "reshape", [total], kept.shape[1:])

    def sampled(self, last):
        """The coordinates are such that every weight is a multiple of 1/4."""
        aligns, repeats = self.pick([0, 1]), self.pick([0, 1])
        maps = self.numbers((self.nodes, 2 + aligns, 4 + aligns, self.width), self.draft.dtype)
        points = (self.numbers((self.edges, self.heads, 2), np.float64) * [0.75, 0.5]).astype(self.draft.dtype)
        operands = [self.draft.source("input", maps), self.pick(self.indices), self.draft.source("input", points)]
        found = self.step("sample", lambda *x: bilinear(*x, aligns, repeats), operands, [aligns, repeats])
        return self.step("add", np.add, [last, found])

    def ways(self):
        return [*super().ways(), self.extreme, self.mlp, self.mlp, self.across_heads, self.neighbourhood, self.sampled]

    def finish(self):
        for term in [self.terms[-1], *(self.pick(self.terms) for _ in range(self.pick([0, 1, 3])))]:
            self.pick([self.store, self.reduce])(term)


def bilinear(maps, chosen, points, aligns_corners, repeats_border):
    sizes = np.array(maps.shape[2:0:-1])
    places = (points + 1) * (sizes - 1) / 2 if aligns_corners else ((points + 1) * sizes - 1) / 2
    places = np.clip(np.nan_to_num(places), 0, sizes - 1) if repeats_border else places
    total = 0
    for corner in ([0, 0], [1, 0], [0, 1], [1, 1]):
        pixels = np.floor(places) + corner
        is_inside = ((pixels >= 0) & (pixels < sizes)).all(-1, keepdims=True)
        x, y = np.moveaxis(np.where(is_inside, pixels, 0).astype(int), -1, 0)
        weights = (1 - abs(places - pixels)).prod(-1, keepdims=True)
        total = total + np.where(is_inside, maps[chosen[:, None], y, x], 0) * weights
    return total.astype(maps.dtype)


def model_of(drafts, with_bodies=False, text=None):
    """Every size is left open, so that only the kernel can object."""
    graph = ir.Graph([], [], nodes=[], name="programs", opset_imports={"": 18, "onnx_ops": 1})
    model, feed = ir.Model(graph, ir_version=8), {}
    for number, draft in enumerate(drafts):
        program = draft.program
        name = Edges(program.dtype, steps.format_of(program), number).name
        given = {f"{name}_{i}": x for i, x in enumerate(draft.inputs)}
        values = [ir.val(key, ir.DataType.from_numpy(x.dtype), [None] * x.ndim) for key, x in given.items()]
        results = [ir.val(f"{name}_result_{i}", program.dtype) for i in range(len(draft.results))]
        settings = {"program": program.text if text is None else text}
        graph.inputs.extend(values)
        graph.append(ir.node(name, values, settings, domain="onnx_ops", outputs=results))
        graph.outputs.extend(results)
        feed |= given
        if with_bodies:
            model.functions["onnx_ops", name, ""] = bodies.of_program(name, program, resolve("portable"), 18)
    return ir.to_proto(model), feed


def run(draft, provider="cpu", threads=2, by_body=False, text=None):
    model, feed = model_of([draft], by_body, text)
    options = runtime.onnxruntime().SessionOptions()
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False  # each tensor then has edges that can be watched
    return runtime.run(runtime.session(model.SerializeToString(), provider, threads, options, not by_body), feed)


def check_random(seeds, provider="cpu", by_body=False):
    for seed in seeds:
        draft = (DenseAuthor if seed % 2 else Author)(seed // 2 + seed % 2 * 1000).written()
        for got, want in zip(run(draft, provider, by_body=by_body), draft.results, strict=True):
            assert got.shape == want.shape, (seed, draft.program.text)
            np.testing.assert_allclose(got, want, rtol=1e-6, err_msg=f"seed {seed}:\n{draft.program.text}")


def of_one_function(word, *arrays):
    draft = Draft(arrays[0].dtype.type)
    draft.add(arrays[0], "store", [draft.add(0, word, [draft.source("input", x) for x in arrays])])
    return draft


def check_functions(dtype, provider="cpu"):
    """Within 4 units in the last place, from the smallest numbers to the largest."""
    limits, random = np.finfo(dtype), np.random.default_rng(0)
    sizes = np.exp(random.uniform(math.log(limits.smallest_subnormal), math.log(limits.max) - 1e-3, 4000))
    sizes = np.concatenate([sizes, np.linspace(0, 9, 3000), np.linspace(0, 750, 3000), [limits.max, np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    for word, function in ROUNDED.items():
        arrays = [x, random.permutation(x)][: arity(function)]
        with np.errstate(all="ignore"):
            want = function(*(array.astype(np.float64) for array in arrays)).astype(dtype)
        for rows in (arrays, [array[-20_000:].reshape(-1, 50) for array in arrays]):  # wide ones may be a chain
            got = run(of_one_function(word, *rows), provider)[0].flatten()
            np.testing.assert_allclose(got, want[-got.size :], rtol=4 * limits.eps, atol=limits.tiny, err_msg=word)


def damaged_text(text, random):
    words = [line.split(" ") for line in text.split("\n")]
    line = words[random.integers(len(words))]
    others = ["-1", "0", "1", "2", "3", "5", "127", "65536", "2147483647", "9" * 30, "", "x", "sum", "join", "expand"]
    others += ["gather", "input", "index", "shape", "store", "slice", "reshape", "where", "amax_onto", "\n"]
    others += ["indices", "matmul", "transpose", "sample", "amax"]
    line[random.integers(len(line))] = others[random.integers(len(others))]
    whole = "\n".join(map(" ".join, words))
    return whole[: random.integers(len(whole))] if random.random() < 0.1 else whole


def damaged_inputs(draft, random):
    place = random.choice(list(draft.arrays))
    x = draft.arrays[place].copy()
    if x.dtype.kind == "i" and x.size and random.random() < 0.7:
        x.flat[random.integers(x.size)] = random.choice(
            [-1, 0, 3001, -3001, np.iinfo(x.dtype).max, np.iinfo(x.dtype).min]
        )
    elif x.ndim:
        x = x.take(range(x.shape[axis := random.integers(x.ndim)] // 2), axis)
    return dataclasses.replace(draft, arrays=draft.arrays | {place: x})


def check_damage(seeds):
    """Some damage leaves a valid program. Any other gets an error that names the node, and none a crash."""
    refused = 0
    for seed in seeds:
        draft, random = (DenseAuthor if seed % 2 else Author)(seed, SIZES[:5]).written(), np.random.default_rng(seed)
        for damaged, text in ((draft, damaged_text(draft.program.text, random)), (damaged_inputs(draft, random), None)):
            try:
                run(damaged, text=text)
            except Exception as error:
                assert "EdgeProgram" in str(error), (seed, str(error))
                refused += 1
    assert refused > len(seeds)


def with_fractions(draft):
    """Its sums then depend on the order of their terms."""
    random = np.random.default_rng(0)
    arrays = {place: random.random(x.shape).astype(x.dtype) for place, x in draft.arrays.items() if x.dtype.kind == "f"}
    return dataclasses.replace(draft, arrays=draft.arrays | arrays)
