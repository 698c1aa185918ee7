"""A tensor of which each step has a row of its own, and may also read that of the step before."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onnx_ops.exporter.capture.control import aliases
from onnx_ops.exporter.capture.control.forms import Outside
from onnx_ops.exporter.capture.control.windows import Misfit, Uses, held, term_of, window_of
from onnx_ops.exporter.torch_private import symbols, tracer

_STEP = sympy.Symbol("step", integer=True)  # for the loop's index, whose symbol differs from path to path


class RowByRow:
    """The uses of one path."""

    def __init__(self, uses: Uses, index: Any, outside: Outside, formula: Any) -> None:
        """`formula` is that of the step's own row, if an earlier path has shown it."""
        self._uses, self._above = uses, _selects_above(uses)
        selects = list(dict.fromkeys(self._above.values()))
        formulas = {x: term_of(x.args[2]).xreplace({symbols.term_of(index): _STEP}) for x in selects}
        written = {self._above[node] for node in uses.nodes if uses.writes(node) and node in self._above}
        self.formula = next((formulas[x] for x in written), None) if formula is None else formula
        stride = _stride(self.formula, outside)
        self.own, self.earlier = (
            [x for x in selects if sympy.expand(self.formula - formulas[x]) == back] for back in (0, stride)
        )
        self.axes = {axis for x in selects for axis, key in enumerate(window_of(x).keys) if key is not None}
        if len(self.own) + len(self.earlier) < len(selects) or not written <= set(self.own) or self._may_wrap():
            raise Misfit

    def _may_wrap(self) -> bool:
        """Two steps would then share a row. And with only one row, that before the first is the first."""
        nodes = self._uses.nodes
        first_write = next((place for place, x in enumerate(nodes) if self._uses.writes(x)), len(nodes))
        read_later = {self._above.get(x) for node in nodes[first_write:] for x in self._uses.operands_of(node)}
        doubted = [*self.own, *(x for x in self.earlier if x in read_later)]
        return not all(statically_known_true(held(x.args[2]) >= 0) for x in doubted)

    def take_out(self, index: Tensor, previous: Tensor | None) -> tuple[Tensor, Tensor]:
        """The path then works on a copy of its row. Returns that row's position, and what it ends as."""
        row = tracer.copied_before(self.own[0].next, self.own[0])
        for select in self.own:
            _replace(select, row)
        for select in self.earlier:
            assert previous is not None
            end = tracer.last_node()
            _replace(select, tracer.node_of(torch.where(index > 0, previous, held(select))))
            for node in reversed(tracer.nodes_after(end)):
                select.append(node)
        result = held(row)
        return torch.full((1,), held(self.own[0].args[2]), dtype=torch.int64, device=result.device), result


def _replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new, lambda user: user is not new)


def _selects_above(uses: Uses) -> dict[Node, Node]:
    """For each view of a row and each write to one, the node that selected the row."""
    found: dict[Node, Node] = {}
    for node in uses.nodes:
        if all(x in found for x in uses.operands_of(node)):
            found |= {node: found[above]} if (above := aliases.parent(node)) in found and above else {}
        elif uses.writes(node) or not uses.is_ours(node) or not window_of(node.all_input_nodes[0]).is_whole:
            raise Misfit
        elif node.target is torch.ops.aten.select.int:
            found[node] = node
        elif not window_of(node).is_whole:
            raise Misfit
    return found


def _stride(formula: Any, outside: Outside) -> Any:
    if formula is None or not outside.knows(formula.xreplace({_STEP: sympy.S.Zero})):
        raise Misfit
    stride = sympy.expand(formula.xreplace({_STEP: _STEP + 1}) - formula)
    if not stride.is_Integer or stride == 0:
        raise Misfit
    return stride
