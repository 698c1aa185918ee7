"""Random programs on dynamic sizes: each gives PyTorch's answer at every size, or fails where `export` said so."""

import math
import os
import random
import warnings

import pytest
import torch
import torch.nn.functional as F

import onnx_ops
from onnx_ops.errors import LimitedExportWarning
from tests.helpers import run

WIDTH = 4
SIZES = 0, 1, 2, 3, 7, 12, 13, 20, 101, 1000
W = torch.linspace(-1, 1, WIDTH * WIDTH).view(WIDTH, WIDTH)
KERNEL = torch.linspace(-1, 1, 3 * WIDTH * WIDTH).view(WIDTH, WIDTH, 3)

# From n rows to any number of rows. `c(x)` has them as the last axis, `r` turns that back, and `image(x)` is 4-d.
STEPS = """
x[: int(n * 0.3)]
x[: round(n / 3)]
x[: math.ceil(n * 0.29)]
x[math.floor(math.sqrt(n)) :]
x[: math.ceil(math.log(n + 1))]
x[: int(math.log2(n + 1))]
x[-(-n // 3) :]
x[: divmod(n, 3)[0]]
x[: min(n, 5)] / max(n, 1)
x[1:]
x[:1]
x[-1:]
x[2:-1]
x[1::3]
x[n // 2 :]
x[1:] - x[:-1]
x.diff(dim=0)
x.narrow(0, n // 4, n // 2)
x.flip(0)
x.roll(3, 0)
x.roll(n // 2, 0)
x.repeat(2, 1)
x.repeat_interleave(2, 0)
x.tile(2, 1)
torch.cat([x, x[:2]])
torch.cat(x.split(5)[::-1])
torch.cat(x.split([n // 2, n - n // 2])[::-1])
torch.cat(x.chunk(3)[::-1])
x.chunk(2)[-1]
torch.cat(x.split(n // 2 + 1)[::-1])
torch.cat(x.tensor_split(3)[::-1])
x.tensor_split([2, 5])[1]
torch.stack([row * 2 for row in x])
sum(x[i:].sum(0, keepdim=True) for i in range(0, n, 4)) + x
x * 2 if n > 4 else x - 1
x * 2 if n % 2 else x[::2]
x if n else x.new_ones(1, WIDTH)
x + 1 if n == 1 else x
F.pad(x, (0, 0, 0, -n % 4))
F.pad(x, (0, 0, 0, 8 - n))
r(F.pad(c(x), (2, 1), mode="reflect"))
r(F.pad(c(x), (2, 1), mode="replicate"))
r(F.pad(c(x), (1, 1), mode="circular"))
r(F.conv1d(c(x), KERNEL))
r(F.conv1d(c(x), KERNEL, stride=2, padding=1))
r(F.conv1d(c(x), KERNEL, padding="same", dilation=2))
r(F.conv_transpose1d(c(x), KERNEL, stride=2))
r(F.max_pool1d(c(x), 2))
r(F.max_pool1d(c(x), 3, 2, 1, ceil_mode=True))
r(F.max_pool1d(c(x), 2, 3, ceil_mode=True))
r(F.avg_pool1d(c(x), 3, 2, 1))
r(F.avg_pool1d(c(x), 2, ceil_mode=True))
r(F.avg_pool1d(c(x), 3, 2, 1, ceil_mode=True))
r(F.avg_pool1d(c(x), n))
r(F.adaptive_avg_pool1d(c(x), 3))
r(F.adaptive_avg_pool1d(c(x), 1))
r(F.adaptive_max_pool1d(c(x), 5))
r(F.adaptive_avg_pool1d(c(x), n // 2 + 1))
F.adaptive_avg_pool2d(image(x), (6, None))[0, 0]
r(F.interpolate(c(x), size=5, mode="area"))
r(F.interpolate(c(x), scale_factor=0.5, mode="area"))
r(F.interpolate(c(x), scale_factor=2.0))
r(F.interpolate(c(x), scale_factor=0.7, mode="linear"))
r(F.interpolate(c(x), size=9, mode="linear"))
r(F.interpolate(c(x), size=n // 2 + 1, mode="linear", align_corners=True))
F.interpolate(image(x), size=(2 * n, WIDTH), mode="bicubic")[0, 0]
F.interpolate(image(x), size=(5, WIDTH), mode="bilinear")[0, 0]
F.interpolate(image(x), size=(n * 3, WIDTH))[0, 0]
F.interpolate(image(x), size=(5, WIDTH))[0, 0]
x.unfold(0, 3, 2).sum(2)
F.unfold(image(x), (2, 1))[0].sum(0).view(-1, WIDTH)
x.cumsum(0)
x.softmax(0)
x.log_softmax(0)
x - x.mean(0)
x / (1 + x.std(0))
x * x.var(0, correction=0)
x - x.amax(0)
x - x.logsumexp(0)
x * x.norm(dim=0)
x * x.abs().clamp(0.99, 1.0).prod(0)
x - x.median(0).values
x.sort(0).values
x.topk(n // 2, 0).values
x.topk(min(n, 3), 0).values
x[x[:, 0].argsort()]
x[x[:, 0] > 0]
x[(x[:, 0] > 0).nonzero().squeeze()].view(-1, WIDTH)
x[torch.arange(0, n, 2)]
x[torch.arange(n) * 3 % n]
x[torch.triu_indices(min(n, 9), min(n, 9), 1)[1]]
x[torch.tril_indices(min(n, 9), 3)[0]]
x * torch.linspace(0, 1, n)[:, None]
x + torch.linspace(0.5, n - 0.5, n)[:, None]
x * torch.arange(0, n / 2, 0.5)[:, None]
x * torch.arange(0.0, 1.0, 1 / (n + 1))[:n, None]
x * torch.tensor(x.shape).sum()
x * torch.as_tensor([n, WIDTH, 1, 2]) + x.new_tensor([n * 0.5])
x * torch.full((n, 1), 1 / (n + 1))
x / math.sqrt(n + 1) + n**0.5 + float(n) / 3
x * (n % 3) + (n > 2)
torch.eye(n) @ x
torch.ones(n, n).tril() @ x
(x @ x.t()).triu(1) @ x
(x @ x.t()).diagonal(1)[:, None] * W[0]
torch.diag(x[:, 0]) @ x
torch.einsum("ij,kj,kl->il", x, x, x)
torch.outer(x[:, 0], W[0])
F.scaled_dot_product_attention(image(x), image(x), image(x), is_causal=n > 1)[0, 0]
F.scaled_dot_product_attention(image(x), image(x), image(x), scale=1 / math.sqrt(n + 1))[0, 0]
F.layer_norm(x, (WIDTH,))
F.layer_norm(x.t(), (n,)).t()
r(F.group_norm(c(x), 2))
r(F.instance_norm(c(x)))
F.normalize(x, dim=0)
x.squeeze().view(-1, WIDTH) * x.squeeze().ndim
x.squeeze(0).sum(0) + x
x.view(-1, 2, WIDTH).sum(1)
x.t().reshape(-1, WIDTH)
x.t().contiguous().view(n, WIDTH)
x.flatten().unflatten(0, (WIDTH, n)).t()
x[:1].expand(n, WIDTH) + x
x + torch.ones(12, WIDTH)
x.index_add(0, torch.arange(n) // 2, x)
x.new_zeros(3, WIDTH).index_add(0, torch.arange(n) % 3, x)
x.masked_fill(torch.arange(n)[:, None] > n / 2, 0)
F.one_hot(torch.arange(n) % WIDTH, WIDTH) * x
torch.meshgrid(x[:, 0], W[0], indexing="ij")[0]
F.pixel_shuffle(x.t()[None, :, :, None], 2).view(-1, WIDTH)
GRU(x[None])[0][0]
GRU(x[:, None])[0][:, 0]
LSTM(x[:, None])[0][:, 0]
LSTM(x[None])[0][0]
""".strip().splitlines()


