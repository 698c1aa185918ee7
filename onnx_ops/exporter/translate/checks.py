"""Turning what one path assumes into checks, and its forks into conditions.

A condition on data is marked in the FX graph before decomposition, which would drop the numbers that it reads. One on
the inputs' sizes is added to the ONNX graph directly. Each check yields a zero, which waiting.py ties to the results.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from onnxscript import ir, opset18
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onnx_ops import targets
from onnx_ops.aten import calls
from onnx_ops.errors import require_support
from onnx_ops.exporter import formulas, messages
from onnx_ops.exporter.assumptions import Assumption, Kind
from onnx_ops.exporter.capture import decisions, emptiness, sources
from onnx_ops.exporter.capture.ledger import over_variables
from onnx_ops.exporter.capture.paths import Path
from onnx_ops.exporter.capture.sources import CONTENTS, Source
from onnx_ops.exporter.sizes import Sizes
from onnx_ops.exporter.torch_private import frames, graphs, symbols
from onnx_ops.exporter.translate import arithmetic, markers, origin, table
from onnx_ops.graph import emit, guards, record
from onnx_ops.graph.expression import INT64, Tensor, cast, constant, measure
from onnx_ops.passes.checks import indices

aten = torch.ops.aten
_OF_SIZES = "onnx_ops::check_sizes"  # starts the name of a check on the inputs' sizes
_IS_A_CHECK, _FORK = "onnx_ops.is_a_check", "onnx_ops.fork"
_ASSERTED = sympy.Symbol("asserted")
_EXTREMES = {aten.max, aten.min, aten.amax, aten.amin, aten.aminmax, aten.argmax, aten.argmin, aten.mode}


@dataclasses.dataclass(frozen=True)
class _Marked:
    """What a marker stands for. Its tensors hold these symbols, and the graph's inputs hold the others."""

    condition: Any
    symbols: Sequence[Any]
    assumption: Assumption | None = None


