"""What converted code calls. Each runs as Python would, unless only the file can know how often or which way."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from onnx_ops.exporter.capture.control import bodies, context, lists, packing, sequences
from onnx_ops.exporter.capture.control.bodies import Peel, Repetition, Tracing
from onnx_ops.exporter.capture.control.context import Unconvertible
from onnx_ops.exporter.capture.control.forms import Form
from onnx_ops.exporter.capture.control.lists import DynamicList, Watch
from onnx_ops.exporter.capture.control.sequences import Items
from onnx_ops.exporter.capture.control.source import Site
from onnx_ops.exporter.capture.control.transform import BREAK, CONTINUE, RETURN
from onnx_ops.exporter.torch_private import frames, symbols

Exit = tuple[str, Any] | None  # how a body was left, and what it returned


@dataclasses.dataclass
class _Verdict:
    """About all paths of a body. Unlike a variable, it is not put back after each."""

    holds: bool


def _site(key: Any) -> Site | None:
    control = context.active()
    return control.conversion.site(key) if control and not frames.is_within_control_flow() else None


def here() -> Site:
    """For a loop of our own, which the model's running line caused."""
    frame = context.models_frame()
    return Site(frame.f_code.co_filename, span=(frame.f_lineno, 0, 0, 0)) if frame else Site("")


def _convert(site: Site, run: Callable[..., Any], body: Any, loop: Repetition | None) -> None:
    if reason := context.current().conversion.refused.get(site):
        raise Unconvertible(reason)
    body = inspect.unwrap(body)  # the model's own, which has the site's variables
    with bodies.tidying_lists():
        Tracing(site, run, dict(zip(body.__code__.co_freevars, body.__closure__ or (), strict=True)), loop).convert()


def _ends(ending: Exit) -> bool:
    return ending is not None and ending[0] != CONTINUE


def _plainly(items: Iterable[Any], body: Callable[[Any], Exit]) -> Exit:
    for item in items:
        if _ends(ending := body(item)):
            return ending
    return None


def _looped(site: Site, step: Callable[[Any], Any], body: Any, loop: Repetition, has_else: bool) -> Exit:
    """`step` gives the body's exit, and whether the loop would otherwise go on."""
    returned: list[Any] = []
    broken: list[None] = []
    can_only_return = _Verdict(loop.count is None and loop.starts is True)

    def run(index: Any) -> Any:
        ending, goes_on = step(index)
        returned.extend([ending[1]] if ending and ending[0] == RETURN else [])
        broken.extend([None] if has_else and ending and ending[0] == BREAK else [])
        can_only_return.holds &= ending[0] == RETURN if ending and _ends(ending) else goes_on is True
        return not _ends(ending) and goes_on

    _convert(site, run, body, loop)
    if (can_only_return.holds and lists.is_lazy(returned)) or lists.items_in(returned).length > 0:
        return RETURN, returned[0]
    return (BREAK, None) if lists.items_in(broken).length > 0 else None


def run_for(key: Any, iterable: Any, body: Callable[[Any], Exit], has_else: bool) -> Exit:
    return _over(_site(key), iterable, body, has_else)


def for_each(site: Site, iterable: Any, body: Callable[[Any], Exit], has_else: bool = False, peeled: int = 0) -> Exit:
    """`peeled` is the number of steps that have run apart, before these items."""
    if isinstance(iterable, Stream):
        return iterable.feed(site, body, has_else)
    items, watches = lists.items_in(iterable), Watch.over(iterable)

    def step(index: Any) -> Any:
        before = [watch.renewed() for watch in watches]
        ending = body(items.at(index))
        for watch in () if _ends(ending) else before:
            watch.require_no_change(peeled + index)
        return ending, True

    try:
        items = items.prepared()
        return _looped(site, step, body, Repetition(items.length, may_be_peeled=not peeled), has_else)
    except Peel:
        refusal = None
    except Unconvertible as error:
        refusal = site, str(error)
    if refusal is None:
        if context.is_empty(items.length):
            return None
        if _ends(ending := step(0)[0]):
            return ending
        others = lists.Cursor(sequences.from_position(items, 1), [watch.renewed() for watch in watches])
        return for_each(site, others, body, has_else, peeled=1)
    context.fixed(items.length, refusal)
    return _plainly(lists.watching(items.plain(), watches, peeled), body)


