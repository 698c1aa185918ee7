"""Keeping account of the guards that capture and decomposition add, with the line and the reason of each.

Every guard is enforced. A condition that is known to be harmless never becomes one: capture would remember it, and
then give the same answer to a question that does matter.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch

from onnx_ops.aten.registry import OPS
from onnx_ops.exporter import bytecode
from onnx_ops.exporter.assumptions import Assumption, Kind, equates_two_sizes
from onnx_ops.exporter.sizes import is_a_variable
from onnx_ops.exporter.torch_private import frames, symbols
from onnx_ops.exporter.torch_private.symbols import Question

# Functions of torch whose conditions decide only strides, or which of two equal ways an op is computed.
_ASKING_FOR_STRIDES = (
    "is_contiguous",
    "should_fold",
    "_compute_stride",
    "is_channels_last_contiguous_2d",
    "is_channels_last_contiguous_3d",
)
# They assert that a size of their own result is from 0 to that of their input, which holds by construction.
_BOUNDING_THEIR_RESULTS = {"slice_forward"}
_BATCH_OF_ANOTHER_BACKEND = 16  # of a convolution, which decides only the strides of its result
_SETTING_LAYOUTS = {"upsample_bicubic2d_default", "_upsample_linear", "_upsample_nearest"}
# Ops that ask about sizes only to choose between equal ways, such as a view or a copy. They assert what they require.
_CHOOSING_LAYOUTS = {
    "view",
    "reshape",
    "view_as",
    "reshape_as",
    "flatten",
    "unflatten",
    "contiguous",
    "clone",
    "copy",
    "to",
}
_CHOOSING_LAYOUTS |= {"matmul", "linear", "scaled_dot_product_attention", "roll", "fill", "scatter", "__setitem"}
# Besides the pointwise ops and ours: those whose ONNX nodes broadcast or reject two sizes just as PyTorch does.
_COMPARING_SIZES = {name.partition(".")[0] for name in OPS} | {"mm", "bmm", "addmm", "matmul", "linear", "where"}


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[Any, Assumption] = {}  # by condition, over capture's symbols

    def on_sizes(self, question: Question, by_example: Callable[[], bool]) -> bool | None:
        by_example = functools.cache(by_example)
        return by_example() if self._is_harmless(question.condition, by_example) else None

    def _is_harmless(self, condition: Any, by_example: Callable[[], bool]) -> bool:
        if frames.is_within(*_ASKING_FOR_STRIDES) or frames.is_wrapping_a_result():
            return True
        op, asker, only_shapes_depend = frames.op_in_hand(), frames.asker(), self._only_shapes_depend()
        if _name(op).startswith("conv") and only_shapes_depend and _BATCH_OF_ANOTHER_BACKEND in condition.args:
            return True
        usual = _answer_unless_tiny(condition)
        if _name(op) in _CHOOSING_LAYOUTS or (asker is not None and asker.f_code.co_name in _SETTING_LAYOUTS):
            # Where sizes differ, such an op takes its general way, which is right where they are equal too.
            usual = isinstance(condition, sympy.Ne) if isinstance(condition, sympy.Eq | sympy.Ne) else usual
            return only_shapes_depend or by_example() == usual or _only_asks_for_zeros(condition)
        # What holds for an op's usual sizes holds at 0 and 1 too: a composite op asks on behalf of the views in it.
        # `squeeze` and broadcasting have conditions of their own.
        return (only_shapes_depend or frames.is_a_composite_op(asker)) and by_example() == usual

    def _only_shapes_depend(self) -> bool:
        """Whether the answer can only decide the sizes and strides of a result, and not which nodes are traced."""
        return frames.is_working_out_shapes()

    def on_data(self, question: Question) -> bool | None:
        return None

    def giving_up(self, error: Exception) -> None:
        pass

    def is_needless(self, assertion: Any) -> bool:
        """SymPy needs the base of a power not to be negative. Python and ONNX do not."""
        return any(map(symbols.is_a_float_from_data, assertion.free_symbols)) and frames.is_within(
            "__pow__", "__rpow__"
        )

    def guarded(self, condition: Any, is_asserted: bool) -> None:
        if (condition := symbols.canonical(condition)) in self.entries:
            return
        asker = frames.asker()
        if is_asserted and asker is not None and asker.f_code.co_name in _BOUNDING_THEIR_RESULTS:
            return
        is_required = is_asserted or (asker is not None and bytecode.answer_that_raises(asker) is not None)
        op = frames.op_in_hand()
        is_a_merge = is_asserted and equates_two_sizes(condition) and _compares_sizes(op)
        # It asserts that a size is 1 where the example's is, though it would take the requested length too.
        is_required &= not (_name(op) == "expand" and isinstance(condition, sympy.Eq) and 1 in condition.args)
        kind = Kind.MERGE if is_a_merge else Kind.REQUIREMENT if is_required else Kind.LIMIT
        self.entries[condition] = Assumption(condition, kind, frames.place())

    def assume(self, assumption: Assumption) -> None:
        """One of ours, of which capture knows nothing."""
        self.entries.setdefault(assumption.condition, assumption)


def _only_asks_for_zeros(condition: Any) -> bool:
    """A stride is a product of `max(1, size)`, which an op compares with that of the sizes."""
    at_least_one = [x for x in condition.atoms(symbols.functions.Max) if len(x.args) == 2 and x.args[0] == 1]
    return condition.xreplace({x: x.args[1] for x in at_least_one}).is_Atom


def _answer_unless_tiny(condition: Any) -> bool | None:
    """If the condition only asks whether some size is 0 or 1: its answer for a larger one."""
    if not condition.is_Relational or condition.lhs.is_Integer == condition.rhs.is_Integer:
        return None
    number = condition.lhs if condition.lhs.is_Integer else condition.rhs
    answers = {
        bool(condition.func(*(x if x is number else larger for x in condition.args))) for larger in (2, 3 + abs(number))
    }
    return answers.pop() if len(answers) == 1 and number <= 2 else None


def _name(op: Any) -> str:
    return getattr(getattr(op, "overloadpacket", op), "__name__", "").rstrip("_")


def _compares_sizes(op: Any) -> bool:
    return torch.Tag.pointwise in getattr(op, "tags", ()) or _name(op) in _COMPARING_SIZES


def over_variables(assumed: Iterable[Assumption], variables: dict[Any, Any]) -> list[Assumption]:
    """The same over the variables of the inputs' sizes. A symbol that is neither such a size nor from data is a
    stride or an offset of the example, and an ONNX tensor has neither."""
    found: dict[Any, Assumption] = {}
    for assumption in assumed:
        condition = assumption.condition.xreplace(variables)
        if all(is_a_variable(x) or symbols.is_from_data(x) for x in condition.free_symbols):
            found.setdefault(condition, dataclasses.replace(assumption, condition=condition))
    return list(found.values())
