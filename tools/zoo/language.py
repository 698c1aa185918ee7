"""transformers architectures that index, in tiny configurations with default settings."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import transformers

from tools.zoo import Call, Model, built

_BLOCKS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXT: dict[str, Any] = {"vocab_size": 64, "initializer_range": 0.2, "pad_token_id": 0, **_BLOCKS}
_DECODER: dict[str, Any] = {"num_key_value_heads": 1, **_TEXT}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, **_DECODER}
_VISION = {"image_size": 8, "patch_size": 4, **_BLOCKS}
_IMAGE = 63


def _tokens() -> list[tuple[torch.Tensor, ...]]:
    return [(torch.randint(1, 60, size),) for size in ((2, 7), (3, 12))]


def _decoder(name: str, **settings: Any) -> Callable[[], Model]:
    def logits(model: Any, tokens: torch.Tensor) -> Any:
        return model(tokens, use_cache=False).logits

    return lambda: (Call(built(f"{name}ForCausalLM", name, **settings), logits), _tokens())


def _encoder(name: str, head: str = "Model", config: str = "", **settings: Any) -> Callable[[], Model]:
    return lambda: (Call(built(name + head, config or name, **settings), lambda model, x: model(x)[0]), _tokens())


def _with_images(name: str, vision: str, text: str, has_types: bool = False, **settings: Any) -> Callable[[], Model]:
    def run(length: int, at: int) -> tuple[torch.Tensor, ...]:
        tokens = torch.randint(1, 60, (1, length))
        tokens[0, at : at + 4] = _IMAGE
        return tokens, torch.randn(1, 3, 8, 8)

    def logits(model: Any, tokens: torch.Tensor, pixels: torch.Tensor) -> Any:
        types = {"token_type_ids": (tokens != _IMAGE).long()} if has_types else {}
        return model(tokens, pixel_values=pixels, use_cache=False, **types).logits

    def build() -> Model:
        parts = {
            "vision_config": getattr(transformers, f"{vision}VisionConfig")(**_VISION),
            "text_config": getattr(transformers, f"{text}Config")(**_DECODER, head_dim=8),
        }
        model = built(f"{name}ForConditionalGeneration", name, image_token_index=_IMAGE, **parts, **settings)
        return Call(model, logits), [run(9, 1), run(15, 6)]

    return build


def _masked_autoencoder() -> Model:
    module = Call(
        built("ViTMAEModel", "ViTMAE", **_VISION, mask_ratio=0.5), lambda model, x, noise: model(x, noise)[:3]
    )
    return module, [(torch.randn(batch, 3, 8, 8), torch.rand(batch, 4)) for batch in (2, 3)]


def _swin() -> Model:
    model = built(
        "SwinModel", "Swin", image_size=16, patch_size=2, embed_dim=8, depths=[2], num_heads=[2], window_size=4
    )
    return Call(model, lambda model, x: model(x)[0]), [(torch.randn(batch, 3, 16, 16),) for batch in (2, 3)]


MODELS: dict[str, Callable[[], Model]] = {
    "Mixtral": _decoder("Mixtral", num_local_experts=8, **_DECODER),
    "Qwen2-MoE": _decoder("Qwen2Moe", shared_expert_intermediate_size=8, **_EXPERTS),
    "Qwen3-MoE": _decoder("Qwen3Moe", **_EXPERTS),
    "OLMoE": _decoder("Olmoe", num_experts=4, num_experts_per_tok=2, eos_token_id=1, **_DECODER),
    "GPT-OSS": _decoder("GptOss", num_local_experts=4, num_experts_per_tok=2, head_dim=8, **_DECODER),
    "Granite MoE": _decoder("GraniteMoe", num_local_experts=4, **_DECODER),
    "Phi-MoE": _decoder("Phimoe", num_local_experts=4, **_DECODER),
    "DeepSeek-V3": _decoder(
        "DeepseekV3",
        **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2, "first_k_dense_replace": 0},
        **{"moe_intermediate_size": 8, "kv_lora_rank": 8, "q_lora_rank": 8, "num_key_value_heads": 2},
        **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4, **_TEXT},
    ),
    "Llama": _decoder("Llama", **_DECODER),
    "Llama classifier": _encoder("Llama", "ForSequenceClassification", use_cache=False, **_DECODER),
    "LLaVA": _with_images("Llava", "CLIP", "Llama", vision_feature_layer=-1),
    "Gemma 3": _with_images("Gemma3", "Siglip", "Gemma3Text", mm_tokens_per_image=4),
    "PaliGemma": _with_images("PaliGemma", "Siglip", "Gemma", projection_dim=16, hidden_size=16),
    "PaliGemma, with token types": _with_images(
        "PaliGemma", "Siglip", "Gemma", has_types=True, projection_dim=16, hidden_size=16
    ),
    "CLIP text": _encoder("CLIPText", bos_token_id=1, eos_token_id=2, **_TEXT),
    "RoBERTa": _encoder("Roberta", **_TEXT),
    "DeBERTa-v2": _encoder("DebertaV2", relative_attention=True, pos_att_type=["c2p", "p2c"], **_TEXT),
    "T5 encoder": _encoder("T5", "EncoderModel", vocab_size=64, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2),
    "ViT-MAE": _masked_autoencoder,
    "Swin": _swin,
}
