"""The passes that follow lowering, for `export` and `optimize` alike."""

from __future__ import annotations

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import record
from onnx_ops.passes import kernels, reshapes, sharing


def finish(model: ir.Model, target: targets.Target) -> None:
    record.start_pass(model.graph)
    with targets.selected(target):
        reshapes.write_to_inputs(model)
        sharing.order_reads_first(model)
    if target.has_kernels:
        kernels.complete(model, target)
