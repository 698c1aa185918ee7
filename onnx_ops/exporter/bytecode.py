"""Reading and editing a model's bytecode, which is there even for code that has no source file."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType, FrameType

_GOING_ON = "JUMP_FORWARD", "JUMP_ABSOLUTE"
_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD"
_FLAG_BITS = int(sys.version_info >= (3, 11))  # of LOAD_GLOBAL's argument, below the position of its name


@functools.lru_cache(maxsize=4096)
def instructions(code: CodeType) -> Sequence[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "NOT_TAKEN")]


def with_inner(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions within it."""
    yield code
    for constant in code.co_consts:
        yield from with_inner(constant) if isinstance(constant, CodeType) else ()


def _from(code: CodeType, offset: int) -> list[dis.Instruction]:
    return [step for step in instructions(code) if step.offset >= offset]


def running(frame: FrameType) -> list[dis.Instruction]:
    """The instruction that the frame is at, and those after it."""
    start = max(step.offset for step in instructions(frame.f_code) if step.offset <= frame.f_lasti)
    return [step for step in _from(frame.f_code, start) if step.opname != "TO_BOOL"]


def is_a_test(step: dis.Instruction) -> bool:
    return step.opname.startswith("POP_JUMP") and step.opname.endswith(("IF_TRUE", "IF_FALSE"))


def _raises(code: CodeType, offset: int) -> bool:
    """Whether the code from here on raises, with no choice on the way."""
    for step in _from(code, offset):
        if step.opname == "RAISE_VARARGS":
            return True
        if step.opname in _GOING_ON and step.argval > step.offset:
            return _raises(code, step.argval)
        if step.opcode in (*dis.hasjrel, *dis.hasjabs) or step.opname.startswith(("RETURN", "YIELD")):
            return False
    return False


def is_about_to_raise(code: CodeType, offset: int) -> bool:
    """Whether this instruction is a `raise`, or part of one: building the message may itself have failed."""
    words = "RAISE", "JUMP", "RETURN", "STORE", "POP_TOP", "ITER"
    ending = next((step.opname for step in _from(code, offset) if any(word in step.opname for word in words)), None)
    return ending == "RAISE_VARARGS"


def answer_that_raises(frame: FrameType) -> bool | None:
    """If the frame is at an `assert` or an `if ...: raise`, the answer to its condition that raises."""
    steps = running(frame)
    # Two shapes are compared size by size, and differ as soon as one answer is False.
    comparison = steps.pop(0).argval if steps[0].opname == "COMPARE_OP" else None
    jump = steps[0]
    if not is_a_test(jump):
        return None
    jumps_on = jump.opname.endswith("TRUE")
    sides = {jumps_on: jump.argval, not jumps_on: steps[1].offset}
    raising = [truth for truth, offset in sides.items() if _raises(frame.f_code, offset)]
    if comparison is not None:
        return False if (comparison, raising) in (("==", [False]), ("!=", [True])) else None
    return raising[0] if len(raising) == 1 else None


@functools.lru_cache(maxsize=4096)
def tests_identity(code: CodeType) -> bool:
    """Whether it or a function within it has an `is`, other than `is None`."""
    return any(
        test.opname == "IS_OP" and (load.opname, load.argval) != ("LOAD_CONST", None)
        for part in with_inner(code)
        for load, test in itertools.pairwise(instructions(part))
    )


def may_catch(code: CodeType) -> bool:
    """Whether it has an `except`."""
    names = [step.opname for step in instructions(code)]
    return "POP_EXCEPT" in names and any(
        "EXC_MATCH" in name or (name, following) in (("PUSH_EXC_INFO", "POP_TOP"), ("POP_TOP", "POP_EXCEPT"))
        for name, following in itertools.pairwise(names)
    )


def with_other_globals(code: CodeType, called: Mapping[str, str], read_from: Mapping[str, str]) -> CodeType:
    """The code with other names for some globals: where one is `called`, or where an attribute is `read_from` one."""
    consts = tuple(with_other_globals(x, called, read_from) if isinstance(x, CodeType) else x for x in code.co_consts)
    names, text = list(code.co_names), bytearray(code.co_code)
    steps = instructions(code) if {*called, *read_from} & set(names) else []
    for place, step in enumerate(steps):
        if step.opname != "LOAD_GLOBAL":
            continue
        renames = read_from if steps[place + 1].opname in _ATTRIBUTES else called
        if step.argval in renames and (renames is read_from or _is_called(steps[place:])):
            names += [renames[step.argval]] * (renames[step.argval] not in names)
            argument = names.index(renames[step.argval]) << _FLAG_BITS | (step.arg or 0) & _FLAG_BITS
            if argument < 256:  # a longer one would move the instructions after it
                text[step.offset + 1] = argument
    return code.replace(co_code=bytes(text), co_names=tuple(names), co_consts=consts)


def _is_called(steps: Iterable[dis.Instruction]) -> bool:
    """Whether a call is what first takes the value that these instructions begin by loading."""
    load, *others = steps
    if _FLAG_BITS and not (load.arg or 0) & 1:  # the flag is set where a value begins the expression of a call
        return False
    height, resume_at = 0, 0
    for step in others:
        if step.offset < resume_at:
            continue
        resume_at = step.argval if step.opname in _GOING_ON else resume_at
        height += dis.stack_effect(step.opcode, step.arg, jump=False)
        if height <= 0 and "JUMP" not in step.opname:
            return step.opname.startswith(("CALL", "PRECALL")) and (height == 0 or bool(_FLAG_BITS))
    return False
