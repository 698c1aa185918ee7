"""Tracing a body along each of its paths, and putting one op in their place.

Nobody says what a body changes. It is traced, and whatever then differs becomes a port of the op. Each new port, and
each that has to be widened, starts the tracing afresh, until one description holds for every path.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import io
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import PendingUnbackedSymbolNotFound

from onnx_ops.errors import TranslationError
from onnx_ops.exporter import messages, torch_private
from onnx_ops.exporter.capture import state
from onnx_ops.exporter.capture.control import (
    aliases,
    choices,
    context,
    forms,
    lists,
    merging,
    packing,
    regions,
    variables,
)
from onnx_ops.exporter.capture.control.context import Length, Unconvertible
from onnx_ops.exporter.capture.control.cutting import Excision, TracedPath
from onnx_ops.exporter.capture.control.regions import Gathered, Region
from onnx_ops.exporter.capture.control.source import Site
from onnx_ops.exporter.capture.control.variables import Log, Port, Retrace, Variable
from onnx_ops.exporter.capture.control.writes import Manner, Written
from onnx_ops.exporter.capture.decisions import MOST_PATHS, Decision, Outcome, TooManyPaths, Topic
from onnx_ops.exporter.capture.state import ABSENT, Slot, State
from onnx_ops.exporter.torch_private import graphs, symbols, tracer

_MOST_ROUNDS = 200


@dataclasses.dataclass(frozen=True)
class Repetition:
    count: Length | None = None  # None if only the body ends it
    starts: Any = True
    may_be_peeled: bool = False  # its first step can run apart

    @property
    def is_needed(self) -> bool:
        """Whether it could not be unrolled."""
        return not context.is_static(self.count) if self.count is not None else self.starts is not True


class Peel(Exception):
    """A loop's first step should run before it, as that gives a variable its lasting form."""


class _Unbranched(Exception):
    """A block that met no decision has simply run."""


