"""Every use of a private part of torch. A test pins each, and keeps them out of other modules."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any
from unittest import mock

import sympy
import torch
from sympy.logic.boolalg import Boolean
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.onnx._internal.exporter import (
    _building,
    _capture_strategies,
    _core,
    _dispatching,
    _dynamic_shapes,
    _errors,
    _flags,
    _registration,
)
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from onnx_ops.errors import require

__all__ = ["CaptureError", "ConversionError", "TorchDispatchMode", "assume", "pytree"]

CaptureError = _errors.TorchExportError
ConversionError = _errors.ConversionError
# The modules through which a condition reaches us, and those in which strict capture runs the user's operators.
_ASKING = {"torch", __name__, "onnx_ops.exporter.conditions"}
_ASKING |= {"onnx_ops.exporter.spellings", "onnx_ops.exporter.spellings.truth"}
_ASKING |= {f"torch.fx.experimental.{name}" for name in ("sym_node", "symbolic_shapes", "recording")}
_TRACING_PYTHON = {"torch._dynamo.variables.tensor", "torch._dynamo.utils"}
_NUMBER = "onnx_ops.number"
assume = torch._check
set_grad_enabled = torch._C._set_grad_enabled
grouped_mm = torch._grouped_mm
pad_sequence: Callable[..., torch.Tensor] = torch._C._nn.pad_sequence


@dataclasses.dataclass(frozen=True)
class Translation:
    """Where the exporter stands. It passes none of this to a table's entry, but its frames hold it."""

    node: Node
    values: Mapping[str, Any]  # by the name of the node that made them
    program: ExportedProgram
    dynamic_shapes: Any
    opset: int


def current_translation() -> Translation:
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    call = _locals(frames, "_handle_call_function_node_with_lowering")
    whole = _locals(frames, "_exported_program_to_onnx_program")
    require(
        {"node", "node_name_to_values"} <= set(call) and {"exported_program", "registry"} <= set(whole),
        f"cannot see the node that torch {torch.__version__} is translating: a table's entries are for its exporter",
    )
    shapes = _locals(frames, "export_compat").get("dynamic_shapes")  # without it, no sizes count as declared equal
    opset = whole["registry"].opset_version
    return Translation(call["node"], call["node_name_to_values"], whole["exported_program"], shapes, opset)


def _locals(frames: Iterable[FrameType], function: str) -> Mapping[str, Any]:
    return next((frame.f_locals for frame in frames if frame.f_code.co_name == function), {})


def untranslated(error: BaseException) -> list[tuple[Node, str]]:
    """If the exporter stopped at a node that has no translation: every such node, and the reason."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    whole = _locals(frames, "_exported_program_to_onnx_program")
    if not whole:
        return []
    calls = [node for node in nodes(whole["exported_program"]) if isinstance(node.target, torch._ops.OpOverload)]
    found = [(node, *_dispatching.dispatch(node, whole["registry"])) for node in calls]
    return [(node, reason) for node, function, reason in found if function is None]


def nodes(program: ExportedProgram) -> Iterator[Node]:
    """Those of the program's branches and loops too."""
    for module in program.graph_module.modules():
        yield from module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()


def was_traced_as(node: Node, name: str) -> bool:
    """Whether the node comes from decomposing the aten op of this name."""
    pending = list(node.meta.get("from_node", ()))
    while pending:
        source = pending.pop()
        if source.target.startswith(f"aten.{name}."):
            return True
        pending += source.from_node
    return False


def merged_with_data(size: torch.SymInt) -> set[str]:
    """The symbols that stand in for a size that depends on the data, among those of this size's capture."""
    symbols = size.node.shape_env
    merged = [
        replacement
        for symbol, replacement in symbols.replacements.items()
        if symbols.is_unbacked_symint(symbol) and symbol not in symbols.unbacked_renamings
    ]
    return {str(symbol) for replacement in merged for symbol in replacement.free_symbols}


def declared_axes(dynamic_shapes: Any) -> list[tuple[list[Any], dict[int, Any]]]:
    """For each input in `dynamic_shapes`, the keys that lead to it and what was said of each axis."""
    flat, structure = _dynamic_shapes._flatten_dynamic_shapes_to_axes(dynamic_shapes or {})
    paths = pytree.tree_flatten_with_path(pytree.tree_unflatten(range(len(flat)), structure))[0]
    return [
        ([getattr(step, "key", getattr(step, "idx", None)) for step in path], _by_axis(axes))
        for (path, _), axes in zip(paths, flat, strict=True)
    ]


def _by_axis(axes: Any) -> dict[int, Any]:
    return dict(axes) if isinstance(axes, dict) else dict(enumerate(axes or ()))


