"""Deciding which statements get an If of their own.

A few branches are captured as whole paths of the model, or of a loop's body, which needs nothing of the code. With
more, the paths would multiply. Each branch's statement is then converted, so that its sides meet again at its end.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from types import FrameType

from onnx_ops.exporter.capture.control import context, source
from onnx_ops.exporter.capture.control.context import Control
from onnx_ops.exporter.capture.control.conversion import Conversion
from onnx_ops.exporter.capture.control.source import Site
from onnx_ops.exporter.capture.decisions import MOST_PATHS
from onnx_ops.exporter.torch_private import frames, graphs

_MOST_WHOLE_PATHS = 6
_MOST_FUNCTIONS = 2  # around a branch, whose blocks are converted at once
_MOST_REPEATED = 500  # nodes before a branch, which each whole path would capture and translate again


def note_decision(is_on_data: bool) -> None:
    """Called where the model's Python has asked something that only the running file can answer."""
    if (control := context.active()) is None or control.conversion.excuse:
        return
    running = list(filter(frames.is_the_models, frames.stack()))
    control.conversion.want(filter(None, (source.while_around(frame, must_end_it=True) for frame in running)))
    if not (is_on_data and control.conversion.merges):
        return
    found = _untried_blocks(control, running)
    control.blocks += found
    if not control.bodies and (graph := graphs.graph_in_hand()) and len(graph.nodes) > _MOST_REPEATED:
        merge_if_many(control.conversion, found, MOST_PATHS)


def _untried_blocks(control: Control, running: Sequence[FrameType]) -> list[Site]:
    """The sides may meet only in a caller, as when they differ in a tensor's rank until that reshapes it."""
    converted, found = {body.site for body in control.bodies}, list[list[Site]]()
    for around in map(source.blocks_around, running):
        if not converted.isdisjoint(around) or len(found) == _MOST_FUNCTIONS:
            break
        untried = [x for x in around if x not in control.running_plainly and not any(x in sites for sites in found)]
        found += [untried] if untried else []
    return [site for sites in found for site in sites]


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
