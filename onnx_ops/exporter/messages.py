"""Saying where an export failed in the user's code, and what to change there."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator, Sequence

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from onnx_ops.errors import TranslationError
from onnx_ops.exporter import bytecode, torch_private
from onnx_ops.exporter.assumptions import Assumption
from onnx_ops.exporter.sizes import Sizes, is_a_variable
from onnx_ops.exporter.torch_private import frames

_MOST_LIMITS = 4  # that a message lists
_REWRITE = "Compute both sides and choose with torch.where, or use torch.cond."
_BRANCH = f"""it branches on a value that is known only when the model runs, in a way that cannot be followed.
{_REWRITE} If the answer is always the same, say so first with torch._check."""
_NUMBER = """it needs a Python number from a value that is known only when the model runs.
Keep the value as a tensor, or read it with .item(), which can be traced where an index into a list cannot."""


# By a word in the names of the files or ops at fault.
_WAYS_ROUND = {
    "rnn.py": "Packed sequences cannot be exported: run an RNN on the padded batch, and gather each row at its length.",
    "torch_sparse": "In place of torch_sparse, pass the edges as a tensor of two rows, and sum by index_add.",
    "spconv": "In place of spconv, pass each voxel's neighbours in as a table, and apply a Linear to x[table].",
    **dict.fromkeys(("graclus", "random_walk"), "Compute it before the model, and pass the result in."),
    **dict.fromkeys(
        ("svd", "eigh"), "ONNX has no decompositions of matrices: compute it outside the model, or iterate."
    ),
}


class Refusal(torch_private.CaptureError):
    """Of a model that no other way of capture would take either."""


class LoopError(torch_private.CaptureError):
    """Of a loop whose count depends on data, and which cannot be converted."""


class MissingTranslation(torch_private.ConversionError):
    """However the model is captured, it has these ops."""


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, then what it was raised from."""
    yield error
    yield from causes(error.__cause__) if error.__cause__ else ()


def source_line(node: torch.fx.Node) -> str:
    """Where the model's code made this node, as a suffix for a message."""
    place = frames.recorded_place(node.meta)
    return f"\n  at {place}" if place else ""


def _place(error: BaseException) -> str:
    """The failing line. If that is in another file than the model's first line, the last line there comes with it."""
    stack = [frame for cause in causes(error) for frame in traceback.extract_tb(cause.__traceback__)]
    stack += [frame for cause in causes(error) for frame in frames.traced_stack(cause)]
    stack = [x for x in stack if (x.filename, x.name) != ("<string>", "<lambda>")]  # the tracer wraps a model in one
    lines = [(x.filename, x.lineno, x.line) for x in stack if not frames.is_machinery(x.filename)]
    outermost = [line for line in lines if line[0] == lines[0][0]]
    return "".join("\n  at {}:{}: {}".format(*line) for line in dict.fromkeys([*outermost[-1:], *lines[-1:]]))


def is_deliberate(error: BaseException) -> bool:
    """Whether the model raised it, or was about to: the message of an assertion may itself be beyond capture."""
    if re.search(r"expect\w+ a non-empty", str(error)):  # as `stack` and `cat` say after a loop of no steps
        return True
    trace = error.__traceback__
    while trace:
        code = trace.tb_frame.f_code
        is_the_models = frames.is_the_models(trace.tb_frame) or code.co_name == "_assert"
        only_passes_it_on = trace.tb_next is not None and trace.tb_next.tb_frame is trace.tb_frame
        if is_the_models and not only_passes_it_on and bytecode.is_about_to_raise(code, trace.tb_lasti):
            return True
        trace = trace.tb_next
    return False


def is_captures_own(error: BaseException) -> bool:
    """Whether eager PyTorch would not have raised it."""
    packages = "torch._subclasses", "torch.fx", "torch._dynamo", "torch.utils._sympy", "onnx_ops"
    words = "fake", "Fake", "tensor subclass", "symbolic", "SymInt", "SymFloat", "SymBool", "Meta", "meta tensor"
    return type(error).__module__.startswith(packages) or any(word in str(error) for word in words)


