"""Compiling a source file again, with a function and a call of statements.py in place of each site.

    for x in xs:                 def _onnx_ops_body(_onnx_ops_item):
        if x < 0:                    nonlocal total, x
            break                    x = _onnx_ops_item
        total += x                   if x < 0:
                                         return "break", None
                                     total += x
                                 _onnx_ops_exit = _onnx_ops.run_for(SITE, xs, _onnx_ops_body, False)

The variables thus live in cells, which can be read and set from outside. Every line keeps its number.
"""

from __future__ import annotations

import ast
import copy
import dis
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence, Set
from types import CodeType
from typing import Any

from onnx_ops.exporter import bytecode
from onnx_ops.exporter.capture.control.liveness import Function, assigned, in_scope
from onnx_ops.exporter.capture.control.source import Construct, Site, SourceFile, span_of

RUNTIME = "_onnx_ops"  # among the builtins. Every name that we add starts so
IS_SAME = f"{RUNTIME}_is_same"  # likewise: see identity.py
BREAK, CONTINUE, RETURN = "break", "continue", "return"
_JUMPS: dict[type, str] = {ast.Break: BREAK, ast.Continue: CONTINUE, ast.Return: RETURN}
_BODY, _TEST, _ITEM, _EXIT = (f"{RUNTIME}_{name}" for name in ("body", "test", "item", "exit"))


class Transformed:
    """The code of a file's functions, compiled from a new tree in which `is` has become a call."""

    def __init__(self, file: SourceFile, tree: ast.Module, sites: Mapping[Hashable, Site]) -> None:
        self.sites = sites
        tree = ast.fix_missing_locations(_IdentityTests().visit(tree))
        self._old, self._new = (
            _by_identity(compile(x, file.name, "exec", dont_inherit=True)) for x in (file.tree, tree)
        )

    def code_for(self, running: CodeType) -> CodeType | None:
        """None if the file's text is not what this was compiled from."""
        old, new = (found.get(_identity(running), []) for found in (self._old, self._new))
        if not (len(old) == len(new) == 1 and new[0].co_freevars == running.co_freevars):
            return None
        has_pytests_asserts = any("@pytest_ar" in code.co_names for code in bytecode.with_inner(running))
        return new[0] if has_pytests_asserts or list(_meaning(old[0])) == list(_meaning(running)) else None


def with_sites(file: SourceFile, wanted: Set[Site]) -> Transformed:
    """All of its `for` loops and comprehensions are converted, and of its other sites those that are `wanted`."""
    transformer = _Transformer(file, wanted)
    return Transformed(file, transformer.rewritten(file.tree), transformer.sites)


@functools.lru_cache(maxsize=64)
def without_sites(file: SourceFile) -> Transformed:
    return Transformed(file, ast.parse(file.text), {})


def _identity(code: CodeType) -> Hashable:
    return code.co_name, code.co_firstlineno, code.co_varnames[: code.co_argcount]


def _by_identity(module: CodeType) -> dict[Hashable, list[CodeType]]:
    found: dict[Hashable, list[CodeType]] = {}
    for code in bytecode.with_inner(module):
        found.setdefault(_identity(code), []).append(code)
    return found


def _meaning(code: CodeType) -> Iterator[Any]:
    """Without what depends on the rest of the module, which a notebook compiles statement by statement."""
    for step in bytecode.instructions(code):
        if isinstance(step.argval, CodeType):
            yield from _meaning(step.argval)
        elif step.opname != "PUSH_NULL":
            is_a_jump = step.opcode in dis.hasjrel
            argument = step.argval if isinstance(step.argval, frozenset) else repr(step.argval)
            yield step.opname.replace("METHOD", "ATTR"), None if is_a_jump else argument


def _filled(template: str, origin: ast.AST, **parts: Any) -> list[Any]:
    """The template's statements at the start of `origin`. A part is an expression, or a list of statements."""

    class Filler(ast.NodeTransformer):
        def visit_Expr(self, node: ast.Expr) -> Any:
            part = parts.get(getattr(node.value, "id", ""))
            return part if isinstance(part, list) else self.generic_visit(node)

        def visit_Name(self, node: ast.Name) -> Any:
            return parts.get(node.id, node)

    tree = ast.parse(template)
    for node in ast.walk(tree):
        vars(node).update(
            zip(("lineno", "col_offset", "end_lineno", "end_col_offset"), span_of(origin)[:2] * 2, strict=True)
        )
    return Filler().visit(tree).body


