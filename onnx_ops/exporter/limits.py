"""Which of a file's checks refuse inputs that the user declared, and for which PyTorch may have an answer."""

from __future__ import annotations

from collections.abc import Sequence

import sympy

from onnx_ops.exporter import formulas, messages, witnesses
from onnx_ops.exporter.assumptions import Assumption, Kind, equates_two_sizes
from onnx_ops.exporter.capture.decisions import Decision
from onnx_ops.exporter.sizes import Sizes
from onnx_ops.exporter.torch_private import symbols


def of(paths: Sequence[tuple[Sequence[Decision], Sequence[Assumption]]], sizes: Sizes) -> list[str]:
    """A line for each. Every path is given as its forks and what it enforces."""
    lines: dict[tuple[object, str], str] = {}
    for forks, enforced in paths:
        taken = [fork.held for fork in forks if not fork.is_on_data]
        # A later assumption may hold only thanks to earlier ones, so each is judged where those hold.
        earlier = [*taken, *sizes.declared()]
        for assumption in enforced:
            key, failing = (assumption.condition, assumption.place), formulas.negated(assumption.condition)
            is_new = key not in lines and _may_narrow(assumption, sizes)
            if is_new and (assumption.is_on_data or witnesses.find(sizes.example, [failing, *earlier])):
                is_common = all(assumption.condition in [x.condition for x in other] for _, other in paths)
                where = f" (where {sizes.described(sympy.And(*taken))})" if taken and not is_common else ""
                lines[key] = messages.of_a_check(assumption, sizes) + where
            earlier.append(assumption.condition)
    return list(lines.values())


def _may_narrow(assumption: Assumption, sizes: Sizes) -> bool:
    """An op that requires a size to be a number, or to equal another, might also broadcast it."""
    condition = assumption.condition
    axes = [axis for axis in sizes.axes if axis.variable in condition.free_symbols]
    fixes_a_size = isinstance(condition, sympy.Eq) and len(axes) == 1 and any(side.is_Symbol for side in condition.args)
    if fixes_a_size and not assumption.is_on_data:
        return not symbols.is_automatic(axes[0].dim)
    if equates_two_sizes(condition) and assumption.kind is not Kind.LIMIT:
        return len(axes) == 2 and all(axis.label for axis in axes)
    return assumption.kind is Kind.LIMIT
