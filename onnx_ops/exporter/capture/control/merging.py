"""Deciding which statements get an If of their own.

A few branches are captured as whole paths of the model, or of a loop's body, which needs nothing of the code. With
more, the paths would multiply. Each branch's statement is then converted, so that its sides meet again at its end.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from onnx_ops.exporter.capture.control import context, source
from onnx_ops.exporter.capture.control.conversion import Conversion
from onnx_ops.exporter.capture.control.source import Site
from onnx_ops.exporter.torch_private import frames

_MOST_WHOLE_PATHS = 6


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
    control.blocks += found


def merge_if_many(conversion: Conversion, blocks: Sequence[Site], paths: int) -> None:
    """With the blocks around the decisions of the paths so far, and the number of paths that are known of."""
    if paths > _MOST_WHOLE_PATHS and blocks:
        conversion.used_a_choice = True
        conversion.want(blocks)


@contextlib.contextmanager
def noting_in(blocks: list[Site]) -> Iterator[None]:
    """The decisions within a body do not multiply the paths around it."""
    control = context.current()
    outer, control.blocks = control.blocks, blocks
    try:
        yield
    finally:
        control.blocks = outer
