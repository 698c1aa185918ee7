"""Asking the installed runtime which types it has a kernel for."""

import numpy as np
import onnx
from onnxscript import ir

from onnx_ops import runtime
from opinfo.backends import webgpu_session

T = ir.DataType
TYPES = [T.BOOL, T.INT8, T.UINT8, T.INT16, T.UINT16, T.INT32, T.UINT32, T.INT64, T.UINT64]
TYPES += [T.FLOAT16, T.BFLOAT16, T.FLOAT, T.DOUBLE]
CALLS = {
    "Gather": "Gather (x, at)",
    "GatherElements": "GatherElements (x, at)",
    "GatherND": "GatherND (x, at)",
    "ScatterElements": "ScatterElements (x, at, x)",
    "ScatterND": "ScatterND (x, at, x)",
    **{
        f"{op} {reduction}": f'{op} <reduction = "{reduction}"> (x, at, x)'
        for op in ("ScatterElements", "ScatterND")
        for reduction in ("add", "mul", "max", "min")
    },
    "Where": "Where (mask, x, x)",
    "Expand": "Expand (x, two)",
    "Tile": "Tile (x, two)",
    "Pad": "Pad (x, four)",
    "Slice": "Slice (x, two, two)",
    "NonZero": "NonZero (x)",
    "Compress": "Compress (x, flags)",
    "CumSum": "CumSum (x, zero)",
    "TopK": "TopK (x, one)",
    "Unique": "Unique (x)",
    "ArgMax": "ArgMax (x)",
    "ArgMin": "ArgMin (x)",
}
_OTHERS = {
    "at": np.array([[0], [1]]),
    "mask": np.array([[True], [False]]),
    "flags": np.array([True, False]),
    "zero": np.array(0),
    "one": np.array([1]),
    "two": np.array([1, 1]),
    "four": np.array([1, 0, 0, 0]),
}


def works(operator, dtype, provider):
    """Whether it loads and runs there, with no help from the CPU. Nothing holds NaN or a bad index."""
    call, feed = CALLS[operator], {"x": np.ones((2, 1), dtype.numpy())}
    feed |= {name: x for name, x in _OTHERS.items() if f" {name}" in call or f"({name}," in call}
    outputs = "y, places" if operator == "TopK" else "y"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> g () => () {{ {outputs} = {call} }}')
    for name, x in feed.items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, x.shape))
    model.graph.output.append(onnx.ValueInfoProto(name="y"))
    options = runtime.onnxruntime().SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(provider != "cpu")))
    try:
        if provider == "webgpu":
            runtime.run(webgpu_session(model, options), feed)
        else:
            runtime.run(runtime.session(model.SerializeToString(), provider, options=options), feed)
    except Exception:  # ONNX Runtime's errors share no narrower base
        return False
    return True
