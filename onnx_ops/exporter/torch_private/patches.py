"""Every function of torch, onnxscript or another library that `export` replaces while it runs.

A patch is visible to the whole process. So all are made under one lock, which lets one export run at a time, and any
other thread that calls a patched function gets the original. A function that has been renamed is an error.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import io
import itertools
import logging
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any, Protocol
from unittest import mock

import sympy
import torch
from onnx_ir.passes.common import initializer_deduplication
from onnxscript.optimizer import _constant_folding
from onnxscript.rewriter import _pattern_ir, _rewrite_rule
from sympy.logic.boolalg import Boolean
from torch._export import utils as export_utils
from torch.export import ExportedProgram, _trace
from torch.fx import Node
from torch.fx.experimental import proxy_tensor, symbolic_shapes
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.onnx._internal.exporter import _building, _core, _decomp, _fx_passes, _registration

from onnx_ops.exporter import bytecode
from onnx_ops.exporter.torch_private import UNTRANSLATED_GRADIENTS, frames, pytree, script, symbols
from onnx_ops.exporter.torch_private.symbols import Question

LOCK = threading.RLock()
Patch = contextlib.AbstractContextManager[None]

_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"
_NUMBER = "onnx_ops.number"


@contextlib.contextmanager
def replaced(owner: Any, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """On this thread, a call of `owner.name` goes to `replacement(original, ...)`."""
    with LOCK:
        original, thread = getattr(owner, name), threading.get_ident()

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            is_ours = torch.compiler.is_dynamo_compiling() or threading.get_ident() == thread
            return replacement(original, *args, **kwargs) if is_ours else original(*args, **kwargs)

        with mock.patch.object(owner, name, dispatch):
            yield


@contextlib.contextmanager
def _together(*patches: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
    with LOCK, contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


@contextlib.contextmanager
def with_code(replacements: Mapping[FunctionType, CodeType]) -> Iterator[None]:
    """Other threads run the new code too, so on real tensors it must do what the old one does."""
    with LOCK, contextlib.ExitStack() as stack:
        for function, code in replacements.items():
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = code
        yield


@contextlib.contextmanager
def redirected(function: Any, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Like `replaced`, under whatever name the function was imported. It must have no closure."""
    original, thread = (
        FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__),
        threading.get_ident(),
    )
    original.__kwdefaults__ = function.__kwdefaults__

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        is_ours = torch.compiler.is_dynamo_compiling() or threading.get_ident() == thread
        return (stand_in if is_ours else original)(*args, **kwargs)

    def forward(*args: Any, _onnx_ops_dispatch: Any, **kwargs: Any) -> Any:
        return _onnx_ops_dispatch(*args, **kwargs)

    with LOCK, contextlib.ExitStack() as stack:
        stack.callback(setattr, function, "__kwdefaults__", function.__kwdefaults__)
        function.__kwdefaults__ = (function.__kwdefaults__ or {}) | {"_onnx_ops_dispatch": dispatch}
        stack.enter_context(with_code({function: forward.__code__}))
        yield


def in_place_of_an_operator(operator: Any, stand_in: Callable[..., Any]) -> Patch:
    """For one of `torch.ops` that has only its default overload."""
    forms = operator, operator.default
    return _together(*(replaced(x, "_op", lambda _, *args, **kwargs: stand_in(*args, **kwargs)) for x in forms))


# Capture


class Listener(Protocol):
    """What capture consults about conditions."""

    def on_sizes(self, question: Question, by_example: Callable[[], bool]) -> bool | None:
        """An answer, of which capture learns nothing. With None it assumes the example's, as a guard."""

    def on_data(self, question: Question) -> bool | None:
        """An answer to what capture cannot decide. With None it gives up."""

    def giving_up(self, error: Exception) -> None: ...

    def is_needless(self, assertion: Any) -> bool: ...

    def guarded(self, condition: Any, is_asserted: bool) -> None:
        """Capture takes this for granted from now on, because something asked or asserted it."""


