"""The sites in a source file that can be converted, and which of them a frame is running."""

from __future__ import annotations

import ast
import dataclasses
import enum
import functools
import itertools
import linecache
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from onnx_ops.exporter.capture.control import liveness
from onnx_ops.exporter.capture.control.liveness import Liveness, Names, assigned, in_scope
from onnx_ops.exporter.torch_private import frames

# What these mean depends on the frame that runs them.
_SEEING_THE_FRAME = {"locals", "eval", "exec", "_getframe", "currentframe"}
_SUSPENDING = ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith
_REPORTING = {"print", "debug", "info", "warn", "warning", "warning_once", "error", "set_description", "set_postfix"}


class Construct(enum.Enum):
    FOR = enum.auto()
    COMPREHENSION = enum.auto()
    WHILE = enum.auto()
    # Those in which branches can meet again.
    EXPRESSION = enum.auto()
    STATEMENT = enum.auto()
    BODY = enum.auto()  # of a loop or a function


@dataclasses.dataclass(frozen=True)
class Site:
    file: str
    construct: Construct | None = None  # None for a loop of our own
    span: tuple[int, int, int, int] = (0, 0, 0, 0)  # the line and column of its node's start, and those of its end
    temporaries: Names = dataclasses.field(default=frozenset(), compare=False)  # it assigns them, and none outlives it
    private: Names = dataclasses.field(
        default=frozenset(), compare=False
    )  # a loop may carry them, but they end with it
    indexed: Names = dataclasses.field(default=frozenset(), compare=False)  # as in `name[i] = ...`

    @property
    def place(self) -> str:
        return frames.described(self.file, self.span[0])


def span_of(node: ast.AST) -> tuple[int, int, int, int]:
    return tuple(getattr(node, name, 0) for name in ("lineno", "col_offset", "end_lineno", "end_col_offset"))  # type: ignore[return-value]


class SourceFile:
    def __init__(self, name: str, text: str) -> None:
        self.name, self.text, self.tree = name, text, ast.parse(text)
        self._liveness = functools.cache(Liveness)

    def chain_at(self, frame: FrameType) -> list[ast.AST]:
        """The nodes that hold the frame's instruction, from the innermost to its function."""
        positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
        line, last_line, column, last_column = (x or 0 for x in next(positions))

        def within(node: ast.AST) -> Iterator[ast.AST]:
            for child in ast.iter_child_nodes(node):
                span = span_of(child)
                if not span[0]:  # such as the generators of a comprehension
                    yield from within(child)
                elif span[:2] <= (line, column) and (last_line, last_column) <= span[2:]:
                    yield from (child, *within(child))

        chain = list(within(self.tree))
        start = max((place for place, x in enumerate(chain) if isinstance(x, ast.FunctionDef)), default=0)
        return chain[start:][::-1]

    def site(self, construct: Construct, node: ast.AST, function: ast.AST | None) -> Site | None:
        """None if its meaning would change as a function of its own."""
        parts = node.body if construct is Construct.BODY else [node]  # type: ignore[attr-defined]
        is_an_expression = isinstance(node, ast.expr)
        if any(_is_tied_to_its_frame(x, is_an_expression) for x in in_scope(*parts)):
            return None
        if is_an_expression:
            return Site(self.name, construct, span_of(node))
        if not isinstance(function, ast.FunctionDef) or any(map(_sees_the_frame, in_scope(*function.body))):
            return None
        known = self._liveness(function)
        if node is function:
            live = known.always
        else:
            assert isinstance(node, ast.stmt)
            live = known.after[node] if construct is Construct.STATEMENT else known.between_iterations[node]
        private = assigned(*parts) - (
            known.after_the_last[node] if construct in (Construct.FOR, Construct.WHILE) else live
        )
        stored = [x.value for x in in_scope(*parts) if isinstance(x, ast.Subscript) and isinstance(x.ctx, ast.Store)]
        indexed = frozenset(x.id for x in stored if isinstance(x, ast.Name))
        return Site(self.name, construct, span_of(node), assigned(*parts) - live, private, indexed)


