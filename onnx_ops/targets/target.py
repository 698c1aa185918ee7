"""What each runtime supports and favours, as data."""

from __future__ import annotations

import dataclasses

from onnxscript import ir

from onnx_ops.targets import gaps
from onnx_ops.targets.gaps import Widening
from onnx_ops.targets.tunings import Tuning

T = ir.DataType
_KERNEL_GAPS = gaps.widening()  # every graph must run on both providers


@dataclasses.dataclass(frozen=True)
class Target:
    """What a runtime supports, and what is fast on it. `TARGETS` holds one for each name that `target=` takes.

    Every field but the name is a keyword. To change one, use `dataclasses.replace`.

    Attributes:
        name: What messages call it.
        providers: ONNX Runtime's execution providers that must run the graphs, with the likeliest first. Other
            engines have none.
        minds_cpu, minds_gpu: The devices whose speed counts. A GPU handles an index for each element in parallel,
            and pays most for each further node. A CPU is fastest when whole rows are moved.
        is_captured: Whether graphs with static shapes avoid nodes that wait for the device, as a CUDA graph needs.
        tuning: The sizes at which one translation becomes faster than another.
        widening: For each operator, the dtypes that it lacks and the wider ones to use instead.
        missing_types: The dtypes that the runtime lacks altogether.
        has_64_bits: Whether its integer arithmetic keeps all 64 bits.
        size_limit: The most axes and the most elements of any tensor.
        longest_sort: The longest axis that TopK can sort.
        has_if, has_loop: Whether it has Loop, and an If whose branches may differ in their sizes.
        can_fail: Whether a run can end with an error, which the run-time checks need.
        has_nonzero: Whether it has NonZero, and other operators with data-dependent sizes.
        has_reducing_scatter, has_negative_indices: Whether its scatters take a reduction, and its indices a sign.
        has_long_scatter: Whether a scatter may have more indices along its axis than the data has elements.
        has_short_index: Whether the index of GatherElements may be smaller than the data in the other axes.
        has_tensor_scatter: Whether it has TensorScatter, from opset 24.
        has_integer_sort: Whether TopK takes integers.
        has_empty_product: Whether MatMul takes an empty shared axis.
        has_safe_is_nan: Whether IsNaN leaves its operand alone. Without AVX-512, OpenVINO's may overwrite it.
        lacks_many_kernels: Whether operators such as Or and Mod must be written with others, as on WebGPU.
    """

    name: str
    _: dataclasses.KW_ONLY

    providers: tuple[str, ...] = ("cpu", "cuda")

    minds_cpu: bool = True
    minds_gpu: bool = True
    is_captured: bool = False
    tuning: Tuning = dataclasses.field(default_factory=Tuning)

    widening: Widening = dataclasses.field(default_factory=lambda: _KERNEL_GAPS)
    missing_types: frozenset[ir.DataType] = frozenset()
    has_64_bits: bool = True
    size_limit: tuple[int, int] | None = None
    longest_sort: int | None = None

    has_if: bool = True
    has_loop: bool = True
    can_fail: bool = True

    has_nonzero: bool = True
    has_reducing_scatter: bool = True
    has_negative_indices: bool = True
    has_long_scatter: bool = True
    has_short_index: bool = True
    has_tensor_scatter: bool = True
    has_integer_sort: bool = True
    has_empty_product: bool = True
    has_safe_is_nan: bool = True
    lacks_many_kernels: bool = False

    @property
    def is_onnx_runtime(self) -> bool:
        return bool(self.providers)

    @property
    def is_for_cuda(self) -> bool:
        """Whether only the speed of ONNX Runtime's CUDA provider counts."""
        return self.providers[:1] == ("cuda",)

    @property
    def is_safe_on_cuda(self) -> bool:
        """The others leave a bad index to the provider, may hang a scatter with a NaN, or may swap a sort's ties."""
        return "cuda" in self.providers and self.minds_gpu

    @property
    def has_buckets(self) -> bool:
        """Whether it can group rows by destination, which takes a Loop and data-dependent sizes."""
        return self.has_nonzero and self.has_loop

    @property
    def can_have_kernels(self) -> bool:
        return self.is_onnx_runtime and set(self.providers) <= {"cpu", "cuda"}

    def wide(self, operator: str, dtype: ir.DataType) -> ir.DataType:
        """The type in which `operator` handles values of `dtype`."""
        return self.widening.get(operator, {}).get(dtype, dtype)


TARGETS = {
    target.name: target
    for target in (
        Target("portable", has_short_index=False, has_safe_is_nan=False),
        Target("cpu", minds_gpu=False, tuning=Tuning(splice_share=64, widest_fused_product=128)),
        Target("cuda", providers=("cuda", "cpu"), minds_cpu=False, is_captured=True, tuning=Tuning(count_width=64)),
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
            providers=(),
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
            providers=("webgpu", "cpu"),
            has_64_bits=False,
            has_loop=False,
            has_integer_sort=False,
            has_empty_product=False,
            lacks_many_kernels=True,
            # Each thread of its CumSum adds up all that comes before it.
            tuning=Tuning(longest_count=1024, count_width=256),
        ),
    )
}
