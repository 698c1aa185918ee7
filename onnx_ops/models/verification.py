"""Comparing an ONNX model with a reference: eager PyTorch, or another ONNX model."""

from __future__ import annotations

import dataclasses
import functools
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from onnx_ops import runtime
from onnx_ops.differences import difference, scale, tolerance
from onnx_ops.models import coverage, files, resizing
from onnx_ops.models.editable import Editable
from onnx_ops.models.progress import Progress
from onnx_ops.passes.analysis import sharing
from onnx_ops.passes.analysis.inference import inferred

_Leaf = TypeVar("_Leaf")


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """One difference that `verify` found.

    Attributes:
        input: The position of the tuple in `inputs`. It is None for a fault that the graph shows without a run.
        output: The position of the output. It is None if the run failed.
        description: What differs, and by how much.
        max_error: The largest absolute difference, or NaN if there is none to measure.
        varies_between_runs: Whether the same input gave different results, which points to a race.
    """

    input: int | None
    output: int | None
    description: str
    max_error: float = float("nan")
    varies_between_runs: bool = False

    def __str__(self) -> str:
        if self.input is None:
            return self.description
        if self.output is None:
            return f"input {self.input}: {self.description}"
        steadiness = "changes between runs" if self.varies_between_runs else "is the same in every run"
        return f"input {self.input}, output {self.output}: {self.description}; the answer {steadiness}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The result of `verify`. It is true if every run matched, and it prints as a summary.

    Attributes:
        conditions: How many inputs and runs there were, on which provider and on how many threads.
        mismatches: A `Mismatch` for each difference.
        reference: What the model was compared with.
        untaken: The branches of the model's If nodes that no input took, and that are thus untested.
        untried: The sizes for which `vary_sizes` could make no valid input, each with the reason.
    """

    conditions: str
    mismatches: tuple[Mismatch, ...]
    reference: str = "PyTorch"
    untaken: tuple[str, ...] = ()
    untried: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return not self.mismatches

    def __repr__(self) -> str:
        verdict = "DIFFERS from" if self.mismatches else "matches"
        lines = [*map(str, self.mismatches), *(f"no input took {side}" for side in self.untaken)]
        lines += [f"not tried: {sizes}" for sizes in self.untried]
        return "\n  ".join([f"The model {verdict} {self.reference} ({self.conditions})", *lines])


def verify(
    model: Any,
    exported: Any,
    inputs: Sequence[tuple[Any, ...] | Mapping[str, Any]],
    *,
    provider: str = "cpu",
    runs: int = 10,
    threads: int = 4,
    rtol: float | None = None,
    atol: float | None = None,
    kernels: bool = False,
    in_place: Mapping[str, str] | None = None,
    vary_sizes: bool = False,
) -> Report:
    """Run `exported` several times on each input, and compare every run with `model`. It modifies none of them.

    Args:
        model: A module, a function or an `ExportedProgram`. Or the path of an .onnx file, which needs no PyTorch.
        exported: An `ONNXProgram`, or the path of an .onnx file.
        inputs: A list of argument tuples. As in `export`, a dict at a tuple's end holds keywords. So does a dict alone.
        provider: "cpu", "cuda" or the name of an ONNX Runtime provider.
        runs, threads: How often each input runs, and on how many threads. A race hides in a single run.
        rtol, atol: The tolerances for floating-point outputs. By default `rtol` depends on the dtype, as 1e-4 for
            float32, and `atol` is that share of the output's magnitude.
        kernels: Whether `exported` runs with the library of `kernels_path()`.
        in_place: For an input's name, the output to bind to the same buffer. A pair that the graph does not make
            safe is a mismatch, even if the runs happen to match.
        vary_sizes: Whether to try the first input at other dynamic sizes too: empty, tiny, larger and transposed.

    Returns:
        A `Report`, which is true if every run matched.

    Example:
        >>> model, args = torch.nn.Embedding(5, 2).eval(), (torch.tensor([4, 0]),)
        >>> onnx_ops.verify(model, onnx_ops.export(model, args, verbose=False), [args])
        The model matches PyTorch (1 input(s), 10 runs each, cpu, 4 threads)
    """
    if not inputs or isinstance(inputs, Mapping) or not all(isinstance(x, tuple | list | Mapping) for x in inputs):
        raise ValueError("inputs must be a non-empty list of tuples, such as [(x, index)]")
    if runs < 1:
        raise ValueError("runs must be at least 1")
    reference = _reference(model)
    mismatches: list[Mismatch] = []
    feeds = []
    with tempfile.TemporaryDirectory() as folder:
        if not isinstance(exported, str | os.PathLike):
            exported.save(path := Path(folder, "model.onnx"))  # a file, since a message holds only 2 GB
            exported = path
        session = runtime.session(_existing(exported), provider, threads, kernels=kernels)
        run = functools.partial(runtime.run_in_place, pairs=in_place) if in_place else runtime.run
        mismatches += _unsafe_pairs(exported, in_place) if in_place else ()
        names, order = [entry.name for entry in session.get_inputs()], _output_order(reference, session)
        given = [(dict(x),) if isinstance(x, Mapping) else x for x in inputs]
        cases = [_case(reference, names, arguments) for arguments in given]
        varied, untried = _varied(reference, session, given[0]) if vary_sizes else ([], [])
        progress = Progress("verify: run", runs * len(cases + varied))
        for position, (feed, expected, sizes) in enumerate(cases + varied):
            try:
                answers = [progress.after(run(session, feed)) for _ in range(runs)]
            except Exception as error:  # ONNX Runtime's errors share no narrower base
                mismatches.append(Mismatch(position, None, f"{sizes}the run failed: {' '.join(str(error).split())}"))
                continue
            by_output = [runtime.leaves(session, answer) for answer in answers]
            found = _compare(position, expected, [[y for x in order for y in got[x]] for got in by_output], rtol, atol)
            mismatches += [dataclasses.replace(x, description=sizes + x.description) for x in found]
            feeds.append(feed)
        untaken = coverage.untaken(Path(exported), feeds, provider, kernels)
    conditions = f"{len(inputs)} input(s)" + f" and {len(varied)} other sizes" * vary_sizes
    conditions += f", {runs} runs each, {provider}, {threads} threads"
    conditions += ", with kernels" * kernels + ", in place" * bool(in_place)
    return Report(conditions, tuple(mismatches), reference.name, untaken, tuple(untried))


def _output_order(reference: Any, session: Any) -> list[int]:
    """The places of the model's outputs, in the reference's order. They pair by name, and the others in turn."""
    ours = [entry.name for entry in session.get_outputs()]
    theirs = reference.output_names if isinstance(reference, _File) else []
    others = [place for place, name in enumerate(ours) if name not in theirs]
    paired = [ours.index(name) if name in ours else others.pop(0) for name in theirs if name in ours or others]
    return paired + others


class _Case(NamedTuple):
    feed: dict[str, NDArray[Any]]
    expected: list[NDArray[Any]]
    sizes: str = ""  # how a message begins, for an input that we made


def _case(reference: Any, names: Sequence[str], arguments: Sequence[Any]) -> _Case:
    feed = _feed(names, reference.leaves(arguments, len(names)))
    return _Case(feed, reference.outputs(arguments, feed))


def _varied(reference: Any, session: Any, example: Sequence[Any]) -> tuple[list[_Case], list[str]]:
    """The example at other sizes, and the sizes at which the reference rejects it."""
    shapes, leaves = resizing.declared_shapes(session), reference.leaves(example, len(session.get_inputs()))
    feed, order = _feed(list(shapes), leaves), _feed(list(shapes), [(name, x) for x, (name, _) in enumerate(leaves)])
    cases: dict[str, _Case] = {}
    untried = []
    for alternatives in resizing.trials(shapes, feed):
        for sizes in alternatives:
            arrays, text = resizing.resized(shapes, feed, sizes), resizing.described(sizes)
            arguments = reference.with_leaves(example, [arrays[name] for name in sorted(order, key=order.__getitem__)])
            try:
                cases[text] = cases.get(text) or _Case(arrays, reference.outputs(arguments, arrays), f"with {text}, ")
                break
            except Exception as error:  # a model may reject an input in any way
                cause = str(error).strip().partition("\n")[0] or type(error).__name__
        else:
            untried.append(f"{resizing.described(alternatives[0])}, as {reference.name} raises: {cause}")
    return list(cases.values()), untried


def _unsafe_pairs(path: str | os.PathLike[str], pairs: Mapping[str, str]) -> list[Mismatch]:
    model = Editable(*files.located(path)).model
    inputs, outputs = ({x.name: x for x in values} for values in (model.graph.inputs, model.graph.outputs))
    if not (set(pairs) <= set(inputs) and set(pairs.values()) <= set(outputs)):
        raise ValueError(f"in_place must map some of the inputs {list(inputs)} to the outputs {list(outputs)}")
    if len(set(pairs.values())) < len(pairs):
        raise ValueError("in_place must give each input an output of its own")
    with inferred(model):
        causes = sharing.obstacles(model.graph, [(inputs[a], outputs[b]) for a, b in pairs.items()])
    return [
        Mismatch(None, None, f"{a!r} and {b!r} may not share a buffer: {cause}")
        for (a, b), cause in zip(pairs.items(), causes, strict=True)
        if cause
    ]


class _File:
    """An ONNX model as the reference. It runs on one thread of the CPU, where nothing can race."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name, self._session = Path(path).name, runtime.session(_existing(path), "cpu", threads=1)
        self.output_names = [entry.name for entry in self._session.get_outputs()]

    def leaves(self, arguments: Sequence[Any], _: int) -> list[tuple[str | None, NDArray[Any]]]:
        groups = [x.items() if isinstance(x, Mapping) else [(None, x)] for x in arguments]
        return [(name, np.asarray(x)) for group in groups for name, x in group]

    def with_leaves(self, arguments: Sequence[Any], _: Any) -> Sequence[Any]:
        return arguments  # it reads only the feed

    def outputs(self, arguments: Sequence[Any], feed: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        names = [entry.name for entry in self._session.get_inputs()]
        answer = runtime.run(self._session, _feed(names, list(feed.items())))
        return [x for output in runtime.leaves(self._session, answer) for x in output]


def _reference(model: Any) -> Any:
    if isinstance(model, str | os.PathLike):
        return _File(model)
    from onnx_ops.exporter.eager import Eager

    return Eager(model)


def _existing(path: str | os.PathLike[str]) -> str:
    if not Path(path).is_file():
        raise FileNotFoundError(f"no ONNX file at {path}")
    return str(path)


def _feed(names: Sequence[str], leaves: Sequence[tuple[str | None, _Leaf]]) -> dict[str, _Leaf]:
    """An array goes to the input of its name, if there is one. The others go in order."""
    if len(leaves) != len(names):
        raise ValueError(f"the ONNX model takes {len(names)} inputs {names}, but the tuple has {len(leaves)} tensors")
    named, others = dict(leaves), (x for name, x in leaves if name not in names)
    return {name: named[name] if name in named else next(others) for name in names}


def _compare(
    position: int, expected: list[Any], results: list[list[Any]], rtol: float | None, atol: float | None
) -> Iterator[Mismatch]:
    if len(results[0]) < len(expected):
        yield Mismatch(position, None, f"the model has {len(results[0])} outputs, the reference {len(expected)}")
        return
    for output, want in enumerate(expected):
        answers = [result[output] for result in results]
        room = tolerance(want.dtype) * scale(want) if atol is None else atol
        differences = [found for answer in answers if (found := difference(answer, want, rtol, room))]
        if differences:
            varies = any(difference(answer, answers[0], rtol, room) for answer in answers)
            error, description = max(differences)
            yield Mismatch(
                position, output, f"{description} ({len(differences)} of {len(answers)} runs)", error, varies
            )
