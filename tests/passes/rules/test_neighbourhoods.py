"""Attention over a paged KV cache, and other neighbourhoods that are too long for one row of a program."""

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn

from tests.helpers import INF, NAN, assert_matches, export, run
from tests.passes.fusion.test_products import largest_result

BLOCKS, BLOCK, HEADS, WIDTH = 40, 8, 4, 32


def given(batch, pages):
    keys, values = randn(2, BLOCKS, BLOCK, HEADS, WIDTH)
    table, lengths = randint(-BLOCKS, BLOCKS, (batch, pages)), randint(1, pages * BLOCK + 1, (batch,))
    return randn(batch, HEADS, WIDTH) / 4, keys, values, table, lengths


def tokens(cache, table):
    return cache[table].flatten(1, 2)


def is_filled(table, lengths):
    return torch.arange(table.shape[1] * BLOCK) < lengths[:, None]


def grouped_queries(query, keys, values, table, lengths):
    queries = torch.stack([query, -query, query.abs()], 2).repeat(1, 2, 1, 1)
    keys, values = (tokens(x, table).transpose(1, 2) for x in (keys, values))
    return F.scaled_dot_product_attention(
        queries, keys, values, is_filled(table, lengths)[:, None, None], enable_gqa=True
    )


def matrix_products(query, keys, values, table, lengths):
    scores = query[:, :, None] @ tokens(keys, table).permute(0, 2, 3, 1)
    weights = scores.masked_fill(~is_filled(table, lengths)[:, None, None], -1e4).softmax(-1)
    return weights @ tokens(values, table).transpose(1, 2)


def einsums_with_heads_first(query, keys, values, table, lengths):
    keys, values = (x.view(BLOCKS, HEADS, BLOCK, WIDTH)[table] for x in (keys, values))
    return torch.einsum("bhpt,bphtd->dhb", torch.einsum("bhd,bphtd->bhpt", query, keys).tanh(), values)


def products_and_sums_of_flat_rows(query, keys, values, table, lengths):
    keys, values = (tokens(x.flatten(2).half(), table).unflatten(2, (HEADS, WIDTH)).float() for x in (keys, values))
    return ((query[:, None] * keys).sum(-1, keepdim=True).softmax(1) * values).sum(1)


def first_tokens_pooled(query, keys, values, table, lengths):
    return tokens(keys, table)[:, :7].amax(1), (tokens(values, table)[:, 1:6] / 3).mean((1, 2), keepdim=True)


PROGRAMS = [grouped_queries, matrix_products, einsums_with_heads_first, products_and_sums_of_flat_rows]


@pytest.mark.parametrize(
    "program, is_dynamic",
    [
        pytest.param(program, is_dynamic, marks=[pytest.mark.long] * (program is not grouped_queries))
        for program in (*PROGRAMS, first_tokens_pooled)
        for is_dynamic in (False, True)
    ],
)
def test_the_gathered_cache_is_not_stored(program, is_dynamic, provider):
    runs = [given(19, 20), given(3, 5)][: 1 + is_dynamic]
    model = export(program, runs, route="export", kernels=True)
    query, keys, values, table, lengths = given(19, 20)
    values[3, 1, 2, 5], values[4, 0, 0, 0] = NAN, INF
    runs += [(query, keys, values, table, lengths), *[given(1, 1)] * is_dynamic]
    for kernels in (False, True):
        assert_matches(model, program, runs, provider, kernels=kernels)
    assert largest_result(model, runs[0]) <= 19 * 20 * BLOCK * HEADS * WIDTH / 4


@pytest.mark.parametrize("block", [BLOCKS, -BLOCKS - 1, 2**59])
def test_a_bad_block_is_still_an_error(block):
    arguments = given(3, 20)
    model = export(matrix_products, [arguments], "cpu", route="export", kernels=True)
    arguments[3][1, 2] = block
    with pytest.raises(Exception, match=r"[Oo]ut of"):
        run(model, arguments, kernels=True)