class Tracing:
    def __init__(self, site: Site, run: Callable[[Any], Any], cells: dict[str, Any], loop: Repetition | None) -> None:
        """`run` takes a loop's index, and returns whether to go on. The `cells` are those of the site's variables."""
        self.site, self._run, self.loop, self._control = site, run, loop, context.current()
        self._temporaries = [cell for name, cell in cells.items() if name in site.temporaries]
        self._private = [cell for name, cell in cells.items() if name in site.private]
        for held in (state.contents(cell) for name, cell in cells.items() if name in site.indexed and loop):
            if type(held) is list:
                lists.make_dynamic(held)
        self._state = State(run, shared=self._control.of_the_model)
        self._ports: dict[Hashable, Port] = {}
        self._written: dict[aliases.Storage, Written] = {}
        self._blocks: list[Site] = []
        self.choices = choices.Choices()
        self.step: Length = 0  # a loop's index, while its body is traced

    def has(self, thing: object) -> bool:
        is_traced = isinstance(thing, symbols.Symbolic) or torch_private.is_fake(thing)
        return (
            self._checkpoint.has(thing)
            if is_traced
            else isinstance(thing, Tensor) or id(thing) in self._state.reach.found
        )

    def knows(self, term: Any) -> bool:
        return self._checkpoint.facts.knows(term)

    def preset(self, held: list[Any], form: forms.Form | None) -> None:
        """Say that the body appends to this empty list, and in which form."""
        self._ports[id(held), None] = Log(variables.slot_of_elements(held, [], "the list"), self, True, form)

    def convert(self) -> None:
        """Afterwards Python's variables are as if it had run. If it raises `Unconvertible`, nothing has changed."""
        self._require_no_hidden_state()
        with tracer.paused():
            self._snapshot = self._state.snapshot()
        self._checkpoint, self._start = tracer.Checkpoint(), tracer.last_node()
        self._control.bodies.append(self)
        try:
            paths = self._settled_paths()
        except _Unbranched:
            return
        except BaseException:
            tracer.erase(tracer.nodes_after(self._start))
            raise
        finally:
            self._control.bodies.pop()
        self._replace(paths)
        self._control.has_merged.setdefault(self.site, True)
        self._unbind_temporaries()

    def _require_no_hidden_state(self) -> None:
        for found in self._state.reach.found.values():
            kind = type(found.thing)
            is_new = id(found.thing) not in self._control.of_the_model.found
            if (
                is_new
                and hasattr(kind, "__next__")
                and not issubclass(kind, (lists.Cursor, io.IOBase, *state.ITERATORS))
            ):
                raise Unconvertible(f"it may advance the iterator `{min(found.labels, default=kind.__name__)}`")
        if any(torch.is_autocast_enabled(device) for device in ("cpu", "cuda")):
            raise Unconvertible("it runs under autocast")

    def _unbind_temporaries(self) -> None:
        for cell in self._temporaries:
            state.fill(cell, ABSENT)

    # Tracing

    def _settled_paths(self) -> list[TracedPath]:
        for _ in range(_MOST_ROUNDS):
            forget_decisions = self._control.answers.checkpoint()
            try:
                paths = self._all_paths()
                if not self.choices.widen():
                    self._ask_to_be_peeled()
                    if self._reordered:
                        raise Unconvertible(f"the order of the keys in `{self._reordered[0]}` may change")
                    return paths
            except Retrace as retrace:
                if retrace.cause is not self and retrace.cause not in self._ports.values():
                    raise
                self._ports = {
                    key: x.as_a_variable() if isinstance(x, Log) and x.is_read else x for key, x in self._ports.items()
                }
            forget_decisions()
            tracer.erase(tracer.nodes_after(self._start))
        raise Unconvertible("what it changes does not settle")

    def _ask_to_be_peeled(self) -> None:
        """The other steps then need no branch on the forms of variables."""
        is_worth_it = any(isinstance(x, Variable) and x.leaves_its_first_form for x in self._ports.values())
        if self.loop and self.loop.may_be_peeled and is_worth_it and not self.choices.room:
            raise Peel

    def _all_paths(self) -> list[TracedPath]:
        plans: collections.deque[list[Decision]] = collections.deque([[]])
        paths: list[TracedPath] = []
        self._pieces: list[set[Any]] = []  # the lengths that each gathered tensor grows by
        self._reordered: list[str] = []  # the names of dicts
        self._can_stop, self._sharing = False, aliases.Results()
        while plans:
            paths.append(self._path(plan := plans.popleft()))
            decisions = paths[-1].outcome.decisions
            plans += ([*decisions[:turn], decisions[turn].reversed()] for turn in range(len(plan), len(decisions)))
            merging.merge_if_many(
                self._control.conversion, self._blocks, (len(paths) + len(plans)) // (1 + self.choices.room)
            )
            if len(paths) + len(plans) > MOST_PATHS + self.choices.room:
                raise self._refusal(TooManyPaths(decisions))
        if not any(path.results for path in paths):
            errors = [path.outcome.error for path in paths if path.outcome.error]
            if not self.choices.can_widen:
                raise Unconvertible(messages.failing(errors[0]) if errors else "none of its paths can be captured")
        return paths

    def _path(self, plan: Sequence[Decision]) -> TracedPath:
        answers, start, is_kept = self._control.answers, tracer.last_node(), False
        tracer.forget_contents(tracer.fake_mode())
        self._checkpoint.hide_constants()
        self.choices.start_path()
        with answers.within_a_body(plan), merging.noting_in(self._blocks):
            try:
                return self._traced(start)
            except _Unbranched:
                is_kept = True
                answers.keep_the_body()
                raise
            except PendingUnbackedSymbolNotFound:  # the whole capture has an answer to that
                raise
            except TooManyPaths as excess:
                merging.merge_if_many(self._control.conversion, self._blocks, MOST_PATHS)
                raise self._refusal(excess) from None
            except Exception as error:
                return TracedPath(self._failure(error))
            finally:
                if is_kept:
                    self._checkpoint.show_constants(aliases.written_in(tracer.nodes_after(start)))
                else:
                    with tracer.paused():
                        self._snapshot.restore()
                    self._checkpoint.restore()

    def _refusal(self, excess: TooManyPaths) -> BaseException:
        """A branch that stayed as it is would only add all its paths to whatever is around it."""
        return Unconvertible(f"its body has more than {MOST_PATHS} paths") if self.loop else excess

    def _failure(self, error: Exception) -> Outcome:
        """A path on which the model raises becomes a check. So does one that only a rare shape leads to."""
        outcome = self._control.answers.outcome_of_a_body((), error)
        is_rare = self.loop and any(x.topic is Topic.SHAPE_FROM_DATA and x.answer for x in outcome.decisions)
        is_ours = messages.is_captures_own(error) or isinstance(error, TranslationError)
        if isinstance(error, StopIteration) or (not is_ours and self.choices.note_failure()):
            return dataclasses.replace(outcome, error=None, is_unreachable=True)
        # A branch is converted by choice. Whole paths can also follow an `except` around it.
        may_be_a_check = self.loop or (messages.is_deliberate(error) and not messages.may_be_caught())
        if not is_rare and (is_ours or not may_be_a_check):
            raise error if isinstance(error, Unconvertible) else Unconvertible(messages.failing(error)) from error
        return outcome

    def _traced(self, start: Node) -> TracedPath:
        copies = len(self._control.copies)
        index, self.step, given = self._enter()
        with _keeping_the_default_dtype():
            goes_on = self._run(self.step)
        self._control.answers.require_no_swallowed_error()
        if not self.loop and not self._control.answers.has_decided:
            raise _Unbranched
        context.require_unchanged_copies(copies)
        self._widen(start, self.step)
        self._can_stop |= goes_on is not True
        results = [port.results() for port in self._ports.values()]
        nodes = tracer.nodes_after(start)
        of_python = [x for kind in zip(*results, strict=True) for tensors in kind for x in tensors]
        self._sharing.follow(nodes, given[1:], list(map(tracer.node_of, of_python)))
        for written in self._written.values():
            own, carried, pieces = written.rewritten(index)
            given += own if self.loop else []
            results.append((carried, pieces))
        carried, pieces = [x for part, _ in results for x in part], [x for _, part in results for x in part]
        self._pieces = self._pieces or [set() for _ in pieces]
        for lengths, piece, growth in zip(self._pieces, pieces, self._growths(), strict=True):
            lengths.add(symbols.term_of(piece.shape[growth.axis]))
        returned = list(map(tracer.node_of, [truth_of(goes_on), *carried, *pieces]))
        nodes = tracer.nodes_after(start)
        outcome = self._control.answers.outcome_of_a_body(nodes)
        outcome.facts = tracer.Facts(tracer.fake_mode())
        self.choices.note_success()
        return TracedPath(outcome, nodes, given, returned)

    def _enter(self) -> tuple[Tensor | None, Any, list[Node]]:
        """A loop's index as a tensor and as a number, and the placeholders of that and of Python's variables."""
        if not self.loop:
            return None, None, []
        self._unbind_temporaries()
        index = tracer.new_input(torch.int64, torch.device("cpu"), ())
        carried = [
            tracer.new_input(x.dtype, x.device, x.sizes) for port in self._ports.values() for x in port.carried()
        ]
        step, coming = index.item(), iter(carried)
        self._control.answers.take_for_granted(step >= 0)
        if self.loop.count is not None:
            self._control.answers.take_for_granted(step < self.loop.count)
        given = list(map(tracer.node_of, (index, *carried)))
        for port in self._ports.values():
            port.enter(coming, step)
        return index, step, given

    def _widen(self, start: Node, step: Any) -> None:
        nodes, count = tracer.nodes_after(start), len(self._ports) + len(self._written)
        own = {
            x
            for node in nodes
            if aliases.parent(node) is None and node.op != "get_attr"
            for x in aliases.storages(node)
        }
        for node in nodes:
            if graphs.switches_a_mode(node):
                raise Unconvertible("it switches autocast")
            for target in (x for x in aliases.written_by(node) if aliases.storage(x) not in own):
                if tracer.changes_layout(node):
                    self._control.conversion.refuse(self.site, "it changes the shape of a tensor in place")
                root = aliases.root(target)
                if (storage := aliases.storage(root)) is not None and storage not in self._written:
                    self._written[storage] = Written(root, self, any(body.loop for body in self._control.bodies))
        with tracer.paused():
            changes = list(self._snapshot.changes())
        for change in changes:
            self._note(change)
        self._reordered += self._dicts_out_of_order()
        changed = [x.fit(nodes, step) for x in self._written.values()] + [x.widen() for x in self._ports.values()]
        if any(changed) or count != len(self._ports) + len(self._written):
            raise Retrace(self)

    def _note(self, change: Slot | state.Contents) -> None:
        if isinstance(change, Slot):
            if not any(change.holder is cell for cell in self._temporaries) and change.key not in self._ports:
                is_private = any(change.holder is cell for cell in self._private)
                self._ports[change.key] = Variable(change, self, self.loop is not None, not is_private)
        elif isinstance(change.thing, list):
            slot = variables.slot_of_elements(change.thing, change.before, change.name)
            known = self._ports.get(key := (id(change.thing), None))
            is_by_position = known is None or (isinstance(known, Variable) and not known.is_a_whole_list)
            if is_by_position and variables.has_another_structure(slot):
                self._ports[key] = Log(slot, self, self.loop is not None)
                if self.loop:
                    self._ports[key].widen()
                raise Retrace(self)
            self._ports.setdefault(key, Variable(slot, self, self.loop is not None))
        else:
            raise Unconvertible(f"it changes the {type(change.thing).__name__} `{change.name}`")

    def _dicts_out_of_order(self) -> Iterator[str]:
        """A dict's ports leave its old keys where they were, and add the new ones in their own order."""
        with tracer.paused():
            changed = list(self._snapshot.changed_dicts())
        for held, name, old in changed:
            new = [x.slot.name for x in self._ports.values() if isinstance(x, Variable) and x.slot.holder is held]
            if list(held) != [key for key in dict.fromkeys([*old, *new]) if key in held]:
                yield name

    # The op

    def _all_ports(self) -> list[Port]:
        return [*self._ports.values(), *self._written.values()]

    def _growths(self) -> list[Any]:
        return [growth for port in self._all_ports() for growth in port.gathered()]

    def _replace(self, paths: list[TracedPath]) -> None:
        whole = {storage for storage, x in self._written.items() if x.manner is Manner.WHOLE}
        cut = Excision([path for path in paths if path.results], whole, self._checkpoint.facts)
        cut.detach()
        tracer.erase(tracer.nodes_after(self._start))
        self._checkpoint.hide_constants(set(self._written))
        initial = [x for port in self._all_ports() for x in port.initial()] if self.loop else []
        count = sum(len(port.carried()) for port in self._ports.values())
        self._sharing.start_from(initial[:count], self._written)
        tensors, numbers, positions = cut.inputs()
        cut.finish(tensors)
        region = self._region([path.outcome for path in paths], positions)
        if self.loop:
            most = packing.as_a_tensor(sys.maxsize if self.loop.count is None else self.loop.count, int)
            tensors = [most, truth_of(self.loop.starts), *initial, *(x.empty() for x in self._growths()), *tensors]
        zero, *results = regions.REGION(tensors, numbers, region.number)
        gathered_count = sum(len(port.gathered()) for port in self._ports.values())
        self._sharing.note(zero, results[:count], results[len(region.carried) :][:gathered_count], self.site)
        if not results:  # only its checks count, which would be dropped with it
            torch_private.require(zero == 0, "the checks within a loop must hold")
        carried, gathered = iter(results[: len(region.carried)]), iter(results[len(region.carried) :])
        for port in self._all_ports():
            port.finish(carried, gathered)
        tracer.forget_contents(tracer.fake_mode())

    def _region(self, outcomes: list[Outcome], positions: dict[Any, int]) -> Region:
        carried = [x for port in self._all_ports() for x in port.carried()]
        results, gathered = list(carried), []
        for growth, lengths in zip(self._growths(), self._pieces, strict=True):
            each = next(iter(lengths)) if len(lengths) == 1 and all(map(self.knows, lengths)) else None
            count = (None if self._can_stop else self.loop.count) if self.loop else 1
            total = None if each is None or count is None else sympy.expand(each * symbols.term_of(count))
            gathered.append(Gathered(growth.axis, is_even=each is not None and growth.axis == 0))
            results.append(growth.form.with_size(growth.axis, total))
        offset = 1 + len(carried) if self.loop else 0
        held = {variable: offset + position for variable, position in positions.items()}
        region = Region(
            self.site.place, self.loop is not None, outcomes, held, carried, gathered, results, self._can_stop
        )
        self._control.regions.append(region)
        return region


@contextlib.contextmanager
def _keeping_the_default_dtype() -> Iterator[None]:
    before = torch.get_default_dtype()
    yield
    if torch.get_default_dtype() != before:
        torch.set_default_dtype(before)
        raise Unconvertible("it changes the default dtype")


def truth_of(condition: Any) -> Tensor:
    if isinstance(condition, Tensor):
        return (condition if condition.dtype == torch.bool else condition != 0).reshape(()).cpu()
    return packing.as_a_tensor(condition, bool)


@contextlib.contextmanager
def tidying_lists() -> Iterator[None]:
    try:
        yield
    finally:
        if not (control := context.current()).bodies:
            lists.make_plain_again(control.retyped)