def forget_pending_sizes(program: ExportedProgram) -> None:
    """A failed translation leaves sizes behind, which the next trace of the program would trip over."""
    for node in program.graph.nodes:
        if mode := getattr(node.meta.get("val"), "fake_mode", None):
            mode.shape_env.pending_fresh_unbacked_symbols.clear()


@contextlib.contextmanager
def taking_formulas_for_sizes() -> Iterator[None]:
    """Capture may give a slice a new size, for which a later trace finds a formula. PyTorch then raises."""
    rebind = symbolic_shapes.rebind_unbacked

    def rebind_unbacked(symbols: Any, node: Node, result: Any) -> None:
        bindings = node.meta.get("unbacked_bindings") or {}
        for symbol, place in list(bindings.items()):
            size = pytree.key_get(result, place) if node.target is torch.ops.aten.slice.Tensor else None
            if isinstance(size, torch.SymInt) and size.node.hint is None and not size.node._expr.is_Atom:
                symbols._eliminate_unbacked(symbol, size.node._expr)
                del bindings[symbol]
        rebind(symbols, node, result)

    with mock.patch.object(symbolic_shapes, "rebind_unbacked", rebind_unbacked):
        yield


@_flags.set_onnx_exporting_flag  # libraries ask for it, to choose code that can be exported
def capture(model: torch.nn.Module, args: Any, kwargs: Any, shapes: Any, strict: bool) -> ExportedProgram:
    """One of the exporter's own two captures."""
    shapes = _dynamic_shapes.convert_str_to_export_dim(shapes)[0]
    way = _capture_strategies.TorchExportStrictStrategy if strict else _capture_strategies.TorchExportNonStrictStrategy
    result = way()(model, args, kwargs, shapes)
    if result.exported_program is None:
        assert result.exception is not None
        raise result.exception
    return result.exported_program


@contextlib.contextmanager
def plain_recurrent_layers() -> Iterator[None]:
    """With dynamic shapes the exporter traces these as loops, which strict capture cannot enter. Not so 2.11."""
    for op in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
        op._dispatch_cache.clear()  # which holds the loops of an earlier capture
    with mock.patch.object(
        _capture_strategies, "_patch_dynamic_shape_rnn_decompositions", contextlib.nullcontext, create=True
    ):
        yield


@contextlib.contextmanager
def remembering_numbers() -> Iterator[None]:
    """Within, a float32 constant that the exporter makes of a Python float keeps that, for `python_number`."""
    create = _building._get_or_create_constant

    def constant(known: Any, number: Any, dtype: Any, opset: Any) -> Any:
        value = create(known, number, dtype, opset)
        if isinstance(number, float) and dtype.name == "FLOAT":
            value.meta[_NUMBER] = number
        return value

    with mock.patch.object(_building, "_get_or_create_constant", constant):
        yield


def python_number(value: Any) -> float | None:
    return value.meta.get(_NUMBER)


