"""torchvision's detectors at their default settings, with random weights, on images with many boxes, few and none."""

from __future__ import annotations

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import torch

from tools.zoo import Call, Model

# Each has its builder, and the contrast of an image in which it finds many boxes.
_DETECTORS = {
    "Faster R-CNN": ("fasterrcnn_resnet50_fpn", 0.5),
    "Mask R-CNN": ("maskrcnn_resnet50_fpn", 0.5),
    "RetinaNet": ("retinanet_resnet50_fpn", 4),
    "FCOS": ("fcos_resnet50_fpn", 1),
    "SSD": ("ssd300_vgg16", 0.5),
}
_FEW = range(1, 30)
_FAINTEST, _MOST_TRIES = 1e-7, 20


def _shift_the_scores(model: Any) -> None:
    """As they start, FCOS finds nothing in any image, and SSD finds boxes even in a blank one."""
    if type(model).__name__ == "FCOS":
        model.head.classification_head.cls_logits.bias += 0.95
    if type(model).__name__ == "SSD":
        for layer in model.head.classification_head.module_list:
            layer.bias[:: model.head.classification_head.num_columns] += 9.5  # that of the background


def _contrast_for_few(boxes_at: Callable[[float], int], high: float) -> float:
    low = _FAINTEST
    for _ in range(_MOST_TRIES):
        middle = math.sqrt(low * high)
        if (count := boxes_at(middle)) in _FEW:
            return middle
        low, high = (low, middle) if count else (middle, high)
    raise RuntimeError("no contrast gives few boxes")


@torch.no_grad()
def _detector(builder: str, contrast: float) -> Model:
    from torchvision.models import detection

    model = getattr(detection, builder)(weights=None, weights_backbone=None).eval()
    _shift_the_scores(model)
    grey, noise = torch.tensor(model.transform.image_mean)[:, None, None], torch.rand(3, 60, 200) - 0.5

    def boxes_at(contrast: float) -> int:
        return len(model([grey + noise * contrast])[0]["boxes"])

    assert boxes_at(contrast) > _FEW.stop and not boxes_at(0)
    contrasts = contrast, _contrast_for_few(boxes_at, contrast), 0
    return Call(model, lambda layer, image: layer([image])[0]), [(grey + noise * x,) for x in contrasts]


MODELS: dict[str, Callable[[], Model]] = {
    name: functools.partial(_detector, *settings)
    for name, settings in _DETECTORS.items()
    if importlib.util.find_spec("torchvision")
}
