"""A pair that is called safe gives the same answers with the buffer really shared, at each level of optimization."""

import random

import numpy as np
import pytest

import onnx_ops
from onnx_ops import runtime
from tests.texts import parse, ramp

LEVELS = runtime.onnxruntime().GraphOptimizationLevel.__members__.values()


def is_called_safe(model):
    return any(finding.kind == "sharing" and not finding.mended for finding in onnx_ops.check(model))


def shares_rightly(model, feed):
    for level in LEVELS:
        options = runtime.onnxruntime().SessionOptions()
        options.graph_optimization_level = level
        session = runtime.session(model.SerializeToString(), threads=1, options=options)
        pairs = zip(runtime.run(session, feed), runtime.run_in_place(session, feed, {"c": "y"}), strict=True)
        if not all(np.array_equal(apart, shared, equal_nan=True) for apart, shared in pairs):
            return False
    return True


TRAPS = {
    "a node that is copied for each reader": (
        """g (int8[4,2] c, int64[1,1] at) => (int8[4,2] y, float[4,2] old) {
            s = Constant<value=float{0.5}>()  z = Constant<value=int8{0}>()  axes = Constant<value=int64[1]{0}>()
            d = DequantizeLinear(c, s, z)  old = Neg(d)
            m = ReduceSum(d, axes)  v = QuantizeLinear(m, s, z)  y = ScatterND(c, at, v) }"""
    ),
    "a node that is fused into each reader": (
        """g (bool[4] c, int64[1,1] at, float[4] p, float[4] q) => (bool[4] y, float[4] old) {
            n = Not(c)  old = Where(n, p, q)
            w = Where(n, q, p)  m = ReduceMax(w)  v = Cast<to=9>(m)  y = ScatterND(c, at, v) }"""
    ),
    "a function that is inlined": (
        """g (float[4,2] c, int64[1,1] at, float[1,2] p) => (float[4,2] y, float[1,1] old) {
            v, o = l.F(c, p)  old = Neg(o)  y = ScatterND(c, at, v) }
        <domain: "l", opset_import: ["": 18]> F (c, p) => (a, b) { a = Neg(p)  b = ReduceSum(c) }"""
    ),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_what_the_runtime_rearranges_is_not_called_safe(trap):
    assert not is_called_safe(parse(TRAPS[trap], imports=', "l": 1'))


CONSTANTS = """one = Constant<value=float{1}>()  yes = Constant<value=bool{1}>()  byte = Constant<value=int8{0}>()
    zeros = Constant<value=int64[1]{0}>()  four = Constant<value=int64[1]{4}>()
    order = Constant<value=int64[4]{3,0,1,2}>()  shape = Constant<value=int64[2]{4,4}>()"""
FUNCTION = '<domain: "l", opset_import: ["": 18]> F (c, p) => (a, b) { a = Neg(p)  b = Abs(c) }'
# Each makes {0}, of 4 x 4 floats, from {1} and {2}.
STEPS = [
    *(f"{{0}} = {op}({{1}})" for op in ("Neg", "Relu", "Identity", "Transpose", "Dropout", "Sum", "Cast<to=1>")),
    *(f"{{0}} = {op}({{1}}, {{2}})" for op in ("Add", "Mul", "MatMul", "Max", "CastLike")),
    *["{0} = Gather({1}, order)"] * 5,
    "{0} = Mul({1}, one)",
    "{0} = Reshape({1}, shape)",
    "{0} = Slice({1}, zeros, four)",
    "{0}s = Shape({2})  {0} = Expand({1}, {0}s)",
    "{0}r = ReduceSum({1})  {0} = Add({0}r, {2})",
    "{0}d = Cast<to=11>({1})  {0} = Cast<to=1>({0}d)",
    "{0}o = Optional({1})  {0} = OptionalGetElement({0}o)",
    "{0}q = QuantizeLinear({1}, one, byte)  {0} = DequantizeLinear({0}q, one, byte)",
    "{0}, {0}b = l.F({1}, {2})",
    "{0}a, {0} = l.F({1}, {2})",
    """{0} = If(yes) <then_branch = a{0} () => (float[4,4] {0}t) {{ {0}t = Identity({1}) }},
                      else_branch = b{0} () => (float[4,4] {0}e) {{ {0}e = Neg({2}) }}>""",
]


def random_graph(seed):
    dice, names, lines = random.Random(seed), ["c", "p"], [CONSTANTS]
    for number in range(dice.randint(1, 4)):
        lines.append(dice.choice(STEPS).format(f"v{number}", dice.choice(names[-2:]), dice.choice(names)))
        names.append(f"v{number}")
    lines.append(f"y = ScatterND(c, at, {names[-1]})  old = Neg({dice.choice([*names[2:], 'y'])})")
    head = "g (float[4,4] c, float[4,4] p, int64[4,1] at) => (float[4,4] y, float[4,4] old)"
    return parse(f"{head} {{ {' '.join(lines)} }} {FUNCTION}", imports=', "l": 1')


def test_random_graphs():
    feed = {"c": ramp(4, 4), "p": -2 * ramp(4, 4), "at": np.array([[1], [2], [3], [0]])}
    verdicts = [(is_called_safe(model), shares_rightly(model, feed)) for model in map(random_graph, range(200))]
    assert not [seed for seed, verdict in enumerate(verdicts) if verdict == (True, False)]
    assert verdicts.count((True, True)) >= 40 and verdicts.count((False, False)) >= 5