@contextlib.contextmanager
def before_optimization(prepare: Callable[[Any], None]) -> Iterator[None]:
    """Have the exporter call `prepare` on its ONNX model as soon as every node is translated."""
    translate = _core._exported_program_to_onnx_program

    def translated(captured: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        _name_the_true_results(captured)
        _drop_unread_strides(captured.graph)
        program = translate(captured, *args, **kwargs)
        prepare(program.model)
        return program

    with mock.patch.object(_core, "_exported_program_to_onnx_program", translated):
        yield


def _name_the_true_results(program: ExportedProgram) -> None:
    """The exporter widens a sum in float16 and casts it back, but then takes the wide one for the result, by name."""
    results = pytree.tree_leaves(program.graph.output_node().args)
    for spec, result in zip(program.graph_signature.output_specs, results, strict=False):
        wide = result.args[0] if isinstance(result, Node) and result.args else None
        if isinstance(wide, Node) and wide.name == spec.arg.name != result.name:
            wide.name, result.name = result.name, wide.name


def _drop_unread_strides(graph: torch.fx.Graph) -> None:
    """torch 2.11 asserts the strides of an example with gaps. The exporter drops that, but not what it compared."""
    from_strides = set(graph.find_nodes(op="call_function", target=torch.ops.aten.sym_stride.int))
    for node in graph.nodes:
        if from_strides.intersection(node.all_input_nodes):
            from_strides.add(node)
    graph.eliminate_dead_code(lambda node: node not in from_strides or node.is_impure())


@contextlib.contextmanager
def before_verification(finish: Callable[[Any], None]) -> Iterator[None]:
    """Have the exporter call `finish` on its ONNX model before it checks and runs that, as `verify=True` asks."""
    apis = _core.onnxscript_apis
    check = apis.check_model

    def check_model(model: Any) -> None:
        finish(model)
        check(model)

    with mock.patch.object(apis, "check_model", check_model):
        yield


@dataclasses.dataclass(frozen=True)
class Question:
    """A condition on sizes or data that capture cannot decide."""

    condition: Any
    _symbols: Any

    def ranges(self) -> dict[Any, tuple[Any, Any]]:
        """The least and the greatest value of each integer in it."""
        known = self._symbols.var_to_range
        return {x: (known[x].lower, known[x].upper) for x in self.condition.free_symbols if x.is_integer}

    def is_from_data(self, symbol: Any) -> bool:
        return self._symbols.is_unbacked_symint(symbol)

    def answer_within(self, ranges: Mapping[Any, tuple[Any, Any]]) -> bool | None:
        """The answer, if it is certain while these symbols keep to these ranges."""
        known = self._symbols.var_to_range | {x: ValueRanges(*limits) for x, limits in ranges.items()}
        bounds = bound_sympy(self.condition, known)
        return bool(bounds.lower) if bounds.is_singleton() else None

    def watch(self) -> Callable[[], bool]:
        """A way to ask, later, whether capture has since learnt more of the sizes from data that it has by now."""
        symbols = self._symbols
        known = {x: (span, symbols.replacements.get(x)) for x, span in symbols.var_to_range.items()}
        return lambda: any((symbols.var_to_range[x], symbols.replacements.get(x)) != known[x] for x in known)

    def assume(self, condition: Any) -> None:
        self._symbols.guard_or_defer_runtime_assert(condition, "onnx_ops checks this when the model runs")


@contextlib.contextmanager
def answering(
    answer: Callable[[Question], bool | None],
    overhear: Callable[[Any, bool], None] = lambda *_: None,
    note_number: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """Ask `answer` before capture gives up on a condition. None lets it give up.

    `overhear` gets each condition that capture decides by itself, with the decision. `note_number` is called whenever
    a symbol has to become a plain number.
    """
    evaluate = ShapeEnv.evaluate_expr

    def evaluate_expr(symbols: Any, condition: Any, *args: Any, **kwargs: Any) -> Any:
        is_condition = isinstance(condition, Boolean) and not condition.is_Symbol  # else a number is wanted
        if not is_condition and getattr(condition, "free_symbols", None):
            note_number()
        try:
            decided = evaluate(symbols, condition, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            found = answer(Question(condition, symbols)) if is_condition else None
            if found is None:
                raise
            return sympy.sympify(found)
        if is_condition and condition.free_symbols and not any(map(symbols.is_unbacked_symint, condition.free_symbols)):
            overhear(condition, bool(decided))
        return decided

    with mock.patch.object(ShapeEnv, "evaluate_expr", evaluate_expr):
        yield


@contextlib.contextmanager
def overhearing_comparisons(overhear: Callable[[Any, bool], None]) -> Iterator[None]:
    """Capture takes an input's sizes for positive, and so settles `size == 0` unasked. `overhear` gets those."""

    def watched(name: str, relation: Any) -> Any:
        compare = getattr(torch.SymInt, name)

        def compared(left: Any, right: Any) -> Any:
            result = compare(left, right)
            outcome = result.node.expr if isinstance(result, torch.SymBool) else sympy.sympify(result is True)
            if isinstance(right, int | torch.SymInt) and outcome.is_Atom and outcome.is_Boolean:
                condition = relation(
                    *(may_be_zero(x.node.expr) if isinstance(x, torch.SymInt) else int(x) for x in (left, right))
                )
                if condition.free_symbols and all(x.name.startswith("s") for x in condition.free_symbols):
                    overhear(condition, bool(outcome))
            return result

        return compared

    relations = {"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le, "gt": sympy.Gt, "ge": sympy.Ge}
    with mock.patch.multiple(torch.SymInt, **{f"__{op}__": watched(f"__{op}__", x) for op, x in relations.items()}):
        yield


def may_be_zero(term: Any) -> Any:
    """The term over symbols of the same names, of which SymPy knows only that they are sizes."""
    return term.xreplace(
        {x: sympy.Symbol(x.name, integer=True, nonnegative=True) for x in term.free_symbols if x.is_positive}
    )


def asking_line() -> tuple[str, int] | None:
    """The file and line of the Python that asks the condition in hand. It is torch's own if an op asks."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        owner = frame.f_globals.get("__name__")
        if owner in _TRACING_PYTHON:
            return traced_line()
        if owner not in _ASKING:
            return frame.f_code.co_filename, line
    return None


def traced_line() -> tuple[str, int] | None:
    """That of the Python which strict capture is at. It runs none of that, so no frame shows it."""
    frames = traceback.walk_stack(inspect.currentframe())
    is_strict = any(frame.f_globals.get("__name__") in _TRACING_PYTHON for frame, _ in frames)
    stack = torch._guards.TracingContext.extract_stack() if is_strict else None
    return (stack[-1].filename, stack[-1].lineno or 0) if stack else None


def graph_in_hand() -> torch.fx.Graph | None:
    """What loose capture has traced so far. Within an op it is out of reach."""
    mode = get_proxy_mode()
    return mode.tracer.graph if mode else None


def set_grad_enabled_unseen(mode: bool) -> None:
    """Capture would move what follows into a graph of its own, where no condition can look at it."""
    with torch._C.DisableTorchFunction():
        set_grad_enabled(mode)


def is_working_out_shapes() -> bool:
    """Whether the condition in hand comes from an op's rule for shapes, which leaves nothing in the graph."""
    frames = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_globals.get("__name__") == "torch._subclasses.fake_tensor" for frame, _ in frames)


def names_of(number: Any) -> set[str]:
    """That of the symbol that a number was given, and that of the one which capture may have put in its place."""
    if isinstance(number, torch.SymBool):  # which is written as a comparison of a symbol with 1
        return set(map(str, number.node._expr.free_symbols))
    is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat)
    return {str(number.node._expr), str(number.node.expr)} if is_symbolic else set()


def writes_in_place(node: Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def stepper(program: ExportedProgram, args: Any, kwargs: Any) -> Callable[[Node], Any]:
    """A function that runs the program as far as a node, and returns that node's value. It changes no tensor."""
    given = program._graph_module_flat_inputs(args, kwargs or {})
    runner = torch.fx.Interpreter(program.graph_module, garbage_collect_values=False)
    runner.args_iter = iter(x.clone() if type(x) is torch.Tensor else x for x in given)
    coming = iter(program.graph.nodes)

    def value_of(wanted: Node) -> Any:
        while wanted not in runner.env:
            node = next(coming)
            # An assertion moves to the birth of its size, where it may stand before the branch that it belongs to.
            is_an_assertion = any(word in str(node.target) for word in ("_assert_", "sym_constrain", "onnx_ops.check"))
            runner.env[node] = None if is_an_assertion else runner.run_node(node)
        return runner.env[wanted]

    return value_of


@contextlib.contextmanager
def tracing_gradients() -> Iterator[None]:
    """Within, capture records ops below autograd, where it sees those of a backward pass and all that they read."""
    from torch.export import _trace

    make_fx: Any = _trace.make_fx
    settings = {"pre_dispatch": False, "decomposition_table": UNTRANSLATED_GRADIENTS}
    with mock.patch.object(_trace, "make_fx", lambda *args, **kwargs: make_fx(*args, **kwargs | settings)):
        yield


# Forces meet these, and the exporter does not apply their decompositions.
UNTRANSLATED_GRADIENTS = {
    op: torch._decomp.decomposition_table[op]
    for op in (torch.ops.aten.silu_backward.default, torch.ops.aten.mish_backward.default)
}


def is_within_control_flow() -> bool:
    """Whether the body of a `torch.cond` or `torch.while_loop` is being traced."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return any("_higher_order_ops" in file for file in files)


def traced_stack(error: BaseException) -> list[traceback.FrameSummary]:
    """The user's frames at an error of strict capture, which runs none of them."""
    return list(getattr(error, "real_stack", None) or ())


def branches_on_data(error: BaseException) -> bool:
    """Whether strict capture stopped at a condition on data. Only its text says so."""
    texts = ("Data-dependent branching", "Could not guard on data-dependent")
    return isinstance(error, torch._dynamo.exc.TorchDynamoException) and any(text in str(error) for text in texts)


def has_own_example(model: torch.nn.Module) -> bool:
    """Whether this is a `torch.onnx.ExportableModule`, which torch 2.11 lacks."""
    return isinstance(model, getattr(torch.onnx, "ExportableModule", ()))


def result_count(overload: Any) -> int:
    return len(overload._schema.returns)


def parameter_names(overload: Any) -> list[str]:
    return [argument.name for argument in overload._schema.arguments]


@contextlib.contextmanager
def remembering_torchlib() -> Iterator[None]:
    """For many exports in a row: two thirds of a small one go to parsing torchlib's source again."""
    build = functools.cache(_registration.ONNXRegistry.from_torchlib)

    def from_torchlib(*args: Any, **kwargs: Any) -> Any:
        registry = copy.copy(build(*args, **kwargs))
        registry.functions = {target: list(found) for target, found in registry.functions.items()}
        return registry

    with mock.patch.object(_registration.ONNXRegistry, "from_torchlib", staticmethod(from_torchlib)):
        yield


@functools.cache
def remember_torchlib() -> contextlib.ExitStack:
    """For the rest of the process, as tests and tools want it."""
    (for_ever := contextlib.ExitStack()).enter_context(remembering_torchlib())
    return for_ever


def op_infos() -> list[Any]:
    from torch.testing._internal.common_methods_invocations import op_db  # takes seconds

    return op_db
