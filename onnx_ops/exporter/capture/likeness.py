"""Whether two captured paths compute the same."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from onnx_ops.exporter import formulas
from onnx_ops.exporter.arrays import to_array
from onnx_ops.exporter.capture.control import regions
from onnx_ops.exporter.capture.control.regions import Region
from onnx_ops.exporter.capture.decisions import Outcome
from onnx_ops.exporter.torch_private import graphs, pytree, symbols

aten = torch.ops.aten
_MAY_CHANGE_NOTHING = aten.slice.Tensor, aten.alias.default


class _Text(str):
    """It prints as the number that it may stand for."""

    __repr__ = str.__str__


def outline(outcome: Outcome, at: Mapping[Any, int] | None = None) -> str:
    """A text that is equal for two paths only if they compute the same, where these variables have these values."""
    key = frozenset((at or {}).items())
    if key not in outcome.outlines:
        outcome.outlines[key] = _written(outcome, at or {})
    return outcome.outlines[key]


def of_a_region(region: Region) -> str:
    def of_a_path(outcome: Outcome) -> Any:
        conditions = [*(x.held for x in outcome.decisions), *(x.condition for x in outcome.assumptions)]
        if outcome.program is None:
            return conditions, outcome.is_unreachable, repr(outcome.error)
        with outcome.facts.in_force():
            return conditions, outline(outcome)

    return repr(
        (region.place, region.is_a_loop, region.variables, region.gathered, list(map(of_a_path, region.outcomes)))
    )


def of_a_translation(region: Region) -> str:
    """A text that is equal for two regions only if one translated graph serves both.

    It includes what capture knew of the inputs, as a translation leaves out the checks which that makes needless.
    """
    facts = [_known_of_inputs(outcome) for outcome in region.outcomes if outcome.program is not None]
    return _with_symbols_renumbered(f"{of_a_region(region)} {facts}")


def _known_of_inputs(outcome: Outcome) -> list[str]:
    assert outcome.program is not None
    inputs = [node.meta["val"] for node in outcome.program.graph.find_nodes(op="placeholder")]
    with outcome.facts.in_force():
        return outcome.facts.about(free_symbols(inputs))


def _with_symbols_renumbered(text: str) -> str:
    """Those for data, in the order in which they appear."""
    numbers: dict[str, int] = {}
    return re.sub(r"\b(u|zuf)\d+\b", lambda x: f"{x[1]}{numbers.setdefault(x[0], len(numbers))}", text)


def _written(outcome: Outcome, at: Mapping[Any, int]) -> str:
    program = outcome.program
    assert program is not None

    @functools.cache
    def text_of(term: Any, is_a_size: bool) -> _Text:
        """A formula such as `n - 1` stands for an empty axis where it is negative."""
        term = formulas.substituted(term.xreplace(outcome.variables), at)
        return _Text(max(term, 0) if is_a_size and term.is_Integer else repr(float(term)) if term.is_Float else term)

    def described(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return text_of(symbols.term_of(value), False) if isinstance(value, symbols.Symbolic) else value
        return value.dtype, [text_of(symbols.term_of(size), True) for size in value.shape]

    steps: list[Any] = []
    names: dict[Node, Any] = {}
    for node in program.graph.nodes:
        value = node.meta.get("val")
        results = pytree.tree_map(described, value)
        if _is_arithmetic(node):
            names[node] = results
        elif node.target in _MAY_CHANGE_NOTHING and results == described(node.all_input_nodes[0].meta["val"]):
            names[node] = names[node.all_input_nodes[0]]
        elif region := regions.of_a_node(node):
            names[node] = f"%{len(steps)}"
            steps.append((of_a_region(region), torch.fx.node.map_arg(node.args[:2], names.get), results))
        elif not graphs.is_an_assertion(node) or "async" in str(node.target):
            names[node] = f"%{len(steps)}"
            steps.append((str(node.target), torch.fx.node.map_arg((node.args, node.kwargs), names.get), results))
    # Bits, as 0.0 == -0.0.
    constants = [(x.dtype, x.shape, hashlib.sha256(to_array(x).tobytes()).digest()) for x in program.constants.values()]
    weights = [spec.target for spec in program.graph_signature.input_specs]
    inner = [module.code for module in graphs.modules(program)[1:]]
    return repr((steps, constants, weights, inner, program.call_spec.out_spec, outcome.lists))


def _is_arithmetic(node: Node) -> bool:
    """Whether it gives a number that its formula describes in full. One that reads a tensor's element does not."""
    is_a_number = isinstance(node.meta.get("val"), symbols.Symbolic | int | float)
    reads_data = node.target in (aten.item.default, aten._local_scalar_dense.default)
    return node.op == "call_function" and is_a_number and not reads_data
