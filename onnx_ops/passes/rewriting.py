"""The one driver of the rules."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

from onnxscript import ir

from onnx_ops import targets
from onnx_ops.aten import calls
from onnx_ops.errors import TranslationError
from onnx_ops.graph import arguments, emit, guards, history, nodes, ranges, record
from onnx_ops.graph.expression import Tensor, count_nodes
from onnx_ops.graph.nodes import SCATTERS, inputs, is_op, is_typed, made_by, reduction_of
from onnx_ops.passes import editing
from onnx_ops.passes.analysis import faults
from onnx_ops.passes.analysis.inference import Knowledge, dims, inferred, leaf, opset
from onnx_ops.passes.rules import rule
from onnx_ops.passes.rules.rule import REDUCTIONS, Lift, Rewrite, Rule, decline, decline_unless

_T = ir.DataType
_TYPES = {_T.BOOL, _T.INT8, _T.UINT8, _T.INT16, _T.INT32, _T.INT64, _T.FLOAT16, _T.BFLOAT16, _T.FLOAT, _T.DOUBLE}


@dataclasses.dataclass(frozen=True)
class Rules:
    """A pass. Each group of rules takes one sweep, in which a node gets the first rule that does not decline."""

    groups: Sequence[Sequence[Rule]]
    needs_shapes: bool = True
    marks_indices: bool = False  # see graph/ranges.py

    def __call__(self, model: ir.Model, is_ours: bool) -> None:
        """The new nodes are those of opset 18 or later, whatever the model's is."""
        if not any(_matches(model, rules) for rules in self.groups):  # inference is most of the cost
            return
        policy = ranges.Policy(is_on=self.marks_indices, is_deferred=True, always_wraps=True)
        record.start_pass(model.graph)
        history.forget(model.graph)
        unswept = contextlib.nullcontext(Knowledge(opset(model), is_ours))
        with inferred(model, is_ours) if self.needs_shapes else unswept as knowledge:
            for rules in self.groups:
                rewriter = _Rewriter(knowledge, policy)
                for node, candidate in _matches(model, rules):
                    rewriter.visit(node, candidate.rewrite)
                editing.prune(rewriter.replaced)


def _matches(model: ir.Model, rules: Sequence[Rule]) -> list[tuple[ir.Node, Rule]]:
    return [
        (node, candidate) for node in nodes.all_nodes(model.graph) for candidate in rules if candidate.matches(node)
    ]


def for_indexing(operator: str, *rewrites: Rewrite, reduces: bool = False) -> list[Rule]:
    """Rules that lower a gather, a scatter or a view again."""

    def matches(node: ir.Node) -> bool:
        return is_op(node, operator) and (reduction_of(node) != "none") == reduces

    def if_open(rewrite: Rewrite) -> Rewrite:
        @functools.wraps(rewrite)
        def checked(node: ir.Node, knowledge: Knowledge) -> Lift:
            _require_open(node, knowledge)
            return rewrite(node, knowledge)

        return checked

    return [Rule(matches, if_open(rewrite)) for rewrite in rewrites]


def _require_open(node: ir.Node, knowledge: Knowledge) -> None:
    """All that a rule needs is known, and the node is not already as we would make it."""
    decline_unless(is_typed(*inputs(node), *node.outputs), "a type or a rank is unknown")
    decline_unless(node.outputs[0].dtype in _TYPES, f"we translate no {node.outputs[0].dtype}")
    decline_unless(dims(inputs(node)[0]), "its data has no axis")
    decline_unless(reduction_of(node) in ("none", *REDUCTIONS), "its reduction is unknown")
    is_misdeclared = any(map(knowledge.is_misdeclared, inputs(node)))
    decline_unless(not is_misdeclared, "it reads an output that is declared with sizes that may change")
    is_suspect = faults.may_stand_for_a_sum(node, knowledge)
    decline_unless(not is_suspect, "only the model's source can tell whether a sum was meant")
    wants_another = targets.settings().has_kernels or not targets.current().has_reducing_scatter
    follows_the_target = reduction_of(node) != "none" or node.op_type == "TopK"
    is_for_another = follows_the_target and node.doc_string != record.signature()
    decline_unless(not record.is_signed(node) or (wants_another and is_for_another), "it is our own translation")


def _lowered(values: Sequence[Tensor], lift: Lift, require_gain: Callable[..., None]) -> Tensor | tuple[Tensor, ...]:
    try:
        result = lift.lower(dict(zip(lift.values, values, strict=True)))
    except TranslationError as error:  # the call would put its arguments before the cause, which tell a user nothing
        decline(str(error))
    require_gain(*result if isinstance(result, tuple) else (result,))
    return result