def program_of(steps):
    """Source with no file, as if it were typed at the prompt."""
    torch.manual_seed(0)
    names = {"torch": torch, "F": F, "math": math, "W": W, "KERNEL": KERNEL, "WIDTH": WIDTH}
    names |= {"c": lambda x: x.t()[None], "r": lambda x: x[0].t(), "image": lambda x: x[None, None]}
    layers = torch.nn.ModuleList(
        [torch.nn.GRU(WIDTH, WIDTH, batch_first=True), torch.nn.LSTM(WIDTH, 2, bidirectional=True)]
    )
    lines = [line for step in steps for line in ("n = len(x)", f"x = {step}")]
    exec(compile("def forward(x):\n    " + "\n    ".join([*lines, "return x"]), "<stdin>", "exec"), names)
    names |= {"GRU": layers[0], "LSTM": layers[1]}
    layers.forward = names["forward"]
    return layers.eval()


def answer_of(function, *inputs):
    try:
        with torch.no_grad():
            return function(*inputs)
    except Exception as error:
        return error


def meets_an_empty_tensor(steps, x):
    return any(not len(answer_of(program_of(steps[:count]), x)) for count in range(len(steps)))


def outcomes(steps, example_size, provider="cpu"):
    """By size: "right", "refused" where PyTorch answers, or what is wrong. And whether `export` warned."""
    model = program_of(steps)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        example, options = (torch.randn(example_size, WIDTH),), {"input_names": ["input_0"], "verbose": False}
        exported = onnx_ops.export(model, example, dynamic_shapes=({0: "n"},), **options).model_proto
    found = {}
    for size in SIZES:
        x = torch.randn(size, WIDTH)
        expected, got = answer_of(model, x), answer_of(lambda x: run(exported, [x], provider)[0], x)
        if isinstance(expected, Exception):
            continue
        if isinstance(got, Exception):
            is_excused = meets_an_empty_tensor(steps, x)  # which an operator of ONNX Runtime may reject by itself
            found[size] = "refused" if "onnx_ops::check" in str(got) else "empty" if is_excused else f"fails: {got}"
            continue
        scale = max(1.0, float(expected.nan_to_num(0, 0, 0).abs().max())) if expected.numel() else 1.0
        is_right = got.shape == expected.shape and torch.allclose(got, expected, 1e-3, 1e-3 * scale, equal_nan=True)
        found[size] = "right" if is_right else f"wrong: {got.shape} for {expected.shape}"
    return found, [str(x.message) for x in caught if x.category is LimitedExportWarning]


def assert_never_wrong(steps, example_size, provider):
    found, said = outcomes(steps, example_size, provider)
    assert len(said) <= 1
    allowed = {"right", "empty", "refused"} if said else {"right", "empty"}
    assert not {size: outcome for size, outcome in found.items() if outcome not in allowed}, (steps, said)


@pytest.mark.long
@pytest.mark.parametrize("step", STEPS)
def test_each_step(step, provider):
    assert_never_wrong([step], 12, provider)


@pytest.mark.parametrize("seed", range(int(os.environ.get("ONNX_OPS_SIZES", 12))))
def test_random_programs(seed, provider):
    draws = random.Random(seed)
    while True:
        steps, size = draws.choices(STEPS, k=draws.choice([2, 3])), draws.choice([1, 2, 5, 12, 13, 30])
        if not isinstance(answer_of(program_of(steps), torch.randn(size, WIDTH)), Exception):
            return assert_never_wrong(steps, size, provider)
