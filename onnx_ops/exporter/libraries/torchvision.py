"""torchvision's non-maximum suppression, and the two functions of its detectors that loop over what was detected."""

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


def _resizing(first: Tensor, last: Tensor, length: int, side: int) -> Tensor:
    """For each box, the matrix [length, side] that stretches a mask's side bilinearly from one pixel to another."""
    pixels = torch.arange(length, device=first.device) - first[:, None]
    count = (last - first + 1).clamp(min=1)[:, None]
    places = ((pixels + 0.5) * (side / count) - 0.5).clamp(0, side - 1)
    weights = (1 - (places[..., None] - torch.arange(side, device=first.device)).abs()).clamp(min=0)
    return weights * ((pixels >= 0) & (pixels < count))[..., None]


def _paste_masks(masks: Tensor, boxes: Tensor, img_shape: tuple[int, int], padding: int = 1) -> Tensor:
    heads = sys.modules["torchvision.models.detection.roi_heads"]
    masks, scale = heads.expand_masks(masks, padding=padding)
    left, top, right, bottom = heads.expand_boxes(boxes, scale).long().unbind(1)
    rows = _resizing(top, bottom, img_shape[0], masks.shape[2]).to(masks)
    columns = _resizing(left, right, img_shape[1], masks.shape[3]).to(masks)
    return torch.bmm(torch.bmm(rows, masks[:, 0]), columns.transpose(1, 2))[:, None]


FUNCTIONS: dict[tuple[str, str], Callable[..., Any]] = {
    ("torchvision.ops", "batched_nms"): _batched_nms,
    ("torchvision.models.detection.roi_heads", "paste_masks_in_image"): _paste_masks,
}


def lowerings() -> dict[Any, calls.Op]:
    if not hasattr(torch.ops.torchvision, "nms"):
        return {}
    return {
        torch.ops.torchvision.nms.default: calls.Op("torchvision::nms", suppression.of_all),
        torch.ops.onnx_ops.nms_by_class.default: calls.Op("torchvision::batched_nms", suppression.by_class),
    }
