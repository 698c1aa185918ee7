"""Merging sorted runs, pair by pair, with no tensor that changes its shape from one round to the next."""

from __future__ import annotations

from onnx_ops.graph import control, emit
from onnx_ops.graph.expression import Dim, Tensor, as_tensor, binary

Keys = tuple[Tensor, Tensor]  # the second decides where the first are equal


def merged_order(order: Tensor, width: Dim, runs: Dim, keys: Keys, descending: bool) -> Tensor:
    """The stable order of each row of the keys, from the `order` within each run.

    If there are several runs, their `width` must be a power of two.
    """

    def merge_pairs(power: Tensor, order: Tensor) -> tuple[Tensor]:
        ordered = emit.gather_elements(keys[0], 1, order), emit.gather_elements(keys[1], 1, order)
        return (emit.scatter_elements(order, 1, _places_in_pairs(ordered, power * width, descending), order),)

    return control.doubling(runs, (order,), merge_pairs)[0]


def _places_in_pairs(keys: Keys, width: Tensor, descending: bool) -> Tensor:
    """Where each key goes: past those before it in its own run, and those of the other that a search finds to be."""
    shape = keys[0].shape
    length, places = shape[1], emit.iota(shape[1])
    pair = places / (width + width) * (width + width)
    is_second = ~(places < pair + width)
    other = emit.where(is_second, pair, pair + width)
    room = binary("Min", as_tensor(length) - other, width)

    def halve(_: Tensor, step: Tensor, passed: Tensor) -> tuple[Tensor, Tensor]:
        further = passed + step
        probe = binary("Max", binary("Min", other + further - 1, length - 1), 0)
        theirs = emit.gather_elements(keys[0], 1, probe), emit.gather_elements(keys[1], 1, probe)
        low, high = (keys, theirs) if descending else (theirs, keys)
        goes_first = _is_less(low, high) | (is_second & ~_is_less(high, low))
        return step / 2, emit.where(goes_first & ~(further > room), further, passed)

    passed = control.doubling(length, (width, emit.full(shape, 0)), halve)[1]
    return places - emit.where(is_second, width, 0) + passed


def _is_less(left: Keys, right: Keys) -> Tensor:
    return (left[0] < right[0]) | (left[0].equals(right[0]) & (left[1] < right[1]))
