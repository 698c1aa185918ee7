"""The symbols that stand for sizes and numbers during capture, and what capture knows and assumes about them."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch
from torch._dynamo.source import EphemeralSource
from torch.export import Dim, ExportedProgram
from torch.export import dynamic_shapes as shapes_of_export
from torch.fx.experimental.symbolic_shapes import canonicalize_bool_expr
from torch.onnx._internal.exporter import _dynamic_shapes
from torch.utils import _pytree as pytree
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.symbol import SymT, make_symbol, symbol_is_type
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

__all__ = ["UNBOUNDED", "canonical", "functions"]

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool
Ranges = Mapping[Any, tuple[Any, Any]]
UNBOUNDED = int_oo
canonical = canonicalize_bool_expr
_LONG = 16  # operations and operands in a formula
_FIRST_ABBREVIATION = 1000  # capture's own symbols for sizes have lower numbers


class _Rounded(sympy.Function):
    """One operation on floats. SymPy would reorder it with its neighbours, and so change how the result is rounded."""

    is_real = True

    @classmethod
    def eval(cls, left: Any, right: Any) -> Any:
        return sympy.Float(cls.operate(float(left), float(right))) if left.is_Number and right.is_Number else None


class FloatAdd(_Rounded):
    operate, _torch_handler_name = staticmethod(float.__add__), "add"


class FloatMul(_Rounded):
    operate, _torch_handler_name = staticmethod(float.__mul__), "mul"


def as_a_multiple(total: Any) -> Any:
    """`n + -n % 4` as `4 * ((n + 3) // 4)`, and `n - n % 4` as `4 * (n // 4)`. None for any other sum."""
    remainders = functions.Mod | functions.PythonMod
    for term in total.args if total.is_Add else ():
        sign, remainder = term.as_coeff_Mul()
        if not (isinstance(remainder, remainders) and remainder.args[1].is_Integer and remainder.args[1] > 0):
            continue
        dividend, step = remainder.args
        inner = [
            x for x in dividend.atoms(functions.Mod, functions.PythonMod) if dividend == step - x and x.args[1] == step
        ]
        dividend = -inner[0].args[0] if inner else dividend  # as in `(4 - n % 4) % 4`
        if (total - term + sign * dividend).is_Integer:
            rounded = -functions.FloorDiv(step - 1 - dividend, step) if sign > 0 else functions.FloorDiv(dividend, step)
            return total - term + sign * dividend - sign * step * rounded
    return None


def is_long(term: Any) -> bool:
    return sum(1 for _ in itertools.islice(sympy.preorder_traversal(term), _LONG)) == _LONG


def rename(node: Any, symbol: Any) -> Any:
    """Let this symbol, or for None a new one, take the place of a SymNode's formula. Returns the symbol."""
    environment = node.shape_env
    if symbol is None:
        symbol = make_symbol(SymT.SIZE, _FIRST_ABBREVIATION + len(environment.backed_var_to_val), integer=True)
        environment.backed_var_to_val[symbol] = sympy.Integer(node.hint)
        environment.var_to_sources[symbol] = [EphemeralSource(str(symbol))]
    if symbol not in environment.var_to_range:
        environment.var_to_range[symbol] = ValueRanges.unknown_int()
        environment.var_to_range_sloc[symbol] = next(iter(environment.var_to_range_sloc.values()))
    node._expr, node._expr_cache = symbol, None
    return symbol


def term_of(number: Any) -> Any:
    """As capture has it by now, with one symbol in place of all that it takes for equal."""
    return number.node.expr if isinstance(number, Symbolic) else sympy.sympify(number)


def first_term_of(number: Any) -> Any:
    """As it was when the number was made."""
    return number.node._expr if isinstance(number, Symbolic) else sympy.sympify(number)


def names_of(number: Any) -> set[str]:
    """That of the symbol that a number was given, and that of the one which capture may have put in its place."""
    if isinstance(number, torch.SymBool):  # which is written as a comparison of a symbol with 1
        return {str(x) for term in (first_term_of(number), term_of(number)) for x in term.free_symbols}
    terms = (first_term_of(number), term_of(number)) if isinstance(number, Symbolic) else ()
    return {term.name for term in terms if term.is_Symbol}


def is_from_data(symbol: Any) -> bool:
    return symbol_is_type(symbol, (SymT.UNBACKED_INT, SymT.UNBACKED_FLOAT))


def is_a_float_from_data(symbol: Any) -> bool:
    return symbol_is_type(symbol, SymT.UNBACKED_FLOAT)


def answer_within(condition: Any, ranges: Ranges) -> bool | None:
    """The answer, if it is certain while the symbols keep to these ranges."""
    bounds = bound_sympy(condition, {x: ValueRanges(*limits) for x, limits in ranges.items()})
    return bool(bounds.lower) if bounds.is_singleton() else None


@dataclasses.dataclass(frozen=True)
class Question:
    """A condition on sizes or data that capture is about to decide."""

    condition: Any
    _environment: Any

    @property
    def is_on_data(self) -> bool:
        return any(map(is_from_data, self.condition.free_symbols))

    def known_answer(self) -> bool | None:
        known = self._environment._maybe_evaluate_static(self.condition)
        return None if known is None else bool(known)

    def ranges(self) -> dict[Any, tuple[Any, Any]]:
        """The least and the greatest value of each integer in it."""
        known = self._environment.var_to_range
        return {x: (known[x].lower, known[x].upper) for x in self.condition.free_symbols if x.is_integer}

    def answer_within(self, ranges: Ranges) -> bool | None:
        return answer_within(self.condition, self.ranges() | dict(ranges))

    def watch(self) -> Callable[[], bool]:
        """A way to ask, later, whether capture has since learnt more of the symbols that it has by now."""
        spans, replacements = self._environment.var_to_range, self._environment.replacements
        known = {x: (span, replacements.get(x)) for x, span in spans.items()}
        return lambda: any((spans[x], replacements.get(x)) != known[x] for x in known)

    def assume(self, condition: Any) -> None:
        self._environment.guard_or_defer_runtime_assert(condition, "onnx_ops checks this when the model runs")


