"""The op that stands for a converted loop or branch in a captured program.

Each path of its body is a program, which takes a loop's index and carried tensors, and the op's other inputs. It
returns whether to go on, the carried tensors, and a piece of each gathered one. The op returns a zero that waits for
the body's checks, and then the carried and the gathered tensors.
"""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from onnx_ops.exporter.capture import example
from onnx_ops.exporter.capture.control.forms import Array
from onnx_ops.exporter.capture.decisions import Outcome
from onnx_ops.exporter.torch_private import graphs, tracer


@dataclasses.dataclass(frozen=True)
class Gathered:
    axis: int
    is_even: bool  # every step adds as much


@dataclasses.dataclass(eq=False)
class Region:
    """A loop's op takes the count, whether to start, the carried tensors, and an empty one for each that it gathers."""

    place: str
    is_a_loop: bool
    outcomes: Sequence[Outcome]
    variables: Mapping[Any, int]  # for those of the model's input sizes: which input of the body holds each
    carried: Sequence[Array]
    gathered: Sequence[Gathered]
    results: Sequence[Array]
    can_stop: bool = False

    def __post_init__(self) -> None:
        self.number = next(_numbers)
        _regions[self.number] = self

    def split(self, inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """A loop's: its count and start, what it carries, the empty tensors, and what its body only reads."""
        bounds = [0, *itertools.accumulate((2, len(self.carried), len(self.gathered))), len(inputs)]
        return [inputs[start:stop] for start, stop in itertools.pairwise(bounds)]


_numbers = itertools.count()
_regions: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()  # its program's outcome holds each


def numbered(number: Any) -> Region:
    return _regions[number]


def of_a_node(node: Node) -> Region | None:
    return numbered(node.args[2]) if node.target is REGION else None


@torch.library.custom_op("onnx_ops::region", mutates_args=())
def _region(tensors: list[Tensor], numbers: list[int], number: int) -> list[Tensor]:
    region, inputs, zero = numbered(number), [*tensors, *numbers], torch.zeros(1, dtype=torch.int64)
    if not region.is_a_loop:
        return [zero, *_run(region, inputs)[1:]]
    (count, goes_on), carried, empties, read = region.split(inputs)
    pieces = [[empty] for empty in empties]
    for index in range(count):
        if not goes_on:
            break
        goes_on, *results = _run(region, [torch.tensor(index), *carried, *read])
        carried = results[: len(carried)]
        for found, piece in zip(pieces, results[len(carried) :], strict=True):
            found.append(piece)
    return [
        zero,
        *(x.clone() for x in carried),
        *(torch.cat(x, how.axis) for x, how in zip(pieces, region.gathered, strict=True)),
    ]


def _run(region: Region, inputs: Sequence[Any]) -> list[Tensor]:
    values = {variable: int(inputs[position]) for variable, position in region.variables.items()}
    taken = example.taken(region.outcomes, tuple(inputs), {}, values)
    if taken is None or taken.program is None:
        raise RuntimeError(f"these inputs take a path that was not captured, at {region.place}")
    return graphs.results(taken.program, tuple(inputs), {})


@_region.register_fake
def _results(tensors: list[Tensor], numbers: list[int], number: int) -> list[Tensor]:
    results = numbered(number).results
    made = [torch.empty([tracer.number_for(size) for size in x.sizes], dtype=x.dtype, device=x.device) for x in results]
    return [torch.empty(1, dtype=torch.int64), *made]


REGION = torch.ops.onnx_ops.region.default
