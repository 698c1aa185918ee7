"""Random graphs of gathers, arithmetic, Linears and scatters, through `optimize`."""

import os
import random

import numpy as np
import onnx
import pytest

from tests.helpers import optimized
from tests.texts import outputs, parse

GRAPHS = 15 * int(os.environ.get("ONNX_OPS_FILES", 2))
HEAD = """g (float[n, 4] x, int64[e, 3] near, int64[e, 1] at, float[e, 3, 4] a, float[e, 3, 4] b) => ({})
    <int64[1] one = {{1}}, int64[1] two = {{2}}, int64 zero = {{0}}, float unit = {{1}},
     float[4, 4] w = {{1, 0, 2, 1, 0, 1, 1, 2, 1, 1, 0, 1, 2, 0, 1, 1}}>"""
# Each makes {0} of shape [e, 3, 4], from two positive tensors of that shape.
STEPS = [
    "{0} = Gather(x, near)",
    "{0}r = Gather(x, near)  {0} = MatMul({0}r, w)",
    "{0} = Add({1}, {2})",
    "{0} = Mul({1}, {2})",
    "{0} = Sigmoid({1})",
    "{0}r = Reciprocal({1})  {0} = Mul({2}, {0}r)",
    "{0}r = Div(unit, {1})  {0} = Mul({0}r, {2})",
    "{0}j = Concat<axis=2>({1}, {2})  {0}k = Gather<axis=2>({0}j, zero)  {0}u = Unsqueeze({0}k, two)"
    "  {0} = Add({0}u, {2})",
]
# Each makes the result {0} from the tensor {1}.
ENDS = [
    '{0}s = ReduceSum<keepdims=0>({1}, one)  {0} = ScatterND<reduction="{2}">(x, at, {0}s)',
    "{0}j = Concat<axis=2>({1}, a)  {0}k = Gather<axis=2>({0}j, zero)  {0}u = Unsqueeze({0}k, two)"
    "  {0}s = ReduceSum<keepdims=0>({0}u, one)  {0}p = ReduceMax(x, one)"
    '  {0} = ScatterND<reduction="{2}">({0}p, at, {0}s)',
    "{0}s = ReduceSum<keepdims=0>({1}, one)  {0}h = Shape({0}s)  {0}i = Expand(at, {0}h)"
    '  {0} = ScatterElements<reduction="{2}">(x, {0}i, {0}s)',
]


def random_graph(dice):
    values, lines, results = ["rows", "a", "b"], ["rows = Gather(x, near)"], []
    for number in range(dice.randint(1, 5)):
        lines.append(dice.choice(STEPS).format(f"v{number}", dice.choice([values[0], values[-1]]), dice.choice(values)))
        values.append(f"v{number}")
    end = dice.choice(ENDS)
    for number in range(dice.randint(1, 3)):
        lines.append(end.format(f"y{number}", dice.choice(values[-2:]), dice.choice(["add", "max", "min"])))
        results.append(f"float[?, ?] y{number}")
    if dice.random() < 0.3:
        results.append(f"float[?, ?, ?] {values[-1]}")
    return parse(HEAD.format(", ".join(results)) + "{" + "\n".join(lines) + "}")


@pytest.mark.parametrize("seed", range(GRAPHS))
def test_the_file_loads_and_keeps_its_answers(seed):
    dice, numbers = random.Random(seed), np.random.default_rng(seed)
    model, options = random_graph(dice), {"kernels": seed % 4 > 0, "checks": dice.random() < 0.5}
    result = optimized(model, must_change=False, **options)
    names = [node.name for node in result.graph.node if node.name]
    assert len(set(names)) == len(names), onnx.printer.to_text(model)
    for nodes, edges in ((3, 20), (30, 2)):
        feed = {name: numbers.uniform(1, 2, (edges, 3, 4)).astype("f") for name in "ab"}
        feed |= {"near": numbers.integers(nodes, size=(edges, 3)), "at": numbers.integers(nodes, size=(edges, 1))}
        feed["x"] = numbers.uniform(1, 2, (nodes, 4)).astype("f")
        for kernels in sorted({False, options["kernels"]}):
            for got, want in zip(outputs(result, feed, kernels), outputs(model, feed), strict=True):
                np.testing.assert_allclose(got, want, rtol=1e-4)
