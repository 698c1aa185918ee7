"""Models whose Python depends on their inputs' sizes. Each has its example, a transposed input and a small one."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import transformers

from tools.zoo import Call, Model

_BLOCKS: dict[str, Any] = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_DETR: dict[str, Any] = {"encoder_layers": 1, "num_queries": 5, "init_std": 0.2}
_WINDOW = 4


def _images(*sizes: tuple[int, int]) -> list[tuple[torch.Tensor, ...]]:
    return [(torch.randn(1, 3, *size),) for size in sizes]


def _resnet(*stages: int) -> Any:
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1], "layer_type": "basic"}
    return transformers.ResNetConfig(**sizes, out_features=[f"stage{stage}" for stage in stages])


def _deformable_detr() -> Model:
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    config = transformers.DeformableDetrConfig(
        backbone_config=_resnet(3, 4), d_model=32, num_feature_levels=2, decoder_layers=2, **heads, **_DETR
    )
    model = transformers.DeformableDetrForObjectDetection(config)
    return Call(model, lambda model, x: model(x)[:2]), _images((96, 160), (160, 96), (40, 52))


def _mask2former() -> Model:
    widths = dict.fromkeys(
        ("feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward", "encoder_feedforward_dim"), 32
    )
    config = transformers.Mask2FormerConfig(
        backbone_config=_resnet(1, 2, 3, 4), decoder_layers=2, num_attention_heads=2, **widths, **_DETR
    )

    def masks(model: Any, x: torch.Tensor) -> Any:
        result = model(x)
        return result.class_queries_logits, result.masks_queries_logits

    return Call(transformers.Mask2FormerForUniversalSegmentation(config), masks), _images(
        (96, 160), (160, 96), (40, 52)
    )


def _upernet() -> Model:
    config = transformers.UperNetConfig(backbone_config=_resnet(1, 2, 3, 4), hidden_size=8, use_auxiliary_head=False)
    model = transformers.UperNetForSemanticSegmentation(config)
    return Call(model, lambda model, x: model(x).logits), _images((192, 384), (384, 192), (40, 52))


def _swin() -> Model:
    config = transformers.SwinConfig(
        image_size=32, patch_size=2, embed_dim=8, depths=[2], num_heads=[2], window_size=_WINDOW
    )
    return Call(transformers.SwinModel(config), lambda model, x: model(x)[0]), _images((32, 48), (48, 32), (8, 14))


def _dinov2() -> Model:
    model = transformers.Dinov2Model(transformers.Dinov2Config(image_size=16, patch_size=4, **_BLOCKS))
    return Call(model, lambda model, x: model(x)[0]), _images((24, 40), (40, 24), (16, 16))


def _bigbird() -> Model:
    """It attends to blocks from 29 tokens on, and to all tokens below that."""
    config = transformers.BigBirdConfig(
        vocab_size=64, block_size=4, num_random_blocks=1, initializer_range=0.2, **_BLOCKS
    )
    runs: list[tuple[torch.Tensor, ...]] = [(torch.randint(1, 60, size),) for size in ((2, 48), (48, 2), (1, 9))]
    return Call(transformers.BigBirdModel(config), lambda model, x: model(x)[0]), runs


def _mistral() -> Model:
    """The cache of the example is longer than the window."""
    config = transformers.MistralConfig(
        vocab_size=64, num_key_value_heads=1, sliding_window=_WINDOW, initializer_range=0.2, **_BLOCKS
    )

    def step(model: Any, tokens: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> Any:
        cache = transformers.DynamicCache(config=config)
        cache.update(keys, values, 0)
        logits = model(tokens, None, None, cache).logits
        return logits, cache.layers[0].keys, cache.layers[0].values

    sizes = (2, 3, 7), (3, 7, 3), (1, 1, 2)
    runs = [(torch.randint(64, (batch, new)), *torch.randn(2, batch, 1, old, 8).clone()) for batch, new, old in sizes]
    return Call(transformers.MistralForCausalLM(config), step), runs


def _yolo() -> Model:
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolov8n.yaml", nc=3, verbose=False)
    return Call(model, lambda model, x: model(x)[0]), _images((96, 160), (160, 96), (32, 64))


MODELS: dict[str, Callable[[], Model]] = {
    "Deformable DETR": _deformable_detr,
    "Mask2Former": _mask2former,
    "UperNet": _upernet,
    "Swin, any image": _swin,
    "DINOv2": _dinov2,
    "BigBird": _bigbird,
    "Mistral, with a cache": _mistral,
    **({"YOLOv8": _yolo} if importlib.util.find_spec("ultralytics") else {}),
}