def environment_of(program: ExportedProgram) -> Any:
    """Its ShapeEnv, or None if it has no fake tensors."""
    values = pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes])
    found = (x.node if isinstance(x, Symbolic) else getattr(x, "fake_mode", None) for x in values)
    return next((holder.shape_env for holder in found if holder is not None), None)


def guards_of(environment: Any) -> list[Any]:
    """Those that have not become a range or a replacement."""
    deferred = [entry.expr for entries in environment.deferred_runtime_asserts.values() for entry in entries]
    return [*(guard.expr for guard in environment.guards), *deferred]


def inputs_in_hand() -> list[Any]:
    """During non-strict capture: the fakes of the tensors and the dynamic integers among the arguments."""
    environment: Any = torch._guards.TracingContext.get().fake_mode
    return [tracked.fake for tracked in environment.shape_env.tracked_fakes]


def ranges_of(program: ExportedProgram) -> dict[Any, tuple[Any, Any]]:
    return {term: (span.lower, span.upper) for term, span in program.range_constraints.items()}


def range_of(size: torch.SymInt) -> tuple[Any, Any]:
    span = size.node.shape_env.bound_sympy(size.node.expr)
    return span.lower, span.upper


def named_symbols(environment: Any) -> set[Any]:
    """Those that stand for a `Dim`, whose range is then the user's. A saved program has forgotten them."""
    named = environment.source_name_to_debug_name
    return {x for x, sources in environment.var_to_sources.items() if any(source.name in named for source in sources)}


def guards_as_python(program: ExportedProgram) -> list[str]:
    """What a program that was saved keeps of its guards, such as `L['x'].size()[0] % 4 != 0`."""
    return list(program._guards_code)


def input_sources(program: ExportedProgram) -> list[set[str]]:
    """The ways in which those guards may name each leaf of the arguments. `inputs_0` is an entry of `*inputs`."""
    args, kwargs = pytree.tree_unflatten(range(program.call_spec.in_spec.num_leaves), program.call_spec.in_spec)
    signature = program.module_call_graph[0].signature
    names = (signature and signature.forward_arg_names) or [f"args_{place}" for place in range(len(args))]
    found = pytree.tree_flatten_with_path(dict(zip(names, args, strict=False)) | kwargs)[0]
    paths = {leaf: f"L{pytree.keystr(path)}" for path, leaf in found}
    starred = re.compile(r"^L\['(\w+)_(\d+)'\]")
    return [{path, starred.sub(r"L['\1'][\2]", path), f"L['flat_args'][{leaf}]"} for leaf, path in paths.items()]


def merged_with_data(size: torch.SymInt) -> set[str]:
    """The symbols that stand in for a size that depends on the data, among those of this size's capture."""
    environment = size.node.shape_env
    merged = [
        replacement
        for symbol, replacement in environment.replacements.items()
        if environment.is_unbacked_symint(symbol) and symbol not in environment.unbacked_renamings
    ]
    return {str(symbol) for replacement in merged for symbol in replacement.free_symbols}


def forget_pending_sizes(program: ExportedProgram) -> None:
    """A failed translation leaves sizes behind, which the next trace of the program would trip over."""
    if environment := environment_of(program):
        environment.pending_fresh_unbacked_symbols.clear()


def map_dynamic_shapes(change: Callable[[Any, Any, Any], Any], model: Any, args: Any, kwargs: Any, shapes: Any) -> Any:
    """New `dynamic_shapes`, with `change(path, leaf, what was said of it)` for each leaf of the arguments."""
    named = shapes_of_export._combine_args(model, args, kwargs)
    if not isinstance(shapes, dict):
        if len(shapes) != len(named):
            raise ValueError(f"dynamic_shapes has {len(shapes)} entries, but the arguments are {list(named)}")
        shapes = dict(zip(named, shapes, strict=True))
    return shapes_of_export._tree_map_with_path(change, named, shapes, tree_name="inputs")


def is_dynamic(dim: Any) -> bool:
    is_a_hint = isinstance(dim, type(Dim.AUTO))
    return isinstance(dim, str | Dim) or (is_a_hint and dim.type != Dim.STATIC.type)


def is_automatic(dim: Any) -> bool:
    """Whether the user leaves it to capture to make this size static."""
    return isinstance(dim, type(Dim.AUTO)) and dim.type == Dim.AUTO.type


def declared_axes(dynamic_shapes: Any) -> list[tuple[list[Any], dict[int, Any]]]:
    """For each input in `dynamic_shapes`, the keys that lead to it and what was said of each axis."""
    flat, structure = _dynamic_shapes._flatten_dynamic_shapes_to_axes(dynamic_shapes or {})
    paths = pytree.tree_flatten_with_path(pytree.tree_unflatten(range(len(flat)), structure))[0]
    return [
        ([getattr(step, "key", getattr(step, "idx", None)) for step in path], by_axis(axes))
        for (path, _), axes in zip(paths, flat, strict=True)
    ]


def by_axis(axes: Any) -> dict[int, Any]:
    return dict(axes) if isinstance(axes, dict) else dict(enumerate(axes)) if isinstance(axes, list | tuple) else {}