class _IdentityTests(ast.NodeTransformer):
    def visit_Compare(self, node: ast.Compare) -> Any:
        self.generic_visit(node)
        operands, kinds = [node.left, *node.comparators], list(map(type, node.ops))
        is_negated = kinds == [ast.IsNot]
        is_with_none = any(isinstance(x, ast.Constant) and x.value is None for x in operands)
        if is_with_none or not (is_negated or set(kinds) == {ast.Is}):
            return node
        call = _filled(f"{IS_SAME}()", node)[0].value
        call.args = operands
        return _filled("not CALL", node, CALL=call)[0].value if is_negated else call


class _Exits(ast.NodeTransformer):
    """Turns each jump out of a body into a result of its function."""

    def __init__(self) -> None:
        self.found: set[str] = set()
        self._depth = 0

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, Function | ast.ClassDef | ast.expr):
            return node
        kind = _JUMPS.get(type(node))
        if kind == RETURN or (kind and not self._depth):
            self.found.add(kind)
            return _filled(f"return {kind!r}, VALUE", node, VALUE=getattr(node, "value", None) or ast.Constant(None))[0]
        if isinstance(node, ast.For | ast.While):
            self._depth += 1
            node.body = list(map(self.visit, node.body))
            self._depth -= 1
            node.orelse = list(map(self.visit, node.orelse))
            return node
        return self.generic_visit(node)


