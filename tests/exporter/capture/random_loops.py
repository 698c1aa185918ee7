"""Seeded random programs with loops and branches, as the text of a function of `x`, which has any number of rows."""

import random

_HEAD = """import torch


def program(x):
    n, h, g, k = len(x), x.new_ones(3), x.sum(0), 0
    out, rows = torch.zeros_like(x), [x.new_zeros(3)]
"""
_TAIL = "    return h, g * k, out, torch.stack(rows)\n"
_LOOPS = [
    "for {i} in range(n):\n    {r} = x[{i}]",
    "for {i} in range(n - 1, -1, -2):\n    {r} = x[{i}]",
    "for {i} in reversed(range(1, n)):\n    {r} = x[{i}] - x[{i} - 1]",
    "for {i}, {r} in enumerate(x):",
    "for {i}, ({r}, other) in enumerate(zip(x.unbind(), x.flip(0))):\n    {r} = {r} + other",
    "for {i}, part in enumerate(x[x[:, 1] > 0].split(2) if n else ()):\n    {r} = part.sum(0)",
    "for {i} in x[:, 0].argsort().tolist():\n    {r} = x[{i}]",
    "{i} = -1\nwhile {i} < n - 1:\n    {i} += 1\n    {r} = x[{i}]",
]
_CONDITIONS = ["{r}[0] > 0", "h.sum() > {r}[1]", "{i} % 2", "k > 3", "len(rows) < 4", "{r}.max() > 1 and {i} > 0"]
_STEPS = [
    "h = (h * 0.5 + {r}).tanh()",
    "h, g = g.cos(), h + {r}",
    "g = g + {r}[{r} > 0].sum()",
    "k += {i} + 1",
    "out[{i}] = h + {r}",
    "out[{i}] += g",
    "out[{i}, 1] = k",
    "out[{i} : {i} + 2] += {r}",
    "out[{i}] = out[{i} - 1] * 0.5 + {r}",
    "rows.append(h * {r})",
    "rows.append(rows[-1].sin() + g)",
    "rows += [{r} * 2, {r} * k]",
]


def _indented(text):
    return "".join(f"    {line}\n" for line in text.splitlines())


def _statement(dice, names, depth):
    kind = dice.choices(["step", "if", "jump", "loop"], [6, 2, 1, 1] if depth < 2 else [1, 0, 0, 0])[0]
    if kind == "loop":
        return _loop(dice, depth + 1)
    if kind == "step":
        return dice.choice(_STEPS).format(**names) + "\n"
    head = f"if {dice.choice(_CONDITIONS).format(**names)}:\n"
    if kind == "jump":
        return head + _indented(dice.choice(["break", "continue"]))
    otherwise = "else:\n" + _indented(_statement(dice, names, 2)) if dice.random() < 0.5 else ""
    return head + _indented(_statement(dice, names, depth + 1)) + otherwise


def _loop(dice, depth):
    names = {"i": f"i{depth}", "r": f"r{depth}"}
    body = "".join(_statement(dice, names, depth) for _ in range(dice.randint(1, 4 - depth)))
    return dice.choice(_LOOPS).format(**names) + "\n" + _indented(body)


def text_of(seed):
    dice = random.Random(seed)
    return _HEAD + "".join(_indented(_loop(dice, 0)) for _ in range(dice.randint(1, 2))) + _TAIL