def consulting(listener: Listener) -> Patch:
    is_evaluating = False

    def evaluate(original: Any, environment: Any, term: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_evaluating

        def by_example() -> bool:
            with environment.suppress_guards():
                return bool(original(environment, term, *args, **kwargs))

        is_a_condition = isinstance(term, Boolean) and not term.is_Symbol and term.free_symbols  # else a number
        question = Question(term, environment) if is_a_condition else None
        answer = listener.on_sizes(question, by_example) if question and not question.is_on_data else None
        if answer is not None:
            return sympy.sympify(answer)
        was_evaluating, is_evaluating = is_evaluating, True
        try:
            return original(environment, term, *args, **kwargs)
        except GuardOnDataDependentSymNode as error:
            if (answer := listener.on_data(question) if question else None) is None:
                listener.giving_up(error)
                raise
            return sympy.sympify(answer)
        finally:
            is_evaluating = was_evaluating

    def assert_(original: Any, environment: Any, condition: Any, *args: Any, **kwargs: Any) -> bool:
        if not is_evaluating and listener.is_needless(condition):
            return True
        return original(environment, condition, *args, **kwargs)

    def log(original: Any, environment: Any, prefix: str, guard: Any, *args: Any, **kwargs: Any) -> None:
        """The lists of guards lack each one that has become a range or a replacement. Only the log has them all."""
        if "suppressed" not in prefix:
            listener.guarded(guard, is_asserted=not is_evaluating)

    return _together(
        replaced(ShapeEnv, "evaluate_expr", evaluate),
        replaced(ShapeEnv, "guard_or_defer_runtime_assert", assert_),
        replaced(ShapeEnv, "_log_guard", log),
    )


def overhearing_sizes(overhear: Callable[[str, Any, Any], None]) -> Patch:
    """`overhear` gets the name and the operands of each comparison, `max` and `min`, before SymPy simplifies it."""

    def watched(name: str) -> Patch:
        def operate(original: Any, left: Any, right: Any) -> Any:
            if isinstance(right, int | torch.SymInt):
                overhear(name, symbols.term_of(left), symbols.term_of(right))
            return original(left, right)

        return replaced(torch.SymInt, f"__{name}__", operate)

    return _together(*map(watched, (*_COMPARISONS, "sym_max", "sym_min")))


def comparing_floats(compare: Callable[[str, Any, Any], Any]) -> Patch:
    """`compare` gets the name and the operands of each comparison of floats. With None it leaves that to SymPy."""

    def watched(name: str) -> Patch:
        def operate(original: Any, left: Any, right: Any) -> Any:
            result = compare(name, left, right)
            return original(left, right) if result is None else result

        return replaced(torch.SymFloat, f"__{name}__", operate)

    truth = replaced(torch.SymFloat, "__bool__", lambda _, number: bool(number != 0))
    return _together(*map(watched, _COMPARISONS), truth)


def keeping_formulas_exact_and_short() -> Patch:
    """SymPy would take `n * 0.1 * 3` for `n * 0.30000000000000004`, and not see that a padded size is a multiple."""

    def kept(name: str, function: Any) -> Patch:
        def operate(original: Any, left: Any, right: Any) -> Any:
            result = original(left, right)
            if result is left or result is right:
                return result
            if result.pytype is float:
                result._expr, result._expr_cache = function(left.expr, right.expr), None
            elif (multiple := symbols.as_a_multiple(result._expr)) is not None:
                result._expr, result._expr_cache, result._optimized_summation = multiple, None, False
            return result

        return replaced(SymNode, name, operate)

    def has_floats(original: Any, term: Any) -> bool:
        """PyTorch cannot write these as nodes again, and should not: they stay as Python computed them."""
        return original(term) or any(x.is_Function and not x.is_integer for x in sympy.preorder_traversal(term))

    subtract = kept("_sub", lambda left, right: symbols.FloatAdd(left, -right))
    return _together(
        kept("_add", symbols.FloatAdd),
        subtract,
        kept("_mul", symbols.FloatMul),
        replaced(symbolic_shapes, "_has_uninterpretable_sympy_function", has_floats),
    )


def abbreviating_rounded_sizes(variables: Callable[[], dict[Any, Any]], may_add: bool) -> Patch:
    """A size that is rounded from floats gets a symbol of its own, which `variables` then defines.

    After an image is resized to fit, SymPy would take minutes over the formulas of all later sizes.
    """

    def rounded(original: Any, number: Any) -> Any:
        result, known = original(number), variables()
        if not (isinstance(result, SymNode) and result.pytype is int and result.expr.free_symbols <= known.keys()):
            return result
        formula = result.expr.xreplace(known)
        if symbols.is_long(formula):
            symbol = next((x for x, meaning in known.items() if meaning == formula), None)
            if symbol is not None or may_add:
                known[symbols.rename(result, symbol)] = formula
        return result

    return _together(*(replaced(SymNode, name, rounded) for name in ("_trunc", "_floor", "_ceil")))


def hiding_idle_autocast() -> Patch:
    """Capture would move the body of an `autocast` that changes nothing into a graph where no condition can look."""
    hidden: list[bool] = []

    def enter(original: Any, context: Any) -> Any:
        hidden.append(not context._enabled and not torch.is_autocast_enabled(context.device))
        with torch._C.DisableTorchFunction() if hidden[-1] else contextlib.nullcontext():
            return original(context)

    def leave(original: Any, context: Any, *error: Any) -> Any:
        with torch._C.DisableTorchFunction() if hidden.pop() else contextlib.nullcontext():
            return original(context, *error)

    return _together(replaced(torch.autocast, "__enter__", enter), replaced(torch.autocast, "__exit__", leave))


def converting_modules_by_ops() -> Patch:
    """`module.to(...)` within `forward` would assign to each parameter's `.data`, which capture cannot trace."""

    def apply(_: Any, module: torch.nn.Module, convert: Callable[[Any], Any], recurse: bool = True) -> Any:
        for member in module.modules() if recurse else [module]:
            for held in (member._parameters, member._buffers):
                held.update({name: convert(x) for name, x in held.items() if x is not None})
        return module

    return replaced(torch.nn.Module, "_apply", apply)


def interpreting_torchscript() -> Patch:
    """If a module is shared, the tracer wraps every module to tell its paths apart. That breaks a scripted one."""

    def start(original: Any, tracer: Any, root: torch.nn.Module) -> None:
        original(tracer, root)
        tracer.enable_attr_proxy &= not any(isinstance(x, torch.jit.ScriptModule) for x in root.modules())

    calls = (replaced(kind, "__call__", script.call) for kind in (torch.ScriptMethod, torch._C.ScriptFunction))
    return _together(replaced(proxy_tensor._ModuleStackTracer, "__init__", start), *calls)


def in_place_of_control_flow(cond: Callable[..., Any], while_loop: Callable[..., Any]) -> Patch:
    """PyTorch would trace their functions with Dynamo, where none of our rewrites reach."""
    return _together(redirected(torch.cond, cond), redirected(torch.while_loop, while_loop))


def leaving_attributes_alone() -> Patch:
    """PyTorch puts a module's attributes back as copies, which others who hold the originals would not see."""
    return replaced(_trace, "_detect_attribute_assignment", lambda *_: contextlib.nullcontext())


def without_the_solver() -> Patch:
    """It refuses a model whose guards narrow a dynamic size, and is slow. The file checks those instead."""
    return replaced(_trace, "produce_guards_and_solve_constraints", lambda *args, **kwargs: None)


def tracing_gradients() -> Patch:
    """Within, capture records ops below autograd, where it sees those of a backward pass and all that they read."""
    settings = {"pre_dispatch": False, "decomposition_table": UNTRANSLATED_GRADIENTS}

    def unless_it_guards_the_flag(original: Any) -> bool:
        """MACE leaves `requires_grad_` to its caller while it is compiled. The caller of a file cannot set it."""
        asker = sys._getframe(2)
        sets_it = any("requires_grad_" in code.co_names for code in bytecode.with_inner(asker.f_code))
        return original() and not (sets_it and frames.is_the_models(asker))

    return _together(
        replaced(_trace, "make_fx", lambda make_fx, *args, **kwargs: make_fx(*args, **kwargs | settings)),
        *(replaced(torch.compiler, name, unless_it_guards_the_flag) for name in ("is_compiling", "is_exporting")),
    )


class _HeldStream:
    """A stream that holds back what one thread writes."""

    def __init__(self, stream: Any) -> None:
        self.held, self._stream, self._thread = io.StringIO(), stream, threading.get_ident()

    def write(self, text: str) -> int:
        return (self.held if threading.get_ident() == self._thread else self._stream).write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def release(self) -> None:
        """A handler of logs that was made in the meantime goes on writing here."""
        self._thread = 0


@contextlib.contextmanager
def silent_unless_it_succeeds() -> Iterator[None]:
    """PyTorch prints and logs the graph that it gives up on."""

    def handle(original: Any, logger: logging.Logger, record: logging.LogRecord) -> None:
        if logger.name.partition(".")[0] != "torch":
            original(logger, record)

    with LOCK, replaced(logging.Logger, "handle", handle):
        stream = _HeldStream(sys.stderr)
        with contextlib.redirect_stderr(stream), contextlib.ExitStack() as stack:
            stack.callback(stream.release)
            yield
    sys.stderr.write(stream.held.getvalue())


# Translation


def taking_formulas_for_sizes() -> Patch:
    """Capture may give a slice a new size, for which a later trace finds a formula. PyTorch then raises."""

    def rebind(original: Any, environment: Any, node: Node, result: Any) -> None:
        bindings = node.meta.get("unbacked_bindings") or {}
        for symbol, place in list(bindings.items()):
            size = pytree.key_get(result, place) if node.target is torch.ops.aten.slice.Tensor else None
            if isinstance(size, torch.SymInt) and size.node.hint is None and not size.node._expr.is_Atom:
                environment._eliminate_unbacked(symbol, size.node._expr)
                del bindings[symbol]
        original(environment, node, result)

    return replaced(symbolic_shapes, "rebind_unbacked", rebind)


def decomposing(overloads: set[Any], decompositions: Callable[[Any, Any], Mapping[Any, Any]]) -> Patch:
    """`decompositions` gets the exporter's table, and one that has these overloads too. Its entries win."""

    def table(original: Any, translated: set[Any]) -> Any:
        of_pytorch = original(translated - overloads)
        usual = {op: function for op, function in of_pytorch.items() if op not in translated}
        return usual | {op: x for op, x in decompositions(usual, of_pytorch).items() if op in overloads}

    return replaced(_decomp, "create_onnx_friendly_decomposition_table", table)


def remembering_numbers() -> Patch:
    """Within, a float32 constant that the exporter makes of a Python float keeps that, for `python_number`."""

    def constant(original: Any, known: Any, number: Any, dtype: Any, opset: Any) -> Any:
        value = original(known, number, dtype, opset)
        if isinstance(number, float) and dtype.name == "FLOAT":
            value.meta[_NUMBER] = number
        return value

    return replaced(_building, "_get_or_create_constant", constant)


def python_number(value: Any) -> float | None:
    return value.meta.get(_NUMBER)


def before_assertions_go(read: Callable[[Any], None]) -> Patch:
    """`read` gets the decomposed graph module while that still has its assertions."""

    def remove(original: Any, module: torch.fx.GraphModule) -> Any:
        read(module)
        return original(module)

    return replaced(_fx_passes, "remove_assertion_nodes", remove)


def around_translation(before: Callable[[ExportedProgram], None], after: Callable[[Any], None]) -> Patch:
    """`before` gets the decomposed program. `after` gets the ONNX model, which the optimizer has not yet seen."""

    def translate(original: Any, decomposed: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        before(decomposed)
        program = original(decomposed, *args, **kwargs)
        after(program.model)
        return program

    return replaced(_core, "_exported_program_to_onnx_program", translate)


def before_verification(finish: Callable[[Any], None]) -> Patch:
    """Have the exporter call `finish` on its ONNX model before it checks and runs that, as `verify=True` asks."""

    def check_model(original: Any, model: Any) -> None:
        finish(model)
        original(model)

    return replaced(_core.onnxscript_apis, "check_model", check_model)


def exact_identities() -> Patch:
    """Within, the optimizer takes only 0 for 0 and 1 for 1. It would drop `x + 1e-9` and `x * 1.000005`."""
    thread, sample = threading.get_ident(), _pattern_ir.Constant(0)

    def tolerance(name: str) -> Any:
        def read(pattern: Any) -> float:
            return 0.0 if pattern.value in (0, 1) and threading.get_ident() == thread else vars(pattern)[name]

        getattr(sample, name)  # a pattern holds it, and not its class
        exact = property(read, lambda pattern, given: vars(pattern).update({name: given}))
        return mock.patch.object(_pattern_ir.Constant, name, exact, create=True)

    return _together(tolerance("_rel_tol"), tolerance("_abs_tol"))


def keeping_shapes_within_branches() -> Patch:
    """The optimizer gives an Identity's input the shape of its output. Within an If, that may hold only there."""

    def fold(original: Any, node: Any, *args: Any) -> Any:
        (given,), (result,) = node.inputs, node.outputs
        if given is not None and given.graph is not node.graph and given.shape is not None:
            result.shape = given.shape
        return original(node, *args)

    (evaluator,) = _constant_folding.registry.op_evaluators["", "Identity"]
    return replaced(evaluator, "function", fold)


def naming_new_constants_apart() -> Patch:
    """Two rewrites of one value, as of `x.clamp(0, 1).relu()`, give their constants one name. Then one is lost."""
    numbers = itertools.count()

    def rewrite(original: Any, rule: Any, model: Any, host: Any, *args: Any, **kwargs: Any) -> Any:
        replacement = original(rule, model, host, *args, **kwargs)
        for constant in replacement.new_initializers if replacement else ():
            if constant.name in getattr(host, "initializers", ()):
                constant.name = f"{constant.name}_again_{next(numbers)}"
        return replacement

    return replaced(_rewrite_rule.RewriteRule, "try_rewrite", rewrite)


def matching_in_linear_time() -> Patch:
    """For a pattern with several results, the matcher lists the whole graph before it looks at the node in hand."""

    def rewrite(original: Any, rule: Any, model: Any, host: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        wanted = rule._target_pattern.output_nodes[0].op_identifier()
        return None if wanted and wanted[1] != node.op_type else original(rule, model, host, node, *args, **kwargs)

    return replaced(_rewrite_rule.RewriteRule, "try_rewrite", rewrite)


def quiet_about_constant_results() -> Patch:
    """The optimizer warns of each constant that a branch returns or a sequence holds. There is nothing to fix."""
    loggers = initializer_deduplication.logger, _constant_folding.logger
    return _together(*(replaced(logger, "handle", lambda *_: None) for logger in loggers))


def _cached_torchlib() -> Any:
    build = functools.cache(_registration.ONNXRegistry.from_torchlib)

    def from_torchlib(*args: Any, **kwargs: Any) -> Any:
        registry = copy.copy(build(*args, **kwargs))
        registry.functions = {target: list(found) for target, found in registry.functions.items()}
        return registry

    return mock.patch.object(_registration.ONNXRegistry, "from_torchlib", staticmethod(from_torchlib))


def remembering_torchlib() -> Patch:
    """For many exports in a row. Most of a small one goes to parsing torchlib's source, and to listing torch's ops."""
    listed_once = functools.cache(export_utils._materialize_cpp_cia_ops)
    return _together(_cached_torchlib(), replaced(export_utils, "_materialize_cpp_cia_ops", lambda _: listed_once()))


@functools.cache
def remember_torchlib() -> None:
    """For the rest of the process, as tests and tools want it."""
    with LOCK:
        _cached_torchlib().start()
