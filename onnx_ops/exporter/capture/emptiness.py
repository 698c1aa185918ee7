"""Where capture relies on a dynamic size not being 0. Its symbols are positive, so no guard shows that."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.fx import Node

from onnx_ops.exporter import formulas
from onnx_ops.exporter.sizes import Values
from onnx_ops.exporter.torch_private import frames, pytree, symbols
from onnx_ops.exporter.torch_private.symbols import Question

aten = torch.ops.aten
# The ops that clamp a size. Other formulas for sizes hold at 0, or else the op raises there.
_CLAMPING = {aten.diagonal, aten.diff, aten.split, aten.chunk, aten.tensor_split, aten.unsafe_split, aten.unsafe_chunk}


def allowing_zero(term: Any) -> Any:
    """The term over symbols of the same names, of which SymPy knows only that they are sizes."""
    positive = [x for x in term.free_symbols if x.is_positive]
    return term.xreplace({x: sympy.Symbol(x.name, integer=True, nonnegative=True) for x in positive})


def non_empty_inputs(question: Question) -> dict[Any, tuple[Any, Any]]:
    ranges = question.ranges().items()
    return {x: (1, high) for x, (low, high) in ranges if not symbols.is_from_data(x) and low < 1 <= high}


def relied_on(nodes: Iterable[Node], variables: Mapping[Any, Any], values: Values) -> Iterator[tuple[Any, str]]:
    """The variables at whose 0 some node has other sizes than capture says, each with that node's line."""
    at_hand = {symbol: term.xreplace(values) for symbol, term in variables.items()}
    for node in nodes:
        packet = getattr(node.target, "overloadpacket", None)
        if packet is not aten.slice and packet not in _CLAMPING:
            continue
        pairs = zip(_shapes(node.args[0])[0], _shapes(node)[-1], strict=False)
        changed = {x for before, after in pairs if before != after for x in before.free_symbols}
        for symbol in sorted(changed & variables.keys(), key=str):
            is_positive = symbol.is_positive and variables[symbol].is_Symbol
            if is_positive and (packet in _CLAMPING or not _slice_is_right(node, at_hand | {symbol: sympy.S.Zero})):
                yield variables[symbol], frames.recorded_place(node.meta)


def _shapes(node: Any) -> list[list[Any]]:
    return [list(map(symbols.term_of, x.shape)) for x in pytree.tree_leaves(node.meta["val"])]


def _slice_is_right(node: Node, at: Mapping[Any, Any]) -> bool:
    def number(x: Any) -> Any:
        return (
            None
            if x is None
            else formulas.substituted(symbols.term_of(x.meta["val"] if isinstance(x, Node) else x), at)
        )

    arguments: list[Any] = [*node.args, *(0, None, None, 1)[len(node.args) - 1 :]]
    source, dim, start, stop, step = arguments
    before, after = (formulas.substituted(_shapes(x)[0][dim], at) for x in (source, node))
    bounds = [number(x) for x in (start, stop, step)]
    if any(x is not None and not x.is_Integer for x in (before, after, *bounds)):
        return True  # PyTorch divides by 0, or capture knew too little of a size from data to simplify
    return before < 0 or bounds[2] < 1 or after == len(range(before)[slice(*bounds)])
