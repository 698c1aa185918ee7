"""Programs that are Python loops, written as their users write them."""

from __future__ import annotations

import torch
from torch import Tensor, nn, rand, randn

from tools.workloads import Case, Workload, named, scaled


def farthest_points(points: Tensor, count: int) -> Tensor:
    """For a batch of clouds, the positions of `count` points that lie far apart."""
    batch, length, _ = points.shape
    chosen = torch.zeros(batch, count, dtype=torch.long, device=points.device)
    gaps, clouds = points.new_full((batch, length), 1e10), torch.arange(batch, device=points.device)
    farthest = torch.zeros_like(clouds)
    for step in range(count):
        chosen[:, step] = farthest
        distances = ((points - points[clouds, farthest, :].view(batch, 1, 3)) ** 2).sum(-1)
        is_nearer = distances < gaps
        gaps[is_nearer] = distances[is_nearer]
        farthest = gaps.max(-1)[1]
    return chosen


def farthest_point_sampling(scale: float) -> Case:
    """PointNet++: 512 of each cloud's points."""
    return lambda points: farthest_points(points, 512), (rand(2, *scaled(scale, 2048), 3),)


def viterbi(scale: float) -> Case:
    """A CRF: the best tags of each sentence, by a pass forwards and one backwards."""
    transitions = randn(17, 17)

    def decode(emissions: Tensor) -> Tensor:
        score, history = emissions[0], []
        for emission in emissions[1:]:
            score, best = (score[:, :, None] + transitions.to(score) + emission[:, None]).max(1)
            history.append(best)
        tags = [score.argmax(1)]
        for best in reversed(history):
            tags.append(best.gather(1, tags[-1][:, None])[:, 0])
        return torch.stack(tags[::-1])

    return decode, (randn(*scaled(scale, 200), 8, 17),)


class _Recurrence(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.of_input, self.of_state = nn.Linear(32, 64), nn.Linear(64, 64)

    def forward(self, x: Tensor) -> Tensor:
        state, states = x.new_zeros(x.shape[1], 64), x.new_zeros(*x.shape[:2], 64)
        for step in range(len(x)):
            state = torch.tanh(self.of_input(x[step]) + self.of_state(state))
            states[step] = state
        return states


def recurrence(scale: float) -> Case:
    """1,000 steps of a small RNN, each written to its row of the result."""
    return _Recurrence().eval(), (randn(*scaled(scale, 1000), 4, 32),)


LOOPS: dict[str, Workload] = named(viterbi, farthest_point_sampling, recurrence)
