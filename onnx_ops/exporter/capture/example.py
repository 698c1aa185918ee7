"""Which path the example takes. Capture sees no data, so the captured paths are run on it as far as they decide."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from onnx_ops.exporter import formulas
from onnx_ops.exporter.capture import sources
from onnx_ops.exporter.capture.decisions import Outcome
from onnx_ops.exporter.sizes import Example, Values
from onnx_ops.exporter.torch_private import graphs


def path_of(outcomes: Sequence[Outcome], example: Example) -> Outcome | None:
    """Among outcomes at the example's sizes. None if the example cannot be run, as when it holds no data."""
    candidates = [outcome for outcome in outcomes if outcome.program or outcome.error]
    if len(candidates) == 1:
        return candidates[0]
    with contextlib.suppress(Exception), torch.no_grad(), torch.random.fork_rng(devices=[]):
        return taken(candidates, example.args, example.kwargs, example.sizes.example)
    return None


def taken(outcomes: Sequence[Outcome], args: Any, kwargs: Any, sizes: Values) -> Outcome | None:
    candidates = list(outcomes)
    while len(candidates) > 1 and (guess := next((x for x in candidates if x.program), None)):
        answers = _answers(guess, args, kwargs, sizes)
        candidates = [x for x in candidates if [step.answer for step in x.decisions[: len(answers)]] == answers]
    return candidates[0] if candidates and any(x.program for x in outcomes) else None


def _answers(outcome: Outcome, args: Any, kwargs: Any, sizes: Values) -> list[bool]:
    """Those of these arguments, up to the first that leaves this path."""
    assert outcome.program is not None
    value_of, found = graphs.stepper(outcome.program, args, kwargs), sources.sources_in(outcome.program.graph)
    answers: list[bool] = []
    for decision in outcome.decisions:
        values = dict(sizes)
        for symbol in sources.data_symbols(decision.condition):
            tensor, axis = found[str(symbol)]
            values[symbol] = value_of(tensor).item() + 0 if axis == sources.CONTENTS else value_of(tensor).shape[axis]
        answers.append(bool(formulas.computed(decision.condition, values)) if decision.is_on_data else decision.answer)
        if answers[-1] != decision.answer:
            break
    return answers
