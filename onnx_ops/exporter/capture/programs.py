"""What an `ExportedProgram` that the user captured takes for granted. A saved one has lost some of its records."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from onnx_ops.errors import require_support
from onnx_ops.exporter import sizes
from onnx_ops.exporter.assumptions import Assumption, Kind
from onnx_ops.exporter.capture import emptiness, sources
from onnx_ops.exporter.capture.decisions import Outcome
from onnx_ops.exporter.capture.ledger import over_variables
from onnx_ops.exporter.sizes import Sizes
from onnx_ops.exporter.torch_private import frames, graphs, symbols
from onnx_ops.exporter.torch_private.symbols import functions

_RANGES = "as the ExportedProgram's range_constraints say"
_GUARDS = "as the ExportedProgram was captured"


def outcome_of(program: ExportedProgram, declared: Sizes) -> Outcome:
    leaves = [node.meta.get("val") for node in graphs.user_inputs(program)]
    variables, environment = declared.variables_in(leaves), symbols.environment_of(program)
    guards = [*(symbols.guards_of(environment) if environment else ()), *_saved_guards(program, declared)]
    not_empty = emptiness.relied_on(graphs.nodes(program), variables, declared.example)
    assumed = [
        *_assertions(program),
        *_ranges(program, symbols.named_symbols(environment) if environment else set()),
        *(Assumption(condition, Kind.REQUIREMENT, reason=_GUARDS) for condition in declared.equations_in(leaves)),
        *(Assumption(condition, Kind.LIMIT, reason=_GUARDS) for condition in guards),
        *(Assumption(variable >= 1, Kind.LIMIT, place) for variable, place in not_empty),
    ]
    assumed = [_allowing_zero(assumption) for assumption in assumed]
    variables |= {emptiness.allowing_zero(symbol): x for symbol, x in variables.items()}
    return Outcome((), declared.example, program, None, over_variables(assumed, variables), variables)


def _allowing_zero(assumption: Assumption) -> Assumption:
    return Assumption(
        emptiness.allowing_zero(assumption.condition), assumption.kind, assumption.place, assumption.reason
    )


def _ranges(program: ExportedProgram, declared: set[Any]) -> Iterator[Assumption]:
    """Those of numbers from data stand among its assertions too."""
    for term, limits in symbols.ranges_of(program).items():
        if not any(map(symbols.is_from_data, term.free_symbols)):
            kind = Kind.REQUIREMENT if term.free_symbols <= declared else Kind.LIMIT
            yield from (
                Assumption(x, kind, reason=_RANGES) for x in sizes.within(emptiness.allowing_zero(term), *limits)
            )


def _assertions(program: ExportedProgram) -> Iterator[Assumption]:
    for module in graphs.modules(program):
        found = sources.sources_in(module.graph)
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default):
            condition = symbols.first_term_of(node.args[0].meta["val"] if isinstance(node.args[0], Node) else True)
            if condition.free_symbols and not _holds_of_any_selection(condition, found):
                kind = Kind.REQUIREMENT if sources.data_symbols(condition) else Kind.LIMIT
                yield Assumption(condition, kind, frames.recorded_place(node.meta))


def _holds_of_any_selection(condition: Any, found: Mapping[str, sources.Source]) -> bool:
    """Capture asserts that a selection has from none to all of the elements."""
    symbol, *others = condition.free_symbols
    if (
        others
        or not symbols.is_from_data(symbol)
        or str(symbol) not in found
        or found[str(symbol)].axis == sources.CONTENTS
    ):
        return False
    given = [
        x.meta["val"] for x in found[str(symbol)].tensor.all_input_nodes if isinstance(x.meta.get("val"), torch.Tensor)
    ]
    masks = [x.numel() for x in given if x.dtype == torch.bool and isinstance(x.numel(), int)]
    most = math.prod(masks) if masks and len(given) <= 2 else symbols.UNBOUNDED
    return symbols.answer_within(condition, {symbol: (0, most)}) is True


_OPERATORS: dict[Any, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.USub: operator.neg},
    **{ast.FloorDiv: functions.FloorDiv, ast.Mod: functions.PythonMod, ast.Div: functions.FloatTrueDiv},
    **{ast.Eq: sympy.Eq, ast.NotEq: sympy.Ne, ast.Lt: sympy.Lt, ast.LtE: sympy.Le, ast.Gt: sympy.Gt, ast.GtE: sympy.Ge},
    **{ast.And: sympy.And, ast.Or: sympy.Or, ast.Not: sympy.Not, ast.Pow: operator.pow},
    **{
        "max": functions.Max,
        "min": functions.Min,
        "sym_max": functions.Max,
        "sym_min": functions.Min,
        "abs": sympy.Abs,
    },
    **{"trunc": functions.TruncToInt, "floor": functions.FloorToInt, "ceil": functions.CeilToInt},
    **{"round": functions.RoundToInt, "float": functions.ToFloat, "sym_float": functions.ToFloat},
    **dict.fromkeys(("sqrt", "_sym_sqrt"), functions.OpaqueUnaryFn_sqrt),
}


def _saved_guards(program: ExportedProgram, declared: Sizes) -> Iterator[Any]:
    """They are Python's expressions, which are parsed and never run."""
    inputs = symbols.input_sources(program)
    names = {name: x.variable for x in declared.axes if x.axis is None for name in inputs[x.leaf]}
    dynamic = {(x.leaf, x.axis): x.variable for x in declared.axes}
    for leaf, node in enumerate(graphs.user_inputs(program)):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            names |= {
                f"{name}.size()[{axis}]": dynamic.get((leaf, axis), symbols.term_of(size)) for name in inputs[leaf]
            }
    for text in symbols.guards_as_python(program):
        if not re.search(r"\.(stride|storage_offset)\(|\._base", text):
            try:
                yield _term(ast.parse(text, mode="eval").body, names)
            except (KeyError, TypeError, SyntaxError):
                require_support(False, f"the file could not check this guard of the ExportedProgram: {text}")


def _term(tree: ast.AST, names: Mapping[str, Any]) -> Any:
    match tree:
        case ast.Constant(value=bool() | int() | float() as number):
            return sympy.sympify(number)
        case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]):
            return _OPERATORS[type(kind)](_term(left, names), _term(right, names))
        case ast.BoolOp(kind, operands):
            return _OPERATORS[type(kind)](*(_term(x, names) for x in operands))
        case ast.UnaryOp(kind, operand):
            return _OPERATORS[type(kind)](_term(operand, names))
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), operands):
            return _OPERATORS[name](*(_term(x, names) for x in operands))
    return names[ast.unparse(tree)]
