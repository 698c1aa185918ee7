"""Branches that pad, crop or expand a tensor only if that is needed, as in `if extra: x = F.pad(x, (0, extra))`.

Where the condition is false, such a body mostly pads by 0 or crops nothing. Then it can run at every size, and the
branch needs no second path. A network with such a branch in each stage would have hundreds.
"""

from __future__ import annotations

import dataclasses
import dis
import itertools
from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

import sympy
import torch
import torch.nn.functional as F

from onnx_ops.exporter import bytecode, formulas
from onnx_ops.exporter.torch_private import symbols

_PURE = (
    "LOAD_",
    "BINARY_",
    "BUILD_",
    "UNARY_NEGATIVE",
    "COMPARE_OP",
    "TO_BOOL",
    "PUSH_NULL",
    "KW_NAMES",
    "PRECALL",
    "NOP",
)
_MEASURING = torch.Tensor.size, torch.Tensor.dim


class NotIdle(BaseException):
    """The body at this place does more than pad or crop by nothing. It must pass the model's handlers."""

    def __init__(self, place: str) -> None:
        self.place = place


@dataclasses.dataclass
class GuardedBlock:
    """One that capture enters whatever its condition says."""

    frame: FrameType
    steps: Sequence[dis.Instruction]
    place: str
    tensor: torch.Tensor  # the value so far of the variable that it assigns
    calls_left: int
    skipped_if: list[Any] = dataclasses.field(default_factory=list)  # all these hold where Python would skip it
    idle_if: list[Any] = dataclasses.field(default_factory=list)  # and all these where it changes nothing

    @staticmethod
    def at(frame: FrameType, place: str) -> GuardedBlock | None:
        """If the frame is at a test of an `if` without `else`, whose body could be such a one."""
        steps = _steps_of_the_body(frame.f_code, bytecode.running(frame))
        tensor = frame.f_locals.get(steps[-1].argval) if steps else None
        if not isinstance(tensor, torch.Tensor):
            return None
        return GuardedBlock(frame, steps, place, tensor, sum(step.opname.startswith("CALL") for step in steps))

    def answer(self, condition: Any) -> bool:
        """To a test of the `if`. Of several that are joined by `or`, each is heard before the last one enters."""
        jump, following, *_ = bytecode.running(self.frame)
        is_the_last, jumps_on = following.offset == self.steps[0].offset, jump.opname.endswith("TRUE")
        entering = jumps_on != is_the_last
        self.skipped_if.append(formulas.negated(condition) if entering else condition)
        return entering == is_the_last

    def follow(self, frame: FrameType | None, func: Any, args: Any, kwargs: Any, result: Any) -> bool:
        """With a call that the model has made to torch. True if that ends the body."""
        if frame is not self.frame or frame.f_lasti > self.steps[-1].offset:
            raise NotIdle(self.place)
        if frame.f_lasti < self.steps[0].offset or getattr(func, "__name__", "") == "__get__":
            return False
        self.calls_left -= func is not torch.Tensor.__getitem__
        if func in _MEASURING:
            return False
        if not args or args[0] is not self.tensor:
            raise NotIdle(self.place)
        self.idle_if += [sympy.Eq(symbols.term_of(change), 0) for change in self._changes(func, args, kwargs, result)]
        self.tensor = result
        is_the_end = all(
            step.opname in ("CALL", "STORE_FAST") for step in bytecode.running(frame)[1:] if step in self.steps
        )
        if is_the_end and self.calls_left:
            raise NotIdle(self.place)
        return is_the_end

    def _changes(self, func: Any, args: Any, kwargs: Any, result: Any) -> Sequence[Any]:
        """Numbers that are all 0 only if the call returns its tensor as it is."""
        if func is F.pad:
            return args[1] if len(args) > 1 else kwargs["pad"]
        if func is torch.Tensor.contiguous:
            return []
        key = args[1] if func is torch.Tensor.__getitem__ else None
        crops = all(item is ... or isinstance(item, slice) for item in (key if isinstance(key, tuple) else [key]))
        if crops or (func is torch.Tensor.expand and result.ndim == self.tensor.ndim):
            return [before - after for before, after in zip(self.tensor.shape, result.shape, strict=True)]
        raise NotIdle(self.place)

    @property
    def is_harmless(self) -> Any:
        """The condition under which entering it gives what Python gives."""
        return sympy.Or(*map(formulas.negated, self.skipped_if), sympy.And(*self.idle_if))


def _steps_of_the_body(code: CodeType, steps: Sequence[dis.Instruction]) -> Sequence[dis.Instruction]:
    """Empty unless they run straight through, assign one variable last, and otherwise only variables of their own."""
    tests = [step for step in steps if bytecode.is_a_test(step)]
    if not tests or tests[0] is not steps[0]:
        return []
    # With `or`, the first test jumps into the body, and the last one past it.
    last = next((a for a, b in itertools.pairwise(steps) if b.offset == tests[0].argval and a in tests), tests[0])
    condition = [step for step in steps if step.offset < last.offset]
    body = [step for step in steps if last.offset < step.offset < last.argval]
    joins_by_or = all(
        step.opname.startswith(_PURE) or (body and step in tests and step.argval == body[0].offset)
        for step in condition
    )
    is_straight = all(step.opname.startswith((*_PURE, "CALL")) or step.opname == "STORE_FAST" for step in body)
    if not (body and joins_by_or and is_straight and body[-1].opname == "STORE_FAST"):
        return []
    own = {step.argval for step in body[:-1] if step.opname == "STORE_FAST"}
    outside = [step.argval for step in bytecode.instructions(code) if step not in body and "LOAD_FAST" in step.opname]
    is_read_outside = any(not own.isdisjoint(names if isinstance(names, tuple) else [names]) for names in outside)
    only_pads = any(step.argval in ("pad", "expand") or step.opname.endswith("_SLICE") for step in body)
    return body if only_pads and not is_read_outside and body[-1].argval not in own else []
