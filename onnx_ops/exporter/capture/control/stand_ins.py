"""Python's own functions, for sequences of an unknown length. On anything else each calls its original."""

from __future__ import annotations

import builtins
import functools
import itertools
import math
import operator
import time
import types
from collections.abc import Callable
from typing import Any

import torch

from onnx_ops.exporter import torch_private
from onnx_ops.exporter.capture import reach, sources
from onnx_ops.exporter.capture.control import context, lists, packing, sequences, statements
from onnx_ops.exporter.capture.control.context import Unconvertible
from onnx_ops.exporter.capture.control.forms import Number
from onnx_ops.exporter.capture.control.lists import Cursor, DynamicList, DynamicTuple, Watch, is_lazy, items_in
from onnx_ops.exporter.capture.control.sequences import Computed, Picked, Product, Progression, Repeated, Zipped
from onnx_ops.exporter.capture.control.statements import Stream
from onnx_ops.exporter.capture.control.transform import BREAK
from onnx_ops.exporter.capture.numbers import stand_in_for
from onnx_ops.exporter.torch_private import symbols

_TICK = 0.001  # seconds
_NOTHING = object()


def _range(*bounds: Any) -> Any:
    if (control := context.active()) is None or not 1 <= len(bounds) <= 3:
        return range(*bounds)
    numbers = list(map(lists.as_an_index, bounds))
    if any(not context.is_static(x) and control.wants(x) for x in numbers):
        return lists.DynamicRange(*([0, *numbers, 1] if len(numbers) == 1 else [*numbers, 1][:3]))
    if is_lazy(plain := range(*map(context.fixed, numbers))):
        context.convert_if_iterating()
    return plain


def _is_worth_keeping(*parts: Any) -> bool:
    """A long range counts only where it is looped over."""
    if not (any(map(is_lazy, parts)) and all(lists.can_be_lazy(x) and not isinstance(x, Stream) for x in parts)):
        return False
    return not all(type(x) is range for x in parts) or context.is_iterating()


def _zip(*parts: Any, strict: bool = False) -> Any:
    if not _is_worth_keeping(*parts):
        return zip(*map(lists.plain_iterable, parts), strict=strict)
    items = list(map(items_in, parts))
    for other in items[1:] if strict else ():
        torch_private.assume(other.length == items[0].length)
    return Cursor(Zipped(items), Watch.over(*parts))


def _enumerate(iterable: Any, start: Any = 0) -> Any:
    def numbered(item: Any) -> list[Any]:
        nonlocal start
        start = start + 1
        return [(start - 1, item)]

    if isinstance(iterable, Stream):
        return Stream(iterable, numbered)
    if not _is_worth_keeping(iterable):
        return enumerate(iterable, start)
    items = items_in(iterable)
    return Cursor(Zipped([Progression(items.length, start), items]), Watch.over(iterable))


def _reversed(sequence: Any) -> Any:
    if lists.has_rows(sequence) or isinstance(sequence, Cursor) or not _is_worth_keeping(sequence):
        return reversed(sequence)
    return Cursor(sequences.backwards(items_in(sequence)), Watch.over(sequence, is_forward=False))


def _iter(*args: Any) -> Any:
    """Even a tensor of few rows gets a cursor, as a converted loop may advance it."""
    is_ours = len(args) == 1 and context.active() and lists.can_be_lazy(args[0]) and type(args[0]) is not range
    if is_ours and (is_lazy(args[0]) or context.is_in_converted_code()):
        return args[0] if isinstance(args[0], Cursor) else Cursor(items_in(args[0]), Watch.over(args[0]))
    return iter(*args)


def _container(plain: type, dynamic: type) -> Callable[..., Any]:
    def stand_in(*args: Any) -> Any:
        if len(args) != 1 or not _is_ours(args):
            return plain(*args)
        elements = lists.as_elements(items_in(args[0]))
        return (dynamic if lists.has_a_segment(elements) else plain)(elements)

    return stand_in


def _is_ours(args: tuple[Any, ...]) -> bool:
    return bool(args) and type(args[0]) is not range and is_lazy(args[0])


def _folded(operate: Callable[[Any, Any], Any], iterable: Any, start: Any) -> Any:
    total = start

    def body(item: Any) -> None:
        nonlocal total
        total = operate(total, item)

    statements.for_each(statements.here(), iterable, body)
    return total


def _sum(*args: Any, **kwargs: Any) -> Any:
    return (
        _folded(operator.add, args[0], kwargs.get("start", (*args, 0)[1])) if _is_ours(args) else sum(*args, **kwargs)
    )


def _reduce(function: Any, *args: Any) -> Any:
    if not _is_ours(args):
        return functools.reduce(function, *args)
    if len(args) == 2:
        return _folded(function, *args)
    if isinstance(args[0], Stream):
        total = _folded(lambda total, item: item if total is _NOTHING else function(total, item), args[0], _NOTHING)
        if total is _NOTHING:
            raise TypeError("reduce() expects a non-empty iterable")
        return total
    return _folded_from_the_first(function, args[0])


def _folded_from_the_first(operate: Callable[[Any, Any], Any], iterable: Any) -> Any:
    elements = DynamicList(lists.as_elements(items_in(iterable)))
    return _folded(operate, elements[1:], elements[0])


