"""Compare `export` with eager PyTorch on OpInfo's elementwise ops and reductions. It exits with 1 if one is wrong.

An op may be refused, or fail when it runs. Only an answer that differs counts.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import io
import itertools
import math
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import onnx_ops
from onnx_ops import differences, runtime
from onnx_ops.exporter.arrays import to_array, to_tensor
from onnx_ops.exporter.torch_private import op_infos, pytree
from opinfo.judge import quiet_worker
from opinfo.samples import Sample

RIGHT, WRONG, REFUSED, FAILS = "right", "wrong", "refused", "fails"
_ELEMENTWISE = "UnaryUfuncInfo", "BinaryUfuncInfo"
# Of either kind, though OpInfo does not class them so.
_OTHERS = {
    "cumsum",
    "logcumsumexp",
    "logsumexp",
    "softmax",
    "log_softmax",
    "max",
    "min",
    "aminmax",
    "norm",
    "dot",
    "mv",
}
_OTHERS |= {"clamp", "lerp", "addcmul", "addcdiv", "logaddexp", "logaddexp2", "var_mean", "std_mean", "trace", "mm"}
_OTHERS |= {f"nn.functional.{name}" for name in ("gelu", "glu", "hardswish", "leaky_relu", "normalize", "softmin")}
# They have no translation, and on hard values PyTorch would loop for hours.
_LEFT_OUT = "jiterator", "masked.", "norm.nuc", "_polynomial_"
_MOST_CALLS = 24  # of one op
_MOST_ELEMENTS = 4096  # of one sample
_HARD_FLOATS = [0.0, 1e-30, 1e-10, 1e-5, 0.1, 0.5, 1, 1.5, 2.5, 7, 20, 50, 100, 1e4, 1e10, 1e30, math.inf, math.nan]
_HARD_INTEGERS = [0, 1, 2, 3, 7, 1504, 2**24 + 1, 2**31 + 1, 2**53 + 1, 2**62 + 1]


def _name(op: Any) -> str:
    return ".".join(filter(None, (op.name, op.variant_test_name)))


def ops() -> dict[str, Any]:
    kinds = (*_ELEMENTWISE, "ReductionOpInfo")
    chosen = (op for op in op_infos() if type(op).__name__ in kinds or op.name in _OTHERS)
    return {_name(op): op for op in chosen if not any(word in _name(op) for word in _LEFT_OUT)}


def _hard_values(dtype: torch.dtype, count: int) -> list[torch.Tensor]:
    """Every pairing of them, for `count` operands."""
    positive = _HARD_FLOATS if dtype.is_floating_point else _HARD_INTEGERS
    values = torch.tensor([*positive, *(-x for x in positive)], dtype=dtype)
    return [x.flatten() for x in torch.meshgrid(*[values] * count, indexing="ij")]


def _reference_samples(op: Any, dtype: torch.dtype) -> Iterator[Sample]:
    torch.manual_seed(0)
    for given in op.reference_inputs("cpu", dtype):
        sample = Sample(_name(op), "opinfo", op.op, (given.input, *given.args), given.kwargs)
        if sample.tensors and all(x.numel() <= _MOST_ELEMENTS and not x.is_complex() for x in sample.tensors):
            yield sample


def _as_one(samples: Sequence[Sample], has_hard_values: bool) -> list[torch.Tensor]:
    """The operands of many calls of an elementwise op, as those of one."""
    parts = [[x.flatten() for x in torch.broadcast_tensors(*sample.tensors)] for sample in samples]
    dtypes = {x.dtype for x in parts[0]}
    if has_hard_values and len(dtypes) == 1 and dtypes <= {torch.float32, torch.float64, torch.int64}:
        parts.append(_hard_values(dtypes.pop(), len(parts[0])))
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def _calls(op: Any, dtype: torch.dtype) -> list[tuple[Sample, list[torch.Tensor]]]:
    samples = [sample for sample in _reference_samples(op, dtype) if _answer(sample, sample.tensors) is not None]
    if type(op).__name__ not in _ELEMENTWISE:
        step = 2 * len(samples) // _MOST_CALLS + 1
        return [(sample, operands) for sample in samples[::step] for operands in _with_hard_values(sample)]
    alike = collections.defaultdict(list)
    for sample in samples:
        alike[repr(pytree.tree_map_only(torch.Tensor, lambda x: x.dtype, (sample.args, sample.kwargs)))].append(sample)
    calls = []
    for group in list(alike.values())[:: len(alike) // _MOST_CALLS + 1]:
        with contextlib.suppress(RuntimeError):  # its tensors do not broadcast
            calls.append((group[0], _valid_part(group[0], _as_one(group, True), _as_one(group, False))))
    return calls


def _with_hard_values(sample: Sample) -> list[list[torch.Tensor]]:
    first, *others = operands = [x.contiguous() for x in sample.tensors]
    if first.dtype == torch.int64 and first.ndim % 2:
        return [[first * (2**55 + 1), *others]]
    if first.is_floating_point() and first.numel() > 3:
        places = torch.arange(first.numel()).reshape(first.shape)
        spoiled = (first.masked_fill(places % 3 == 1, x) for x in (math.nan, math.inf, -math.inf))
        return [operands, *([x, *others] for x in (*spoiled, first * 100))]
    return [operands]


def _valid_part(sample: Sample, hard: list[torch.Tensor], plain: list[torch.Tensor]) -> list[torch.Tensor]:
    """PyTorch rejects a whole call for one integer, such as a divisor of 0."""
    choices = hard, [x[hard[-1] != 0] for x in hard], [x[hard[-1] > 0] for x in hard]
    return next((operands for operands in choices if _answer(sample, operands) is not None), plain)


def _answer(sample: Sample, operands: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    try:
        results = sample(*(x.clone() for x in operands))
    except Exception:
        return None
    return results if all(isinstance(x, torch.Tensor) and not x.is_complex() for x in results) else None


def _is_undefined(name: str, want: torch.Tensor, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    """The elements on which PyTorch's own kernels disagree with each other."""
    if name in ("fmod", "remainder", "__rmod__") and len(operands) == 2:  # the vectorised one fails on huge quotients
        return want.isnan() & operands[0].isfinite() & operands[1].isfinite() & (operands[0] * operands[1].sign() != 0)
    if name.startswith(("var_mean", "std_mean")):  # its running mean makes NaN of an infinity
        return want.isnan() & operands[0].isinf().any()
    if name in ("byte", "char", "short", "int", "long") and operands[0].is_floating_point():  # undefined in C++
        return ~((operands[0] > torch.iinfo(want.dtype).min - 1.0) & (operands[0] < float(torch.iinfo(want.dtype).max)))
    if name == "nn.functional.gelu":
        return operands[0] == math.inf
    return operands[0].isnan() if name == "signbit" else torch.zeros_like(want, dtype=torch.bool)


