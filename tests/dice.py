"""The random choices of the seeded tests."""

import dataclasses
import math
import random

import torch
from hypothesis import assume

from onnx_ops.targets import TARGETS, Strategy
from opinfo.samples import REAL_DTYPES
from tests.helpers import INF, KERNELS, NAN, NEWEST_OPSET, forcing

REFUSED_TYPES = {"tensorrt": ("float64", "int8", "uint8", "int16"), "webgpu": ("int64",)}


class Dice:
    def __init__(self, seed, engine=False, target=None):
        self.random = random.Random(seed)  # Hypothesis would favour the first options, and miss the rare strategies
        torch.manual_seed(seed)
        target = target or ("portable" if engine else self.pick(list(TARGETS)))
        self.engine, self.is_dynamic = engine, not engine and self.flip()
        self.has_constants = self.int(0, 2) == 2
        self.settings = forcing(*(name for name in Strategy if not engine and self.int(0, 2) == 2), target=target)
        if self.settings.target.can_have_kernels and not engine:
            has_kernels = self.int(0, 3) >= (2 if KERNELS else 3)
            self.settings = dataclasses.replace(
                self.settings, has_kernels=has_kernels, opset=self.pick([18, NEWEST_OPSET])
            )
        self.has_nonzero = self.settings.target.has_nonzero and not engine
        lacking = REAL_DTYPES if engine else REFUSED_TYPES.get(target, ())
        self.dtype = getattr(torch, self.pick(["float32"] * 4 + [x for x in REAL_DTYPES if x not in lacking]))

    def int(self, low, high):
        return self.random.randint(low, high)

    def pick(self, options):
        return self.random.choice(options)

    def flip(self):
        return self.pick([False, True])

    def size(self):
        return self.pick([3, 2, 5, 1, 4, 6, 3, 2, 1, 2 if self.engine else 0])

    def expanded(self, make, shape):
        """A tensor of this shape, which is sometimes a broadcast of a smaller one."""
        return make([self.pick([n, min(n, 1)]) for n in shape] if self.flip() else shape).expand(shape)

    def shape(self, low=1, high=4):
        return [self.size() for _ in range(self.int(low, high))]

    def narrowed(self, shape):
        """A shape that broadcasts to this one."""
        return [self.pick([n, n, 1]) for n in shape[self.pick([0, 0, self.int(0, len(shape))]) :]]

    def tensor(self, shape):
        """Small whole numbers, whose sums are exact in any order, and sometimes special values."""
        x = torch.randint(0 if self.dtype in (torch.bool, torch.uint8) else -2, 3, tuple(shape)).to(self.dtype)
        if self.dtype.is_floating_point and not self.engine and self.flip():
            special = torch.tensor([INF, -INF, NAN, -0.0], dtype=self.dtype)[torch.randint(4, x.shape)]
            x = torch.where(torch.rand(x.shape) < 0.2, special, x)
        return x

    def index(self, shape, length, negative=False):
        assume(length or not math.prod(shape))
        return torch.randint(-length if negative else 0, max(length, 1), tuple(shape))

    def mask(self, shape):
        return torch.rand(tuple(shape)) < self.pick([0.5, 0.5, 0.0, 1.0])

    def key(self, x, masks):
        batch, key, axis = self.shape(0, 2), [], 0
        count = batch[-1] if batch else self.int(0, 2)
        while axis < x.ndim or not key:
            kind = self.pick(["index", "none", "mask"] if masks else ["index", "none"])
            span = self.int(1, x.ndim - axis) if kind == "mask" else 1
            covered = x.shape[axis : axis + span]
            if kind == "mask":
                assume(count <= math.prod(covered))
                key.append((torch.randperm(math.prod(covered)) < self.pick([count, count, 1])).view(covered))
            elif kind == "index":
                dtype, length = self.pick([torch.long, torch.int]), covered[0]
                key.append(self.expanded(lambda s: self.index(s, length, True).to(dtype), self.narrowed(batch)))  # noqa: B023
            else:
                key.append(None)
            axis += span
            if self.int(0, 3) == 3:
                break
        assume(any(entry is not None for entry in key))
        return key

    def reduction(self, *names):
        name = self.pick(names)
        assume(self.dtype != torch.bool or name != "mean")
        return name, self.pick([True, False])
