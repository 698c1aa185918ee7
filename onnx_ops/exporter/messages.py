"""Saying where an export failed in the user's code, and what to change there."""

from __future__ import annotations

import dis
import inspect
import linecache
import re
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType, FrameType

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from onnx_ops.errors import TranslationError
from onnx_ops.exporter import internals

_MACHINERY = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent.parent}/", "<")

_REWRITE = "Compute both sides and choose with torch.where, or use torch.cond."
_BRANCH = f"""it branches on a value that is known only when the model runs, in a way that cannot be followed.
{_REWRITE} If the answer is always the same, say so first with torch._check."""
_NUMBER = """it needs a Python number from a value that is known only when the model runs.
Keep the value as a tensor, or read it with .item(), which can be traced where range() and an index into a list cannot.
Replace a loop over data by one operation on all of it, such as index_add, or by torch.while_loop."""


# By a word in the names of the files or ops at fault.
_WAYS_ROUND = {
    "rnn.py": "Packed sequences cannot be exported: run an RNN on the padded batch, and gather each row at its length.",
    "torch_scatter": "In place of torch_scatter, use Tensor.scatter_reduce, as PyTorch Geometric does without it.",
    "torch_cluster": "In place of torch_cluster, pass the edges in, or find them by torch.cdist and topk or nonzero.",
}


class Refusal(internals.CaptureError):
    """Of a model that no other way of capture would take either."""


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, then what it was raised from."""
    yield error
    yield from causes(error.__cause__) if error.__cause__ else ()


def source_line(node: torch.fx.Node) -> str:
    """Where the user's code made this node, as a suffix for a message."""
    frames = re.findall(r'File "(.*)", line (\d+), in .*(?:\n +(?!File ")(.*))?', node.stack_trace or "")
    return _lines([frame for frame in frames if not frame[0].startswith(_MACHINERY)][-1:])


def _lines(frames: Sequence[tuple[str, object, object]]) -> str:
    return "".join("\n  at {}:{}: {}".format(*frame) for frame in frames)


def _place(error: BaseException) -> str:
    """The failing line. If that is a library's, the last line of the user's own comes with it."""
    stack = [frame for cause in causes(error) for frame in traceback.extract_tb(cause.__traceback__)]
    stack += [frame for cause in causes(error) for frame in internals.traced_stack(cause)]
    frames = [(x.filename, x.lineno, x.line) for x in stack if not is_machinery(x.filename)]
    own = [frame for frame in frames if is_users_own(frame[0])]
    return _lines(list(dict.fromkeys([*own[-1:], *frames[-1:]])))


def frame_in_hand() -> FrameType | None:
    """The innermost one of the model's own Python, or of a library that it calls."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((frame for frame in frames if not is_machinery(frame.f_code.co_filename)), None)


def line_in_hand() -> str:
    frame = frame_in_hand()
    file, number = internals.traced_line() or ((frame.f_code.co_filename, frame.f_lineno) if frame else ("?", 0))
    return f"{file}:{number}: {linecache.getline(file, number).strip()}"


def is_deliberate(error: BaseException) -> bool:
    """Whether the model raised it, or was about to: the message of an assertion may itself be beyond capture."""
    trace = error.__traceback__
    while trace:
        code = trace.tb_frame.f_code
        is_the_models = not is_machinery(code.co_filename) or code.co_name == "_assert"
        only_passes_it_on = trace.tb_next is not None and trace.tb_next.tb_frame is trace.tb_frame
        if is_the_models and not only_passes_it_on and _leads_to_a_raise(code, trace.tb_lasti):
            return True
        trace = trace.tb_next
    return False


def _leads_to_a_raise(code: CodeType, offset: int) -> bool:
    """Within one statement, and with no choice on the way."""
    following = (step.opname for step in dis.get_instructions(code) if step.offset >= offset)
    ending = next((name for name in following if re.search("RAISE|JUMP|RETURN|STORE|POP_TOP|ITER", name)), None)
    return ending == "RAISE_VARARGS"


def is_users_own(file: str) -> bool:
    """And not part of an installed library."""
    return "-packages" not in file and not is_machinery(file)


def is_machinery(file: str) -> bool:
    return file.startswith(_MACHINERY) or (file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file)


def located(error: TranslationError) -> TranslationError:
    return type(error)(f"{error}{_place(error)}")


def _guard(error: BaseException) -> GuardOnDataDependentSymNode | None:
    """The question about data that capture could not answer."""
    while not isinstance(error, GuardOnDataDependentSymNode):
        if not (earlier := error.__cause__ or error.__context__):
            return None
        error = earlier
    return error


def is_branch(error: BaseException) -> bool:
    guard = _guard(error)
    return bool(guard and (guard.cond.is_Boolean or guard.cond.is_Relational)) or internals.branches_on_data(error)


def _ways_round(names: Sequence[str]) -> list[str]:
    return [advice for word, advice in _WAYS_ROUND.items() if any(word in name for name in names)]


def capture_failure(error: BaseException) -> Exception:
    """A few lines for a program that could not be captured. The full trace stays as the cause."""
    files = [frame.filename for cause in causes(error) for frame in traceback.extract_tb(cause.__traceback__)]
    *_, root = causes(error)
    first, advice = f"{type(root).__name__}: {root}", []
    if is_deliberate(error) and _guard(error):
        first = "the example takes a path that raises"
    elif is_branch(error) or _guard(error):
        first, *advice = (_BRANCH if is_branch(error) else _NUMBER).splitlines()
    advice = _ways_round([*files, str(root)]) or advice
    return internals.CaptureError("\n".join([f"cannot capture the model: {first}{_place(error)}", *advice]))


def failing_path(place: str, error: BaseException) -> str:
    """The name of the check that stands for it."""
    fate = "raises" if is_deliberate(error) else "could not be captured"
    ending = _place(error).rpartition("  at ")[2]
    return f"these inputs take a path that {fate}, at {place}" + f" and then {ending}" * (ending not in ("", place))


def left_out(error: BaseException) -> str:
    cause = str(capture_failure(error)).removeprefix("cannot capture the model: ")
    return f"one path cannot be captured, so the file fails on inputs that take it: {cause}"


def too_many_paths(place: str, limit: int) -> Exception:
    return internals.CaptureError(
        f"cannot capture the model: it loops on data, or has more than {limit} paths.\n  at {place}\n"
        f"Write a loop on data with torch.while_loop. For a branch: {_REWRITE}\n"
        "A test that only skips empty work, such as `if mask.any():`, can simply go."
    )


def unlike_results(place: str, one: str, other: str) -> Exception:
    return Refusal(
        f"cannot capture the model: one side of a branch returns {one}, and the other {other}.\n  at {place}\n"
        "Return the same structure on both, with tensors of the same types and ranks: an empty one in place of None."
    )


def lacking_if(place: str, target: str) -> Exception:
    return internals.CaptureError(
        f"cannot capture the model: it branches on data, and target {target!r} has no If.\n  at {place}\n"
        "Compute both sides and choose with torch.where. A test that only skips empty work can simply go."
    )


def missing_translations(found: Sequence[tuple[torch.fx.Node, str]]) -> Exception:
    lines = dict.fromkeys(
        f"{node.target}{' of complex tensors' if 'complex' in reason else ''}{source_line(node)}"
        for node, reason in found
    )
    advice = "Spell them with other ops, or give each an entry in custom_translation_table."
    return internals.ConversionError(
        "\n".join(["these ops have no ONNX translation:", *lines, advice, *_ways_round(list(lines))])
    )