class _Transformer:
    """It makes a new tree, as the sites are those of the old one."""

    def __init__(self, file: SourceFile, wanted: Set[Site]) -> None:
        self.sites: dict[Hashable, Site] = {}
        self._file, self._wanted = file, wanted
        self._scope: ast.AST | None = None
        self._arguments: set[ast.AST] = set()

    def rewritten(self, node: Any) -> Any:
        if isinstance(node, list):
            parts = map(self.rewritten, node)
            return [x for part in parts for x in (part if isinstance(part, list) else [part])]
        if not isinstance(node, ast.AST):
            return node
        self._arguments.update(node.args[:1] if isinstance(node, ast.Call) else ())
        outer = self._scope
        new: Any = copy.copy(node)
        self._scope = node if isinstance(node, Function | ast.ClassDef) else outer
        for field, value in ast.iter_fields(node):
            setattr(new, field, self.rewritten(value))
        if isinstance(node, ast.For | ast.While | ast.FunctionDef):
            new.body = self._block(Construct.BODY, node, new.body)
        if isinstance(node, ast.FunctionDef):
            new.body = self._declarations(node) + new.body
        self._scope = outer
        if isinstance(node, ast.stmt) and isinstance(outer, ast.FunctionDef):
            return self._block(Construct.STATEMENT, node, self._statement(node, new))
        return self._expression(node, new) if isinstance(node, ast.expr) and isinstance(outer, Function) else new

    def _key(self, construct: Construct, node: ast.AST) -> str | None:
        """The text that names a site to statements.py, if it is to be converted."""
        is_a_for = construct in (Construct.FOR, Construct.COMPREHENSION)
        if not is_a_for and Site(self._file.name, construct, span_of(node)) not in self._wanted:
            return None
        if (site := self._file.site(construct, node, self._scope)) is None:
            return None
        self.sites[key := (self._file.name, construct.name, *site.span)] = site
        return repr(key)

    def _declared(self, kind: Any) -> set[str]:
        assert isinstance(self._scope, ast.FunctionDef)
        return {name for x in in_scope(*self._scope.body) if isinstance(x, kind) for name in x.names}

    def _declarations(self, function: ast.FunctionDef) -> list[ast.stmt]:
        """A variable stays the function's, though its only assignment has moved."""
        lines = [f"global {x}" for x in self._declared(ast.Global)] + [
            f"nonlocal {x}" for x in self._declared(ast.Nonlocal)
        ]
        own = assigned(*function.body) - self._declared(ast.Global | ast.Nonlocal)
        return _filled("\n".join([*lines, *(f"if False: {name} = None" for name in sorted(own))]), function)

    def _function(self, head: str, origin: ast.AST, old: Sequence[ast.AST], new: list[ast.stmt]) -> list[ast.stmt]:
        of_the_module = self._declared(ast.Global)
        lines = [f"    {'global' if x in of_the_module else 'nonlocal'} {x}" for x in sorted(assigned(*old))]
        return _filled("\n".join([f"def {head}:", *lines, "    BODY"]), origin, BODY=new)

    def _statement(self, old: ast.stmt, new: Any) -> list[ast.stmt]:
        if isinstance(old, ast.Global | ast.Nonlocal) or (isinstance(old, ast.AnnAssign) and not old.value):
            return _filled("pass", old)
        if isinstance(old, ast.AnnAssign):  # which a nonlocal name may not have
            return _filled("TARGET = VALUE", old, TARGET=new.target, VALUE=new.value)
        if isinstance(old, ast.For) and (key := self._key(Construct.FOR, old)):
            start = _filled(f"TARGET = {_ITEM}", old, TARGET=new.target)
            return self._loop(old, new, start, f"run_for({key}, ITEMS", ITEMS=new.iter)
        if isinstance(old, ast.While) and (key := self._key(Construct.WHILE, old)):
            test = self._function(f"{_TEST}()", old, [old.test], _filled("return TEST", old, TEST=new.test))
            return test + self._loop(old, new, [], f"run_while({key}, {_TEST}")
        return [new]

    def _loop(
        self, old: ast.For | ast.While, new: Any, start: list[ast.stmt], call: str, **parts: Any
    ) -> list[ast.stmt]:
        exits = _Exits()
        assigning = [*old.body, *([old.target] if isinstance(old, ast.For) else [])]
        body = self._function(f"{_BODY}({_ITEM})", old, assigning, [*start, *map(exits.visit, new.body)])
        lines = [f"{_EXIT} = {RUNTIME}.{call}, {_BODY}, {bool(new.orelse)})", *_following(exits.found & {RETURN})]
        lines += [f"if not {_EXIT}:\n    OTHERWISE"] * bool(new.orelse)
        return body + _filled("\n".join(lines), old, OTHERWISE=new.orelse, **parts)

    def _block(self, construct: Construct, old: Any, new: list[ast.stmt]) -> list[ast.stmt]:
        if not isinstance(self._scope, ast.FunctionDef) or not (key := self._key(construct, old)):
            return new
        exits = _Exits()
        if construct is Construct.BODY:  # to reach its end is to jump
            new = [*new, *_filled("return" if isinstance(old, ast.FunctionDef) else "continue", old)]
        body = self._function(
            f"{_BODY}()", old, old.body if construct is Construct.BODY else [old], list(map(exits.visit, new))
        )
        return body + _filled(
            "\n".join([f"{_EXIT} = {RUNTIME}.run_block({key}, {_BODY})", *_following(exits.found)]), old
        )

    def _expression(self, old: ast.expr, new: Any) -> ast.expr:
        if isinstance(old, ast.Call) and getattr(old.func, "id", None) == "super" and not old.args:
            assert isinstance(self._scope, Function)
            if first := [*self._scope.args.posonlyargs, *self._scope.args.args][:1]:
                new.args = _filled(f"__class__, {first[0].arg}", old)[0].value.elts
        is_consumed = isinstance(old, ast.ListComp) or (isinstance(old, ast.GeneratorExp) and old in self._arguments)
        if is_consumed and (key := self._key(Construct.COMPREHENSION, old)):
            new = self._comprehension(key, new, new.generators)
        if key := self._key(Construct.EXPRESSION, old):
            new = _filled(f"{RUNTIME}.run_block({key}, lambda {_ITEM}=0: ({RETURN!r}, VALUE))[1]", old, VALUE=new)[
                0
            ].value
        return new

    def _comprehension(self, key: str, whole: Any, generators: Sequence[ast.comprehension]) -> ast.expr:
        """Each item gives a list, which is empty if a condition fails."""
        first, *others = generators

        element = self._comprehension(key, whole, others) if others else whole.elt
        step = _filled(f"[ELEMENT for TARGET in [{_ITEM}]]", whole, ELEMENT=element, TARGET=first.target)[0].value
        step.generators[0].ifs = first.ifs
        run = "run_generator" if isinstance(whole, ast.GeneratorExp) else "run_comprehension"
        call = f"{RUNTIME}.{run}({key}, ITEMS, lambda {_ITEM}: STEP, {bool(others)})"
        return _filled(call, whole, ITEMS=first.iter, STEP=step)[0].value


def _following(exits: Set[str]) -> list[str]:
    """The jumps that a body asked for."""
    jumps = {BREAK: "break", CONTINUE: "continue", RETURN: f"return {_EXIT}[1]"}
    return [f"if {_EXIT} and {_EXIT}[0] == {kind!r}: {jumps[kind]}" for kind in sorted(exits)]
