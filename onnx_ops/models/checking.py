"""Listing what is wrong or slow about the indexing of an ONNX model."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from onnxscript import ir

from onnx_ops import runtime, targets
from onnx_ops.models import files, optimization
from onnx_ops.passes import editing, sharing
from onnx_ops.passes.editing import attribute, inputs, is_op, is_standard, is_typed, made_by, stored
from onnx_ops.passes.inference import dims, inferred
from onnx_ops.passes.rewriting import is_ours
from onnx_ops.targets import gaps

_INDEXING = ("Gather", "GatherND", "GatherElements", *sharing.SCATTERS)
_LARGE = 2**16  # elements


@dataclasses.dataclass(frozen=True)
class Finding:
    """`kind` is "race", "nan", "fails", "falls back", "refused", "copy" or "sharing"."""

    kind: str
    node: str  # its name, or that of its first output
    op: str
    message: str
    wrong: bool = False  # it can make an answer wrong, whatever the values are
    mended: bool = False  # by `optimize`, for the same target

    def __str__(self) -> str:
        verdict = "optimize mends it" if self.mended else "optimize leaves it"
        remark = "" if self.kind == "sharing" else f" ({'WRONG ANSWERS; ' * self.wrong}{verdict})"
        return f"{self.kind}: {self.op} {self.node!r}: {self.message}{remark}"


def check(
    model: files.Source, *, target: str | targets.Target = "portable", provider: str | None = None
) -> list[Finding]:
    """What is wrong or slow about a model's indexing, and which buffers it may share. It needs no PyTorch, and no run.

    Args:
        model: A ModelProto, or the path of an .onnx file of opset 11 or later.
        target: "portable", "cpu", "cuda" or "tensorrt".
        provider: "cpu" or "cuda", where ONNX Runtime will run it. The default goes by the target.

    Returns:
        Findings, each with a `kind`, `node`, `op` and `message`, and whether it is `wrong` and `mended`.

    Example:
        >>> import onnx
        >>> model = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["": 18]>
        ...     sums (float[9] x, int64[99, 1] at, float[99] new) => (float[9] y) {
        ...         y = ScatterND <reduction = "add"> (x, at, new)
        ...     }''')
        >>> [(finding.kind, finding.wrong, finding.mended) for finding in onnx_ops.check(model)]
        [('race', True, True), ('sharing', False, False)]
    """
    target = targets.resolve(target)
    if provider is not None:
        runtime.require_known(provider)
    if provider is None and target.is_onnx_runtime:
        provider = "cpu" if target.minds_cpu else "cuda"
    opened = optimization.opened(*files.located(model))
    within_functions = [node for f in opened.functions.values() for node in ir.traversal.RecursiveGraphIterator(f)]
    with inferred(opened):
        nodes = [node for node in (*editing.all_nodes(opened), *within_functions) if is_standard(node)]
        found = [(node, _finding(node, *fault)) for node in nodes for fault in _faults(node, target, provider)]
        shared = _shared(opened)
    optimization.improve(opened, target)
    with inferred(opened):
        gained = {pair: finding for pair, finding in _shared(opened).items() if pair not in shared}
    faults = [dataclasses.replace(finding, mended=node.graph is None) for node, finding in found]
    later = [dataclasses.replace(x, message=f"after optimize, {x.message}", mended=True) for x in gained.values()]
    return [*faults, *shared.values(), *later]


def _finding(node: ir.Node, kind: str, message: str) -> Finding:
    return Finding(kind, node.name or node.outputs[0].name or "", node.op_type, message, wrong=kind == "race")


def _shared(model: ir.Model) -> dict[tuple[str | None, str | None], Finding]:
    return {
        (source.name, output.name): _finding(
            writer,
            "sharing",
            f"output {output.name!r} may be bound to the buffer of input {source.name!r}, to spare a copy",
        )
        for source, output, writer in sharing.pairs(model.graph)
    }


def _faults(node: ir.Node, target: targets.Target, provider: str | None) -> Iterator[tuple[str, str]]:
    op, reduction = node.op_type, attribute(node, "reduction", "none") if is_op(node, *sharing.SCATTERS) else "none"
    data = node.inputs[1 if op == "Where" else 0] if node.inputs else None
    dtype = data.dtype if data else None
    if (
        provider == "cpu"
        and op == "ScatterND"
        and reduction != "none"
        and not (is_ours(node) or _has_distinct_tuples(node))
    ):
        yield "race", "on large inputs its CPU threads lose updates where an index repeats"
    can_meet_nan = reduction in ("min", "max") or (reduction == "mul" and provider == "cuda")
    if provider and can_meet_nan and dtype and dtype.is_floating_point() and not is_ours(node):
        yield "nan", "it drops NaN" + ", and never returns if its target holds one" * (provider == "cuda")
    if provider and dtype and gaps.fails(provider, op, reduction, dtype):
        yield (
            "fails",
            f"the {provider} provider has no {'' if reduction == 'none' else f'{reduction} '}kernel for {dtype.name}",
        )
    elif provider == "cuda" and gaps.falls_back(op, dtype):
        yield "falls back", f"CUDA has no kernel{f' for {dtype.name}' if dtype else ''}, so it runs on the CPU"
    if cause := _refusal(node, target):
        yield "refused", f"target {target.name!r} has no {cause}"
    if is_op(node, *_INDEXING) and is_typed(*inputs(node), *node.outputs) and (cost := _copies(node)):
        yield "copy", cost


def _has_distinct_tuples(node: ir.Node) -> bool:
    tuples = stored(node.inputs[1])
    if tuples is None or not tuples.size or (tuples < 0).any():
        return False
    return len(np.unique(tuples.reshape(-1, tuples.shape[-1]), axis=0)) == math.prod(tuples.shape[:-1])


def _refusal(node: ir.Node, target: targets.Target) -> str | None:
    given = inputs(node)
    if not target.has_reducing_scatter and is_op(node, "ScatterND") and "reduction" in node.attributes:
        return "reduction attribute"
    if (
        not target.has_reducing_scatter
        and is_op(node, "ScatterElements")
        and attribute(node, "reduction", "none") != "none"
    ):
        return "reducing scatter"
    if not target.has_nonzero and is_op(node, "NonZero", "Compress", "Unique"):
        return "size that depends on the data"
    if is_op(node, *_INDEXING) and given[0].dtype in target.missing_types:
        return f"type {given[0].dtype}"
    if is_op(node, "TopK") and target.longest_sort and (count := stored(given[-1])) is not None:
        return f"TopK of more than {target.longest_sort}" if count.item() > target.longest_sort else None
    if is_op(node, "ScatterElements") and not target.has_long_scatter and is_typed(*given):
        length, count = (dims(x)[attribute(node, "axis", 0)] for x in given[:2])
        if isinstance(length, int) and isinstance(count, int) and count > length:
            return "scatter with more indices than its axis has elements"
    return None


def _copies(node: ir.Node) -> str | None:
    data, is_scatter = inputs(node)[0], is_op(node, *sharing.SCATTERS)
    part = inputs(node)[1 if node.op_type == "TensorScatter" else 2] if is_scatter else node.outputs[0]
    # A dynamic length of the whole counts as long, and one of the part as short, unless they are the same.
    whole = math.prod(dim if isinstance(dim, int) else 1 if dim in dims(part) else 1024 for dim in dims(data))
    if whole < max(_LARGE, 4 * math.prod(dim for dim in dims(part) if isinstance(dim, int))):
        return None
    shape = [dim if isinstance(dim, int) else "?" for dim in dims(data)]
    size = " x ".join(map(str, shape))
    if made_by(data, "Transpose"):
        return f"all {size} elements are transposed to {'change' if is_scatter else 'read'} a few"
    is_shared = (
        node.outputs[0].is_graph_output() and data.is_graph_input() and not sharing.obstacle(data, node.outputs[0])
    )
    is_reused = (
        node.op_type != "ScatterND"
        and data.producer()
        and len(data.uses()) == 1
        and not made_by(data, "Gather", "Slice")
    )
    return f"all {size} elements are copied to change a few" if is_scatter and not (is_shared or is_reused) else None
