"""Which axes a reshape makes of which."""

from __future__ import annotations

from typing import NamedTuple

from onnx_ops.graph.expression import Dim, Shape, product


class Run(NamedTuple):
    """Neighbouring axes of the input, and those of the result that hold the same elements. None has size 1."""

    before: list[int]
    after: list[int]


def runs(before: Shape, after: Shape) -> list[Run]:
    """The shortest ones that are certain."""
    old, new = ([axis for axis, dim in enumerate(shape) if dim != 1] for shape in (before, after))
    found, old_start, new_start = [], 0, 0
    for old_end in range(1, len(old)):
        cuts = (end for end in range(new_start + 1, len(new)) if _cut_alike(before, old[old_end], after, new[end]))
        if (new_end := next(cuts, None)) is not None:
            found.append(Run(old[old_start:old_end], new[new_start:new_end]))
            old_start, new_start = old_end, new_end
    return [*found, Run(old[old_start:], new[new_start:])] if old or new else []


def _cut_alike(before: Shape, old_axis: int, after: Shape, new_axis: int) -> bool:
    """Both have equally many elements. So if one side agrees and is not empty, the other agrees too."""
    fronts = product(before[:old_axis]), product(after[:new_axis])
    backs = product(before[old_axis:]), product(after[new_axis:])
    return (fronts[0] == fronts[1] and backs[0] == backs[1]) or _are_one_number(*fronts) or _are_one_number(*backs)


def _are_one_number(one: Dim, other: Dim) -> bool:
    return isinstance(one, int) and one > 0 and one == other


def is_a_stretch(part: list[int], whole: list[int]) -> bool:
    """Whether these follow each other in `whole`."""
    return any(whole[start : start + len(part)] == part for start in range(len(whole) + 1))


def inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
