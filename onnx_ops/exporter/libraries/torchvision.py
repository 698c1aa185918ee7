"""torchvision's non-maximum suppression and RoIAlign."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onnx_ops.aten import calls
from onnx_ops.lowering import suppression

# Up to this many coordinates, torchvision moves the classes apart and suppresses once. That rounds, so we must too.
_MOST_MOVED_ON_A_CPU, _MOST_MOVED_ON_A_GPU = 4000, 100_000


@torch.library.custom_op("onnx_ops::nms_by_class", mutates_args=())
def _nms_by_class(boxes: Tensor, scores: Tensor, classes: Tensor, iou_threshold: float) -> Tensor:
    is_kept = torch.zeros_like(scores, dtype=torch.bool)
    for label in classes.unique():
        (members,) = (classes == label).nonzero(as_tuple=True)
        is_kept[members[torch.ops.torchvision.nms(boxes[members], scores[members], iou_threshold)]] = True
    order = scores.argsort(descending=True, stable=True)
    return order[is_kept[order]]


_nms_by_class.register_fake(
    lambda boxes, *_: boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)
)


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """It needs no branch, not even for no boxes."""
    most = _MOST_MOVED_ON_A_CPU if boxes.device.type == "cpu" else _MOST_MOVED_ON_A_GPU
    largest = torch.cat([boxes.flatten(), boxes.new_full((1,), -math.inf)]).max()
    moved = boxes + (idxs.to(boxes) * (largest + 1))[:, None]
    if statically_known_true(boxes.numel() <= most):
        return torch.ops.torchvision.nms(moved, scores, iou_threshold)
    are_few = idxs.new_full((), boxes.numel(), dtype=torch.int64) <= most
    return _nms_by_class(torch.where(are_few, moved, boxes), scores, torch.where(are_few, 0, idxs), iou_threshold)


def _roi_align(
    input: Tensor,
    boxes: Any,
    output_size: Any,
    spatial_scale: Any = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Its operator takes no symbol for the scale, which detectors work out from the sizes of the images."""
    helpers = sys.modules["torchvision.ops._utils"]
    helpers.check_roi_boxes_shape(boxes)
    rois = boxes if isinstance(boxes, Tensor) else helpers.convert_boxes_to_roi_format(boxes)
    if not isinstance(spatial_scale, int | float):
        rois, spatial_scale = torch.cat([rois[:, :1], rois[:, 1:] * spatial_scale], 1), 1.0
    height, width = output_size if isinstance(output_size, list | tuple) else (output_size, output_size)
    return torch.ops.torchvision.roi_align(input, rois, spatial_scale, height, width, sampling_ratio, aligned)


FUNCTIONS: dict[tuple[str, str], Callable[..., Any]] = {
    ("torchvision.ops", "batched_nms"): _batched_nms,
    ("torchvision.ops", "roi_align"): _roi_align,
}


def lowerings() -> dict[Any, calls.Op]:
    if not hasattr(torch.ops.torchvision, "nms"):
        return {}
    return {
        torch.ops.torchvision.nms.default: calls.Op("torchvision::nms", suppression.of_all),
        torch.ops.onnx_ops.nms_by_class.default: calls.Op("torchvision::batched_nms", suppression.by_class),
    }