def _difference(name: str, got: torch.Tensor, want: torch.Tensor, operands: Sequence[torch.Tensor], atol: float) -> str:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"got {got.dtype}{list(got.shape)}, expected {want.dtype}{list(want.shape)}"
    if operands[0].shape != want.shape and want.is_floating_point():  # rounding errors of large terms stay in a sum
        atol *= max(1.0, differences.scale(to_array(operands[0])))
    rtol = {torch.float64: 1e-9, torch.float32: 1e-4}.get(want.dtype, 1e-2)
    is_wrong = ~torch.isclose(got, want, rtol, atol, equal_nan=True) if want.is_floating_point() else got != want
    is_wrong &= ~_is_undefined(name, want, operands)
    places = is_wrong.flatten().nonzero()[:, 0]

    def described(place: Any) -> str:
        given = [x.flatten()[place].item() for x in operands if x.shape == want.shape]
        return f"{given or ''} got {got.flatten()[place].item():.9g}, expected {want.flatten()[place].item():.9g}"

    return "; ".join(dict.fromkeys(map(described, places[:: len(places) // 3 + 1])))


def _outcomes(calls: Sequence[tuple[Sample, list[torch.Tensor]]], provider: str, atol: float) -> list[tuple[str, str]]:
    """One export for all the calls. If that or its run fails, the halves are tried apart."""

    def program(*inputs: list[torch.Tensor]) -> list[list[torch.Tensor]]:
        return [sample(*tensors) for (sample, _), tensors in zip(calls, inputs, strict=True)]

    inputs, outcome = tuple([x.clone() for x in operands] for _, operands in calls), REFUSED
    try:
        model = onnx_ops.export(program, inputs, verbose=False, validate=False).model_proto
        outcome, session = FAILS, runtime.session(model.SerializeToString(), provider, threads=1)
        feed = {x.name: to_array(tensor) for x, tensor in zip(model.graph.input, itertools.chain(*inputs), strict=True)}
        results = iter(runtime.run(session, feed))
    except Exception as error:
        if len(calls) == 1 or "no ONNX translation" in str(error):
            return [(outcome, " ".join(str(error).split())[:200])] * len(calls)
        return [x for half in (calls[::2], calls[1::2]) for x in _outcomes(half, provider, atol)]
    found = []
    for sample, operands in calls:
        causes = [
            _difference(sample.op, to_tensor(next(results)), x, operands, atol) for x in _answer(sample, operands) or ()
        ]
        settings = pytree.tree_map_only(torch.Tensor, lambda x: list(x.shape), (sample.args, sample.kwargs))
        found.append((WRONG, f"{settings}: {max(causes)}") if any(causes) else (RIGHT, ""))
    return found


def judged(name: str, dtype: str, provider: str = "cpu", atol: float = 1e-5) -> dict[str, str]:
    """Each outcome that occurs, with the cause of its first."""
    op = ops()[name]
    if getattr(torch, dtype) not in op.supported_dtypes("cpu"):
        return {}
    with contextlib.redirect_stderr(io.StringIO()):
        calls = [call for call in _calls(op, getattr(torch, dtype)) if _answer(*call) is not None]
        return dict(reversed(_outcomes(calls, provider, atol))) if calls else {}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m opinfo.arithmetic", description=__doc__)
    parser.add_argument("--op", nargs="+", choices=ops(), default=list(ops()), metavar="NAME")
    parser.add_argument("--dtype", nargs="+", choices=("float32", "float64", "int64"), default=["float32", "int64"])
    parser.add_argument("--provider", choices=runtime.PROVIDERS, default="cpu")
    parser.add_argument("--atol", type=float, default=1e-5, help="0 shows the digits that small results lose")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take only every Nth op")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    args = parser.parse_args(argv)
    jobs, counts = list(itertools.product(args.op[:: args.every], args.dtype)), collections.Counter[str]()
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn"), quiet_worker) as pool:
        futures = [pool.submit(judged, *job, args.provider, args.atol) for job in jobs]
        for (name, dtype), future in zip(jobs, futures, strict=True):
            outcomes = future.result()
            counts.update([x for x in (WRONG, FAILS, REFUSED, RIGHT) if x in outcomes][:1])
            for outcome in (x for x in (WRONG, FAILS) if x in outcomes):
                print(f"{outcome:6} {name} {dtype}: {outcomes[outcome]}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return int(WRONG in counts)


if __name__ == "__main__":
    raise SystemExit(main())
