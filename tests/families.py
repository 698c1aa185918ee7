"""Random calls of every op. Each family takes the dice, and returns a function, its arguments and its keywords."""

import itertools
import math

import torch
import torch.nn.functional as F
from hypothesis import assume

aten = torch.ops.aten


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
    positions = dice.index(dice.pick([[dice.int(0, 9)]] * 4 + [[]]), x.shape[dim])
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
    positions = dice.expanded(lambda small: dice.index(small, x.shape[dim]), shape)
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


def whole_rows(dice):
    """Indices that form a grid, or were expanded along the last axis, and evenly spaced rows."""
    x = dice.tensor(dice.shape(3, 3))
    rows, columns = dice.index([dice.size(), 1], x.shape[0], True), dice.index([dice.size()], x.shape[1], True)
    shape = [x.shape[0], dice.size(), dice.pick([x.shape[2], dice.int(0, x.shape[2])])]
    spread = dice.index([*shape[:2], 1], x.shape[1]).expand(shape)
    calls = [
        (aten.index.Tensor, (x, [rows, columns]), {}),
        (torch.gather, (x, 1, spread), {}),
        (torch.scatter_add, (x, 1, spread, dice.tensor(shape)), {}),
        (torch.scatter_add, (torch.cat([x, x], 2), 1, spread, dice.tensor(shape)), {}),
        (torch.slice_scatter, (x, dice.tensor(x[:, 1:2].shape), 1, 1, 2), {}),
        (torch.slice_scatter, (x.repeat(1, 2, 1), dice.tensor(x.shape), 1, dice.int(0, 1), None, 2), {}),
    ]
    return dice.pick(calls)


def masked(dice):
    shape = dice.shape(0, 3)
    x, mask = dice.tensor(dice.narrowed(shape)), dice.expanded(dice.mask, dice.narrowed(shape))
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


def ordering(dice):
    x = dice.tensor([*dice.shape(0, 2), dice.pick([dice.size(), 40, 300])][:: dice.pick([1, -1])])
    dim = dice.int(-x.ndim, x.ndim - 1)
    calls = [(torch.cummax, (x, dim), {}), (torch.cummin, (x, dim), {})]
    calls += [(torch.sort, (x,), {"dim": dim, "descending": dice.flip(), "stable": True})] * 3
    if x.shape[dim] and x.dtype != torch.bool:
        k, keepdim = dice.int(1, x.shape[dim]), dice.flip()
        calls += [(lambda x: x.kthvalue(k, dim, keepdim)[0], (x,), {}), (torch.median, (x, dim, keepdim), {})]
        calls += [(torch.median, (x,), {})] * (x.numel() > 0 or x.is_floating_point())
    return dice.pick(calls)


def searching(dice):
    rows, options = dice.shape(0, 2), {"right": dice.flip(), "out_int32": dice.flip()}
    sequence, values = dice.tensor([*rows, dice.pick([dice.size(), 21])]), dice.tensor([*rows, dice.size()])
    calls = [(torch.nonzero_static, (dice.tensor(rows),), {"size": dice.size(), "fill_value": dice.int(-1, 1)})]
    if dice.dtype != torch.bool:
        ascending, sorter = sequence.sort(stable=True)
        values = dice.pick([values, values, values.float() + 0.5, values.int() if values.isfinite().all() else values])
        calls += [
            (torch.searchsorted, (ascending, values), options),
            (torch.searchsorted, (sequence, values), {"sorter": sorter, **options}),
            (torch.bucketize, (values, sequence.flatten().sort()[0]), options),
            (torch.isin, (values, dice.pick([1, 0.5])), {}),
            (torch.isin, (values, sequence), {"invert": dice.flip()}),
        ]
    return dice.pick(calls)


