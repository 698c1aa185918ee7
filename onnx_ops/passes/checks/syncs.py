"""Deciding many checks with one wait for the device.

A check on data needs its shape on the host. Here all those shapes become the shape of one empty tensor, from which the
host reads each.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.graph import emit, nodes
from onnx_ops.graph.expression import INT64, Tensor, constant
from onnx_ops.graph.nodes import inputs
from onnx_ops.passes import editing

_RANK = 2  # of a check's shape


def may_merge(graph: ir.Graph) -> bool:
    return _counts() and sum(map(nodes.is_a_check, graph)) > 1


def _counts() -> bool:
    return targets.current().is_safe_on_cuda


def merge(checks: Sequence[ir.Node]) -> None:
    """A check that must pass before another can be computed stays by itself. The graph must be sorted afterwards."""
    earlier = nodes.ancestors(inputs(check)[1] for check in checks)
    together = [check for check in checks if check not in earlier]
    if len(together) < 2 or not _counts():
        return
    shapes = [constant([0] * _RANK), *(Tensor(INT64, (_RANK,), value=inputs(check)[1]) for check in together)]
    empty = Tensor(ir.DataType.FLOAT, (), "ConstantOfShape", (emit.concat(shapes, 0),))
    on_host = [
        Tensor(INT64, (_RANK,), "Shape", (empty,), {"start": start, "end": start + _RANK})
        for start in range(_RANK, _RANK * len(shapes), _RANK)
    ]
    for check, shape in zip(together, editing.all_emitted(on_host, together[0]), strict=True):
        check.replace_input_with(1, shape)


def put_after(checks: Sequence[ir.Node], firsts: Sequence[ir.Node]) -> None:
    """Have the `firsts` fail first. It takes no further wait for the device."""
    earlier = nodes.ancestors(check.outputs[0] for check in firsts)
    for check in (x for x in checks if firsts and x not in earlier):
        ones = [Tensor(INT64, (_RANK,), "Shape", (Tensor(INT64, (1, 1), value=x.outputs[0]),)) for x in firsts]
        shape = functools.reduce(operator.mul, ones, Tensor(INT64, (_RANK,), value=inputs(check)[1]))
        check.replace_input_with(1, editing.emitted(shape, check))
