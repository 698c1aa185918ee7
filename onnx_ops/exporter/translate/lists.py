"""Outputs that stand for lists of an unknown length. See capture/control/results.py."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from onnxscript import ir

from onnx_ops import runtime
from onnx_ops.exporter.arrays import to_array, to_tensor
from onnx_ops.exporter.capture.decisions import ListResult
from onnx_ops.exporter.torch_private import pytree
from onnx_ops.graph import record


def make_sequences(model: ir.Model, lists: Sequence[ListResult], results: int) -> None:
    """The lengths of the concatenated ones are the last of the first `results` outputs."""
    graph, count = model.graph, sum(x.axis is not None for x in lists)
    lengths = iter([graph.outputs.pop(results - count) for _ in range(count)])
    for listed in (x for x in lists if x.is_a_sequence):
        whole = graph.outputs[listed.position]
        assert whole.type is not None
        if listed.axis is None:
            split = ir.node("SplitToSequence", [whole], {"keepdims": 0}, version=record.OPSET)
        else:
            split = ir.node("SplitToSequence", [whole, next(lengths)], {"axis": listed.axis}, version=record.OPSET)
        (sequence,) = split.outputs
        sequence.name, sequence.type, whole.name = (
            whole.name,
            ir.SequenceType(whole.type),
            f"{whole.name}_as_one_tensor",
        )
        graph.append(split)
        graph.outputs[listed.position] = sequence
    if of_numbers := [str(x.position) for x in lists if x.has_numbers]:
        model.metadata_props[runtime.LISTS_OF_NUMBERS] = ",".join(of_numbers)


class ProgramWithSequences(torch.onnx.ONNXProgram):
    """PyTorch's own can return only tensors."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._inference_session is None:
            self.initialize_inference_session()
        given = [x for x in pytree.tree_leaves((args, kwargs)) if x is not None]
        feed = {
            x.name or "": to_array(torch.as_tensor(leaf))
            for x, leaf in zip(self.model.graph.inputs, given, strict=False)
        }
        return tuple(pytree.tree_map(to_tensor, runtime.run(self._inference_session, feed)))