def _condition(value: Any) -> Any:
    """Its truth, as a tensor or a symbol if it is one."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value
    if isinstance(value, symbols.Symbolic):
        return value if isinstance(value, torch.SymBool) else value != 0
    return bool(value)


def run_while(key: Any, test: Callable[[], Any], body: Callable[[Any], Exit], has_else: bool) -> Exit:
    site = _site(key)
    return while_true(site, test, body, has_else) if site else _while_plainly(test(), test, body)


def _while_plainly(starts: Any, test: Callable[[], Any], body: Callable[[Any], Exit]) -> Exit:
    while starts:
        if _ends(ending := body(None)):
            return ending
        starts = test()
    return None


def while_true(
    site: Site, test: Callable[[], Any], body: Callable[[Any], Exit], has_else: bool = False, may_peel: bool = True
) -> Exit:
    def step(_: Any) -> Any:
        ending = body(None)
        return ending, not _ends(ending) and _condition(test())

    if (starts := _condition(test())) is False:
        return None
    try:
        return _looped(site, step, body, Repetition(starts=starts, may_be_peeled=may_peel), has_else)
    except Peel:
        refusal = None
    except Unconvertible as error:
        refusal = site, str(error)
    if refusal is None:
        if starts is not True and context.holds((~bodies.truth_of(starts)).item()):
            return None
        return ending if _ends(ending := body(None)) else while_true(site, test, body, has_else, may_peel=False)
    with context.running_plainly(*refusal):
        return _while_plainly(starts, test, body)


def run_block(key: Any, body: Callable[[], Exit]) -> Exit:
    site = _site(key)
    return branching(site, body) if site else body()


def branching(site: Site, body: Callable[[], Any]) -> Any:
    """The body's result, whichever of its paths it takes."""
    result = None

    def run(_: None) -> bool:
        nonlocal result
        result = body()
        return True

    has_merged = context.current().has_merged
    if has_merged.get(site, True):
        with contextlib.suppress(Unconvertible):
            _convert(site, run, body, None)
            return result
    has_merged.setdefault(site, False)  # the blocks around it would otherwise try it again for each of their paths
    with context.running_plainly(site):
        return body()


def run_comprehension(key: Any, iterable: Any, step: Callable[[Any], list[Any]], is_nested: bool) -> list[Any]:
    """`step` gives a list of one element or none. With further generators, that element is a list of its own."""
    found: list[Any] = []

    def body(item: Any) -> None:
        for part in step(item):
            if is_nested and lists.is_lazy(part):
                lists.make_dynamic(found)
            found.extend(part) if is_nested else found.append(part)

    run_for(key, iterable, body, False)
    return found


class Stream(lists.Cursor):
    """A generator expression, or a `map`. As in Python, an item is computed only when something asks for it.

    It may have effects, or read what its consumer changes. So it runs within the consumer's loop.
    """

    def __init__(self, source: Any, step: Callable[[Any], list[Any]], is_nested: bool = False) -> None:
        """`step` is as for a comprehension."""
        self._source, self._step, self._is_nested = source, step, is_nested
        self.position, self.watches = 0, []

    def feed(self, site: Site, body: Callable[[Any], Exit], has_else: bool) -> Exit:
        @functools.wraps(body)
        def with_the_step(item: Any) -> Exit:
            for part in self._step(item):
                return _over(here(), part, body, has_else=True) if self._is_nested else body(part)
            return None

        self._use_up()
        return _over(site, self._source, with_the_step, has_else)

    def is_lazy(self) -> bool:
        return True

    def append_to(self, target: list[Any]) -> None:
        self.feed(here(), lambda item: target.append(item), has_else=False)

    def rest(self) -> Items:
        found: list[Any] = []
        self.append_to(found)
        return lists.items_in(found)

    def plain(self) -> Iterator[Any]:
        self._use_up()
        parts = (part for item in lists.plain_iterable(self._source) for part in self._step(item))
        return (x for part in parts for x in lists.plain_iterable(part)) if self._is_nested else parts

    def __next__(self) -> Any:
        if (ending := self.feed(here(), lambda item: (RETURN, item), has_else=False)) is None:
            raise StopIteration
        return ending[1]


def _over(site: Site | None, iterable: Any, body: Callable[[Any], Exit], has_else: bool) -> Exit:
    return for_each(site, iterable, body, has_else) if site and lists.is_lazy(iterable) else _plainly(iterable, body)


def run_generator(key: Any, iterable: Any, step: Callable[[Any], list[Any]], is_nested: bool) -> Iterable[Any]:
    if _site(key) and (lists.is_lazy(iterable) or (is_nested and isinstance(iterable, range | list | tuple))):
        return Stream(iterable, step, is_nested)
    return (x for item in iterable for part in step(item) for x in (part if is_nested else [part]))


def collected(items: Items, form: Form | None) -> packing.Stored:
    """The items, stored by a loop over them."""
    found = DynamicList()

    def run(index: Any) -> bool:
        found.append(items.at(index))
        return True

    body = Tracing(here(), run, {}, Repetition(items.length))
    body.preset(found, form)
    body.convert()
    result = found.items
    assert isinstance(result, packing.Stored)
    return result
