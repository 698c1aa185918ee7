"""Capturing each path of a model whose Python branches on data."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from onnx_ops.exporter import assumptions, conditions, example, internals, messages
from onnx_ops.exporter.arrays import to_array
from onnx_ops.exporter.assumptions import Assumption
from onnx_ops.exporter.conditions import MOST_PATHS, Decision, Outcome, TooManyPaths

_SECONDS_OF_SILENCE = 10


@dataclasses.dataclass(eq=False)
class Path:
    """One that ends in a result. Of its decisions, the `forks` have another such path on their other side."""

    program: ExportedProgram
    decisions: Sequence[Decision] = ()
    forks: list[Decision] = dataclasses.field(default_factory=list)
    checks: list[tuple[Decision, str]] = dataclasses.field(
        default_factory=list
    )  # those whose other side fails, and how


def explored(capture: Callable[[Sequence[bool]], Outcome], inputs: tuple[Any, Any], is_verbose: bool) -> list[Path]:
    """`capture` takes the first answers. The path that the example `inputs` take comes first, if that is known."""
    outcomes = _all_outcomes(capture, is_verbose)
    taken = example.path_of(outcomes, *inputs)
    if taken and taken.error:
        raise taken.error
    paths = _pruned(outcomes, 0)
    if isinstance(paths, Outcome):
        assert paths.error is not None
        raise paths.error
    _require_alike_results(paths)
    for outcome in outcomes:
        if outcome.error and not messages.is_deliberate(outcome.error):
            warnings.warn(messages.left_out(outcome.error), stacklevel=6)
    for path in paths:
        assumptions.add_checks(path.program, [Assumption(decision.held, cause) for decision, cause in path.checks])
        conditions.note_enforced(path.program, [*path.forks, *(decision for decision, _ in path.checks)])
    return sorted(paths, key=lambda path: not (taken and path.program is taken.program))


def _all_outcomes(capture: Callable[[Sequence[bool]], Outcome], is_verbose: bool) -> list[Outcome]:
    """Early decisions are reversed first, which is the quickest way to learn that there are too many paths."""
    plans: collections.deque[list[bool]] = collections.deque([[]])
    outcomes: list[Outcome] = []
    last_report = time.monotonic()
    while plans:
        outcomes.append(outcome := capture(plan := plans.popleft()))
        answers = [decision.answer for decision in outcome.decisions]
        plans.extend([*answers[:turn], not answers[turn]] for turn in range(len(plan), len(answers)))
        if len(outcomes) + len(plans) > MOST_PATHS:
            raise TooManyPaths(outcome.decisions)
        if is_verbose and plans and time.monotonic() > last_report + _SECONDS_OF_SILENCE:
            print(f"[onnx_ops] Captured {len(outcomes)} of at least {len(outcomes) + len(plans)} paths", flush=True)
            last_report = time.monotonic()
    return outcomes


def _pruned(outcomes: list[Outcome], depth: int) -> list[Path] | Outcome:
    """For outcomes that agree in their first `depth` decisions: their paths, or if all fail the most telling."""
    if len(outcomes) == 1 and len(outcomes[0].decisions) == depth:
        (only,) = outcomes
        return [Path(only.program, only.decisions)] if only.program else only
    places = {x.decisions[depth].place if depth < len(x.decisions) else None for x in outcomes}
    if len(places) > 1:
        raise RuntimeError("given the same answers, it asks other questions")
    then, otherwise = (
        _pruned([x for x in outcomes if x.decisions[depth].answer == answer], depth + 1) for answer in (True, False)
    )
    if isinstance(then, Outcome) and isinstance(otherwise, Outcome):
        return otherwise if then.error and messages.is_deliberate(then.error) else then
    if isinstance(then, Outcome) or isinstance(otherwise, Outcome):
        return _checked(then, otherwise, depth)
    if len(then) == len(otherwise) and all(map(_are_same, then, otherwise)):
        return otherwise
    for path in (*then, *otherwise):
        path.forks.insert(0, path.decisions[depth])
    return then + otherwise


def _checked(one: list[Path] | Outcome, other: list[Path] | Outcome, depth: int) -> list[Path]:
    paths, failure = (other, one) if isinstance(one, Outcome) else (one, other)
    assert isinstance(paths, list) and isinstance(failure, Outcome) and failure.error is not None
    for path in paths:
        decision = path.decisions[depth]
        path.checks.insert(0, (decision, messages.failing_path(decision.place, failure.error)))
    return paths


def _are_same(one: Path, other: Path) -> bool:
    def outline(path: Path) -> Any:
        program = path.program
        modules = [module for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
        shapes = [str(node.meta.get("val")) for node in internals.nodes(program)]
        # Bits, as 0.0 == -0.0.
        constants = [(x.dtype, x.shape, to_array(x).tobytes()) for x in program.constants.values()]
        later = [decision.held for decision in path.forks], [decision.held for decision, _ in path.checks]
        return [x.code for x in modules], shapes, constants, str(program.graph_signature), program.call_spec, later

    return outline(one) == outline(other)


def _require_alike_results(paths: list[Path]) -> None:
    for one, other in itertools.pairwise(paths):
        ours, theirs = _results(one.program), _results(other.program)
        if ours != theirs:
            parting = next(a for a, b in zip(one.forks, other.forks, strict=False) if a.answer != b.answer)
            raise messages.unlike_results(parting.place, ours, theirs)


def _results(program: ExportedProgram) -> str:
    """Their structure, with the type and rank of each tensor."""

    def described(result: Any) -> str:
        value = result.meta["val"] if isinstance(result, torch.fx.Node) else result
        if isinstance(value, torch.Tensor):
            return f"{value.ndim}-d {str(value.dtype).removeprefix('torch.')}"
        return type(value).__name__ if isinstance(result, torch.fx.Node) else repr(value)

    leaves = [described(result) for result in program.graph.output_node().args[0]]
    return f"{internals.pytree.tree_unflatten(leaves, program.call_spec.out_spec)}".replace("'", "")


def mark(paths: Sequence[Path]) -> None:
    """Have each path's translation hold its forks' conditions, and whatever another path needs of the work before."""
    needed = {(node.name, node.target) for path in paths for node in _live(path.program.graph)}
    for path in paths:
        graph, live = path.program.graph, _live(path.program.graph)
        unused = [x for x in graph.nodes if x not in live and (x.name, x.target) in needed and x.op == "call_function"]
        assumptions.keep(path.program, [x for x in unused if isinstance(x.meta.get("val"), torch.Tensor)])
        assumptions.add_decisions(
            path.program, [Assumption(fork.condition, fork.place, fork.after) for fork in path.forks]
        )


def _live(graph: torch.fx.Graph) -> set[torch.fx.Node]:
    live = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in live or internals.writes_in_place(node):
            live.update((node, *node.all_input_nodes))
    return live
