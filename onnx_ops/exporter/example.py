"""Which path the example takes. Capture sees no data, so the captured paths are run on it as far as they decide."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from onnx_ops.exporter import assumptions, internals
from onnx_ops.exporter.conditions import Outcome


def path_of(outcomes: Sequence[Outcome], args: Any, kwargs: Any) -> Outcome | None:
    """None if the example cannot be run, as when it holds no data."""
    candidates = list(outcomes)
    with contextlib.suppress(Exception), torch.no_grad(), torch.random.fork_rng(devices=[]):
        while len(candidates) > 1 and (guess := next((x for x in candidates if x.program), None)):
            answers = _answers(guess, args, kwargs)
            candidates = [x for x in candidates if [step.answer for step in x.decisions[: len(answers)]] == answers]
        return candidates[0] if any(x.program for x in outcomes) or len(outcomes) == 1 else None
    return None


def _answers(outcome: Outcome, args: Any, kwargs: Any) -> list[bool]:
    """The example's, up to the first that leaves this path."""
    assert outcome.program is not None
    run, answers = internals.stepper(outcome.program, args, kwargs), []
    for decision in outcome.decisions:
        answers.append(assumptions.holds(decision.condition, outcome.program, run))
        if answers[-1] != decision.answer:
            break
    return answers
