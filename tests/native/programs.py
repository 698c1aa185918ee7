"""Random programs for EdgeProgram, and what the specification says of each. It needs no torch."""

import dataclasses
import math

import numpy as np
from onnxscript import ir

from onnx_ops import runtime
from onnx_ops.formats.programs import Program, Step
from onnx_ops.kernels import bodies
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
        numbers = {"input": [array.ndim], "index": [], "shape": [array.size]}[word]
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

    def written(self):
        ways = [self.function] * 6 + [self.total, self.distance, self.rotated, self.reshaped, self.expanded]
        with np.errstate(all="ignore"):
            for _ in range(self.pick([1, 3, 6, 20])):
                made = self.pick(ways)(self.terms[-1])
                x = self.draft.values[made]
                if abs(x[np.isfinite(x)]).max(initial=0) <= 500:  # so that every sum is exact
                    self.terms.append(made)
            if count := self.pick([0, 1, 1, 3, 8]):
                for term in [self.terms[-1], *(self.pick(self.terms) for _ in range(count - 1))]:
                    self.reduce(term)
            else:
                self.draft.add(self.draft.values[self.terms[-1]], "store", [self.terms[-1]])
        return self.draft.used()


def model_of(drafts, with_bodies=False, text=None):
    """Every size is left open, so that only the kernel can object."""
    graph = ir.Graph([], [], nodes=[], name="programs", opset_imports={"": 18, "onnx_ops": 1})
    model, feed = ir.Model(graph, ir_version=8), {}
    for number, draft in enumerate(drafts):
        program, name = draft.program, f"EdgeProgram_{'float' if draft.dtype == np.float32 else 'double'}_{number}"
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
        draft = Author(seed).written()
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
        draft, random = Author(seed, SIZES[:5]).written(), np.random.default_rng(seed)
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
