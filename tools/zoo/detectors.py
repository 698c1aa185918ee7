"""torchvision's detectors at their default settings, with random weights."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable

import torch

from tools.zoo import Call, Model

_BUILDERS = {
    "Faster R-CNN": "fasterrcnn_resnet50_fpn",
    "Mask R-CNN": "maskrcnn_resnet50_fpn",
    "RetinaNet": "retinanet_resnet50_fpn",
    "FCOS": "fcos_resnet50_fpn",
    "SSD": "ssd300_vgg16",
}


def _detector(builder: str) -> Model:
    from torchvision.models import detection

    model = getattr(detection, builder)(weights=None, weights_backbone=None)
    runs = [(torch.rand(3, 200, 260) * scale,) for scale in (1, 0.1)]
    return Call(model, lambda layer, image: layer([image])[0]), runs


MODELS: dict[str, Callable[[], Model]] = {
    name: functools.partial(_detector, builder)
    for name, builder in _BUILDERS.items()
    if importlib.util.find_spec("torchvision")
}
