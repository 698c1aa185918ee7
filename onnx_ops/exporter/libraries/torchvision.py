"""The two functions of torchvision's detectors that loop in Python over what was detected."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from onnx_ops.exporter.torch_private import patches


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Classes are moved apart, so that one suppression serves all. It needs no branch, not even for no boxes."""
    corners = torch.cat([boxes.flatten(), boxes.new_zeros(1)])
    offsets = idxs.to(boxes) * (corners.max() - corners.min() + 1)
    return torch.ops.torchvision.nms(boxes + offsets[:, None], scores, iou_threshold)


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


_STAND_INS: dict[tuple[str, str], Callable[..., Tensor]] = {
    ("torchvision.ops", "batched_nms"): _batched_nms,
    ("torchvision.ops.boxes", "batched_nms"): _batched_nms,
    # For code that has imported the function itself.
    ("torchvision.ops.boxes", "_batched_nms_vanilla"): _batched_nms,
    ("torchvision.ops.boxes", "_batched_nms_coordinate_trick"): _batched_nms,
    ("torchvision.models.detection.transform", "paste_masks_in_image"): _paste_masks,
}


def _in_place_of_the_original(stand_in: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda _, *args, **kwargs: stand_in(*args, **kwargs)


@contextlib.contextmanager
def without_loops() -> Iterator[None]:
    """We never import torchvision."""
    with contextlib.ExitStack() as stack:
        for (module, name), stand_in in _STAND_INS.items():
            if hasattr(sys.modules.get(module), name):
                stack.enter_context(patches.replaced(sys.modules[module], name, _in_place_of_the_original(stand_in)))
        yield
