"""Greedy decoding with a pretrained language model, on a static cache that ONNX Runtime updates in place.

It needs the `models` extra, and downloads the model from the Hugging Face hub.
"""

from __future__ import annotations

import argparse
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, StaticCache

import onnx_ops

# Takes a token and how many came before it, and returns the likeliest next one.
Decoder = Callable[[int, int], int]


class Step(torch.nn.Module):
    """One token. The cache comes in and goes out as plain tensors: each layer's keys, then its values."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, token: Tensor, filled: Tensor, *stored: Tensor) -> tuple[Tensor, ...]:
        batch, heads, length, width = stored[0].shape
        cache = StaticCache(self.model.config, max_cache_len=length)
        cache.early_initialization(batch, heads, width, stored[0].dtype, stored[0].device)
        for layer, keys, values in zip(cache.layers, stored[::2], stored[1::2], strict=True):
            layer.keys, layer.values, layer.cumulative_length = keys, values, filled.clone()
        logits = self.model(token, past_key_values=cache, use_cache=True).logits
        return logits[0, -1].argmax(), *(x for layer in cache.layers for x in (layer.keys, layer.values))


def empty_cache(model: PreTrainedModel, length: int) -> list[Tensor]:
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    return [torch.zeros(1, heads, length, width) for _ in range(2 * config.num_hidden_layers)]


def eager(step: Step, cache: list[Tensor]) -> Decoder:
    return lambda token, filled: int(step(torch.tensor([[token]]), torch.tensor(filled), *cache)[0])


def in_onnx_runtime(path: Path, cache: list[Tensor], pairs: dict[str, str], in_place: bool) -> Decoder:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    current = [onnxruntime.OrtValue.ortvalue_from_numpy(x.numpy()) for x in cache]
    spare = current if in_place else [onnxruntime.OrtValue.ortvalue_from_numpy(x.clone().numpy()) for x in cache]

    def decode(token: int, filled: int) -> int:
        nonlocal current, spare
        binding.bind_cpu_input("token", torch.tensor([[token]]).numpy())
        binding.bind_cpu_input("filled", torch.tensor(filled).numpy())
        binding.bind_output("next")
        for (before, after), source, destination in zip(pairs.items(), current, spare, strict=True):
            binding.bind_ortvalue_input(before, source)
            binding.bind_ortvalue_output(after, destination)
        session.run_with_iobinding(binding)
        current, spare = spare, current
        return int(binding.get_outputs()[0].numpy())

    return decode


def generated(decode: Decoder, prompt: list[int], count: int) -> tuple[list[int], float]:
    """The new tokens, and how many came each second."""
    tokens = [[decode(token, filled) for filled, token in enumerate(prompt)][-1]]
    start = time.perf_counter()
    for filled in range(len(prompt), len(prompt) + count):
        tokens.append(decode(tokens[-1], filled))
    return tokens, count / (time.perf_counter() - start)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder (%(default)s)")
    parser.add_argument("--prompt", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate (%(default)s)")
    parser.add_argument("--cache", type=int, default=1024, help="the cache's length (%(default)s)")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompt = tokenizer(args.prompt).input_ids
    if not prompt or args.tokens < 1 or len(prompt) + args.tokens > args.cache:
        parser.error("the prompt must not be empty, and must fit in the cache with at least one new token")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, attn_implementation="eager")
    step, cache = Step(model).eval(), lambda: empty_cache(model, args.cache)
    pairs = {f"cache_{i}": f"updated_{i}" for i in range(len(cache()))}
    names: dict[str, Any] = {"input_names": ["token", "filled", *pairs], "output_names": ["next", *pairs.values()]}
    example = (torch.tensor([[prompt[0]]]), torch.tensor(0), *cache())

    with tempfile.TemporaryDirectory() as folder:
        stock, ours = Path(folder, "stock.onnx"), Path(folder, "ours.onnx")
        program = torch.export.export(step, example)
        torch.onnx.export(program, (), stock, verbose=False, **names)
        onnx_ops.export(program, (), ours, target="cpu", verbose=False, **names)
        print(report := onnx_ops.verify(step, ours, [example], in_place=pairs, runs=1, rtol=1e-3, atol=1e-3))
        results = {
            "eager PyTorch": generated(eager(step, cache()), prompt, args.tokens),
            "torch.onnx.export": generated(in_onnx_runtime(stock, cache(), pairs, False), prompt, args.tokens),
            "onnx_ops, in place": generated(in_onnx_runtime(ours, cache(), pairs, True), prompt, args.tokens),
        }
    expected = results["eager PyTorch"][0]
    print(args.prompt + tokenizer.decode(results["onnx_ops, in place"][0]).rstrip())
    for name, (tokens, speed) in results.items():
        print(f"{name:20} {speed:6.1f} tokens a second, {'the same as' if tokens == expected else 'NOT'} PyTorch's")
    return int(not report or results["onnx_ops, in place"][0] != expected)


if __name__ == "__main__":
    sys.exit(main())