@dataclasses.dataclass
class _Rewriter:
    knowledge: Knowledge
    policy: ranges.Policy
    replaced: dict[ir.Value, None] = dataclasses.field(default_factory=dict)
    renamed: set[ir.Value] = dataclasses.field(default_factory=set)
    fixes: set[ir.Node] = dataclasses.field(default_factory=set)
    origins: dict[ir.Graph | None, arguments.Origin] = dataclasses.field(default_factory=dict)

    def visit(self, node: ir.Node, rewrite: Rewrite) -> None:
        if node.graph is None or node.outputs[0] in self.replaced:
            return
        with rule.attempt(node, name := rewrite.__name__):
            with guards.collected():
                lift = rewrite(node, self.knowledge)
            self._lower(node, lift, name) if lift.values else self._substitute(node, lift, name)

    def _substitute(self, node: ir.Node, lift: Lift, name: str) -> None:
        results = lift.lower({})
        assert isinstance(results, tuple)
        with rule.replacing(node, name):
            for old, new in zip(node.outputs, results, strict=True):
                if new.dtype == _T.UNDEFINED and new.value is not None:
                    _bypass(old, new.value)
                else:
                    editing.replace(old, editing.emitted(new, node))
                self.replaced[old] = None

    def _lower(self, node: ir.Node, lift: Lift, name: str) -> None:
        if is_op(node, "Slice", "Gather") and self._stays_as_a_view(node, lift):
            return
        is_a_fix = self._is_a_fix(node)

        def require_gain(*results: Tensor) -> None:
            recorded = self._origin(node).recorded or ()
            scatters = (
                (*SCATTERS, "NonZero") if targets.current().lacks_many_kernels else SCATTERS
            )  # there it is spelt by one
            added = count_nodes(results, scatters, recorded.__contains__)
            removed = is_op(node, *SCATTERS) + lift.absorbed
            decline_unless(is_a_fix or added <= removed, "its faster replacement has more scatters")

        settings = dataclasses.replace(targets.settings(), spares_scatters=not is_a_fix)
        with rule.replacing(node, name) as made:
            call = {"values": list(lift.values), "lift": lift, "require_gain": require_gain}
            emitted = calls.Op(node.op_type, _lowered).emit(call, settings, self._origin(node), node)
            first, *others = emitted if isinstance(emitted, tuple) else (emitted,)
            if list(lift.order) != sorted(lift.order):
                first = editing.emitted(emit.transpose(leaf(first), lift.order), node)
        self.knowledge.learn([new for new in made if new.graph is node.graph], first, settings.opset)
        self.fixes.update([node] * is_a_fix)
        for old, new in zip(node.outputs, (first, *others), strict=False):
            self._replace(old, new)
        self._cancel_transposes(first)

    def _is_a_fix(self, node: ir.Node) -> bool:
        """Putting back a view belongs to the fix of the write to it, which it may take over."""
        if faults.needs_mending(node, targets.current(), self.knowledge):
            return True
        view = (
            nodes.through(inputs(node)[-1], "Identity", "Transpose", *nodes.RESHAPING) if is_op(node, *SCATTERS) else ()
        )
        return any((maker := x.producer()) and rule.origin(maker) in self.fixes for x in view)

    def _origin(self, node: ir.Node) -> arguments.Origin:
        """One for each graph, in which the calls share what they emit."""
        if node.graph not in self.origins:
            self.origins[node.graph] = arguments.Origin()
            self.origins[node.graph].recorded, self.origins[node.graph].range_policy = {}, self.policy
        return self.origins[node.graph]

    def _stays_as_a_view(self, node: ir.Node, lift: Lift) -> bool:
        """Unless it can read past a write, it only tells a later one what it is a view of."""
        data = lift.values[0]
        with guards.collected():
            view = lift.lower(arguments.tensors(lift.values, self._origin(node), False))
        assert isinstance(view, Tensor)
        reads_its_data = any(x is not None and x.value is data for x in (view, *view.inputs))
        if history.load(data) and not reads_its_data:
            return False
        history.store(node.outputs[0], view)
        return True

    def _replace(self, old: ir.Value, new: ir.Value) -> None:
        editing.replace(old, new)
        self.replaced[old] = None
        self.renamed.add(new)

    def _cancel_transposes(self, result: ir.Value) -> None:
        """If a Transpose made the result, join it with those that follow."""
        flip = made_by(result, "Transpose")
        # Each entry is a value, and the source that it is in that order.
        pending = [(result, inputs(flip)[0], nodes.permutation(flip, len(dims(result))))] if flip else []
        while pending:
            value, source, order = pending.pop()
            for reader in value.consumers():
                if reader.graph is not value.graph or reader.outputs[0] in self.replaced:
                    continue
                if is_op(reader, "Identity"):
                    pending.append((reader.outputs[0], source, order))
                elif is_op(reader, "Transpose"):
                    pending += self._join(reader, source, order)

    def _join(self, flip: ir.Node, source: ir.Value, order: list[int]) -> list[tuple[ir.Value, ir.Value, list[int]]]:
        joined = [order[axis] for axis in nodes.permutation(flip, len(order))]
        if joined == sorted(joined) and source not in self.renamed:  # a value can take over only one name
            self._replace(flip.outputs[0], source)
            return []
        self._replace(flip.outputs[0], new := editing.emitted(emit.transpose(leaf(source), joined), flip))
        return [(new, source, joined)]


def _bypass(old: ir.Value, new: ir.Value) -> None:
    """An output of the graph must keep its name, and a node that makes it."""
    if old.is_graph_output():
        editing.replace(old, new)
        return
    ir.convenience.replace_all_uses_with(old, nodes.unwrapped(new))
    if made_by(new, "Identity"):
        editing.prune([new])
