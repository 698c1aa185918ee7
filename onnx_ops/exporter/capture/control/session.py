"""All that one capture does about loops and branches, from the start of `forward` to its end."""

from __future__ import annotations

import builtins
import collections
import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from onnx_ops.exporter import torch_private
from onnx_ops.exporter.capture.control import (
    aliases,
    choices,
    context,
    identity,
    lists,
    merging,
    operators,
    source,
    stand_ins,
    statements,
)
from onnx_ops.exporter.capture.control.context import Control
from onnx_ops.exporter.capture.control.transform import IS_SAME, RUNTIME
from onnx_ops.exporter.torch_private import frames, is_fake, patches, pytree, tracer


def _asking_for(name: str) -> Any:
    def convert(original: Any, number: Any, *args: Any) -> Any:
        plain = choices.plain_number(number)
        return original(number, *args) if plain is None else getattr(plain, name)(*args)

    return convert


@contextlib.contextmanager
def converting(control: Control) -> Iterator[None]:
    # For good, as a closure made during capture may outlive it.
    vars(builtins).update({RUNTIME: statements, IS_SAME: identity.is_same})
    control.answers.on_decision = merging.note_decision
    with contextlib.ExitStack() as stack:
        stack.enter_context(context.activated(control))
        stack.callback(lists.make_plain_again, control.retyped, all_of_them=True)
        for name in ("__mul__", "__rmul__"):
            stack.enter_context(patches.replaced(torch.SymInt, name, stand_ins.repeated))
        for name in ("__index__", "__hash__", "__repr__", "__format__"):
            stack.enter_context(patches.replaced(torch.SymInt, name, _asking_for(name)))
        stack.enter_context(patches.replaced(torch.SymFloat, "__repr__", _asking_for("__repr__")))
        stack.enter_context(patches.redirected(torch.nn.utils.rnn.pad_sequence, operators.pad_sequence))
        stack.enter_context(patches.replaced(torch_private.FakeTensor, "tolist", operators.tolist))
        if control.conversion.merges:
            stack.enter_context(patches.in_place_of_control_flow(operators.cond, operators.while_loop))
        yield


def require_no_lost_write(result: Any) -> None:
    """The sites to blame are not converted again."""
    control = context.current()
    context.require_unchanged_copies()
    if not control.regions:
        return
    try:
        returned = [tracer.node_of(x) for x in pytree.tree_leaves(result) if is_fake(x)]
        aliases.Aliasing(list(tracer.graph().nodes), returned)
    except aliases.LostWrite as error:
        for site in (x for x in error.sites if x not in control.conversion.refused):
            control.conversion.refuse(site, str(error))
        raise


class Repetitions:
    """Finds the long `while` loops that Python runs by itself, as those whose lines keep calling torch."""

    def __init__(self) -> None:
        self._calls: collections.Counter[tuple[Any, int]] = collections.Counter()

    def note_call(self) -> None:
        control, frame = context.current(), context.models_frame()
        if frame is None or not control.conversion.rolls:
            return
        self._calls[key := (frame.f_code, frame.f_lasti)] += 1
        if self._calls[key] == 4 * context.MOST_UNROLLED:
            loops = (source.while_around(x, must_end_it=False) for x in frames.stack() if frames.is_the_models(x))
            if loop := next(filter(None, loops), None):
                control.conversion.used_a_choice = True
                control.conversion.want([loop])
