"""Comparing an export with eager PyTorch on its example.

The ONNX model is compared where ONNX Runtime can run it. But it may rightly differ, as it draws other random numbers,
breaks ties otherwise and rounds otherwise. So a difference there counts only if eager PyTorch is steady under such
changes. Failing that, the captured program is compared, which runs on the same kernels as the model.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.export import ExportedProgram

from onnx_ops import differences, runtime
from onnx_ops.errors import ExportWarning
from onnx_ops.exporter import eager, messages
from onnx_ops.exporter.arrays import to_array
from onnx_ops.exporter.capture.control import results
from onnx_ops.exporter.capture.decisions import Outcome
from onnx_ops.exporter.capture.state import State
from onnx_ops.exporter.torch_private import Observer, graphs, is_fake, pytree
from onnx_ops.exporter.torchlib_fixes import precision
from onnx_ops.graph.expression import DOMAIN

_MOST_BYTES = 2**30  # of weights. A second copy of more, in a session, might not fit in memory
_DISTURBED_RUNS = 4
_MARGIN = 10  # over the largest change that those show
_UNITS_IN_THE_LAST_PLACE = 4
_CHOOSING = "sort", "topk", "kthvalue", "median", "mode", "argmax", "argmin", "max", "min", "nms"

Arrays = list[NDArray[Any]]


class _Disturbing(Observer):
    """Notes whether an op is random. With a generator, it also disturbs each float result by a few roundings."""

    def __init__(self, noise: torch.Generator | None = None) -> None:
        super().__init__()
        self._noise, self.is_random, self.has_ties = noise, False, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(getattr(func, "overloadpacket", func), "__name__", "").rstrip("_")
        self.is_random |= torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()) and "attention" not in name
        result = func(*args, **(kwargs or {}))
        if self._noise is None or getattr(func, "is_view", False):
            return result
        tensors = [x for x in pytree.tree_leaves(result) if isinstance(x, torch.Tensor) and x.layout == torch.strided]
        if name in _CHOOSING and not tensors[-1].is_floating_point():
            keys = args[name == "nms"]
            self.has_ties |= keys.unique().numel() < keys.numel()
        for x in tensors:
            self._disturb(x, is_uninitialised="empty" in name)
        return result

    def _disturb(self, x: torch.Tensor, is_uninitialised: bool) -> None:
        noise = torch.rand(x.shape, generator=self._noise).to(x.device) * 2 - 1
        if is_uninitialised:
            x.copy_(noise * torch.nan if x.is_floating_point() else noise * 100)  # it could hold any number
        elif x.is_floating_point():
            is_tf32 = x.is_cuda and x.dtype == torch.float32
            rounding = torch.finfo(torch.float16 if is_tf32 else x.dtype).eps
            x.mul_(1 + noise.to(x.dtype) * _UNITS_IN_THE_LAST_PLACE * rounding)


@dataclasses.dataclass
class Validation:
    model: Any
    args: Any
    kwargs: Any
    state: State

    @staticmethod
    def of_program(program: ExportedProgram) -> Validation | None:
        if not program.example_inputs:
            return None

        def model(*args: Any, **kwargs: Any) -> list[Any]:
            return graphs.results(program, args, kwargs)

        args, kwargs = program.example_inputs
        return Validation(model, args, kwargs, State(program.state_dict))

    def compare(self, exported: torch.onnx.ONNXProgram, taken: Outcome, must_load: bool) -> None:
        """`taken` is the example's path. With `must_load`, it is an error if the runtime cannot load the model."""
        tensors = [x for x in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(x, torch.Tensor)]
        if any(x.is_meta or is_fake(x) for x in tensors):
            return
        random_state, watching = torch.get_rng_state(), _Disturbing()
        try:
            expected = self._eager(watching, random_state)
        except messages.Refusal:
            raise
        except Exception as error:
            if messages.is_deliberate(error):
                raise messages.capture_failure(error) from error
            warnings.warn(messages.not_compared(error), stacklevel=6)
            return
        names = [x.name or "" for x in exported.model.graph.outputs]
        answers = None if watching.is_random else self._of_the_file(exported, must_load)
        if answers is not None and not any(_differences(answers, expected, [0.0] * len(expected))):
            return
        with _drawing_from(random_state, watching), torch.no_grad():
            captured = _arrays(self._of_the_program(taken)) if taken.program else expected
        suspects = {"the captured program": captured} | ({} if answers is None else {"the ONNX model": answers})
        slack = [0.0] * len(expected)
        for seed in range(_DISTURBED_RUNS):
            if not any(any(_differences(got, expected, slack)) for got in suspects.values()):
                return
            moved, has_ties = self._disturbed(seed, expected, random_state)
            slack = [max(old, _MARGIN * new) for old, new in zip(slack, moved, strict=False)]
            if has_ties:
                suspects.pop("the ONNX model", None)
        for what, got in suspects.items():
            _require_no_difference(what, got, expected, slack, names)

    def _of_the_program(self, taken: Outcome) -> list[Any]:
        assert taken.program is not None
        return results.as_leaves(graphs.results(taken.program, self.args, self.kwargs), taken.lists)

    def _eager(self, watching: _Disturbing, random_state: torch.Tensor) -> Arrays:
        with _drawing_from(random_state, watching):
            return _arrays(eager.run(self.model, self.args, self.kwargs, self.state, watching))

    def _disturbed(self, seed: int, expected: Arrays, random_state: torch.Tensor) -> tuple[list[float], bool]:
        """How far other roundings move each output. And whether some op had equal keys to choose from."""
        watching = _Disturbing(torch.Generator().manual_seed(seed))
        try:
            return list(map(differences.distance, self._eager(watching, random_state), expected)), watching.has_ties
        except Exception:  # an assertion of the model may hang on a rounding
            return [np.inf] * len(expected), False

    def _of_the_file(self, exported: torch.onnx.ONNXProgram, must_load: bool) -> Arrays | None:
        """None if ONNX Runtime is missing, or has no way to run this model on the CPU."""
        weights = [x.const_value for x in exported.model.graph.initializers.values() if x.const_value is not None]
        if not importlib.util.find_spec("onnxruntime") or sum(x.nbytes for x in weights) > _MOST_BYTES:
            return None
        try:
            session = runtime.session(exported.model_proto.SerializeToString(), options=runtime.quiet_options())
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            if must_load and not _lacks_a_kernel(error):
                raise
            if not (_has_foreign_nodes(exported) or precision.computes_in_bfloat16(exported.model)):
                warnings.warn(messages.cannot_load(error), ExportWarning, stacklevel=7)
            return None
        leaves = pytree.tree_leaves((self.args, self.kwargs))
        assert exported.exported_program is not None
        given = [
            x
            for x, node in zip(leaves, graphs.user_inputs(exported.exported_program), strict=True)
            if _is_an_input(node)
        ]
        feed = {x.name: to_array(torch.as_tensor(leaf)) for x, leaf in zip(session.get_inputs(), given, strict=False)}
        try:
            return [x for output in runtime.leaves(session, runtime.run(session, feed)) for x in output]
        except Exception as error:
            if _lacks_a_kernel(error):
                return None
            raise messages.differs_on_the_example("the ONNX model", f"it fails: {error}") from None