class Checks:
    """Those of one path. It takes part in each step of that path's translation, in the order of these methods."""

    def __init__(
        self, path: Path, sizes: Sizes, settings: targets.Settings, holders: Mapping[Any, int] | None = None
    ) -> None:
        """In a body, the sizes of the model's inputs are themselves inputs, at the positions that `holders` gives."""
        self._path, self._sizes, self._settings = path, sizes, settings
        self._is_a_body = holders is not None
        self._places = (
            {x.variable: (x.leaf, x.axis) for x in sizes.axes}
            if holders is None
            else {x: (leaf, None) for x, leaf in holders.items()}
        )
        self._assumed = [*over_variables(_of_extremes(path.program), _variables(path)), *path.assumptions]
        self._marked: list[_Marked] = []
        self._ranges = decisions.ranges_after(sizes.ranges, path.forks)
        self.enforced: list[Assumption] = []
        self.may_differ: set[Any] = set()  # the variables of sizes that capture took for equal, with no check

    def mark(self) -> None:
        program = self._path.program
        for fork in self._path.forks:  # each has its own number
            if fork.is_on_data:
                needed, found = sources.data_symbols(fork.condition), sources.sources_in(program.graph)
                require_support(
                    {*map(str, needed)} <= found.keys(), f"the file could not follow the branch at {fork.place}"
                )
                markers.add(markers.DECIDE, [found[str(x)] for x in needed], len(self._marked), fork.after)
            self._marked.append(_Marked(fork.condition, sources.data_symbols(fork.condition)))
        self.mark_assertions(program.graph_module, aten._assert_async.default)  # which decomposition drops
        self._mark_checks(program, self._assumed)

    def _mark_checks(self, program: ExportedProgram, assumed: Iterable[Assumption]) -> None:
        on_data = [assumption for assumption in assumed if assumption.is_on_data]
        graph_sources = [sources.sources_in(module.graph) for module in graphs.modules(program)] if on_data else []
        for assumption in on_data:
            needed = {*map(str, sources.data_symbols(assumption.condition))}
            depth = next((depth for depth, found in enumerate(graph_sources) if needed <= found.keys()), None)
            if depth is not None:
                self._mark_check(assumption, graph_sources[depth], is_in_a_subgraph=depth > 0)
            else:  # an op's own assertion, about a number that it used only to work out its shapes
                require_support(not assumption.reason, f"the file could not check this: {self._said(assumption)}")
        markers.recompile(program)

    def _mark_check(self, assumption: Assumption, found: Mapping[str, Source], is_in_a_subgraph: bool) -> None:
        condition = assumption.condition
        if is_in_a_subgraph:  # which cannot read the inputs, but may have tensors of their sizes
            condition = condition.xreplace({x: symbol for symbol, x in self._path.outcome.variables.items()})
        needed = sorted(condition.free_symbols, key=str) if is_in_a_subgraph else sources.data_symbols(condition)
        can_check = {*map(str, needed)} <= found.keys() and formulas.can_be_computed(condition)
        require_support(can_check, f"the file could not check this: {self._said(assumption)}")
        markers.add(markers.CHECK, [found[str(x)] for x in needed], len(self._marked))
        self._marked.append(_Marked(condition, needed, assumption))

    def mark_assertions(self, root: GraphModule, overload: Any = aten._assert_async.msg) -> None:
        """The calls of this overload, which the exporter is about to drop."""
        for module in (x for x in root.modules() if isinstance(x, GraphModule)):
            for node in module.graph.find_nodes(op="call_function", target=overload):
                reason = str(node.args[1]) if len(node.args) > 1 else "an assertion must hold"
                place = frames.recorded_place(node.meta)
                assumption = Assumption(sympy.Ne(_ASSERTED, 0), Kind.REQUIREMENT, place, reason)
                markers.add(markers.CHECK, [Source(node.all_input_nodes[0], CONTENTS)], len(self._marked))
                self._marked.append(_Marked(assumption.condition, [_ASSERTED], assumption))

    def complete(self, decomposed: ExportedProgram, added: Iterable[Assumption]) -> None:
        """With what decomposition has `added`. It settles which assumptions need a check."""
        known = {assumption.condition for assumption in self._assumed}
        added = over_variables([*added, *_of_squeezes(decomposed)], dict(self._path.outcome.variables))
        added = [assumption for assumption in added if assumption.condition not in known]
        self._mark_checks(decomposed, added)
        assumed = [x for x in (*self._assumed, *added) if not self._follows_from_the_forks(x)]
        # The graph around a body may read any size of its results.
        unread = [] if self._is_a_body else self._unread_merges(decomposed, assumed)
        self.enforced = [assumption for assumption in assumed if assumption not in unread]
        self.may_differ = {x for merge in unread for x in merge.condition.free_symbols}
        checks = markers.found_in(decomposed, markers.CHECK)
        unread_numbers = [number for number, x in enumerate(self._marked) if x.assumption and x.assumption in unread]
        needless = [x for x in checks if not self._settings.has_checks or x.args[2] in unread_numbers]
        markers.remove(decomposed, needless)
        markers.make_subgraphs_wait(decomposed)
        checked = {
            x
            for assumption in self.enforced
            if assumption.kind is Kind.MERGE
            for x in assumption.condition.free_symbols
        }
        # That graph reads each size that it gives to a body, and so has checked it.
        given = self._places.keys() if self._is_a_body else set()
        decomposed.graph_module.meta[origin.CHECKED_MERGES] = self._names_of(checked | given)

    def _follows_from_the_forks(self, assumption: Assumption) -> bool:
        if assumption.is_on_data or assumption.condition in [fork.held for fork in self._path.forks]:
            return not assumption.is_on_data
        natural = decisions.ranges_after(self._sizes.natural_ranges, self._path.forks)
        return symbols.answer_within(assumption.condition, natural if assumption.reason else self._ranges) is True

    def _unread_merges(self, decomposed: ExportedProgram, assumed: Sequence[Assumption]) -> list[Assumption]:
        """Those of sizes that no node, no line of the model and no other condition reads."""
        merges = [assumption for assumption in assumed if assumption.kind is Kind.MERGE]
        others = [
            *(x.condition for x in assumed if x.kind is not Kind.MERGE),
            *(x.condition for x in self._path.outcome.decisions),
        ]
        used = {*self._path.compared, *(x for condition in others for x in condition.free_symbols)}
        read = origin.read_symbols(decomposed) | self._names_of(used)
        while spreading := [x for x in merges if read & self._names_of(x.condition.free_symbols)]:
            read |= self._names_of({symbol for x in spreading for symbol in x.condition.free_symbols})
            merges = [merge for merge in merges if merge not in spreading]
        return merges

    def _names_of(self, variables: Iterable[Any]) -> set[str]:
        """Capture's own."""
        own = {x: symbol for symbol, x in self._path.outcome.variables.items()}
        return {str(own.get(variable, variable)) for variable in variables}

    def _said(self, assumption: Assumption) -> str:
        return messages.of_a_check(assumption, self._sizes)

    def entries(self) -> dict[Any, Callable[..., Any]]:
        def entry(name: str, lowering: Callable[..., Tensor]) -> Callable[..., Any]:
            return table.entry(calls.Op(f"onnx_ops::{name}", lowering, broadcasts=True), self._settings)

        def holds(tensors: Sequence[Tensor], axes: Sequence[int], number: int) -> Tensor:
            marked, translation = self._marked[number], frames.current_translation()
            inputs = [translation.values.get(node.name) for node in graphs.user_inputs(translation.program)]
            numbers = dict(zip(marked.symbols, map(_measured, tensors, axes), strict=True))
            numbers |= self._measured_inputs(marked.condition.free_symbols - numbers.keys(), inputs)
            return emit.reshape(arithmetic.computed(marked.condition, numbers), (1,))

        def zero(tensors: Sequence[Tensor], axes: Sequence[int], number: int) -> Tensor:
            assumption = self._marked[number].assumption
            assert assumption is not None
            return guards.zero_if(holds(tensors, axes, number), self._said(assumption))

        def noted(key: str, translate: Callable[..., Any]) -> Callable[..., Any]:
            def translate_and_note(tensors: Any, axes: Any, number: int) -> Any:
                result = translate(_with_sizes_forgotten(tensors, axes), axes, number)
                result.meta[key] = number
                return result

            return translate_and_note

        return {
            markers.CHECK: noted(_IS_A_CHECK, entry("check", zero)),
            markers.DECIDE: noted(_FORK, entry("decide", holds)),
            markers.KEEP: lambda *_: opset18.Constant(value_ints=[0]),
            markers.AFTER: entry("after", _after),
        }

    def _measured_inputs(self, variables: Iterable[Any], inputs: Sequence[Any]) -> dict[Any, Tensor]:
        def measured(value: ir.Value, axis: int | None) -> Tensor:
            tensor = Tensor(value.dtype or INT64, (), value=value)
            return tensor if axis is None else measure(tensor, axis)

        return {x: measured(inputs[leaf], axis) for x, (leaf, axis) in self._places.items() if x in variables}

    def emit(self, graph: ir.Graph, inputs: Sequence[ir.Value | None]) -> tuple[ir.Value | None, list[ir.Value]]:
        """The sum of all the checks' zeros, if there are any, and the condition of each fork."""
        numbers, first = self._measured_inputs(self._sizes.example, inputs), graph[0] if len(graph) else None

        def emitted(x: Tensor, name: str, before: ir.Node | None) -> ir.Value:
            return record.record(name, [x], {}, record.into_host([*graph.inputs, *graph.outputs][-1:], before))[0]

        def holds(condition: Any) -> Tensor:
            require_support(
                formulas.can_be_computed(condition), f"the file could not check that {self._sizes.described(condition)}"
            )
            return emit.reshape(arithmetic.computed(condition, numbers), (1,))

        record.start_pass(graph)
        on_sizes = [x for x in self.enforced if not x.is_on_data and self._settings.has_checks]
        zeros = [emitted(guards.zero_if(holds(x.condition), self._said(x)), _OF_SIZES, first) for x in on_sizes]
        zeros += [x for node in graph for x in node.outputs if _IS_A_CHECK in x.meta or indices.is_a_marker(node)]
        forks = {value.meta[_FORK]: value for node in graph for value in node.outputs if _FORK in value.meta}
        conditions = [
            forks[number] if fork.is_on_data else emitted(holds(fork.condition), "decide", first)
            for number, fork in enumerate(self._path.forks)
        ]
        terms = [Tensor(INT64, (1,), value=value) for value in zeros]
        total = functools.reduce(operator.add, terms) if terms else constant([0])
        return emitted(total, "checks", None) if terms or conditions else None, conditions


