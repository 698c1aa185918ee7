"""Comparing an exported model with eager PyTorch."""

from __future__ import annotations

import copy
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from onnx_ops import runtime
from onnx_ops.exporter.arrays import as_real, to_array, to_tensor
from onnx_ops.exporter.internals import pytree

# Relative and absolute, with room for sums taken in another order. Other types must be equal.
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """One output that differs for one input tuple, both by position. `output` is None if the run failed."""

    input: int
    output: int | None
    description: str
    max_error: float = float("nan")
    varies_between_runs: bool = False

    def __str__(self) -> str:
        if self.output is None:
            return f"input {self.input}: {self.description}"
        steadiness = "changes between runs" if self.varies_between_runs else "is the same in every run"
        return f"input {self.input}, output {self.output}: {self.description}; the answer {steadiness}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """True if every run matched."""

    conditions: str
    mismatches: tuple[Mismatch, ...]

    def __bool__(self) -> bool:
        return not self.mismatches

    def __repr__(self) -> str:
        verdict = "DIFFERS from" if self.mismatches else "matches"
        return "\n  ".join([f"The model {verdict} PyTorch ({self.conditions})", *map(str, self.mismatches)])


def verify(
    model: Callable[..., Any] | torch.export.ExportedProgram,
    exported: torch.onnx.ONNXProgram | str | os.PathLike[str],
    inputs: Sequence[tuple[Any, ...]],
    *,
    provider: str = "cpu",
    runs: int = 10,
    threads: int = 4,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Run `exported` several times on each tuple of inputs, and compare every run with `model`.

    `provider` is "cpu", "cuda" or an ONNX Runtime provider's name. Neither the model nor the inputs change.
    """
    if not inputs or not all(isinstance(arguments, tuple | list) for arguments in inputs):
        raise ValueError("inputs must be a non-empty list of tuples, such as [(x, index)]")
    if runs < 1:
        raise ValueError("runs must be at least 1")
    module = model.module() if isinstance(model, torch.export.ExportedProgram) else model
    mismatches: list[Mismatch] = []
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(exported, torch.onnx.ONNXProgram):
            exported.save(path := Path(folder, "model.onnx"))  # a file, since a message holds only 2 GB
        elif not (path := Path(exported)).is_file():
            raise FileNotFoundError(f"no ONNX file at {path}")
        session = runtime.session(str(path), provider, threads)
        for position, arguments in enumerate(inputs):
            feed = _feed(session, arguments)
            expected = _eager(module, arguments)
            try:
                results = [runtime.run(session, feed) for _ in range(runs)]
            except Exception as error:  # ONNX Runtime's errors share no narrower base
                mismatches.append(Mismatch(position, None, f"the run failed: {' '.join(str(error).split())}"))
                continue
            mismatches += _compare(position, expected, results, rtol, atol)
    return Report(f"{len(inputs)} input(s), {runs} runs each, {provider}, {threads} threads", tuple(mismatches))


def _feed(session: Any, arguments: tuple[Any, ...]) -> dict[str, Any]:
    names = [entry.name for entry in session.get_inputs()]
    leaves = [x for x in pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor | int | float)]
    if len(leaves) != len(names):  # numbers are inputs only if they were exported as dynamic
        leaves = [x for x in leaves if isinstance(x, torch.Tensor)]
    if len(leaves) != len(names):
        raise ValueError(f"the ONNX model takes {len(names)} inputs {names}, but the tuple has {len(leaves)} tensors")
    return {name: to_array(torch.as_tensor(x)) for name, x in zip(names, leaves, strict=True)}


def _eager(module: Any, arguments: tuple[Any, ...]) -> list[torch.Tensor]:
    """The outputs of a copy, as a forward pass may write to its buffers and inputs. Weights are shared."""
    weights = {id(weight): weight for weight in module.parameters()} if isinstance(module, torch.nn.Module) else {}
    arguments = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), arguments)
    with torch.no_grad():
        outputs = pytree.tree_leaves(copy.deepcopy(module, weights)(*arguments))
    return [as_real(torch.as_tensor(output)).cpu() for output in outputs if output is not None]


def _compare(
    position: int, expected: list[torch.Tensor], results: list[list[Any]], rtol: float | None, atol: float | None
) -> Iterator[Mismatch]:
    if len(results[0]) < len(expected):
        yield Mismatch(position, None, f"the model has {len(results[0])} outputs, PyTorch {len(expected)}")
        return
    for output, want in enumerate(expected):
        answers = [to_tensor(result[output]) for result in results]
        differences = [found for answer in answers if (found := _difference(answer, want, rtol, atol))]
        if differences:
            varies = any(_difference(answer, answers[0], rtol, atol) for answer in answers)
            error, description = max(differences)
            yield Mismatch(
                position, output, f"{description} ({len(differences)} of {len(answers)} runs)", error, varies
            )


def _difference(
    got: torch.Tensor, want: torch.Tensor, rtol: float | None, atol: float | None
) -> tuple[float, str] | None:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return float("inf"), f"got {got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}"
    if want.is_floating_point():
        rtol, atol = (_TOLERANCES.get(want.dtype, 0.0) if given is None else given for given in (rtol, atol))
        wrong = ~torch.isclose(got.double(), want.double(), rtol, atol, equal_nan=True)
    else:
        wrong = got != want
    if not wrong.any():
        return None
    # Python's integers keep a difference between large int64 values exact.
    errors = (got.double() - want.double()).abs().nan_to_num(float("inf"), float("inf"))
    worst = tuple(int(i) for i in torch.unravel_index(errors.masked_fill(~wrong, -1).argmax(), want.shape))
    error = float(errors[worst]) or float(abs(got[worst].item() - want[worst].item()))
    where = f"at {list(worst)}: got {got[worst].item()}, expected {want[worst].item()}"
    return error, f"{int(wrong.sum())} of {want.numel()} elements differ, by up to {error:.4g} {where}"
