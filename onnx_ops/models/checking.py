"""Listing what is wrong or slow about the indexing of an ONNX model."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from onnxscript import ir

from onnx_ops import runtime, targets
from onnx_ops.formats.families import by_name
from onnx_ops.graph import nodes
from onnx_ops.models import account, files, optimization
from onnx_ops.models.editable import Editable
from onnx_ops.passes.analysis import costs, sharing
from onnx_ops.passes.analysis.faults import WRONG, Setting, faults_of
from onnx_ops.passes.analysis.inference import inferred
from onnx_ops.passes.rules import rule
from onnx_ops.passes.rules.rule import Declined


@dataclasses.dataclass(frozen=True)
class Finding:
    """One thing that `check` found. `str()` of it is the line that `onnx-ops check` prints.

    Attributes:
        kind: "race", "duplicates", "nan", "fails", "falls back", "refused", "copy" or "unknown" for a fault,
            and "slow", "kernels", "unfused" or "sharing" for a chance to gain speed.
        node: The node's name, or that of its first output.
        op: The node's operator.
        message: What was found, and why `optimize` leaves it if it does.
        wrong: Whether it can make a result wrong even for finite inputs.
        mended: Whether `optimize` fixes it, for the same target.
    """

    kind: str
    node: str
    op: str
    message: str
    wrong: bool = False
    mended: bool = False

    def __str__(self) -> str:
        return _line(self, 0)


def lines(findings: Sequence[Finding]) -> list[str]:
    """One for all that differ only in their node."""
    groups = account.grouped(findings, lambda finding: dataclasses.replace(finding, node=""))
    return [_line(first, len(others)) for first, *others in groups]


def _line(finding: Finding, repeats: int) -> str:
    verdict = "optimize fixes it" if finding.mended else "optimize leaves it"
    remark = (
        "" if finding.kind in ("kernels", "unfused", "sharing") else f" ({'WRONG ANSWERS; ' * finding.wrong}{verdict})"
    )
    return f"{finding.kind}: {finding.op} {finding.node!r}{account.and_more(repeats)}: {finding.message}{remark}"


def check(model: files.Source, *, target: targets.Chosen = "portable", provider: str | None = None) -> list[Finding]:
    """Find wrong or slow indexing in a model, and buffers that it may share. It needs no PyTorch, and runs nothing.

    Args:
        model: A ModelProto, or the path of an .onnx file of opset 11 or later.
        target: "portable", "cpu", "cuda", "tensorrt" or "webgpu".
        provider: "cpu" or "cuda", where ONNX Runtime will run it. The default is the target's own.

    Returns:
        A list of `Finding` objects.

    Example:
        >>> import onnx
        >>> model = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["": 18]>
        ...     sums (float[9] x, int64[99, 1] at, float[99] new) => (float[9] y) {
        ...         y = ScatterND <reduction = "add"> (x, at, new)
        ...     }''')
        >>> [(finding.kind, finding.wrong, finding.mended) for finding in onnx_ops.check(model)]
        [('race', True, True), ('kernels', False, False), ('sharing', False, False)]
    """
    settings = targets.resolve(target)
    target = settings.target
    if provider is not None:
        runtime.require_known(provider)
    if provider is None and target.providers:
        provider = target.providers[0]
    proto, folder = files.located(model)
    opened = Editable(proto, folder).model
    original, before = account.original_nodes(opened.graph), _survey(opened, target, provider)
    try:
        optimization.improve(opened, settings)
    except Declined as reason:
        return [*(_left(found, str(reason)) for found in before.faults.values()), *before.sharing.values()]
    after = _survey(opened, target, provider)
    faults = _judged(before, after)
    slow = _slow(original, {node for (node, _), found in faults.items() if found.mended}, before.costs)
    for_kernels = _for_kernels(Editable(proto, folder).model, settings)
    gained = [found for pair, found in after.sharing.items() if pair not in before.sharing]
    later = [dataclasses.replace(found, message=f"after optimize, {found.message}", mended=True) for found in gained]
    return [*faults.values(), *slow, *for_kernels, *before.sharing.values(), *later]


def _judged(before: _Survey, after: _Survey) -> dict[tuple[ir.Node, str], Finding]:
    """Each fault, either as mended or with the reason why it stays."""
    remaining = {(rule.origin(node), kind) for node, kind in after.faults}
    return {
        (node, kind): _left(found, account.reason_for_staying(node))
        if (node, kind) in remaining
        else dataclasses.replace(found, mended=True)
        for (node, kind), found in before.faults.items()
    }


def _slow(original: account.Original, mended: set[ir.Node], spent: costs.Costs) -> list[Finding]:
    """What was rewritten with no fault to fix was rewritten for speed."""
    if not costs.removed_nodes_matter(spent):
        return []
    return [
        Finding("slow", original[node], node.op_type, f"the rule {name!r} has a faster replacement", mended=True)
        for node, name in account.rewritten(original).items()
        if node not in mended
    ]


def _for_kernels(model: ir.Model, settings: targets.Settings) -> list[Finding]:
    if not settings.target.can_have_kernels:
        return []
    original = account.original_nodes(model.graph)
    with inferred(model):
        spent = costs.of(model.graph)
    try:
        optimization.improve(model, targets.resolve(settings, kernels=True))
    except Declined:
        return []
    unfused = [
        Finding("unfused", original[node], node.op_type, f"the custom ops leave it out, as {reason}")
        for node, reason in account.left_by_kernels(original, spent).items()
    ]
    if not costs.removed_nodes_matter(spent):
        return unfused
    advice = "the custom-op library would speed it up: optimize with --kernels"
    fused = account.given_to_kernels(original, model.graph)
    return [*(Finding("kernels", original[x], x.op_type, advice, mended=settings.has_kernels) for x in fused), *unfused]


@dataclasses.dataclass(frozen=True)
class _Survey:
    faults: dict[tuple[ir.Node, str], Finding]  # by node and kind
    sharing: dict[tuple[str | None, str | None], Finding]  # by the names of the input and the output
    costs: costs.Costs


def _survey(model: ir.Model, target: targets.Target, provider: str | None) -> _Survey:
    """`check` makes one before `optimize` and one after. What is mended is what the second no longer finds."""
    own_functions = [function for function in model.functions.values() if function.name not in by_name()]
    everywhere = [node for host in (model.graph, *own_functions) for node in nodes.all_nodes(host)]
    with inferred(model) as knowledge:
        updates, spent = sharing.safe_updates(model.graph), costs.of(model.graph)
        setting = Setting(target, provider, {writer for _, _, writer in updates}, knowledge)
        found = {
            (node, kind): _finding(node, kind, message)
            for node in filter(nodes.is_standard, everywhere)
            for kind, message in faults_of(node, setting)
        }
    advice = "output {!r} may be bound to the buffer of input {!r}, to spare a copy"
    shared = {(a.name, b.name): _finding(writer, "sharing", advice.format(b.name, a.name)) for a, b, writer in updates}
    return _Survey(found, shared, spent)


def _finding(node: ir.Node, kind: str, message: str) -> Finding:
    return Finding(kind, nodes.label(node), node.op_type, message, wrong=kind in WRONG)


def _left(finding: Finding, reason: str) -> Finding:
    return dataclasses.replace(finding, message=f"{finding.message}; it stays, as {reason}")
