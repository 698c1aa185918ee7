"""Ways to write MLPs on edges, products of small tensors, and neighbourhoods. Each takes what `inputs` gives.

None needs a tensor with a feature for each edge or neighbour.
"""

import torch
import torch.nn.functional as F
from torch import nn, randint, randn

WIDTH, NEIGHBOURS = 20, 6


def inputs(nodes, edges):
    """Features and places of nodes, a list of edges, and a table of neighbours."""
    return randn(nodes, WIDTH), randn(nodes, 3), randint(nodes, (2, edges)), randint(nodes, (nodes, NEIGHBOURS))


def total(rows, to, like):
    return rows.new_zeros(like.shape[0], *rows.shape[1:]).index_add(0, to, rows)


def mlp(*widths):
    return nn.Sequential(nn.Linear(*widths[:2]), nn.SiLU(), nn.Linear(*widths[1:]))


def batch_norm(kind, width):
    layer = kind(width)
    for tensor in (layer.running_mean, layer.running_var, layer.weight, layer.bias):
        tensor.data.uniform_(0.5, 2)
    return layer


class Layers(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.on_pairs, self.on_places, self.on_rows = (
            mlp(2 * WIDTH, 24, WIDTH),
            mlp(3, 17, WIDTH),
            mlp(WIDTH, 33, WIDTH),
        )
        self.norm, self.gate = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 1)
        self.over_neighbours = nn.Linear(NEIGHBOURS * WIDTH, 9)
        self.convolution = nn.Sequential(nn.Conv2d(WIDTH + 3, 16, 1), nn.ReLU(), batch_norm(nn.BatchNorm2d, 16))
        self.edge_convolution = nn.Sequential(
            nn.Conv2d(2 * WIDTH, 16, 1), batch_norm(nn.BatchNorm2d, 16), nn.LeakyReLU(0.2)
        )
        self.matrices, self.coupling = nn.Parameter(randn(3, WIDTH, 17)), nn.Parameter(randn(4, 3, 5))

    def forward(self, *given):
        return self.function(self, *given)


def normed_messages(m, x, places, pair, table):
    return total(m.norm(m.on_pairs(torch.cat([x[pair[0]], x[pair[1]]], 1))), pair[1], x)


def gated_messages_that_also_move(m, x, places, pair, table):
    heard = m.on_rows(x[pair[0]] - x[pair[1]])
    return total(heard, pair[1], x), total((places[pair[0]] - places[pair[1]]) * m.gate(heard).tanh(), pair[0], x)


def radial_filters(m, x, places, pair, table):
    offset = places[pair[0]] - places[pair[1]]
    return total(m.on_places(offset.sin() * offset.cos()).softmax(1) * x[pair[0]], pair[1], x)


def relational_bmm(m, x, places, pair, table):
    return total(torch.bmm(x[pair[0]].unsqueeze(1), m.matrices[pair[1] % 3]).squeeze(1), pair[1], x)


def relational_einsum(m, x, places, pair, table):
    return total(torch.einsum("ei,eio->eo", x[pair[0]], m.matrices[pair[1] % 3]), pair[1], x)


def rotated_vectors(m, x, places, pair, table):
    frames = x[:, :9].reshape(-1, 3, 3)
    return total(frames[pair[0]].transpose(1, 2) @ places[pair[1]][:, :, None], pair[1], x)


def tensor_product(m, x, places, pair, table):
    vectors = x.view(-1, 5, 4)[pair[0]]
    return total(torch.einsum("zui,ijk,zj->zuk", vectors, m.coupling, places[pair[1]]), pair[1], x)


def outer_product(m, x, places, pair, table):
    return total(torch.einsum("...u,...j", x[pair[0]], places[pair[1]]), pair[1], x)


def pooled_neighbours(m, x, places, pair, table):
    return torch.cat([x[table].mean(1), x[table].max(1).values, x[table].amin(1)], 1)


def point_mlp(m, x, places, pair, table):
    return (m.on_places(places[table] - places[:, None]) + x[table]).amax(1)


