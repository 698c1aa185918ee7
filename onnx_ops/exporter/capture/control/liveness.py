"""Which of a function's variables may still be read after each statement. The others need not leave a loop."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Iterator, Sequence

Names = frozenset[str]
Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def in_scope(*roots: ast.AST) -> Iterator[ast.AST]:
    """These nodes and those within, but not what is within a function or a class."""
    for node in roots:
        yield node
        if not isinstance(node, Function | ast.ClassDef):
            yield from in_scope(*ast.iter_child_nodes(node))


def assigned(*roots: ast.AST) -> Names:
    nodes = list(in_scope(*roots))
    of_comprehensions = {x for node in nodes if isinstance(node, ast.comprehension) for x in ast.walk(node.target)}
    return frozenset(name for node in nodes if node not in of_comprehensions and (name := _bound_by(node)))


def _bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Store() | ast.Del()) | ast.MatchMapping(rest=name):
            return name
        case ast.alias(name, alias):
            return alias or name.partition(".")[0]
        case (
            ast.FunctionDef()
            | ast.AsyncFunctionDef()
            | ast.ClassDef()
            | ast.ExceptHandler()
            | ast.MatchAs()
            | ast.MatchStar()
        ):
            return node.name
    return None


def _always_assigned(statement: ast.stmt) -> Names:
    """Of one that holds no others. An assignment within an expression may be skipped."""
    match statement:
        case ast.Assign(targets):
            return assigned(*targets)
        case ast.AnnAssign(target, value=ast.expr()):
            return assigned(target)
        case ast.Import() | ast.ImportFrom() | ast.FunctionDef() | ast.ClassDef():
            return assigned(statement)
    return frozenset()


def _read(node: ast.AST) -> Names:
    if isinstance(node, ast.Name):
        return frozenset() if isinstance(node.ctx, ast.Store) else frozenset([node.id])
    found = frozenset[str]().union(*map(_read, ast.iter_child_nodes(node)))
    if isinstance(node, Comprehension):
        return found - assigned(*(x.target for x in node.generators)) | _read(node.generators[0].iter)
    if isinstance(node, Function):
        return found - {x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg)} | _read(node.args)
    return found | assigned(node.target) if isinstance(node, ast.AugAssign) else found


@dataclasses.dataclass(frozen=True)
class _Jumps:
    """What is live where each kind of jump leads."""

    broken: Names = frozenset()
    continued: Names = frozenset()
    raised: Names = frozenset()

    def to(self, kind: type) -> Names:
        return self.broken if kind is ast.Break else self.continued if kind is ast.Continue else frozenset()


class Liveness:
    def __init__(self, function: ast.FunctionDef) -> None:
        nodes = list(in_scope(*function.body))
        closures = [x for x in nodes if isinstance(x, Function | ast.ClassDef | ast.GeneratorExp)]
        declared = [x for x in ast.walk(function) if isinstance(x, ast.Global | ast.Nonlocal)]
        self.always = frozenset[str]().union(*map(_read, closures), *(x.names for x in declared))
        self.after: dict[ast.stmt, Names] = {}  # by whichever way it is left
        self.between_iterations: dict[ast.stmt, Names] = {}
        self.after_the_last: dict[ast.AST, Names] = {}  # iteration
        self._before_all(function.body, frozenset(), _Jumps())

    def _before_all(self, statements: Sequence[ast.stmt], live: Names, jumps: _Jumps) -> Names:
        for statement in reversed(statements):
            live |= jumps.raised | self.always
            self.after[statement] = live.union(*map(jumps.to, set(map(type, in_scope(statement)))))
            live = self._before(statement, live, jumps)
        return live | jumps.raised | self.always

    def _before(self, statement: ast.stmt, live: Names, jumps: _Jumps) -> Names:
        match statement:
            case ast.Return() | ast.Raise() | ast.Break() | ast.Continue():
                return _read(statement) | jumps.to(type(statement))
            case ast.If(test, body, orelse):
                return _read(test) | self._before_all(body, live, jumps) | self._before_all(orelse, live, jumps)
            case ast.For() | ast.While():
                return self._before_a_loop(statement, live, jumps)
            case ast.With(items, body):
                return self._before_all(body, live, jumps).union(*map(_read, items))
            case ast.Try() | ast.TryStar() | ast.Match() | ast.AsyncFor() | ast.AsyncWith():
                return self._before_any(statement, live, jumps)
        return live - _always_assigned(statement) | _read(statement)

    def _before_a_loop(self, loop: ast.For | ast.While, live: Names, jumps: _Jumps) -> Names:
        ending = self._before_all(loop.orelse, live, jumps) | live
        head = ending | _read(loop.test if isinstance(loop, ast.While) else loop.target)
        while True:
            start = self._before_all(loop.body, head, _Jumps(live, head, jumps.raised))
            start -= assigned(loop.target) if isinstance(loop, ast.For) else frozenset()
            if start <= head:
                self.between_iterations[loop], self.after_the_last[loop] = head, ending
                return head | _read(loop.iter) if isinstance(loop, ast.For) else head
            head |= start

    def _before_any(self, statement: ast.stmt, live: Names, jumps: _Jumps) -> Names:
        """Such as a `try`, whose parts may follow each other from anywhere."""
        live |= _read(statement) | jumps.raised
        parts = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
        blocks = [getattr(part, field, []) for part in parts for field in ("body", "orelse", "finalbody")]
        return live.union(*(self._before_all(x, live, dataclasses.replace(jumps, raised=live)) for x in blocks))
