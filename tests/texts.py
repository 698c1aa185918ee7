"""Models written as text, and comparing one with what `optimize` makes of it."""

import numpy as np
import onnx

from onnx_ops import runtime
from onnx_ops.graph.record import is_signed
from tests.helpers import nodes, optimized, skip_without_library


def ramp(*shape):
    return np.arange(1, np.prod(shape, dtype=int) + 1, dtype=np.float32).reshape(shape)


def parse(text, opset=18, imports=""):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}{imports}]>\n{text}')


def outputs(model, feed, kernels=False):
    skip_without_library(kernels)
    return runtime.session(model.SerializeToString(), threads=1, kernels=kernels).run(None, feed)


def kept(model, *feeds, **options):
    """The optimized model, which must differ from this one and give its answers, with the library and without."""
    result = optimized(model, **options)
    for feed in feeds:
        for kernels in sorted({False, options.get("kernels", False)}):
            np.testing.assert_equal(outputs(result, feed, kernels), outputs(model, feed))
    return result


def races(model):
    """The reducing ScatterNDs, but for our own, which run only on few rows."""
    scatters = [node for node in nodes(model.graph) if node.op_type == "ScatterND" and node.attribute]
    return [node for node in scatters if not is_signed(node)]


# A write for `optimize` to lift, beside which other things are put.
FEED = {"x": ramp(3, 4), "at": np.array([[1], [-1]]), "v": -ramp(2, 3)}


def beside(inputs, results, body, opset=18, functions="", imports=""):
    head = f"g (float[a,b] x, int64[k,1] at, float[k,a] v {inputs}) => (float[a,b] y, {results})"
    write = "t = Transpose(x) w = ScatterND(t, at, v) y = Transpose(w)"
    return parse(f"{head} {{ {write} {body} }} {functions}", opset, imports)
