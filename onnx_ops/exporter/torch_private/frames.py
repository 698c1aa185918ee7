"""What the call stack tells: who asks a condition, and which node the exporter is translating."""

from __future__ import annotations

import dataclasses
import functools
import linecache
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx import traceback as fx_traceback
from torch.onnx._internal.exporter import _dispatching

from onnx_ops.errors import require
from onnx_ops.exporter.torch_private import graphs, symbols

_OUR_FOLDER = Path(__file__).parents[2]
_FOLDERS = Path(torch.__file__).parent, Path(sympy.__file__).parent, _OUR_FOLDER
_GENERATED = "<frozen ", "<eval_with_key>"
_EXPORT = "onnx_ops.exporter.export"

# The modules that only pass a condition on, from the Python that asks it to us.
_PASSING_ON = {"torch", "torch._export.non_strict_utils", "onnx_ops.exporter.capture.answers"}
_PASSING_ON |= {f"torch.fx.experimental.{name}" for name in ("sym_node", "symbolic_shapes", "recording")}
_PASSING_ON |= {f"onnx_ops.exporter.torch_private.{name}" for name in ("patches", "symbols")}
_PASSING_ON |= {f"onnx_ops.exporter.capture.{name}" for name in ("rewrites", "rewrites.truth", "ledger")}
_PASSING_ON |= {f"onnx_ops.exporter.capture.{name}" for name in ("numbers", "number_operators")}
_PASSING_ON |= {f"onnx_ops.exporter.capture.control.{name}" for name in ("session", "choices", "stand_ins")}
_RUNNING_OPS = "torch._export.non_strict_utils", "__torch_function__"
# Those in which strict capture runs the model's operators.
_TRACING_PYTHON = {"torch._dynamo.variables.tensor", "torch._dynamo.utils"}


@functools.cache
def is_machinery(file: str) -> bool:
    """Whether this is a file of torch, of ours or of Python. All other code is the model's, wherever it lies."""
    path, standard = Path(file), sysconfig.get_path("stdlib")
    if file.startswith(_GENERATED) or any(map(path.is_relative_to, _FOLDERS)):
        return True
    return path.is_relative_to(standard) and Path(path.relative_to(standard).parts[0]).stem in sys.stdlib_module_names


def stack() -> Iterator[FrameType]:
    """From the innermost frame outside this module to that of `export`.

    A frame that held itself would keep all the others and their tensors alive, and PyTorch would then detach those.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and module_of(frame) != _EXPORT:
        if frame.f_globals is not globals():
            yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def is_the_models(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    if file == "<string>":  # that of `python -c`, but also of the methods that a dataclass generates
        file = frame.f_globals.get("__file__") or file
    return not is_machinery(file)


def asker() -> FrameType | None:
    """The frame that asks the condition in hand. It is one of torch's if an op asks."""
    for frame in stack():
        if module_of(frame) not in _PASSING_ON or (module_of(frame), frame.f_code.co_name) == _RUNNING_OPS:
            return frame
    return None


def caller() -> FrameType | None:
    """The frame that applies the operator in hand to a symbol. `max` and `min` reach it through every mode."""
    own = (x for x in stack() if module_of(x) not in (*_PASSING_ON, "torch.overrides"))
    return next((frame for frame in own if frame.f_code.co_name != "__torch_function__"), None)


def is_asked_by_the_model(frame: FrameType | None) -> bool:
    return frame is not None and (is_the_models(frame) or module_of(frame) in _TRACING_PYTHON)


def place() -> str:
    """The line of the model that is being captured, or whose node is being decomposed. Empty if there is none."""
    running = list(stack())
    if any(module_of(frame) in _TRACING_PYTHON for frame in running):  # strict capture runs none of the model's frames
        traced = [x for x in torch._guards.TracingContext.extract_stack() if not is_machinery(x.filename)]
        return described(traced[-1].filename, traced[-1].lineno or 0) if traced else ""
    return running_line() or recorded_place(fx_traceback.get_current_meta())


def running_line() -> str:
    frame = next(filter(is_the_models, stack()), None)
    return described(frame.f_code.co_filename, frame.f_lineno) if frame else ""


def recorded_place(meta: Mapping[str, Any]) -> str:
    """The line of the model that made a node. PyTorch itself records only those of methods named `forward`."""
    if line := meta.get("custom", {}).get(graphs.LINE):
        return line
    lines = re.findall(r'File "(.*)", line (\d+), in .*(?:\n +(?!File ")(.*))?', meta.get("stack_trace") or "")
    return next(("{}:{}: {}".format(*line) for line in reversed(lines) if not is_machinery(line[0])), "")