def note_a_zero(zero: ir.Value) -> None:
    """It joins those of the graph's own checks."""
    zero.meta[_IS_A_CHECK] = None


def is_on_sizes(node: ir.Node) -> bool:
    """Whether it is a check on the inputs' sizes."""
    return (node.name or "").startswith(_OF_SIZES)


def _after(x: Tensor, zero: Tensor) -> Tensor:
    return guards.after(x, zero)


def _measured(x: Tensor, axis: int) -> Tensor:
    if axis != CONTENTS:
        return emit.opaque(measure(x, axis))  # the optimizer believes the assumption, and would fold it
    element = arithmetic.element_of(x)
    return element if element.dtype.is_floating_point() else cast(element, INT64)


def _with_sizes_forgotten(tensors: Sequence[ir.Value], axes: Sequence[int]) -> Sequence[ir.Value]:
    """Capture may have come to take a size from data for a number. The optimizer would believe that, unchecked."""
    for x, axis in zip(tensors, axes, strict=True):
        if axis != CONTENTS and x.shape is not None and x.producer() and isinstance(x.shape[axis], int):
            x.shape = ir.Shape([None if place == axis else dim for place, dim in enumerate(x.shape)])
    return tensors


def _variables(path: Path) -> dict[Any, Any]:
    return {emptiness.allowing_zero(symbol): x for symbol, x in path.outcome.variables.items()}


