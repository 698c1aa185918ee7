"""From a module to an exported program for each of its paths, by the first way of capture that succeeds."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import PendingUnbackedSymbolNotFound
from torch.overrides import TorchFunctionMode

from onnx_ops.errors import TranslationError
from onnx_ops.exporter import libraries, messages, objects
from onnx_ops.exporter.capture import exploration, number_operators, numbers, sources
from onnx_ops.exporter.capture.answers import Answers
from onnx_ops.exporter.capture.control import merging, packing, results, session, stand_ins, statements
from onnx_ops.exporter.capture.control.context import Control
from onnx_ops.exporter.capture.control.conversion import Conversion, NeedsConversion
from onnx_ops.exporter.capture.control.operators import KeepingSequences
from onnx_ops.exporter.capture.control.source import Site
from onnx_ops.exporter.capture.decisions import MOST_PATHS, Decision, Outcome, TooManyPaths
from onnx_ops.exporter.capture.padding import NotIdle
from onnx_ops.exporter.capture.reach import Reach
from onnx_ops.exporter.capture.rewrites import Rewriting, shapes
from onnx_ops.exporter.capture.rewrites.sparse import with_entries
from onnx_ops.exporter.capture.state import State
from onnx_ops.exporter.sizes import Example, Values
from onnx_ops.exporter.torch_private import frames, graphs, patches, symbols, tracer

aten = torch.ops.aten


class _Method(enum.Enum):
    """In the order in which they are tried. Every way notes what capture assumes."""

    SYMBOLIC_NUMBERS = enum.auto()  # non-strict capture, which can enter every kind of Python
    PLAIN_NUMBERS = enum.auto()  # for a model that needs `int(n)` as a plain number, as for a key
    STRICT = enum.auto()
    STRICT_WITHOUT_REWRITES = enum.auto()  # so that no model fails that PyTorch takes


def capture(
    model: torch.nn.Module, example: Example, state: State, conversion: Conversion, is_verbose: bool
) -> list[Outcome]:
    """The outcome of each path. That of the example comes first, if it is known."""
    if (dense := with_entries(model)) is not model:
        model, state = dense, State(dense)
    errors: list[Exception] = []
    for way in _Method:
        if way is _Method.PLAIN_NUMBERS and messages.is_on_data(errors[0]):  # which has no plain number to give
            continue
        try:
            return _explored(_Attempt(model, example, state, way, conversion), is_verbose)
        except TooManyPaths as excess:
            raise messages.too_many_paths(excess.place, MOST_PATHS) from None
        except TranslationError as error:
            raise messages.located(error) from None
        except messages.Refusal:
            raise
        except Exception as error:
            errors.append(error)
            if conversion.used_anything or conversion.used_a_choice or _is_final(error):
                break  # the caller may try with fewer conversions
    raise messages.capture_failure(errors[0]) from errors[0]


def _is_final(error: Exception) -> bool:
    """Whether every other way would meet it too."""
    return isinstance(error, messages.LoopError) or (
        messages.is_deliberate(error) and not messages.is_captures_own(error)
    )


def _explored(attempt: _Attempt, is_verbose: bool) -> list[Outcome]:
    while True:
        with contextlib.suppress(NeedsConversion):
            try:
                return exploration.explored(attempt, attempt.example, attempt.note_paths, is_verbose)
            except TooManyPaths:
                attempt.note_paths(MOST_PATHS)
                raise
        attempt.forget_code()


class _NeedsGradients(BaseException):
    """It must pass the handlers of the model and of the exporter."""


class _NeedsFrozenWeights(Exception):
    """Autograd takes a slice again, and capture gives it new sizes."""


class _LostAnIndex(Exception):
    """Strict capture drops a number that only decided a branch, so the file could not check that it is an index."""


class _Watching(TorchFunctionMode):
    """Sees each call that the model makes to torch."""

    def __init__(self, answers: Answers, may_differentiate: bool) -> None:
        super().__init__()
        self._answers, self._may_differentiate = answers, may_differentiate
        self._repetitions = session.Repetitions()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward)
            and not self._may_differentiate
        ):
            raise _NeedsGradients
        try:
            result = func(*args, **(kwargs or {}))
        except Exception as error:
            if messages.is_captures_own(error):
                self._answers.raised(error)
            raise
        graphs.note_line(frames.running_line)
        self._repetitions.note_call()
        self._answers.after_call(func, args, kwargs or {}, result)
        return result


@dataclasses.dataclass
class _Attempt:
    """Captures one path at a time. What it learns of the model holds for later paths."""

    model: torch.nn.Module
    example: Example
    state: State
    way: _Method
    conversion: Conversion
    needs_gradients: bool = False
    freezes_weights: bool = False
    not_idle: set[str] = dataclasses.field(default_factory=set)
    blocks: list[Site] = dataclasses.field(default_factory=list)  # see merging.py
    has_merged: dict[Site, bool] = dataclasses.field(default_factory=dict)
    usual_results: results.Shape | None = None  # those of the first path

    def __call__(self, plan: Sequence[Decision], values: Values) -> Outcome:
        """A capture that learns what to do differently starts afresh."""
        assumes_indices = True
        while True:
            answers = Answers(self.example.sizes, plan, values, assumes_indices, self.not_idle)
            try:
                return self._outcome(answers, values)
            except _NeedsGradients:
                self.needs_gradients = True
                self.conversion.give_up("autograd cannot follow a Loop")
            except _NeedsFrozenWeights:
                self.freezes_weights = True
            except _LostAnIndex:
                assumes_indices = False
            except NotIdle as body:
                self.not_idle.add(body.place)

    def _outcome(self, answers: Answers, values: Values) -> Outcome:
        control = Control(
            answers,
            self.conversion,
            self.state.reach,
            packing.stored,
            statements.collected,
            self.blocks,
            self.has_merged,
        )
        try:
            program = _with_outputs_copied(self._captured(control, values))
        except (TranslationError, messages.Refusal):
            raise
        except Exception as error:
            if isinstance(error, PendingUnbackedSymbolNotFound) and not self.freezes_weights:
                raise _NeedsFrozenWeights from None
            return answers.failure(error)
        needed = {str(symbol) for condition in answers.indices for symbol in condition.free_symbols}
        if needed and not needed <= sources.sources_in(program.graph).keys():
            raise _LostAnIndex
        return dataclasses.replace(answers.success(program), regions=control.regions, lists=control.lists)

    def note_paths(self, count: int) -> None:
        merging.merge_if_many(self.conversion, self.blocks, count)

    def forget_code(self) -> None:
        self.blocks.clear()
        self.has_merged.clear()
        vars(self).pop("_code", None)
        self.usual_results = None

    @functools.cached_property
    def _code(self) -> dict[types.FunctionType, types.CodeType]:
        if self.way is not _Method.SYMBOLIC_NUMBERS:
            return {}
        functions = [*self.state.reach.functions, *Reach(*libraries.public_functions()).functions]
        return numbers.code_with_stand_ins({x: self.conversion.code_of(x) for x in functions}, stand_ins.STAND_INS)

    def _captured(self, control: Control, values: Values) -> ExportedProgram:
        answers = control.answers
        arguments = *self.example.resized(values), self.example.dynamic_shapes(values)
        with (
            patches.silent_unless_it_succeeds(),
            self.state.restored(),
            patches.leaving_attributes_alone(),
            patches.without_the_solver(),
            patches.keeping_formulas_exact_and_short(),
            patches.abbreviating_rounded_sizes(lambda: answers.variables, may_add=True),
            patches.consulting(answers),
            patches.overhearing_sizes(answers.overhear),
            patches.tracing_gradients() if self.needs_gradients else contextlib.nullcontext(),
            _frozen(self.model) if self.freezes_weights else contextlib.nullcontext(),
        ):
            if self.way is _Method.STRICT_WITHOUT_REWRITES:
                return graphs.capture(self.model, *arguments, strict=True)
            if self.way is _Method.STRICT:  # it traces a mode that is already active
                with libraries.captured(), Rewriting():
                    return graphs.capture(self.model, *arguments, strict=True)
            with (
                patches.hiding_idle_autocast(),
                patches.converting_modules_by_ops(),
                patches.interpreting_torchscript(),
                patches.replaced(F, "scaled_dot_product_attention", shapes.attention),
            ):
                return graphs.capture(self._watched(control), *arguments, strict=False)

    def _watched(self, control: Control) -> torch.nn.Module:
        """The model with our modes inside its `forward`, where they come before those of the tracer."""
        if isinstance(self.model, torch.fx.GraphModule):  # whose `forward` the tracer would not call
            vars(twin := torch.nn.Module()).update(vars(self.model))
            forward: Any = types.MethodType(type(self.model).forward, twin)
        else:
            forward = (twin := copy.copy(self.model)).forward

        @functools.wraps(forward)
        def watched_forward(*args: Any, **kwargs: Any) -> Any:
            answers, control.leaves = control.answers, self.example.with_inputs(symbols.inputs_in_hand())
            answers.start(control.leaves)
            args, kwargs = self.example.packaging.closed((args, kwargs))
            code = self._code  # read before `converting` redirects any function
            with (
                session.converting(control),  # first, as the new code calls the builtins that it defines
                numbers.kept_symbolic(code),
                number_operators.as_in_python(answers, control.loop_indices),
                Rewriting(),
                KeepingSequences(),
                _Watching(answers, self.needs_gradients),
                libraries.captured(),
            ):
                result, shape = results.finished(objects.opened(forward(*args, **kwargs)), self.usual_results)
                session.require_no_lost_write(result)
                tracer.erase_unused_constants()
            self.usual_results, control.lists = self.usual_results or shape, shape.lists
            answers.require_no_swallowed_error()
            return result

        twin.forward = watched_forward
        return twin


@contextlib.contextmanager
def _frozen(model: torch.nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for weight in model.parameters():
            stack.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_(False)
        yield


def _with_outputs_copied(program: ExportedProgram) -> ExportedProgram:
    """The exporter makes an output that is a view again, and then loses track of a slice's size from data."""
    graph = program.graph
    if any(
        node.meta.get("unbacked_bindings") for node in graph.find_nodes(op="call_function", target=aten.slice.Tensor)
    ):
        for node in graph.output_node().all_input_nodes:
            if getattr(node.target, "is_view", False):
                with graph.inserting_before(node):
                    view = graph.node_copy(node)
                node.replace_all_uses_with(view, lambda user: user.op != "output")
                graph.output_node().prepend(node)
                node.target, node.args, node.kwargs = aten.clone.default, (view,), {}
                node.meta.pop("unbacked_bindings", None)
        program.graph_module.recompile()
    return program