def located(error: TranslationError) -> TranslationError:
    return type(error)(f"{error}{_place(error)}")


def _guard(error: BaseException) -> GuardOnDataDependentSymNode | None:
    """The question about data that capture could not answer."""
    seen = set()  # an error that is raised again out of its wrapper makes a cycle with it
    while not isinstance(error, GuardOnDataDependentSymNode):
        seen.add(id(error))
        earlier = error.__cause__ or error.__context__
        if earlier is None or id(earlier) in seen:
            return None
        error = earlier
    return error


def is_on_data(error: BaseException) -> bool:
    return _guard(error) is not None


def is_branch(error: BaseException) -> bool:
    guard = _guard(error)
    return bool(guard and (guard.cond.is_Boolean or guard.cond.is_Relational)) or frames.branches_on_data(error)


def _ways_round(names: Sequence[str]) -> list[str]:
    return [advice for word, advice in _WAYS_ROUND.items() if any(word in name for name in names)]


def capture_failure(error: BaseException) -> Exception:
    """A few lines for a program that could not be captured. The full trace stays as the cause."""
    if isinstance(error, LoopError):
        return LoopError(str(error))
    files = [frame.filename for cause in causes(error) for frame in traceback.extract_tb(cause.__traceback__)]
    *_, root = causes(error)
    first, advice = f"{type(root).__name__}: {root}", []
    if is_deliberate(error) and _guard(error):
        first = "the example takes a path that raises"
    elif is_branch(error) or _guard(error):
        first, *advice = (_BRANCH if is_branch(error) else _NUMBER).splitlines()
    advice = _ways_round([*files, str(root)]) or advice
    return torch_private.CaptureError("\n".join([f"cannot capture the model: {first}{_place(error)}", *advice]))


def ending_of(error: BaseException) -> str:
    """The line that raised, as a suffix."""
    line = _place(error).rpartition("  at ")[2]
    return f" in {line}" if line else ""


def _cause(error: BaseException) -> str:
    cause = str(capture_failure(error)).removeprefix("cannot capture the model: ").partition("\n")[0]
    return f"{cause[:200].rstrip('.')}{ending_of(error)}"


def left_out(error: BaseException) -> str:
    return f"one path cannot be captured ({_cause(error)})"


def of_a_check(assumption: Assumption, sizes: Sizes) -> str:
    """The name of its node, which the runtime shows when it fails."""
    is_on_sizes = all(map(is_a_variable, assumption.condition.free_symbols))
    if is_on_sizes:
        text = ", ".join(
            filter(None, [f"the sizes must satisfy {sizes.described(assumption.condition)}", assumption.reason])
        )
    else:
        text = (
            assumption.reason or f"a data-dependent size or number must satisfy {sizes.described(assumption.condition)}"
        )
    return f"{text}, because of {assumption.place}" if assumption.place else text


def _listed(limits: Sequence[str]) -> str:
    more = [f"and {len(limits) - _MOST_LIMITS} more"] * (len(limits) > _MOST_LIMITS)
    return "".join(f"\n  {line}" for line in (*limits[:_MOST_LIMITS], *more))


def limited(limits: Sequence[str], has_checks: bool) -> str:
    fate = "fails" if has_checks else "has no checks and so may be wrong"
    return f"the exported model holds for only some of the declared inputs, and {fate} on others:{_listed(limits)}"


def cannot_fail(limits: Sequence[str], target: str) -> Exception:
    return Refusal(
        f"the model would hold for only some of the declared inputs, and target {target!r} cannot fail on others:"
        f"{_listed(limits)}\n"
        "Declare just those sizes, as with Dim(min=..., max=...), or pass checks=False if you use no others."
    )


