"""What is wrong or slow about one standard node. Each detector returns a message, or None."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Container, Iterator

import numpy as np
from onnxscript import ir

from onnx_ops.graph.nodes import (
    BY_COORDINATES,
    GATHERS,
    SCATTERS,
    attribute,
    inputs,
    is_op,
    is_typed,
    made_by,
    reduction_of,
    stored,
)
from onnx_ops.graph.record import is_signed, signed_for
from onnx_ops.passes.analysis import patterns
from onnx_ops.passes.analysis.coordinates import Indexing
from onnx_ops.passes.analysis.inference import Knowledge, dims
from onnx_ops.targets import Target, gaps

_LARGE = 2**16  # elements
_LONG_AXIS = 1024  # what a dynamic length counts as
_GPUS = {"cuda": "CUDA", "webgpu": "WebGPU"}


@dataclasses.dataclass(frozen=True)
class Setting:
    target: Target
    provider: str | None  # None for an engine other than ONNX Runtime
    in_place: Container[ir.Node]  # the scatters whose output may share its input's buffer
    knowledge: Knowledge


def faults_of(node: ir.Node, setting: Setting) -> Iterator[tuple[str, str]]:
    """The kind and the message of each."""
    for kind, detector in _DETECTORS.items():
        if message := detector(node, setting):
            yield kind, message


def needs_mending(node: ir.Node, target: Target, knowledge: Knowledge) -> bool:
    """Whether it may answer wrongly or be refused, with any provider that the target has."""
    settings = [Setting(target, provider, (), knowledge) for provider in target.providers or (None,)]
    return any(detector(node, setting) for setting in settings for detector in (_race, _loses_nan, _fails, _refused))


def _data_type(node: ir.Node) -> ir.DataType | None:
    data = node.inputs[1 if node.op_type == "Where" else 0] if node.inputs else None
    return data.dtype if data else None


def _race(node: ir.Node, setting: Setting) -> str | None:
    """Our own runs only where there are too few updates for a second thread."""
    if setting.provider != "cpu" or node.op_type != "ScatterND" or reduction_of(node) == "none":
        return None
    if is_signed(node) or _has_distinct_tuples(node):
        return None
    return "on large inputs its CPU threads lose updates where an index repeats"


def _loses_duplicates(node: ir.Node, setting: Setting) -> str | None:
    if not may_stand_for_a_sum(node, setting.knowledge):
        return None
    source = "index_put(accumulate=True)" if node.op_type == "ScatterND" else "scatter_add before opset 16"
    return (
        f"it writes into zeros that are then added, as the TorchScript exporter does for {source}, "
        "and so keeps one update where an index repeats: export the model again with onnx_ops"
    )


def may_stand_for_a_sum(node: ir.Node, knowledge: Knowledge) -> bool:
    """Whether it is a plain scatter into zeros, whose result is only added, and whose indices may repeat."""
    if not is_op(node, "ScatterND", "ScatterElements") or reduction_of(node) != "none" or is_signed(node):
        return False
    readers = node.outputs[0].consumers()
    if not (len(readers) == 1 and is_op(readers[0], "Add") and patterns.is_zero(inputs(node)[0])):
        return False
    if not is_typed(*inputs(node)):
        return True
    return _tuples_may_repeat(node, knowledge) if node.op_type == "ScatterND" else _positions_may_repeat(node)


def _tuples_may_repeat(node: ir.Node, knowledge: Knowledge) -> bool:
    data, coordinates = inputs(node)[:2]
    if _has_distinct_tuples(node) or patterns.mask(coordinates) is not None:
        return False
    depth = dims(coordinates)[-1] if dims(coordinates) else None
    return not (isinstance(depth, int) and 0 < depth <= len(dims(data)) and Indexing(node, knowledge).is_box)


def _positions_may_repeat(node: ir.Node) -> bool:
    """They cannot where there is one in each line, as for a one-hot code, or where a TopK picked them."""
    index, rank = inputs(node)[1], len(dims(inputs(node)[1]))
    if not rank:
        return False
    axis, picker = attribute(node, "axis", 0) % rank, made_by(index, "TopK")
    if (positions := stored(index)) is not None and (positions >= 0).all():
        return bool((np.diff(np.sort(positions, axis), axis=axis) == 0).any())
    is_picked = picker is not None and attribute(picker, "axis", -1) % rank == axis
    return dims(index)[axis] != 1 and not is_picked


def _has_distinct_tuples(node: ir.Node) -> bool:
    tuples = stored(node.inputs[1])
    if tuples is None or not tuples.size or (tuples < 0).any():
        return False
    return len(np.unique(tuples.reshape(-1, tuples.shape[-1]), axis=0)) == math.prod(tuples.shape[:-1])


def _loses_nan(node: ir.Node, setting: Setting) -> str | None:
    dtype, is_cuda = _data_type(node), setting.provider == "cuda"
    compares = reduction_of(node) in ("min", "max") or (reduction_of(node) == "mul" and is_cuda)
    if not (setting.provider and compares and dtype and dtype.is_floating_point()) or is_signed(node):
        return None
    return "it drops NaN" + ", and never returns if its data holds one" * is_cuda


def _fails(node: ir.Node, setting: Setting) -> str | None:
    dtype, reduction = _data_type(node), reduction_of(node)
    if not (setting.provider and dtype and gaps.fails(setting.provider, node.op_type, reduction, dtype)):
        return None
    kernel = "kernel" if reduction == "none" else f"{reduction} kernel"
    return f"the {setting.provider} provider has no {kernel} for {dtype.name}"


def _falls_back(node: ir.Node, setting: Setting) -> str | None:
    dtype, provider = _data_type(node), setting.provider
    if not (dtype and provider in _GPUS and gaps.lacks(provider, node.op_type, reduction_of(node), dtype)):
        return None
    if _fails(node, setting) or setting.knowledge.is_on_host(node):
        return None
    return f"{_GPUS[provider]} has no kernel for {dtype.name}, so it runs on the CPU"


def _refused(node: ir.Node, setting: Setting) -> str | None:
    causes = (refusal(node, setting.target) for refusal in (_reducing, _sized_by_data, _of_a_missing_type, _too_many))
    cause = next(filter(None, causes), None) or _too_long(node, setting)
    return cause and f"target {setting.target.name!r} has no {cause}"


def _reducing(node: ir.Node, target: Target) -> str | None:
    if target.has_reducing_scatter:
        return None
    if node.op_type == "ScatterND" and "reduction" in node.attributes:
        return "reduction attribute"
    return "reducing scatter" if reduction_of(node) != "none" else None


def _sized_by_data(node: ir.Node, target: Target) -> str | None:
    is_refused = not target.has_nonzero and is_op(node, "NonZero", "Compress", "Unique")
    return "size that depends on the data" if is_refused else None


def _of_a_missing_type(node: ir.Node, target: Target) -> str | None:
    dtype = _data_type(node)
    return f"type {dtype}" if is_op(node, *GATHERS, *SCATTERS) and dtype in target.missing_types else None


def _too_long(node: ir.Node, setting: Setting) -> str | None:
    is_refused = is_too_long(node, setting.target, setting.knowledge)
    return f"TopK of more than {setting.target.longest_sort}" if is_refused else None


def is_too_long(node: ir.Node, target: Target, knowledge: Knowledge) -> bool:
    """Whether a TopK picks more than the target can, or sorts a dynamic length. Its count may come from a Shape."""
    limit = target.longest_sort
    held = knowledge.contents(node.inputs[-1]) if limit and is_op(node, "TopK") else None
    if not limit or held is None or held.size != 1 or signed_for(node.doc_string) == target.name:
        return False
    if isinstance(count := held.item(), int):
        return count > limit
    lengths = dims(inputs(node)[0]) if is_typed(node.inputs[0]) else ()
    axis = attribute(node, "axis", -1)
    return -len(lengths) <= axis < len(lengths) and count == lengths[axis]


def _too_many(node: ir.Node, target: Target) -> str | None:
    if node.op_type == "ScatterElements" and not target.has_long_scatter and is_typed(*node.inputs):
        length, indices = (dims(x)[attribute(node, "axis", 0)] for x in inputs(node)[:2])
        if isinstance(length, int) and isinstance(indices, int) and indices > length:
            return "scatter with more indices than its axis has elements"
    return None


def _copies(node: ir.Node, setting: Setting) -> str | None:
    if not (is_op(node, *GATHERS, *SCATTERS) and is_typed(*inputs(node), *node.outputs) and _touches_few(node)):
        return None
    data, is_scatter = inputs(node)[0], is_op(node, *SCATTERS)
    size = " x ".join(str(dim) if isinstance(dim, int) else "?" for dim in dims(data))
    if made_by(data, "Transpose"):
        return f"all {size} elements are transposed to {'change' if is_scatter else 'read'} a few"
    if is_scatter and node not in setting.in_place and not _reuses_its_data(node):
        return f"all {size} elements are copied to change a few"
    return None


def _touches_few(node: ir.Node) -> bool:
    """A dynamic length of the data counts as long, and one of the part as short, unless they are the same."""
    position = 1 if node.op_type == "TensorScatter" else 2
    part = dims(inputs(node)[position] if is_op(node, *SCATTERS) else node.outputs[0])
    lengths = [dim for dim in dims(inputs(node)[0]) if isinstance(dim, int) or dim not in part]
    whole = math.prod(dim if isinstance(dim, int) else _LONG_AXIS for dim in lengths)
    return whole >= max(_LARGE, 4 * math.prod(dim for dim in part if isinstance(dim, int)))


def _reuses_its_data(scatter: ir.Node) -> bool:
    """All but ScatterND take over an intermediate that nothing else reads. A view of a tensor is a copy itself."""
    data = inputs(scatter)[0]
    is_spare = data.producer() is not None and len(data.uses()) == 1
    return scatter.op_type != "ScatterND" and is_spare and not made_by(data, "Gather", "Slice")


def _unknown(node: ir.Node, _: Setting) -> str | None:
    is_hidden = is_op(node, *BY_COORDINATES) and not is_signed(node) and not is_typed(*inputs(node), *node.outputs)
    return "the file does not imply its types and ranks, so it was not fully checked" if is_hidden else None


_DETECTORS: dict[str, Callable[[ir.Node, Setting], str | None]] = {
    "race": _race,
    "duplicates": _loses_duplicates,
    "nan": _loses_nan,
    "fails": _fails,
    "falls back": _falls_back,
    "refused": _refused,
    "copy": _copies,
    "unknown": _unknown,
}
WRONG = ("race", "duplicates")  # the kinds that can make an answer wrong, whatever the values are
