"""Keeping account of the guards that capture and decomposition add, with the line and the reason of each.

Every guard is enforced. A condition that is known to be harmless never becomes one: capture would remember it, and
then give the same answer to a question that does matter.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import torch

from onnx_ops.aten.registry import OPS
from onnx_ops.exporter.assumptions import Assumption, Kind, equates_two_sizes
from onnx_ops.exporter.capture import bytecode
from onnx_ops.exporter.sizes import is_a_variable
from onnx_ops.exporter.torch_private import frames, symbols
from onnx_ops.exporter.torch_private.symbols import Question

# Functions of torch whose conditions decide only strides, or which of two equal ways an op is computed.
_HARMLESS_ASKERS: frozenset[str] = frozenset()
# Besides the pointwise ops and ours: those whose ONNX nodes broadcast or reject two sizes just as PyTorch does.
_COMPARING_SIZES = {name.partition(".")[0] for name in OPS} | {"mm", "bmm", "addmm", "matmul", "linear", "where"}


class Ledger:
    def __init__(self, earlier: Iterable[Any] = ()) -> None:
        """The `earlier` guards are accounted for elsewhere."""
        self.entries: dict[Any, Assumption] = {}  # by condition, over capture's symbols
        self._earlier, self._count = set(earlier), 0

    def on_sizes(self, question: Question, by_example: Callable[[], bool]) -> bool | None:
        return by_example() if _is_harmless(question) else None

    def on_data(self, question: Question) -> bool | None:
        return None

    def giving_up(self, error: Exception) -> None:
        pass

    def is_needless(self, assertion: Any) -> bool:
        """SymPy needs the base of a power not to be negative. Python and ONNX do not."""
        return any(map(symbols.is_a_float_from_data, assertion.free_symbols)) and frames.is_within(
            "__pow__", "__rpow__"
        )

    def after_guards(self, environment: Any, is_asserted: bool) -> None:
        if symbols.count_of_guards(environment) == self._count:
            return
        self._count, asker = symbols.count_of_guards(environment), frames.asker()
        is_required = is_asserted or (asker is not None and bytecode.answer_that_raises(asker) is not None)
        for condition in symbols.guards_of(environment):
            if condition not in self.entries and condition not in self._earlier:
                is_a_merge = is_asserted and equates_two_sizes(condition) and _compares_sizes(frames.op_in_hand())
                kind = Kind.MERGE if is_a_merge else Kind.REQUIREMENT if is_required else Kind.LIMIT
                self.entries[condition] = Assumption(condition, kind, frames.place())
                import os

                if os.environ.get("LEDGER"):
                    print(
                        "LEDGER",
                        kind.name,
                        condition,
                        "|",
                        frames.op_in_hand(),
                        frames.is_working_out_shapes(),
                        asker.f_code.co_name,
                        asker.f_code.co_filename.split("/")[-1],
                        asker.f_lineno,
                        "|",
                        frames.place().split("/")[-1][:90],
                        flush=True,
                    )

    def assume(self, assumption: Assumption) -> None:
        """One of ours, of which capture knows nothing."""
        self.entries.setdefault(assumption.condition, assumption)


def _is_harmless(question: Question) -> bool:
    return frames.is_within(*_HARMLESS_ASKERS)


def _compares_sizes(op: Any) -> bool:
    return op is not None and (
        torch.Tag.pointwise in op.tags or op.overloadpacket.__name__.rstrip("_") in _COMPARING_SIZES
    )


def over_variables(assumed: Iterable[Assumption], variables: dict[Any, Any]) -> list[Assumption]:
    """The same over the variables of the inputs' sizes. A symbol that is neither such a size nor from data is a
    stride or an offset of the example, and an ONNX tensor has neither."""
    found: dict[Any, Assumption] = {}
    for assumption in assumed:
        condition = assumption.condition.xreplace(variables)
        if all(is_a_variable(x) or symbols.is_from_data(x) for x in condition.free_symbols):
            found.setdefault(condition, dataclasses.replace(assumption, condition=condition))
    return list(found.values())
