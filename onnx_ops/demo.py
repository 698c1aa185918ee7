"""`onnx-ops demo`: a graph network in eager PyTorch, as PyTorch exports it, and on the native kernels."""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from onnx_ops import runtime
from onnx_ops.exporter.export import export
from onnx_ops.kernels import library
from onnx_ops.models.session import session

_NODES, _EDGES, _FEATURES = 10_000, 100_000, 64
_TOLERANCE = 1e-4


def _contenders(model: torch.nn.Module, x: torch.Tensor, edges: torch.Tensor) -> dict[str, Callable[[], Any]]:
    def loaded(program: Any) -> Callable[[], Any]:
        options = runtime.onnxruntime().SessionOptions()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or idle threads slow the next one
        opened = session(program, options=options)
        return lambda: opened.run(None, {"x": x.numpy(), "edge_index": edges.numpy()})[0]

    return {
        "eager PyTorch": lambda: model(x, edges).numpy(),
        "torch.onnx.export": loaded(torch.onnx.export(model, (x, edges), verbose=False)),
        "onnx_ops, kernels": loaded(export(model, (x, edges), kernels=True, verbose=False)),
    }


@torch.no_grad()
def run() -> bool:
    """Print each one's time and its distance from PyTorch's answer. True if ours is right."""
    library.kernels_path()  # which tells how to install them, if they are missing
    try:
        from torch_geometric.nn import GCN
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("the demo needs PyTorch Geometric: run `pip install torch_geometric`") from error
    torch.manual_seed(0)
    model = GCN(_FEATURES, _FEATURES, num_layers=2).eval()
    x, edges = torch.randn(_NODES, _FEATURES), torch.randint(_NODES, (2, _EDGES))
    expected = model(x, edges).numpy()
    print(f"PyTorch Geometric's GCN of two layers, on {_NODES:,} nodes and {_EDGES:,} edges")
    for name, call in _contenders(model, x, edges).items():
        distance = float(np.abs(call() - expected).max())
        seconds = statistics.median(timeit.repeat(call, number=1, repeat=7))
        verdict = "right" if distance < _TOLERANCE else "WRONG"
        print(f"  {name:18} {seconds * 1e3:7.1f} ms   {verdict} (largest error {distance:.1g})")
    return distance < _TOLERANCE
