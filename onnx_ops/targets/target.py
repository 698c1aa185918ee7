"""What each runtime supports and favours, as data."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

from onnxscript import ir

from onnx_ops.targets import gaps
from onnx_ops.targets.gaps import Widening
from onnx_ops.targets.strategy import Strategy
from onnx_ops.targets.tunings import Tuning

T = ir.DataType
_KERNEL_GAPS = gaps.widening()  # every graph must run on both providers


@dataclasses.dataclass(frozen=True)
class Target:
    """The facts from which a lowering picks its strategy."""

    name: str

    # The devices whose speed counts. A GPU handles an index for each element in parallel, and pays most for
    # each further node. A CPU wants whole rows moved.
    minds_cpu: bool = True
    minds_gpu: bool = True

    # Ability.
    widening: Widening = dataclasses.field(default_factory=lambda: _KERNEL_GAPS)
    missing_types: frozenset[ir.DataType] = frozenset()
    size_limit: tuple[int, int] | None = None  # the most axes and the most elements of any tensor
    has_nonzero: bool = True  # or any other size that depends on the data
    has_reducing_scatter: bool = True
    has_negative_indices: bool = True
    has_long_scatter: bool = True  # more indices along the axis than the data has elements

    # Strategies to take wherever they are valid, so that each can be tested and measured.
    forced: frozenset[str] = frozenset()

    # Further abilities. New fields go last, as callers may give the others by position.
    has_short_index: bool = True  # an index of elements that is smaller than the data off its axis
    longest_sort: int | None = None
    # With static shapes, no node may wait for the device, as that prevents the capture of a CUDA graph.
    is_captured: bool = False

    tuning: Tuning = dataclasses.field(default_factory=Tuning)

    has_tensor_scatter: bool = True  # from opset 24
    has_safe_is_nan: bool = True  # without AVX-512, OpenVINO's may overwrite an operand that later nodes read
    # Facts of the model in hand, which `export` and `optimize` fill in.
    opset: int = 18
    has_kernels: bool = False

    is_onnx_runtime: bool = True  # or else an engine of its own, which has neither providers nor our kernels
    has_if: bool = True  # whose sides may differ in their sizes

    # `optimize` sets it for a node with no fault to mend, which must not become several scatters.
    spares_scatters: bool = False

    # It has no float64, no Loop and none of our kernels, and lowering/webgpu.py spells round its other gaps.
    is_webgpu: bool = False

    can_fail: bool = True  # a run, when a check does not hold
    wants_checks: bool = True  # as the caller of `export` or `optimize` says

    def __post_init__(self) -> None:
        object.__setattr__(self, "forced", frozenset(map(Strategy, self.forced)))

    @property
    def providers(self) -> tuple[str, ...]:
        """Those of ONNX Runtime that must run its graphs, with the likeliest first."""
        if not self.is_onnx_runtime:
            return ()
        return ("webgpu", "cpu") if self.is_webgpu else ("cpu", "cuda") if self.minds_cpu else ("cuda", "cpu")

    @property
    def is_for_cuda(self) -> bool:
        """Whether only the speed of ONNX Runtime's CUDA provider counts."""
        return self.providers[:1] == ("cuda",)

    @property
    def has_checks(self) -> bool:
        return self.can_fail and self.wants_checks

    @property
    def has_buckets(self) -> bool:
        """Which take a Loop, and sizes that depend on the data."""
        return self.has_nonzero and not self.is_webgpu

    @property
    def can_have_kernels(self) -> bool:
        return self.is_onnx_runtime and not self.is_webgpu

    def wide(self, operator: str, dtype: ir.DataType) -> ir.DataType:
        """The type in which `operator` handles values of `dtype`."""
        return self.widening.get(operator, {}).get(dtype, dtype)


TARGETS = {
    target.name: target
    for target in (
        Target("portable", has_short_index=False, has_safe_is_nan=False),
        Target("cpu", minds_gpu=False, tuning=Tuning(splice_share=64)),
        Target("cuda", minds_cpu=False, is_captured=True, tuning=Tuning(count_width=64)),
        Target(
            "tensorrt",
            minds_cpu=False,
            widening={
                **_KERNEL_GAPS,
                "Where": {**_KERNEL_GAPS["Where"], T.BOOL: T.INT32},
                "ScatterElements": {T.BOOL: T.INT32},
                "ScatterND": {T.BOOL: T.INT32},
            },
            missing_types=frozenset({T.DOUBLE, T.INT8, T.UINT8, T.INT16, T.UINT16, T.UINT32, T.UINT64}),
            size_limit=(8, 2**31 - 1),
            longest_sort=3840,
            is_onnx_runtime=False,
            has_if=False,
            can_fail=False,
            has_nonzero=False,
            has_reducing_scatter=False,
            has_negative_indices=False,
            has_long_scatter=False,
            has_tensor_scatter=False,
            tuning=Tuning(most_unrolled=0),
        ),
        Target(
            "webgpu",
            minds_cpu=False,
            widening={**_KERNEL_GAPS, "Where": {**_KERNEL_GAPS["Where"], T.BOOL: T.INT32}, "GatherND": {}},
            is_captured=True,
            has_tensor_scatter=False,
            is_webgpu=True,
            # Each thread of its CumSum adds up all that comes before it.
            tuning=Tuning(longest_count=1024, count_width=256),
        ),
    )
}

_current = contextvars.ContextVar("onnx_ops target", default=TARGETS["portable"])


def resolve(target: str | Target, kernels: bool = False, checks: bool = True) -> Target:
    if not isinstance(target, Target) and target not in TARGETS:
        raise ValueError(f"unknown target {target!r}: choose from {', '.join(TARGETS)}")
    found = target if isinstance(target, Target) else TARGETS[target]
    if kernels and not found.can_have_kernels:
        raise ValueError(
            f"the kernels are for ONNX Runtime on a CPU or CUDA, not for target {found.name!r}: leave one of them out"
        )
    found = dataclasses.replace(found, has_kernels=True) if kernels else found
    return found if checks else dataclasses.replace(found, wants_checks=False)


def current() -> Target:
    """The target of the translation in progress."""
    return _current.get()


def tuning() -> Tuning:
    return current().tuning


@contextlib.contextmanager
def selected(target: str | Target) -> Iterator[None]:
    token = _current.set(resolve(target))
    try:
        yield
    finally:
        _current.reset(token)
