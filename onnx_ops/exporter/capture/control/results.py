"""What a model returns, if that holds lists of an unknown length.

A list of numbers becomes a tensor. A list of tensors, or of lists of numbers, becomes an ONNX sequence: the program
returns their concatenation, and after all its other results their lengths.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_ops.exporter import formulas
from onnx_ops.exporter.capture.control import context, forms, lists, packing
from onnx_ops.exporter.capture.control.context import Unconvertible
from onnx_ops.exporter.capture.control.forms import Array, Form, Many, Number
from onnx_ops.exporter.capture.decisions import ListResult
from onnx_ops.exporter.torch_private import pytree, symbols

_FACTORS = 2, 10_000  # of the example's sizes


def finished(result: Any, usual: Shape | None) -> tuple[Any, Shape]:
    """`usual` is that of an earlier path. Where that had a tensor or such a list, this path follows if it can."""
    leaves, structure = pytree.tree_flatten(result)
    if usual is not None:
        try:
            leaves, structure = usual.structure.flatten_up_to(result), usual.structure
        except ValueError:
            usual = None
    shape, tensors, lengths = Shape(structure), [], []
    for position, leaf in enumerate(leaves):
        form = usual.leaves[position] if usual else None
        if isinstance(form, torch.dtype) and _can_hold(form, leaf):
            leaf = torch.full((), leaf, dtype=form)
        held = _stored(leaf, form if isinstance(form, Array | Many | Number) else None)
        shape.leaves.append(held.form if held else leaf.dtype if isinstance(leaf, Tensor) and not leaf.ndim else None)
        if held is None:
            tensors.append(pytree.tree_map_only(lists.Lazy, _all_plain, leaf))
            continue
        (column,) = held.columns
        are_numbers = not isinstance(held.form, Array)
        place = len([x for x in pytree.tree_leaves(tensors) if x is not None])
        shape.lists.append(
            ListResult(
                place, column.varying[0] if column.varying else None, are_numbers, not isinstance(held.form, Number)
            )
        )
        is_pythons = are_numbers and column.data.dtype == torch.float64
        tensors.append(column.data.float() if is_pythons else column.data.clone())
        lengths += [column.extents[:, 0].clone()] if column.varying else []
    result = pytree.tree_unflatten(tensors, structure)
    return (result, *lengths) if lengths else result, shape


@dataclasses.dataclass
class Shape:
    structure: Any
    leaves: list[Form | torch.dtype | None] = dataclasses.field(default_factory=list)  # of lists and 0-d tensors
    lists: list[ListResult] = dataclasses.field(default_factory=list)


def as_leaves(returned: Sequence[Any], lists: Sequence[ListResult]) -> list[Any]:
    """The reverse: from what a program returned, the tensors and numbers that the model would."""
    found = [x for x in returned if x is not None]
    lengths = [found.pop() for x in lists if x.axis is not None]
    for listed in lists:
        whole = found[listed.position]
        items = whole.unbind() if listed.axis is None else whole.split(lengths.pop().tolist(), listed.axis)
        found[listed.position] = [x.tolist() for x in items] if listed.has_numbers else list(items)
    return pytree.tree_leaves(found)


def _can_hold(dtype: torch.dtype, number: Any) -> bool:
    """Such as the 0 that a sum started from."""
    kind = forms.NUMBERS.get(type(number))
    return kind is not None and (dtype == forms.TYPES[kind] or dtype in (torch.float32, torch.float64))


def _all_plain(thing: lists.Lazy) -> Any:
    return pytree.tree_map_only(lists.Lazy, _all_plain, thing.plain())


def _grows(length: Any) -> bool:
    """The two halves from `x.split((n + 1) // 2)` stay two outputs, though a tiny `x` has fewer."""
    answers = context.current().answers
    formula = symbols.term_of(length).xreplace(answers.variables)
    if not formula.free_symbols <= answers.declared.example.keys():
        return True
    larger = [{x: size * factor + 1 for x, size in answers.declared.example.items()} for factor in _FACTORS]
    others = [{**answers.declared.example, x: sizes[x]} for sizes in larger for x in formula.free_symbols]
    return len({formulas.substituted(formula, sizes) for sizes in (answers.declared.example, *others)}) > 1


def _stored(leaf: Any, usual: Form | None) -> packing.Stored | None:
    """None for what is returned item by item."""
    is_dynamic = isinstance(leaf, lists.Lazy) and _grows(leaf.items.length)
    if not is_dynamic and not (usual and isinstance(leaf, list | tuple)):
        return None
    try:
        items = lists.items_in(leaf)
        form = usual and _like(usual, items)
        held = packing.stored(items, form)
    except Unconvertible:
        return None
    if isinstance(held.form, Array | Number) or (isinstance(held.form, Many) and isinstance(held.form.element, Number)):
        return held if len(held.columns[0].varying) <= 1 else None
    return None


def _like(usual: Form, items: Any) -> Form | None:
    """Its formulas are of another capture's symbols. An empty list has none of its own."""
    if not (context.is_static(items.length) and items.length == 0):
        return None
    if isinstance(usual, Array):
        return dataclasses.replace(
            usual, sizes=tuple(None if x is None else x if x.is_Integer else symbols.term_of(0) for x in usual.sizes)
        )
    return usual