def _has_foreign_nodes(exported: torch.onnx.ONNXProgram) -> bool:
    """Those of the user's own custom ops, whose library we do not have."""
    return not exported.model.opset_imports.keys() <= {"", DOMAIN}


def _is_an_input(node: torch.fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor | torch.SymInt)


def _lacks_a_kernel(error: Exception) -> bool:
    return any(
        words in str(error).lower()
        for words in ("not_implemented", "not supported", "not support", "not a registered", "invalid_graph")
    )


@contextlib.contextmanager
def _drawing_from(random_state: torch.Tensor, watching: _Disturbing) -> Iterator[None]:
    """Each run draws the same numbers. The generator is left alone unless it was used, as other threads share it."""
    try:
        yield
    finally:
        if watching.is_random:
            torch.set_rng_state(random_state)


def _arrays(results: Sequence[Any]) -> Arrays:
    return [
        to_array(x.to_dense())
        for x in eager.tensors_in([x for x in results if isinstance(x, torch.Tensor | int | float)])
    ]


def _differences(got: Arrays, expected: Arrays, slack: Sequence[float]) -> list[str | None]:
    if len(got) != len(expected):
        return [f"there are {len(got)} outputs, and not {len(expected)}"]
    found = []
    for answer, wanted, room in zip(got, expected, slack, strict=True):
        rtol = differences.tolerance(wanted.dtype)
        difference = differences.difference(answer, wanted, rtol, rtol * differences.scale(wanted) + room)
        is_excused = room == np.inf or (room and "float" not in wanted.dtype.name)
        found.append(difference[1] if difference and not is_excused else None)
    return found


def _require_no_difference(
    what: str, got: Arrays, expected: Arrays, slack: Sequence[float], names: Sequence[str]
) -> None:
    for position, difference in enumerate(_differences(got, expected, slack)):
        if difference:
            name = f" ({names[position]!r})" if len(names) == len(expected) else ""
            raise messages.differs_on_the_example(what, f"in output {position}{name}, {difference}")