def _are_floats_of_sizes(numbers: tuple[Any, ...]) -> bool:
    """Those from data may be NaN, whose comparisons only a branch follows."""
    if not (
        all(isinstance(x, float | torch.SymFloat) for x in numbers)
        and any(isinstance(x, torch.SymFloat) for x in numbers)
    ):
        return False
    return all(
        math.isfinite(x) if isinstance(x, float) else not sources.data_symbols(symbols.term_of(x)) for x in numbers
    )


def _extreme(name: str, beats: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """During capture the builtin is PyTorch's. It takes symbols, but lets any NaN in a tensor win."""

    def better(best: Any, item: Any) -> Any:
        kinds = torch.Tensor | int | float
        if isinstance(best, kinds) and isinstance(item, kinds) and isinstance(wins := beats(item, best), torch.Tensor):
            return torch.where(wins, item, best)
        return getattr(builtins, name)(best, item)

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not args:
            return getattr(builtins, name)(*args, **kwargs)
        if len(args) > 1 and _are_floats_of_sizes(args):
            return functools.reduce(getattr(torch, f"sym_{name}"), args)
        if len(args) == 1 and _is_ours(args):
            return _folded_from_the_first(lambda best, item: item if beats(item, best) else best, args[0])
        items = list(args[0]) if len(args) == 1 else args
        has_a_tensor = any(isinstance(x, torch.Tensor) for x in items)
        return functools.reduce(better, items) if has_a_tensor else getattr(builtins, name)(items)

    return stand_in


def _search(original: Any, wanted: bool) -> Callable[..., Any]:
    def stand_in(*args: Any) -> Any:
        if not _is_ours(args):
            return original(*args)
        found = statements.for_each(
            statements.here(), args[0], lambda x: (BREAK, None) if bool(x) is wanted else None, True
        )
        return (found is not None) is wanted

    return stand_in


def _map(function: Any, *parts: Any) -> Any:
    if not (any(_is_ours((x,)) for x in parts) and all(map(lists.can_be_lazy, parts))):
        return map(function, *map(lists.plain_iterable, parts))
    function = stand_in_for(function)
    if len(parts) == 1:
        return Stream(parts[0], lambda item: [function(item)])
    return Stream(_zip(*parts), lambda items: [function(*items)])


def _product(*parts: Any, repeat: int = 1) -> Any:
    is_dynamic = any(_is_ours((x,)) for x in parts)
    if not (is_dynamic and repeat > 0):
        return itertools.product(*parts, repeat=repeat)
    return Cursor(Product([items_in(x) for x in parts] * repeat))


def _reads_only_its_argument(key: Any) -> bool:
    if not isinstance(key, types.FunctionType):
        return key is None or isinstance(key, operator.itemgetter | operator.attrgetter)
    return not key.__closure__ and reach.names_in(key.__code__).isdisjoint(key.__globals__)


def _groupby(iterable: Any, key: Any = None) -> Any:
    """All keys are computed at once, so nothing that the consumer changes may bear on them."""
    if not _is_ours((iterable,)) or isinstance(iterable, Stream) or not _reads_only_its_argument(key):
        return itertools.groupby(iterable, key)
    items = items_in(iterable).prepared()
    keys = packing.stored(Computed(items.length, lambda position: key(items.at(position))) if key else items)
    if not isinstance(keys.form, Number):
        raise Unconvertible("itertools.groupby needs numbers as its keys")
    (numbers,) = keys.tensors
    places = torch.arange(numbers.shape[0])
    starts = ((places == 0) | (numbers != numbers.index_select(0, (places - 1).clamp(min=0)))).nonzero()[:, 0]
    bounds = torch.cat([starts, starts.new_full((1,), numbers.shape[0])])

    def group(position: Any) -> Any:
        start, stop = (bounds.select(0, position + ahead).item() for ahead in (0, 1))
        return keys.at(start), Cursor(Picked(items, Progression(stop - start, start)))

    return Cursor(Computed(starts.shape[0], group), Watch.over(iterable, is_forward=False))


def _clock(original: Callable[[], float]) -> Callable[[], float]:
    """A time limit must not run out because capture is slow. The file then has none."""

    def stand_in() -> float:
        if (control := context.active()) is None:
            return original()
        control.clock += _TICK
        return control.clock

    return stand_in


def repeated(original: Any, count: Any, other: Any) -> Any:
    """In place of a SymInt's product, for `[x] * n`."""
    if type(other) in (list, tuple) and len(other) == 1 and context.active() and context.current().wants(count):
        dynamic = DynamicList if type(other) is list else DynamicTuple
        return dynamic([lists.Segment(Repeated(context.not_negative(count), other[0]))])
    return original(count, other)


def _of_a_module(module: types.ModuleType, **stand_ins: Any) -> list[tuple[Any, Any]]:
    whole = types.SimpleNamespace(**vars(module) | stand_ins)
    return [(module, whole), *((getattr(module, name), stand_in) for name, stand_in in stand_ins.items())]


STAND_INS: list[tuple[Any, Any]] = [
    *((range, _range), (zip, _zip), (enumerate, _enumerate), (reversed, _reversed), (iter, _iter), (map, _map)),
    *((list, _container(list, DynamicList)), (tuple, _container(tuple, DynamicTuple)), (sum, _sum)),
    *((max, _extreme("max", operator.gt)), (min, _extreme("min", operator.lt))),
    *((any, _search(any, True)), (all, _search(all, False))),
    *_of_a_module(itertools, groupby=_groupby, product=_product),
    *_of_a_module(functools, reduce=_reduce),
    *_of_a_module(time, **{name: _clock(getattr(time, name)) for name in ("time", "perf_counter", "monotonic")}),
]
