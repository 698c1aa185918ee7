"""Finding the state that a model keeps in its buffers from one call to the next. An ONNX model has none."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from onnx_ops.exporter import messages
from onnx_ops.exporter.torch_private import frames, graphs
from onnx_ops.exporter.translate import markers

aten = torch.ops.aten
# These read only the shape and the type of their first argument.
_OVERWRITING = {aten.copy, aten.fill, aten.zero, aten.sym_size, aten.full_like, aten.zeros_like, aten.ones_like}
_OVERWRITING |= {aten.empty_like, aten.new_full, aten.new_zeros, aten.new_ones, aten.new_empty}


@dataclasses.dataclass(frozen=True)
class Use:
    """What one path does with the model's tensors, by their names."""

    read: frozenset[str]  # those whose contents before the call may change its results
    written: dict[str, str]  # those that the next call would find changed, each with the line that does it


def use_of(program: ExportedProgram) -> Use:
    """The program must be functional, as after decomposition."""
    held, writes = graphs.held_tensors(program), graphs.lasting_writes(program)
    results = [*graphs.user_outputs(program), *markers.found_in(program, markers.DECIDE)]
    if not writes:
        return Use(frozenset(held[x][0] for x in _sources(results) if x in held), {})
    fixed = {name: new for name, new in writes.items() if _is_settled(name, new, held)}
    read = frozenset(held[x][0] for x in _sources(results, set(fixed.values())) if x in held)
    changes = {name: new for name, new in writes.items() if name not in fixed or not _leaves_as_it_is(name, new, held)}
    return Use(read, {name: frames.recorded_place(new.meta) for name, new in changes.items()})


def require_no_state(uses: Sequence[Use]) -> None:
    """A write that no result depends on, such as that of a counter, is left out."""
    read = frozenset().union(*(use.read for use in uses))
    for name, place in (write for use in uses for write in use.written.items()):
        if name in read:
            raise messages.keeps_state(name, place)


def _sources(results: Iterable[Node], barriers: Container[Node] = ()) -> set[Node]:
    """The nodes whose contents these depend on, other than by way of the barriers."""
    pending, found = list(results), set()
    while pending:
        if (node := pending.pop()) not in found and node not in barriers:
            found.add(node)
            overwrites = getattr(node.target, "overloadpacket", None) in _OVERWRITING
            torch.fx.node.map_arg((node.args[overwrites:], node.kwargs), pending.append)
    return found


def _is_settled(name: str, new: Node, held: graphs.Held) -> bool:
    """Whether a second call would write the same again, as in `weight *= mask`, or `max_norm` of an embedding."""
    if new.target is aten.embedding_renorm.default:
        return True
    once = _computed(new, held, {})
    return once is not None and torch.equal(once, _computed(new, held, {name: once}))


def _leaves_as_it_is(name: str, new: Node, held: graphs.Held) -> bool:
    if new.target is aten.embedding_renorm.default:
        return True
    return any(torch.equal(tensor, _computed(new, held, {})) for own, tensor in held.values() if own == name)


def _computed(node: Node, held: graphs.Held, changed: dict[str, torch.Tensor]) -> Any:
    """None if it depends on the inputs."""
    needed = {node}
    for earlier in reversed(node.graph.nodes):
        needed.update(earlier.all_input_nodes if earlier in needed else ())
    if any(x.op != "call_function" and x not in held for x in needed):
        return None
    values: dict[Node, Any] = {x: changed.get(name, tensor) for x, (name, tensor) in held.items()}
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for step in (x for x in node.graph.nodes if x in needed and x not in held):
            args, kwargs = torch.fx.node.map_arg((step.args, step.kwargs), values.__getitem__)
            values[step] = step.target(*args, **kwargs)
    return values[node]
