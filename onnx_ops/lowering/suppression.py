"""Non-maximum suppression that keeps exactly the boxes that torchvision does on a CPU."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
from onnxscript import ir

from onnx_ops.errors import require_support
from onnx_ops.graph import control, emit, guards
from onnx_ops.graph.expression import INT64, Size, Tensor, cast, constant, measure
from onnx_ops.lowering.ordering import runs, sort

_FLOAT = ir.DataType.FLOAT


def of_all(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    order, ranked = _by_falling_score(boxes, scores)
    return emit.lookup(order, _survivors(ranked, iou_threshold))


def by_class(boxes: Tensor, scores: Tensor, classes: Tensor, iou_threshold: float) -> Tensor:
    """One suppression for each class, as its time is quadratic in the boxes."""
    guards.ensure_equal(classes.shape, scores.shape, "there must be one class for each box")
    order, ranked = _by_falling_score(boxes, scores)
    labels = emit.lookup(emit.relabeled(classes, scores.shape), order)
    grouped = sort.argsort(labels)
    starts = emit.true_positions(runs.starts_a_run(emit.lookup(labels, grouped)))
    stops = runs.ends(starts, order.numel)

    def survivors_of_a_class(step: Tensor) -> Tensor:
        start, stop = (emit.size_of(emit.gather(bounds, 0, step)) for bounds in (starts, stops))
        members = emit.sliced(grouped, 0, start, stop, stop - start)
        return emit.lookup(members, _survivors(emit.gather(ranked, 0, members), iou_threshold))

    kept = _measured(control.concat_loop(starts.numel, survivors_of_a_class, 0, (0,), INT64))
    return emit.lookup(order, emit.lookup(kept, sort.argsort(kept, may_be_dense=False)))


def _by_falling_score(boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """That order, and the boxes in it.

    In torchvision a flipped, infinite or NaN box overlaps no other. ONNX would flip it back, so it becomes a point.
    """
    require_support(boxes.dtype != ir.DataType.DOUBLE, "ONNX suppresses in float32: convert the boxes with .float()")
    guards.ensure_equal(boxes.shape, (scores.numel, 4), "there must be four coordinates for each score")
    order = sort.argsort(scores, descending=True)
    ranked = emit.gather(cast(boxes, _FLOAT), 0, order)
    sides = emit.sliced(ranked, 1, 2, 4, 2) - emit.sliced(ranked, 1, 0, 2, 2)
    width, height = (emit.sliced(sides, 1, axis, axis + 1, 1) for axis in (0, 1))
    is_proper = (width > 0) & (height > 0) & (width * height < math.inf)
    return order, emit.where(is_proper, ranked, 0.0)


def _survivors(ranked: Tensor, iou_threshold: float) -> Tensor:
    """Their positions among boxes that are in the order of their scores."""
    require_support(iou_threshold >= 0, "ONNX takes no negative threshold")
    count = ranked.shape[0]
    falling = emit.unary("Neg", cast(emit.iota(count), _FLOAT))
    operands = emit.placed(ranked, 1, 3), emit.placed(falling, 2, 3), constant([emit.END]), _threshold(iou_threshold)
    chosen = Tensor(INT64, (), "NonMaxSuppression", operands)
    return _measured(Tensor(INT64, (), "Gather", (chosen, constant(2)), {"axis": 1}))


def _threshold(number: float) -> Tensor:
    """torchvision compares a float32 with a float64. That is to compare with the largest float32 not above it."""
    nearest = np.float32(min(number, 1))
    return constant([nearest if float(nearest) <= number else np.nextafter(nearest, np.float32(0))], _FLOAT)


def _measured(positions: Tensor) -> Tensor:
    return dataclasses.replace(positions, shape=(Size.fresh(measure(positions, 0)),))
