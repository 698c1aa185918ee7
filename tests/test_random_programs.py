"""Random programs against eager PyTorch, with a random set of strategies forced wherever they are valid."""

import itertools
import math
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, note, settings
from hypothesis import strategies as st

from onnx_ops.targets import TARGETS, Strategy
from opinfo.samples import REAL_DTYPES
from tests.helpers import INF, NAN, direct, forcing
from tests.nan_safety import assert_no_nan_in_spinning_scatters

aten = torch.ops.aten
STRATEGIES = list(Strategy)
EXAMPLES = int(os.environ.get("ONNX_OPS_EXAMPLES", 150))


class Dice:
    def __init__(self, data):
        self.draw = data.draw
        torch.manual_seed(self.int(0, 2**16))
        target = self.pick(list(TARGETS))
        self.target = forcing(*(name for name in STRATEGIES if self.int(0, 2) == 2), target=target)
        self.has_nonzero = self.target.has_nonzero
        lacking = ("float64", "int8", "uint8", "int16") if target == "tensorrt" else ()
        self.dtype = getattr(torch, self.pick(["float32"] * 4 + [x for x in REAL_DTYPES if x not in lacking]))

    def int(self, low, high):
        return self.draw(st.integers(low, high))

    def pick(self, options):
        return self.draw(st.sampled_from(options))

    def size(self):
        return self.pick([3, 2, 5, 1, 4, 6, 3, 2, 1, 0])

    def shape(self, low=1, high=4):
        return [self.size() for _ in range(self.int(low, high))]

    def narrowed(self, shape):
        """A shape that broadcasts to this one."""
        return [self.pick([n, n, 1]) for n in shape[self.pick([0, 0, self.int(0, len(shape))]) :]]

    def tensor(self, shape):
        """Small whole numbers, whose sums are exact in any order, and sometimes special values."""
        x = torch.randint(0 if self.dtype in (torch.bool, torch.uint8) else -2, 3, tuple(shape)).to(self.dtype)
        if self.dtype.is_floating_point and self.int(0, 1):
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
                key.append(self.index(self.narrowed(batch), covered[0], True).to(self.pick([torch.long, torch.int])))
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


def repeats(places):
    return places.unique().numel() < places.numel()


def places_of(x):
    return torch.arange(x.numel()).view(x.shape)


def index(dice):
    x = dice.tensor(dice.shape())
    return aten.index.Tensor, (x, dice.key(x, dice.has_nonzero)), {}


def index_put(dice):
    x = dice.tensor(dice.shape())
    key = dice.key(x, True)
    places = aten.index.Tensor(places_of(x), key)
    accumulate = dice.pick([False, True]) or repeats(places)
    return aten.index_put.default, (x, key, dice.tensor(dice.narrowed(places.shape)), accumulate), {}


def along_dim(dice):
    x = dice.tensor(dice.shape())
    dim = dice.int(-x.ndim, x.ndim - 1)
    positions = dice.index([dice.int(0, 9)], x.shape[dim])
    source = dice.tensor(x.index_select(dim, positions).shape)
    name, include_self = dice.reduction("amax", "amin", "mean", "prod")
    calls = [
        (torch.index_select, (x, dim, positions), {}),
        (torch.index_fill, (x, dim, positions - x.shape[dim], dice.pick([1, -0.0, dice.tensor([])])), {}),
        (torch.index_add, (x, dim, positions, source), {"alpha": True if x.dtype == torch.bool else dice.int(1, 2)}),
    ]
    if x.dtype != torch.bool:
        calls += [(torch.index_reduce, (x, dim, positions, source, name), {"include_self": include_self})] * 3
    return dice.pick(calls + [(torch.index_copy, (x, dim, positions, source), {})] * (not repeats(positions)))


def elements(dice):
    x = dice.tensor(dice.shape())
    dim = dice.int(0, x.ndim - 1)
    shape = [dice.size() if axis == dim else dice.pick([n, n, dice.int(0, n)]) for axis, n in enumerate(x.shape)]
    positions = dice.index(shape, x.shape[dim])
    src = dice.tensor([n + dice.int(0, 1) for n in shape])
    name, include_self = dice.reduction("amax", "amin", "mean", "prod", "sum")
    calls = [
        (torch.gather, (x, dim, positions), {}),
        (torch.scatter, (x, dim, positions, 1), {}),
        (torch.scatter_add, (x, dim, positions, src), {}),
        *[(torch.scatter_reduce, (x, dim, positions, src, name), {"include_self": include_self})] * 3,
    ]
    unique = not repeats(places_of(x).gather(dim, positions))
    return dice.pick(calls + [(torch.scatter, (x, dim, positions, src), {})] * unique)


def masked(dice):
    shape = dice.shape(0, 3)
    x, mask = dice.tensor(dice.narrowed(shape)), dice.mask(dice.narrowed(shape))
    shape = torch.broadcast_shapes(x.shape, mask.shape)
    calls = [
        (torch.masked_fill, (x, mask, dice.pick([1, -0.0, dice.tensor([])])), {}),
        (torch.masked_scatter, (x, mask, dice.tensor([math.prod(shape) + dice.int(0, 2)])), {}),
        (torch.masked_scatter, (x, mask, dice.tensor(shape)), {}),
    ]
    return dice.pick(calls + [(torch.masked_select, (x, mask), {}), (torch.nonzero, (x,), {})] * dice.has_nonzero)


def views(dice):
    x = dice.tensor(dice.shape(2))
    dim, other = dice.pick(list(itertools.permutations(range(x.ndim), 2)))
    length, offset = x.shape[dim], dice.int(-3, 3)
    bounds = [dice.pick([None, 2**63 - 1, dice.int(-8, 8), dice.int(-8, 8)]) for _ in range(2)] + [dice.int(1, 3)]
    start = dice.int(0, length)
    count = dice.int(0, length - start)
    start = dice.pick([start, start - length]) if start < length else start
    calls = [
        (aten.slice.Tensor, (x, dim, *bounds), {}),
        (torch.slice_scatter, (x, dice.tensor(aten.slice(x, dim, *bounds).shape), dim, *bounds), {}),
        (torch.diagonal_scatter, (x, dice.tensor(x.diagonal(offset, dim, other).shape), offset, dim, other), {}),
        (torch.narrow, (x, dim, dice.pick([start, torch.tensor(start)]), count), {}),
    ]
    if length:
        at = dice.int(-length, length - 1)
        calls += [
            (torch.select, (x, dim, at), {}),
            (torch.select_scatter, (x, dice.tensor(x.select(dim, at).shape), dim, at), {}),
        ]
    return dice.pick(calls)


@pytest.mark.parametrize("family", [index, index_put, along_dim, elements, masked, views])
@settings(
    max_examples=EXAMPLES,
    derandomize=True,
    database=None,
    phases=[Phase.generate],
    report_multiple_bugs=False,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_matches_eager(family, provider, data):
    dice = Dice(data)
    function, args, kwargs = family(dice)
    note(f"{function} {args} {kwargs} {dice.target.name} {sorted(dice.target.forced)}")
    want = function(*args, **kwargs)
    options = {"target": dice.target, "provider": provider, "dynamic": dice.pick([False, True])}
    got = direct(
        lambda x: function(x, *args[1:], **kwargs), args[0], inspect=assert_no_nan_in_spinning_scatters, **options
    )
    torch.testing.assert_close(got, want, equal_nan=True)
    if family in (index, masked, views) and want.is_floating_point():
        assert torch.equal(got[want == 0].signbit(), want[want == 0].signbit())
