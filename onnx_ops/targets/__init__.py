"""What each runtime can do, what it does quickly, and the strategies that are chosen from that."""

from onnx_ops.targets.gaps import Widening
from onnx_ops.targets.selection import Chosen, Settings, current, resolve, selected, settings, tuning
from onnx_ops.targets.strategy import Strategy
from onnx_ops.targets.target import TARGETS, Target
from onnx_ops.targets.tunings import Tuning

__all__ = [
    "TARGETS",
    "Chosen",
    "Settings",
    "Strategy",
    "Target",
    "Tuning",
    "Widening",
    "current",
    "resolve",
    "selected",
    "settings",
    "tuning",
]
