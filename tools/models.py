"""Whole models, with random weights. Those from PyTorch Geometric and transformers need the `models` extra."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, rand, randint, randn

from tools.workloads import Case, Workload, scaled


class TwoLayers(torch.nn.Module):
    def __init__(self, first: torch.nn.Module, second: torch.nn.Module) -> None:
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        return self.second(self.first(x, edges).relu(), edges)


def graph(scale: float) -> tuple[Tensor, Tensor]:
    nodes, edges = scaled(scale, 20_000, 200_000)
    return randn(nodes, 64), randint(nodes, (2, edges))


def gcn(scale: float) -> Case:
    from torch_geometric.nn import GCNConv

    return TwoLayers(GCNConv(64, 64), GCNConv(64, 64)), graph(scale)


def graphsage_max(scale: float) -> Case:
    from torch_geometric.nn import SAGEConv

    return TwoLayers(SAGEConv(64, 64, aggr="max"), SAGEConv(64, 64, aggr="max")), graph(scale)


class DecoderStep(torch.nn.Module):
    """A transformers Llama on a static cache, which comes in and goes out as plain tensors."""

    def __init__(self) -> None:
        from transformers import LlamaConfig, LlamaForCausalLM

        super().__init__()
        sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
        self.model = LlamaForCausalLM(LlamaConfig(vocab_size=1000, attn_implementation="eager", **sizes))

    def forward(self, tokens: Tensor, filled: Tensor, *stored: Tensor) -> Any:
        from transformers import StaticCache

        batch, heads, length, width = stored[0].shape
        cache = StaticCache(self.model.config, max_cache_len=length)
        cache.early_initialization(batch, heads, width, stored[0].dtype, stored[0].device)
        for layer, keys, values in zip(cache.layers, stored[::2], stored[1::2], strict=True):
            layer.keys, layer.values, layer.cumulative_length = keys.clone(), values.clone(), filled.clone()
        logits = self.model(tokens, past_key_values=cache, use_cache=True).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def decoder_step(scale: float) -> Case:
    (length,) = scaled(scale, 4096)
    stored = [randn(4, 4, length, 64) for _ in range(4)]
    return DecoderStep(), (randint(1000, (4, 1)), torch.tensor(length // 3), *stored)


def _detect(head: Tensor, grid: Tensor, anchors: Tensor) -> Any:
    y = head.sigmoid()
    y[..., 0:2] = (y[..., 0:2] * 2 - 0.5 + grid) * 8
    y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * anchors
    y[..., 5:] *= y[..., 4:5]
    keep = head[..., 4] > 2
    return y[keep][:, :4], y[keep][:, 5:].amax(-1)


def detection_head(scale: float) -> Case:
    """YOLO's decoding in place, then a threshold."""
    (height,) = scaled(scale, 80)
    return _detect, (randn(2, 3, height, 80, 85), rand(1, 1, height, 80, 2) * 80, rand(1, 3, 1, 1, 2) * 30)


MODELS: dict[str, Workload] = {model.__name__: model for model in (gcn, graphsage_max, decoder_step, detection_head)}


def _experts(count: int, tokens: int, implementation: str, _: float) -> Case:
    """A Mixtral block that sends each token to two of its experts."""
    from transformers import MixtralConfig, MixtralModel

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 8}
    config = MixtralConfig(vocab_size=8, num_local_experts=count, experts_implementation=implementation, **sizes)
    return MixtralModel(config).layers[0].mlp, (randn(1, tokens, 256),)


EXPERTS: dict[str, Workload] = {
    f"{count} experts, {tokens} token{'s' * (tokens > 1)}, {way}": functools.partial(_experts, count, tokens, way)
    for count, tokens in ((8, 1), (64, 1), (8, 128), (64, 128))
    for way in ("grouped_mm", "batched_mm")
}
