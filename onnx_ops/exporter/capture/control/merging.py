"""Deciding which statements get an If of their own.

A few branches are captured as whole paths of the model, or of a loop's body, which needs nothing of the code. With
more, the paths would multiply. Each branch's statement is then converted, so that its sides meet again at its end.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from onnx_ops.exporter.capture.control import context, source
from onnx_ops.exporter.torch_private import frames

_MOST_ON_A_PATH = 2  # decisions


def note_decision(is_on_data: bool) -> None:
    """Called where the model's Python has asked something that only the running file can answer."""
    if (control := context.active()) is None:
        return
    conversion, converted = control.conversion, {body.site for body in control.bodies}
    refused = set(control.running_plainly)
    found = []
    for frame in filter(frames.is_the_models, frames.stack()):
        if (loop := source.while_around(frame, must_end_it=True)) and not conversion.excuse:
            conversion.want([loop])
        if is_on_data and conversion.merges and not found:
            around = source.blocks_around(frame)
            if not converted.isdisjoint(around):
                break
            found = [site for site in around if site not in refused]
    control.blocks += [found] if found else []


def merge_if_many() -> None:
    """At the end of a path."""
    control = context.current()
    if len(control.blocks) > _MOST_ON_A_PATH:
        control.conversion.used_a_choice = True
        control.conversion.want(site for sites in control.blocks for site in sites)


@contextlib.contextmanager
def counting_apart() -> Iterator[None]:
    """The decisions within a body do not multiply the paths around it."""
    control = context.current()
    outer, control.blocks = control.blocks, []
    try:
        yield
    finally:
        control.blocks = outer
