"""Conditions on sizes. What is certain is settled at translation, and the rest is checked when the model runs.

ONNX has no assertion. A check is a Reshape of one element, to a shape that fits only if the condition holds. That fails
on every device. It yields a zero, which goes into the shape of a tensor that the result needs, or optimizers would
remove the check.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import operator
from collections.abc import Container, Hashable, Iterator, Sequence

from onnx_ops import targets
from onnx_ops.errors import require
from onnx_ops.graph import emit, nodes
from onnx_ops.graph.expression import (
    BOOL,
    INT32,
    INT64,
    Dim,
    Shape,
    Tensor,
    ancestors,
    at_most,
    binary,
    constant,
    exceeds,
    is_size,
    may_match,
    measure,
    vector,
)

_zeros: contextvars.ContextVar[dict[Hashable, Tensor]] = contextvars.ContextVar("onnx_ops checks")


def ensure(holds: Tensor, cause: str, key: Hashable = None) -> None:
    """Fail the run unless a one-element condition holds. Checks with the same `key` are made once."""
    if targets.settings().has_checks:
        _zeros.get().setdefault(holds if key is None else key, zero_if(holds, cause))


def checked(x: Tensor, holds: Tensor, cause: str) -> Tensor:
    """`ensure`, for a condition on the values of `x`. No node that reads the result is given bad ones."""
    if not targets.settings().has_checks:
        return x
    ensure(holds, cause)
    return after(x, _zeros.get()[holds])


def zero_if(holds: Tensor, cause: str) -> Tensor:
    """A zero as int64[1], whose node fails unless a one-element condition holds."""
    # The optimizer would work out a single length by itself.
    shape = emit.where(emit.reshape(holds, (1,)), constant([1, 1]), constant([2, 2]))
    square = Tensor(INT64, (1, 1), "Reshape", (constant([0]), shape), label=cause, note=nodes.CHECK)
    return measure(square, 0) - 1  # with a GPU, a size is on the host already


def adopt(bypassed: Tensor) -> None:
    """Take over the checks of the call that made an argument, for a result that no longer needs that argument."""
    _zeros.get().update({zero: zero for zero in bypassed.history.checks} if bypassed.history else {})


def ensure_equal(left: Shape, right: Shape, cause: str) -> None:
    require(may_match(left, right), cause)
    for a, b in zip(left, right, strict=True):
        if a != b:
            ensure(_compared(a).equals(_compared(b)), cause, frozenset((a, b)))


def _compared(dim: Dim) -> Tensor:
    """TVM folds a comparison with a Shape that depends on the data to false. It computes a Size when it runs."""
    number = vector([dim])
    found = number.inputs[0] if number.op == "Shape" else None
    source = (
        found.inputs[0]
        if found is not None and found.op == "NonZero"
        else found
        if found is not None and found.op == "Range"
        else None
    )
    return Tensor(INT64, (), "Size", (found,)) if source is not None and source.rank == 1 else number


def ensure_at_most(dim: Dim, limit: Dim, cause: str) -> None:
    require(not exceeds(dim, limit), cause)
    if not at_most(dim, limit):
        ensure(binary("LessOrEqual", vector([dim]), vector([limit]), BOOL), cause, ("at most", dim, limit))


def ensure_broadcasts(shape: Shape, whole: Shape, cause: str) -> None:
    """Each size must be 1 or that of `whole`. Expand alone would also let `whole` give way."""
    for dim, length in zip(shape, whole, strict=True):
        if isinstance(dim, int):
            ensure_equal((dim,), (1 if dim == 1 else length,), cause)
        elif dim != length:
            ensure(
                _compared(dim).equals(1) | _compared(dim).equals(_compared(length)), cause, ("broadcasts", dim, length)
            )


@contextlib.contextmanager
def collected() -> Iterator[dict[Hashable, Tensor]]:
    """The zeros of the checks that are made within."""
    zeros: dict[Hashable, Tensor] = {}
    token = _zeros.set(zeros)
    try:
        yield zeros
    finally:
        _zeros.reset(token)


def threaded(
    results: Sequence[Tensor], zeros: Sequence[Tensor], recorded: Container[Tensor] = ()
) -> dict[Tensor, Tensor]:
    """Tensors that the results need, each with an equal one to use in its place that waits for the checks."""
    if not zeros:
        return {}
    zero = functools.reduce(operator.add, zeros)
    earlier = set(ancestors([zero], lambda x: x not in recorded))
    earlier |= {x for x in ancestors(results, lambda x: x not in recorded) if x in recorded}
    carriers = dict.fromkeys(_carrier(result, earlier, is_size(zero)) for result in results)
    return {carrier: after(carrier, zero) for carrier in carriers}


def reshaped_after(x: Tensor, zeros: Sequence[Tensor]) -> Tensor:
    """`x`, once the checks have passed. Unlike `threaded`, this keeps them within the branch that computes `x`."""
    sizes = functools.reduce(operator.add, zeros, vector(x.shape))
    return Tensor(x.dtype, x.shape, "Reshape", (x, sizes), {"allowzero": 1})


def _carrier(result: Tensor, earlier: set[Tensor], on_sizes: bool) -> Tensor:
    """The smallest index or mask that can wait for the checks, or failing that the result itself.

    One that the checks read comes first, so that they fail before any node is given its bad values.
    """
    if (
        result.op == "Slice"
        and on_sizes
        and result.inputs[1] is not None
        and earlier.isdisjoint((result, result.inputs[1]))
    ):
        return result.inputs[1]
    # A size will not do: the optimizer replaces those that it can infer.
    later = ancestors([result], lambda x: x not in earlier and not is_size(x))
    found = [x for x in later if x.dtype in (INT64, INT32, BOOL) and (x.value is not None or x in earlier)]
    found = [x for x in found if not is_size(x) and x.numel != 0 and not x.holds_sizes]

    def preference(x: Tensor) -> tuple[bool, int, int]:
        return x not in earlier, x.rank, x.numel if isinstance(x.numel, int) else emit.END

    return min(found, key=preference, default=result)


def after(x: Tensor, zero: Tensor) -> Tensor:
    """A tensor equal to `x` that needs this zero. It shares the buffer of `x`, unless that only holds a few sizes."""
    if x.dtype == INT64 and x.rank == 1 and is_size(x):
        return x + zero
    # The optimizer would give a constant shape to a Reshape whose result has at most one size that it does not know.
    parts = zero + constant([1, 1]), Tensor(INT64, (x.rank,), "Shape", (x,))
    shape = Tensor(INT64, (x.rank + 2,), "Concat", parts, {"axis": 0})  # both stay, as a function's body knows no ranks
    widened = Tensor(x.dtype, (1, 1, *x.shape), "Reshape", (x, shape), {"allowzero": 1})
    return Tensor(x.dtype, x.shape, "Squeeze", (widened, constant([0, 1])), note=nodes.WAIT)
