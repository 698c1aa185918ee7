"""The branch for small graphs, in which alone a ScatterND reduces."""

import numpy as np
import pytest
import torch
from onnxscript import FLOAT, INT64

import onnx_ops
from onnx_ops import runtime
from onnx_ops.lowering.reducing.few import MOST_ELEMENTS
from opinfo import backends
from tests.helpers import NAN, nodes, unchecked
from tests.nan_safety import assert_no_nan_in_spinning_scatters
from tests.texts import parse


def test_the_runtime_takes_one_thread_for_twice_our_limit():
    """What the branch relies on. With a second thread, this many updates of one row would lose some."""
    model = parse("""g (float[1,w] x, int64[k,1] at, float[k,w] v) => (float[1,w] y) {
        y = ScatterND<reduction="add">(x, at, v) }""")
    session = runtime.session(model.SerializeToString(), threads=8)
    for width in (1, 64, MOST_ELEMENTS):
        count = 2 * MOST_ELEMENTS // width
        feed = {"x": np.zeros((1, width), "f"), "at": np.zeros((count, 1), np.int64), "v": np.ones((count, width), "f")}
        assert all((session.run(None, feed)[0] == count).all() for _ in range(100))


@pytest.mark.parametrize("target", ["portable", "cpu"])
@pytest.mark.parametrize("reduce, include_self", [("sum", True), ("mean", False), ("amax", False), ("amin", True)])
def test_only_few_rows_take_it(reduce, include_self, target, provider):
    types = FLOAT["n", 64], 0, INT64["k"], FLOAT["k", 64]
    if reduce == "sum":
        model = onnx_ops.to_model(onnx_ops.aten_index_add, *types, target=unchecked(target))
    else:
        model = onnx_ops.to_model(
            onnx_ops.aten_index_reduce, *types, reduce, include_self=include_self, target=unchecked(target)
        )
    for count, special in ((40, 1.0), (40, NAN), (0, 1.0), (MOST_ELEMENTS // 64, 1.0)):
        x, index, rows = torch.randn(20, 64), torch.randint(18, (count,)), torch.randn(count, 64)
        rows[:1, 3] = x[19, 5] = special
        feed = {"self": x.numpy(), "index": index.numpy(), "source": rows.numpy()}
        assert_no_nan_in_spinning_scatters(model, feed)
        (got,), events = backends.profiled(model, feed, provider, threads=2)
        want = x.scatter_reduce(0, index[:, None].expand_as(rows), rows, reduce, include_self=include_self)
        np.testing.assert_allclose(got, want, atol=1e-4)
        reducing = {node.name for node in nodes(model.graph) if node.op_type == "ScatterND" and node.attribute}
        is_by_rows = any(event["name"].removesuffix("_kernel_time") in reducing for event in events)
        has_nan_to_keep = special != 1.0 and reduce in ("amax", "amin")
        assert is_by_rows == (count <= 40 and not has_nan_to_keep)
        assert not is_by_rows or provider == "cuda" or len(events) <= 25