def selected_and_viewed(m, x, places, pair, table):
    return m.on_rows(x.index_select(0, table.flatten()).abs()).view(-1, NEIGHBOURS, WIDTH).sum(1)


def flattened_for_the_mlp(m, x, places, pair, table):
    return m.on_rows((x[table] - x[:, None]).flatten(0, 1)).view(-1, NEIGHBOURS, WIDTH).amax(1)


def padded_convolution(m, x, places, pair, table):
    return m.over_neighbours(torch.cat([x, x.new_zeros(1, WIDTH)])[table - 1].flatten(1))


def masked_attention(m, x, places, pair, table):
    scores = torch.einsum("nc,nkc->nk", x, x[table]).masked_fill(table % 5 == 1, -1e4)
    return torch.einsum("nk,nkc->nc", scores.softmax(-1), x[table])


def attention_by_matmul(m, x, places, pair, table):
    heads = x[table].unflatten(2, (4, 5)).transpose(1, 2)
    return (x.view(-1, 4, 1, 5) @ heads.transpose(2, 3)).softmax(-1) @ heads


def vector_attention(m, x, places, pair, table):
    place = m.on_places(places[:, None] - places[table])
    return (m.on_rows(x[:, None] - x[table] + place).softmax(1) * (x[table] + place)).sum(1)


def set_abstraction(m, x, places, pair, table):
    x, places, table = (torch.stack([part, part.flip(0)]) for part in (x, places, table))
    batch = torch.arange(2)[:, None, None]
    grouped = torch.cat([places[batch, table] - places[:, :, None], x[batch, table]], -1)
    return m.convolution(grouped.permute(0, 3, 2, 1)).max(2).values


def edge_convolution(m, x, places, pair, table):
    near = x[table.view(-1)].view(1, -1, NEIGHBOURS, WIDTH)
    own = x.view(1, -1, 1, WIDTH).repeat(1, 1, NEIGHBOURS, 1)
    return m.edge_convolution(torch.cat([near - own, own], 3).permute(0, 3, 1, 2).contiguous()).max(-1).values


def gathered_from_an_expanded_table(m, x, places, pair, table):
    x, table = torch.stack([x, -x]), torch.stack([table, table.flip(0)])
    everyone = x[:, None].expand(-1, x.shape[1], -1, -1)
    return everyone.gather(2, table[..., None].expand(-1, -1, -1, WIDTH)).square().sum(2)


def gathered_by_a_flat_index(m, x, places, pair, table):
    x, table = torch.stack([x, -x]), torch.stack([table, table.flip(0)])
    near = x.gather(1, table.view(2, -1, 1).expand(-1, -1, WIDTH))
    return m.on_rows(near.view(2, -1, NEIGHBOURS, WIDTH) - x[:, :, None]).amax(2)


def deformable_attention(m, x, places, pair, table):
    points = torch.stack([x[:, :12], x[:, 8:]]).view(2, -1, 2, 3, 2) * 0.7
    maps = m.matrices.transpose(0, 1).reshape(1, WIDTH, 3, 17) * torch.tensor([1.0, -2]).view(2, 1, 1, 1) + x[0, 0]
    ways = {"align_corners": False}, {"align_corners": True, "padding_mode": "border"}
    seen = [F.grid_sample(maps, points[:, :, level], **way) for level, way in enumerate(ways)]
    return (torch.stack(seen, -2).flatten(-2) * x[:, :6].softmax(1)).sum(-1)


NETWORKS = [
    *(normed_messages, gated_messages_that_also_move, radial_filters, relational_bmm, relational_einsum),
    *(rotated_vectors, tensor_product, outer_product, pooled_neighbours, point_mlp, selected_and_viewed),
    *(flattened_for_the_mlp, padded_convolution, masked_attention, attention_by_matmul, vector_attention),
    *(set_abstraction, edge_convolution, gathered_from_an_expanded_table, gathered_by_a_flat_index),
    deformable_attention,
]
