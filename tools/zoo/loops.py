"""Models and functions whose Python loops over a dynamic size or over data, as their libraries have them."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, rand, randint, randn

from tools.loops import farthest_points
from tools.zoo import Call, Model, built

_IMAGE, _START, _END = 63, 62, 61


def _tokens(*sizes: tuple[int, int]) -> list[tuple[Tensor, ...]]:
    return [(randint(1, 60, size),) for size in sizes]


def _mamba() -> Model:
    model = built(
        "MambaForCausalLM",
        "Mamba",
        vocab_size=64,
        hidden_size=16,
        state_size=4,
        num_hidden_layers=2,
        initializer_range=0.2,
    )
    return Call(model, lambda layer, tokens: layer(tokens, use_cache=False).logits), _tokens((2, 7), (3, 40), (1, 1))


def _switch() -> Model:
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2, "num_layers": 2, "num_sparse_encoder_layers": 1}
    model = built("SwitchTransformersEncoderModel", "SwitchTransformers", vocab_size=64, num_experts=8, **sizes)
    return Call(model, lambda layer, tokens: layer(tokens, torch.ones_like(tokens))[0]), _tokens(
        (2, 7), (3, 40), (1, 2)
    )


def _qwen2_vl() -> Model:
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    text: dict[str, Any] = {
        "vocab_size": 64,
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "initializer_range": 0.2,
    }
    text |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "rope_parameters": rope,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    vision = {"depth": 2, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2, "initializer_range": 0.2}
    marks = {"image_token_id": _IMAGE, "vision_start_token_id": _START, "vision_end_token_id": _END}
    model = built("Qwen2VLForConditionalGeneration", "Qwen2VL", text_config=text, vision_config=vision, **marks)

    def run(*grids: tuple[int, int]) -> tuple[Tensor, ...]:
        parts = [
            [*randint(1, 60, (height,)).tolist(), _START, *[_IMAGE] * (height * width // 4), _END]
            for height, width in grids
        ]
        tokens = torch.tensor([[*(token for part in parts for token in part), 7, 9]])
        return (
            tokens,
            randn(sum(height * width for height, width in grids), 24),
            torch.tensor([[1, *grid] for grid in grids]),
        )

    def logits(layer: Any, tokens: Tensor, pixels: Tensor, grids: Tensor) -> Any:
        kinds = (tokens == _IMAGE).int()
        return layer(tokens, pixel_values=pixels, image_grid_thw=grids, mm_token_type_ids=kinds, use_cache=False).logits

    return Call(model, logits), [run((4, 4), (2, 6)), run((6, 8)), run((2, 2), (8, 4), (4, 6))]


def _detector(builder: str, **settings: Any) -> Any:
    from torchvision.models import detection

    return getattr(detection, builder)(
        weights=None, weights_backbone=None, min_size=96, max_size=160, **settings
    ).eval()


def _keypoints() -> Model:
    model = _detector("keypointrcnn_resnet50_fpn", box_detections_per_img=10, rpn_post_nms_top_n_test=100)
    return Call(model, lambda layer, image: layer([image])[0]), [(rand(3, *size),) for size in ((60, 90), (100, 70))]


def _two_images() -> Model:
    model = _detector("fasterrcnn_resnet50_fpn", num_classes=5, rpn_post_nms_top_n_test=100)
    sizes = ((60, 90), (80, 70)), ((100, 70), (50, 120))
    return Call(model, lambda layer, *images: layer(list(images))), [tuple(rand(3, *x) for x in pair) for pair in sizes]


def _ultralytics() -> Model:
    os.environ["YOLO_OFFLINE"] = "true"  # or it would look for the network as it is imported
    import torchvision  # noqa: F401  (it takes torchvision's NMS only if that is loaded)
    from ultralytics.utils.nms import non_max_suppression

    def run(batch: int, anchors: int) -> tuple[Tensor, ...]:
        scores = rand(batch, 6, anchors) ** 8
        scores[1::3] = 0
        return (torch.cat([rand(batch, 2, anchors) * 200, rand(batch, 2, anchors) * 60 + 20, scores], 1),)

    return Call(None, lambda _, x: non_max_suppression(x)), [run(2, 100), run(7, 900), run(1, 40)]


def _crf() -> Model:
    from torchcrf import CRF

    def run(*lengths: int) -> tuple[Tensor, ...]:
        return randn(len(lengths), max(lengths), 5), torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]

    return Call(CRF(5, batch_first=True), CRF.decode), [run(6, 3), run(1, 30, 2, 17), run(1)]


class _SetAbstraction(nn.Module):
    """Samples centres, takes the first neighbours within a ball around each, and pools an MLP of them."""

    def __init__(self, centres: int, radius: float, neighbours: int, *widths: int) -> None:
        super().__init__()
        self.centres, self.radius, self.neighbours = centres, radius, neighbours
        pairs = zip((widths[0] + 3, *widths[1:]), widths[1:], strict=False)
        self.mlp = nn.Sequential(*(x for a, b in pairs for x in (nn.Conv2d(a, b, 1), nn.BatchNorm2d(b), nn.ReLU())))

    def forward(self, points: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        batch, length, _ = points.shape
        clouds = torch.arange(batch, device=points.device)[:, None]
        centres = points[clouds, farthest_points(points, self.centres)]
        near = torch.arange(length, device=points.device).repeat(batch, self.centres, 1)
        near[(centres[:, :, None] - points[:, None]).square().sum(-1) > self.radius**2] = length
        near = near.sort(-1)[0][:, :, : self.neighbours]
        near = torch.where(near == length, near[:, :, :1], near)
        groups = torch.cat(
            [points[clouds[..., None], near] - centres[:, :, None], features[clouds[..., None], near]], -1
        )
        return centres, self.mlp(groups.permute(0, 3, 2, 1)).amax(2).transpose(1, 2)


def _pointnet() -> Model:
    def classify(layers: Any, points: Tensor) -> Any:
        return layers[2](layers[1](*layers[0](points, points))[1].amax(1))

    layers = (
        _SetAbstraction(512, 0.2, 32, 3, 64, 64, 128),
        _SetAbstraction(128, 0.4, 64, 128, 128, 256),
        nn.Linear(256, 40),
    )
    return Call(nn.ModuleList(layers), classify), [(rand(*size, 3),) for size in ((2, 1024), (3, 700))]


_NEEDING: dict[str, tuple[Callable[[], Model], tuple[str, ...]]] = {
    "Mamba": (_mamba, ("transformers",)),
    "Switch Transformers": (_switch, ("transformers",)),
    "Qwen2-VL": (_qwen2_vl, ("transformers",)),
    "Keypoint R-CNN": (_keypoints, ("torchvision",)),
    "Faster R-CNN on two images": (_two_images, ("torchvision",)),
    "Ultralytics' non_max_suppression": (_ultralytics, ("torchvision", "ultralytics")),
    "pytorch-crf's decode": (_crf, ("torchcrf",)),
    "PointNet++ with sampling in Python": (_pointnet, ()),
}
MODELS = {name: build for name, (build, needed) in _NEEDING.items() if all(map(importlib.util.find_spec, needed))}