def grouping(dice):
    x, options = dice.tensor(dice.shape(0, 3)), {"return_inverse": dice.flip(), "return_counts": dice.flip()}
    calls = [(torch.unique, (x,), options), (torch.unique_consecutive, (x,), options)] * dice.has_nonzero
    if x.ndim and x.numel() and dice.has_nonzero:
        ordered, along = x.nan_to_num(), {"dim": dice.int(-x.ndim, x.ndim - 1), **options}  # NaN has no order in a row
        calls += [(torch.unique, (ordered,), along), (torch.unique_consecutive, (x,), along)]
    if x.is_floating_point():
        fine = torch.randn(dice.pick([0, 1, 90]), dtype=x.dtype)
        calls += [(torch.histc, (x, dice.int(1, 7), -1, dice.int(0, 3)), {}), (torch.histc, (fine, dice.int(1, 9)), {})]
    if x.numel() and dice.has_nonzero:
        bins = dice.index([x.numel()], dice.int(1, 9))
        calls += [(torch.bincount, (bins, dice.pick([None, x.flatten()]), dice.int(0, 6)), {})]
    assume(calls)
    return dice.pick(calls)


def ragged(dice):
    x = dice.tensor(dice.shape(1, 3))
    dim = dice.int(0, x.ndim - 1)
    repeats = dice.index([dice.pick([x.shape[dim], x.shape[dim], 1])], 4)
    total = x.repeat_interleave(repeats, dim).shape[dim]
    size = {"output_size": dice.pick([total, None]) if dice.has_nonzero else total}
    sequences = [x, *(dice.tensor([dice.size(), *x.shape[1:]]) for _ in range(dice.int(0, 2)))]
    calls = [
        (torch.repeat_interleave, (x, repeats, dim), size),
        (torch.repeat_interleave, (x, dice.int(0, 3), dice.pick([dim, None])), {}),
        (lambda *all: aten.pad_sequence(all, dim > 0, 1.0, "left" if total % 2 else "right"), tuple(sequences), {}),
    ]
    if x.is_floating_point():
        offsets = dice.index([*x.shape[:dim], dice.int(2, 5)], x.shape[dim] + 1).sort()[0]
        groups = dice.pick([{"offsets": offsets}, {"lengths": offsets.diff().int(), "unsafe": True}])
        name, initial = dice.pick(["sum", "mean", "prod", "max", "min"]), dice.pick([None, 2])
        calls += [(torch.segment_reduce, (x, name), {"axis": dim, "initial": initial, **groups})] * 4
    return dice.pick(calls)


def bags(dice):
    assume(dice.dtype.is_floating_point)
    table, count = dice.tensor([dice.int(1, 6), dice.pick([1, 3, 8])]), dice.pick([dice.size(), 30])
    offsets = torch.cat([torch.tensor([0]), dice.index([dice.size()], count + 1).sort()[0]])
    options = {"mode": dice.pick(["sum", "mean", "max"]), "include_last_offset": dice.flip()}
    options["padding_idx"] = dice.pick([None, 0, -1])
    if options["mode"] == "sum" and dice.flip():
        options["per_sample_weights"] = dice.tensor([count])
    if options["include_last_offset"]:
        offsets = torch.cat([offsets, torch.tensor([count])])
    picks = dice.index([count], len(table))
    return (lambda table, **options: F.embedding_bag(picks, table, offsets, **options)), (table,), options


def products(dice):
    assume(dice.has_nonzero and dice.dtype in (torch.float32, torch.float16, torch.bfloat16))
    groups, rows = dice.int(1, 4), dice.size()
    left, right, length = dice.pick(
        [((rows, 8), (groups, 8, 8), rows), ((groups, 3, 8), (8, 16), 16), ((2, 16), (16, 8), 16)]
    )
    ends = torch.cat([dice.index([groups - 1], length + 1).sort()[0], torch.tensor([length])]).int()
    return (
        aten._grouped_mm.default,
        (dice.tensor(left).nan_to_num(0, 0, 0), dice.tensor(right).nan_to_num(0, 0, 0), ends),
        {},
    )


FAMILIES = [
    index,
    index_put,
    along_dim,
    elements,
    whole_rows,
    masked,
    views,
    ordering,
    searching,
    grouping,
    ragged,
    bags,
    products,
]
