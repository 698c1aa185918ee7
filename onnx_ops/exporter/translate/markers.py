"""Ops that mark, in an FX graph, the tensors that a condition on data reads. Their translations compute it.

They have a side effect, so that decomposition keeps them. In PyTorch itself they do nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from onnx_ops.exporter.capture.sources import Source
from onnx_ops.exporter.torch_private import graphs


@torch.library.custom_op("onnx_ops::check", mutates_args=())
def _check(tensors: list[torch.Tensor], axes: list[int], number: int) -> torch.Tensor:
    """A zero, if the assumption of this number holds of these tensors' sizes or contents."""
    return torch.zeros(1, dtype=torch.int64)


@torch.library.custom_op("onnx_ops::decide", mutates_args=())
def _decide(tensors: list[torch.Tensor], axes: list[int], number: int) -> torch.Tensor:
    """Whether the condition of the fork of this number holds of them."""
    return torch.zeros(1, dtype=torch.bool)


@torch.library.custom_op("onnx_ops::keep", mutates_args=())
def _keep(tensors: list[torch.Tensor], axes: list[int], number: int) -> torch.Tensor:
    """It only keeps the nodes of these tensors."""
    return torch.zeros(1, dtype=torch.int64)


@torch.library.custom_op("onnx_ops::after", mutates_args=())
def _after(x: torch.Tensor, zero: torch.Tensor) -> torch.Tensor:
    """`x`, once a check has passed."""
    return x.clone()


_check.register_fake(lambda tensors, axes, number: tensors[0].new_empty(1, dtype=torch.int64))
_decide.register_fake(lambda tensors, axes, number: tensors[0].new_empty(1, dtype=torch.bool))
_keep.register_fake(lambda tensors, axes, number: tensors[0].new_empty(1, dtype=torch.int64))
CHECK, DECIDE, KEEP, AFTER = (
    getattr(torch.ops.onnx_ops, name).default for name in ("check", "decide", "keep", "after")
)
for _op in (CHECK, DECIDE, KEEP):
    torch.fx.node.has_side_effect(_op)


def add(op: Any, sources: Sequence[Source], number: int, after: str | None = None) -> None:
    """Right after the last tensor that it reads, or the node of this name. Its module must be recompiled."""
    tensors, axes = [source.tensor for source in sources], [source.axis for source in sources]
    graph = tensors[0].graph
    earlier = {*tensors, *graph.find_nodes(op="placeholder")}
    with graph.inserting_after(next(x for x in reversed(graph.nodes) if x in earlier or x.name == after)):
        call = graph.call_function(op, (tensors, axes, number))
    call.meta["nn_module_stack"] = {}
    with tensors[0].meta["val"].fake_mode:
        call.meta["val"] = op([x.meta["val"] for x in tensors], axes, number)


def found_in(program: ExportedProgram, *ops: Any) -> list[Node]:
    return [node for node in graphs.nodes(program) if node.target in ops]


def remove(program: ExportedProgram, found: Sequence[Node]) -> None:
    for node in found:
        node.graph.erase_node(node)
    recompile(program)


def recompile(program: ExportedProgram) -> None:
    for module in graphs.modules(program):
        module.recompile()


def make_subgraphs_wait(program: ExportedProgram) -> None:
    """Only the main graph can have an output for its checks. In another, the first result waits for them."""
    for module in graphs.modules(program)[1:]:
        output = module.graph.output_node()
        for check in module.graph.find_nodes(op="call_function", target=CHECK):
            result = next(x for x in output.all_input_nodes if isinstance(x.meta.get("val"), torch.Tensor))
            with module.graph.inserting_before(output):
                waiting = module.graph.call_function(AFTER, (result, check))
            waiting.meta |= {"val": result.meta["val"], "nn_module_stack": {}}
            output.replace_input_with(result, waiting)
        module.recompile()