def _of_extremes(program: ExportedProgram) -> Iterable[Assumption]:
    """PyTorch has no maximum of nothing, and ONNX has."""
    for node in graphs.nodes(program):
        is_a_reduction = getattr(node.target, "overloadpacket", None) in _EXTREMES and len(node.all_input_nodes) == 1
        if not is_a_reduction or not (x := node.all_input_nodes[0].meta["val"]).ndim:
            continue
        dims: Any = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
        reason = f"{node.target.overloadpacket.__name__}() needs an axis that is not empty"  # type: ignore[union-attr]
        for dim in [dims] if isinstance(dims, int) else dims or range(x.ndim):
            if (size := emptiness.allowing_zero(symbols.term_of(x.shape[dim]))).free_symbols and (
                size >= 1
            ) != sympy.true:
                yield Assumption(size >= 1, Kind.REQUIREMENT, frames.recorded_place(node.meta), reason)


def squeezable_axes(x: torch.Tensor, dims: Sequence[int] | None) -> list[int]:
    return sorted({dim % x.ndim for dim in (range(x.ndim) if dims is None else dims) if x.ndim})


def is_one(size: Any) -> bool:
    return statically_known_true(size == 1)


def _of_squeezes(program: ExportedProgram) -> Iterable[Assumption]:
    """Unless a rewrite has asked, capture takes a dynamic size for one that is not 1, and records nothing."""
    for node in graphs.nodes(program):
        if getattr(node.target, "overloadpacket", None) is aten.squeeze:
            x, dims = node.all_input_nodes[0].meta["val"], node.args[1] if len(node.args) > 1 else None
            for axis in squeezable_axes(x, [dims] if isinstance(dims, int) else dims):  # type: ignore[arg-type]
                if (size := symbols.term_of(x.shape[axis])).free_symbols and not is_one(x.shape[axis]):
                    yield Assumption(sympy.Ne(size, 1), Kind.LIMIT, frames.recorded_place(node.meta))
