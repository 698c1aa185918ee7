"""Decomposition traces a program again. Its ops then repeat their conditions, and ask new ones."""

from __future__ import annotations

import re
from typing import Any

from onnx_ops.exporter import formulas
from onnx_ops.exporter.assumptions import Assumption, Kind
from onnx_ops.exporter.capture import emptiness
from onnx_ops.exporter.capture.ledger import Ledger
from onnx_ops.exporter.capture.paths import Path
from onnx_ops.exporter.torch_private import frames
from onnx_ops.exporter.torch_private.symbols import Question


class Replay(Ledger):
    """It answers as capture did. An answer that decided nothing then may now decide how an op is decomposed."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._asked = path.outcome.asked_by_ops
        self._variables = dict(path.outcome.variables)
        self._enforced = {x.held for x in path.forks} | {x.condition for x in path.assumptions}
        # What an earlier translation of this path added is still needed, and would not be asked again.
        self.entries = path.outcome.added_by_decomposition

    def on_data(self, question: Question) -> bool | None:
        alike = {x: said for x, said in self._asked.items() if _form(x) == _form(question.condition)}
        captured = question.condition.xreplace(frames.captured_sizes())
        alike = {x: said for x, said in alike.items() if x in (question.condition, captured)} or alike
        if len(set(alike.values())) != 1:
            return self._if_not_empty(question)
        if not frames.is_working_out_shapes():
            reason = "an op was translated for other sizes than these, such as for a selection that is not empty"
            for held in (x if said else formulas.negated(x) for x, said in alike.items()):
                if held.xreplace(self._variables) not in self._enforced:
                    self.assume(Assumption(held, Kind.LIMIT, frames.place(), reason))
        return next(iter(alike.values()))

    def _if_not_empty(self, question: Question) -> bool | None:
        inputs = emptiness.non_empty_inputs(question)
        answer = question.answer_within(inputs)
        if answer is not None and not frames.is_working_out_shapes():
            for symbol in inputs.keys() & self._variables.keys():
                self.assume(Assumption(self._variables[symbol] >= 1, Kind.LIMIT, frames.place()))
        return answer


def _form(condition: Any) -> str:
    """Each trace numbers the sizes from data anew."""
    return re.sub(r"\bu\d+", "u", str(condition))