def _called_name(node: ast.AST) -> str | None:
    return getattr(node.func, "id", getattr(node.func, "attr", None)) if isinstance(node, ast.Call) else None


def _sees_the_frame(node: ast.AST) -> bool:
    is_a_method = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "eval"
    return _called_name(node) in _SEEING_THE_FRAME and not is_a_method


def _is_tied_to_its_frame(node: ast.AST, in_an_expression: bool) -> bool:
    if isinstance(node, _SUSPENDING) or getattr(node, "is_async", False) or _sees_the_frame(node):
        return True
    return in_an_expression and (isinstance(node, ast.NamedExpr) or _called_name(node) == "super")


@functools.lru_cache(maxsize=64)
def _parsed(name: str, text: str) -> SourceFile | None:
    try:
        return SourceFile(name, text) if text else None
    except SyntaxError:  # it has been edited since
        return None


def of(name: str) -> SourceFile | None:
    return _parsed(name, "".join(linecache.getlines(name)))


def _running(frame: FrameType) -> tuple[SourceFile | None, list[ast.AST]]:
    file = of(frame.f_code.co_filename)
    return file, file.chain_at(frame) if file else []


def is_reporting(frame: FrameType) -> bool:
    """Whether its statement only prints, logs or raises, so that a text which it makes decides nothing."""
    statement = next((x for x in _running(frame)[1] if isinstance(x, ast.stmt)), None)
    if isinstance(statement, ast.Expr):
        return _called_name(statement.value) in _REPORTING
    return isinstance(statement, ast.Raise | ast.Assert)


def is_iterating(frame: FrameType) -> bool:
    """Whether it is at the head of a `for` or of a comprehension."""
    for inner, node in itertools.pairwise([None, *_running(frame)[1]]):
        if isinstance(node, liveness.Comprehension) or (isinstance(node, ast.For) and inner in (None, node.iter)):
            return True
        if isinstance(node, ast.stmt):
            break
    return False


def while_around(frame: FrameType, must_end_it: bool) -> Site | None:
    """The innermost. With `must_end_it`, the frame has to be at a test that can end it."""
    file, chain = _running(frame)
    for place, loop in enumerate(chain):
        if isinstance(loop, ast.While):
            assert file is not None
            return (
                file.site(Construct.WHILE, loop, chain[-1]) if not must_end_it or _can_end(chain[: place + 1]) else None
            )
    return None


def _can_end(chain: Sequence[ast.AST]) -> bool:
    statement = next(x for x in chain if isinstance(x, ast.stmt))
    jumps = (isinstance(x, ast.Break | ast.Return) for x in in_scope(statement))
    return statement is chain[-1] or (isinstance(statement, ast.If) and any(jumps))


def blocks_around(frame: FrameType) -> list[Site]:
    """Those at whose end the sides of a branch might meet again. The innermost comes first."""
    file, chain = _running(frame)
    found: list[tuple[Construct, Any]] = []
    for inner, node in itertools.pairwise([None, *chain]):
        if isinstance(node, ast.For | ast.While | ast.FunctionDef) and inner in node.body:
            found.append((Construct.BODY, node))
        if inner is not None and inner is getattr(node, "elt", None):
            found.append((Construct.EXPRESSION, inner))
        if isinstance(node, ast.IfExp):
            found.append((Construct.EXPRESSION, node))
        if isinstance(node, ast.Lambda):
            found.append((Construct.EXPRESSION, node.body))
            if not frame.f_code.co_name.startswith("_onnx_ops"):  # its caller may be anywhere
                break
        if isinstance(node, ast.stmt) and not isinstance(node, ast.FunctionDef):
            found.append((Construct.STATEMENT, node))
    return [site for construct, node in found if file and (site := file.site(construct, node, chain[-1]))]
