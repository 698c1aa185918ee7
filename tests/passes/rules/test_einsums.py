"""Einsums become ordinary operators, unless they are batches of large products."""

import numpy as np
import pytest

from onnx_ops import runtime
from tests.helpers import optimized
from tests.texts import parse

SIZES = {"a": 5, "b": 3, "c": 4, "d": 9, "k": 40}


def einsum(equation, shapes, dynamic=""):
    def declared(shape):
        return ", ".join(x if x in dynamic else str(SIZES.get(x, x)) for x in shape)

    names = [f"x{i}" for i in range(len(shapes))]
    feed = {
        name: np.random.default_rng(0).integers(-2, 3, [int(SIZES.get(x, x)) for x in shape]).astype("f")
        for name, shape in zip(names, shapes, strict=True)
    }
    rank = np.einsum(equation, *feed.values()).ndim
    result = f"float[{', '.join('?' * rank)}]" if rank else "float"
    given = ", ".join(f"float[{declared(shape)}] {name}" for name, shape in zip(names, shapes, strict=True))
    return parse(f'g ({given}) => ({result} y) {{ y = Einsum<equation="{equation}">({", ".join(names)}) }}'), feed


def answer(model, feed, provider="cpu"):
    return runtime.session(model.SerializeToString(), provider).run(None, feed)[0]


@pytest.mark.parametrize("dynamic", ["", "a"])
@pytest.mark.parametrize(
    "equation, shapes",
    [
        *((x, x.partition("->")[0].split(",")) for x in ("ab,ac->abc", "ab,ac->cba", "abc,abcd->acd", "ak,akd->ad")),
        *((x, x.partition("->")[0].split(",")) for x in ("abk,kd->dab", "abc,acd->abd", "bcd,akb,ac->akd", "ab,cd->b")),
        *((x, x.partition("->")[0].split(",")) for x in ("ab,ab->", "cb,ab", "abk,bkd->ad")),
        ("...b, ...c -> ...cb", ["adb", "1dc"]),
        ("...b,...b", ["a1b", "1db"]),
        ("ab,ab->a", ["ab", "a1"]),
    ],
)
def test_it_is_written_out(equation, shapes, dynamic, provider):
    model, feed = einsum(equation, shapes, dynamic)
    result = optimized(model)
    assert "Einsum" not in [node.op_type for node in result.graph.node]
    np.testing.assert_array_equal(answer(result, feed, provider), np.einsum(equation, *feed.values()))
    empty = {name: x[:0] if shape[0] in dynamic else x for (name, x), shape in zip(feed.items(), shapes, strict=True)}
    np.testing.assert_array_equal(answer(result, empty, provider), np.einsum(equation, *empty.values()))


def test_an_infinity_comes_out_as_before():
    model, feed = einsum("bcd,akb,ac->akd", ["bcd", "akb", "ac"])
    feed["x0"], feed["x1"][0, 0, 0] = abs(feed["x0"]) + 1, np.inf
    feed["x2"][0] = [2, -1, 1, 1]
    want = answer(model, feed)
    assert np.isnan(want).any()
    np.testing.assert_array_equal(answer(optimized(model), feed), want)


@pytest.mark.parametrize("equation", ["abk,adk->abd", "bb,ab->a"])
def test_attention_and_diagonals_stay(equation):
    model, _ = einsum(equation, equation.partition("->")[0].split(","))
    assert [node.op_type for node in optimized(model, must_change=False).graph.node] == ["Einsum"]