def described(file: str, number: int) -> str:
    text = linecache.getline(file, number).strip()
    return f"{file}:{number}: {text}" if text else f"{file}:{number}"


def is_within(*functions: str) -> bool:
    """Whether one of torch's functions of these names is running."""
    return any(frame.f_code.co_name in functions and not is_the_models(frame) for frame in stack())


def op_in_hand() -> Any:
    """The overload whose node is being decomposed or traced, or else the model's call. It may be running others."""
    outermost_first = list(stack())[::-1]
    node = _locals(outermost_first, "run_node").get("n")
    op = node.target if isinstance(node, Node) else _locals(outermost_first, "proxy_call").get("func")
    return op if isinstance(op, torch._ops.OpOverload) else _locals(outermost_first, "__torch_function__").get("func")


def captured_sizes() -> dict[Any, Any]:
    """While a node is traced again: for each size of its operands, the one that it was captured with."""
    running = _locals(list(stack())[::-1], "run_node")
    node, values = running.get("n"), getattr(running.get("self"), "env", {})
    pairs: list[Any] = (
        [(values.get(x), x.meta.get("val")) for x in node.all_input_nodes] if isinstance(node, Node) else []
    )
    tensors = [pair for pair in pairs if all(isinstance(x, torch.Tensor) for x in pair)]
    sizes = (pair for new, old in tensors for pair in zip(new.shape, old.shape, strict=True))
    return {symbols.term_of(new): symbols.term_of(old) for new, old in sizes if isinstance(new, torch.SymInt)}


def is_working_out_shapes() -> bool:
    """Whether the condition in hand comes from an op's rule for shapes, which leaves nothing in the graph."""
    return any(module_of(frame) == "torch._subclasses.fake_tensor" for frame in stack())


def is_a_composite_op(frame: FrameType | None) -> bool:
    """Whether the frame has called one of the ops that PyTorch's C++ writes in terms of others."""
    return frame is not None and module_of(frame) in ("torch._ops", "torch._export.utils")


def is_wrapping_a_result() -> bool:
    """Whether decomposition is copying a result's strides to the tensor that wraps it."""
    frame = asker()
    return frame is not None and (module_of(frame), frame.f_code.co_name) == (
        "torch._subclasses.functional_tensor",
        "__new__",
    )


def is_within_control_flow() -> bool:
    """Whether the body of a `torch.cond` or `torch.while_loop` is being traced."""
    return any("_higher_order_ops" in frame.f_code.co_filename for frame in stack())


def traced_stack(error: BaseException) -> list[traceback.FrameSummary]:
    """The model's frames at an error of strict capture, which runs none of them."""
    return list(getattr(error, "real_stack", None) or ())


def branches_on_data(error: BaseException) -> bool:
    """Whether strict capture stopped at a condition on data. Only its text says so."""
    texts = ("Data-dependent branching", "Could not guard on data-dependent")
    return isinstance(error, torch._dynamo.exc.TorchDynamoException) and any(text in str(error) for text in texts)


@dataclasses.dataclass(frozen=True)
class Translation:
    """Where the exporter stands. It passes none of this to a table's entry, but its frames hold it."""

    node: Node
    values: Mapping[str, Any]  # by the name of the node that made them
    program: ExportedProgram
    dynamic_shapes: Any
    opset: int


def current_translation() -> Translation:
    running = list(stack())
    call = _locals(running, "_handle_call_function_node_with_lowering")
    whole = _locals(running, "_exported_program_to_onnx_program")
    require(
        {"node", "node_name_to_values"} <= set(call) and {"exported_program", "registry"} <= set(whole),
        f"cannot see the node that torch {torch.__version__} is translating: a table's entries are for its exporter",
    )
    shapes = _locals(running, "export_compat").get("dynamic_shapes")  # without it, no sizes count as declared equal
    opset = whole["registry"].opset_version
    return Translation(call["node"], call["node_name_to_values"], whole["exported_program"], shapes, opset)


def _locals(running: Iterable[FrameType], function: str) -> Mapping[str, Any]:
    return next((frame.f_locals for frame in running if frame.f_code.co_name == function), {})


def untranslated(error: BaseException) -> list[tuple[Node, str]]:
    """If the exporter stopped at a node that has no translation: every such node, and the reason."""
    whole = _locals([frame for frame, _ in traceback.walk_tb(error.__traceback__)], "_exported_program_to_onnx_program")
    if not whole:
        return []
    calls = [node for node in graphs.nodes(whole["exported_program"]) if isinstance(node.target, torch._ops.OpOverload)]
    found = [(node, *_dispatching.dispatch(node, whole["registry"])) for node in calls]
    return [(node, reason) for node, function, reason in found if function is None]