def lasting_change(name: str, error: BaseException) -> Exception:
    return Refusal(
        f"cannot capture the model: it changes {name}, and that cannot be undone: {error}.\n"
        "Capture may run the model several times. Keep such state in a number, a list or a buffer."
    )


def keeps_state(name: str, place: str) -> Exception:
    line = f"\n  at {place}" if place else ""
    return Refusal(
        f"cannot export the model: it keeps state in {name}, and an ONNX model keeps none between runs.{line}\n"
        "Take that tensor as an argument, and return its new value."
    )


def too_many_paths(place: str, limit: int) -> Exception:
    return torch_private.CaptureError(
        f"cannot capture the model: it has more than {limit} paths, whose sides do not meet again.\n  at {place}\n"
        f"{_REWRITE}\n"
        "A test that only skips empty work, such as `if mask.any():`, can simply go."
    )


def failing(error: BaseException) -> str:
    """Why a body cannot be converted."""
    if isinstance(error, LoopError):
        return f"a loop within it cannot be either{''.join(str(error).partition(', as')[1:])}".partition("\nSee")[0]
    return f"it cannot be captured for any one step: {_cause(error)}"


def after_converting(error: BaseException) -> str:
    innermost = list(causes(error))[-1]
    cause = str(innermost).partition("\n")[0] or type(innermost).__name__
    return f"the export then fails ({cause[:200]})"


def not_converted(reason: str) -> str:
    return f"which is the example's length, and no Loop was made, as {reason}"


def unconvertible_loop(place: str, reason: str) -> Exception:
    return LoopError(
        f"cannot capture the model: a loop or a list depends on data, and cannot be converted, as {reason}.\n"
        f"  at {place}\nSee the guide to loops for what converts."
    )


def may_be_caught() -> bool:
    """Whether the model is within an `except` that might take an error from here."""
    return any(bytecode.may_catch(frame.f_code) for frame in frames.stack() if frames.is_the_models(frame))


def unlike_results(place: str, one: str, other: str) -> Exception:
    return Refusal(
        f"cannot capture the model: one side of a branch returns {one}, and the other {other}.\n  at {place}\n"
        "Return the same structure on both, with tensors of the same types and ranks: an empty one in place of None."
    )


def lacking_if(place: str, target: str) -> Exception:
    return torch_private.CaptureError(
        f"cannot capture the model: it has a data-dependent branch, and target {target!r} has no If.\n  at {place}\n"
        "Compute both sides and choose with torch.where. A test that only skips empty work can simply go."
    )


def missing_translations(found: Sequence[tuple[torch.fx.Node, str]]) -> Exception:
    lines = dict.fromkeys(
        f"{node.target}{' of complex tensors' if 'complex' in reason else ''}{source_line(node)}"
        for node, reason in found
    )
    advice = "Write them with other ops, or give each an entry in custom_translation_table."
    return MissingTranslation(
        "\n".join(["these ops have no ONNX translation:", *lines, advice, *_ways_round(list(lines))])
    )


def differs_on_the_example(what: str, difference: str) -> Exception:
    causes = "The model may take another path while it is traced, or a translation may be at fault."
    return torch.onnx.OnnxExporterError(
        f"{what} differs from eager PyTorch on the example: {difference}.\n{causes} validate=False exports it anyway."
    )


def cannot_load(error: BaseException) -> str:
    cause = " ".join(str(error).split()).rpartition(" : ")[2]
    advice = "To run it there, export it in float32, as from `model.float()`."
    return f"ONNX Runtime cannot load the exported model on a CPU: {cause}. {advice}"


LACKS_BFLOAT16 = (
    "the model computes in bfloat16, which ONNX Runtime's CPU provider cannot load. "
    "Run it on CUDA with opset_version=22 or later, or export it from `model.float()` or `model.half()`."
)


def not_compared(error: BaseException) -> str:
    cause = str(error).partition("\n")[0]
    return f"the export was not compared with eager PyTorch, which raises on the example: {cause}{ending_of(error)}"
