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
        narrowing = [x for x in enforced if _may_narrow(x, sizes)]
        valid = [
            *taken,
            *sizes.declared(),
            *(x.condition for x in enforced if x.kind is not Kind.LIMIT and x not in narrowing),
        ]
        for assumption in (x for x in narrowing if (x.condition, x.place) not in lines):
            if assumption.is_on_data or witnesses.find(sizes.example, [formulas.negated(assumption.condition), *valid]):
                is_common = all(assumption.condition in [x.condition for x in other] for _, other in paths)
                where = f" (where {sizes.described(sympy.And(*taken))})" if taken and not is_common else ""
                lines[assumption.condition, assumption.place] = messages.of_a_check(assumption, sizes) + where
                valid += [assumption.condition] * is_common  # a later line must tell something new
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
