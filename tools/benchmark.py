"""Time onnx_ops, torchlib, eager PyTorch and torch.compile in one process, and print Markdown tables."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import logging
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import onnx
import torch

import onnx_ops
from onnx_ops import runtime
from onnx_ops.exporter.torch_private.patches import remember_torchlib
from onnx_ops.targets import TARGETS, Settings
from opinfo import results
from tools.caches import CACHES
from tools.layers import DENSE_LAYERS, EDGE_LAYERS, MOLECULES, OTHER_LAYERS, WIDE_MESSAGES
from tools.loops import LOOPS
from tools.measure import UNCHECKED, WITHOUT_LIBRARY, Figures, Rival, exported, keep_freed_pages, measure
from tools.models import EXPERTS, MODELS
from tools.networks import NETWORKS
from tools.ordinary import ORDINARY
from tools.pipelines import FUSED, HARD_ORDERS, OTHER_GRAPHS, PIPELINES, neighbour_sum, prebuilt_product
from tools.points import FORCE_FIELDS, SEARCHES
from tools.report import profiles, report
from tools.workloads import WORKLOADS, Case, Workload, aggregations


@dataclasses.dataclass(frozen=True)
class Variant:
    workloads: Mapping[str, Workload]
    scale: float = 1
    dynamic: Literal["no", "lengths", "all"] = "no"
    dtype: torch.dtype = torch.float32
    with_torchlib: bool = True
    with_compile: bool = True
    in_place: bool = False
    is_whole: bool = False  # it goes through `onnx_ops.export`, and not through the table alone

    def case(self, name: str) -> Case:
        torch.manual_seed(0)
        body, inputs = self.workloads[name](self.scale)
        return body, tuple(x.to(self.dtype) if x.is_floating_point() else x for x in inputs)

    def dynamic_axes(self, name: str) -> list[list[int]] | None:
        """The "lengths" are each input's first axis and those that grow with the scale. Feature sizes stay static."""
        if self.dynamic == "no":
            return None
        small, large = (self.workloads[name](scale)[1] for scale in (0.02, 0.2))
        return [
            [axis for axis in range(a.ndim) if self.dynamic == "all" or axis == 0 or a.shape[axis] != b.shape[axis]]
            for a, b in zip(small, large, strict=True)
        ]


VARIANTS = {
    "static": Variant(WORKLOADS),
    "dynamic": Variant(WORKLOADS, dynamic="lengths"),
    "symbolic": Variant(WORKLOADS, dynamic="all"),
    "float16": Variant(WORKLOADS, dtype=torch.float16),
    "large": Variant(WORKLOADS, scale=10),
    "tiny": Variant(WORKLOADS, scale=0.001),
    **{spread: Variant(aggregations(spread)) for spread in ("even", "hubs", "few")},
    "models": Variant(MODELS),
    "experts": Variant(EXPERTS),
    "pipelines": Variant(PIPELINES),
    "pipelines_large": Variant(PIPELINES, scale=10, with_torchlib=False),  # its repeat_interleave would take 60 GB
    "hard_orders": Variant(HARD_ORDERS),
    "ordinary": Variant(ORDINARY),
    "fused": Variant(FUSED),
    "fused_large": Variant(FUSED, scale=10, with_torchlib=False),
    "other_graphs": Variant(OTHER_GRAPHS, with_torchlib=False),
    "edge_layers": Variant(EDGE_LAYERS),
    "dense_layers": Variant(DENSE_LAYERS),
    "other_layers": Variant(OTHER_LAYERS),
    "layers_large": Variant(WIDE_MESSAGES, scale=10, with_torchlib=False),
    "molecules": Variant(MOLECULES, dynamic="lengths"),
    "networks": Variant(NETWORKS, with_torchlib=False, is_whole=True),
    "networks_tenfold": Variant(NETWORKS, scale=10, with_torchlib=False, is_whole=True),
    "networks_large": Variant(NETWORKS, scale=8, with_torchlib=False, is_whole=True),
    "searches": Variant(SEARCHES, with_torchlib=False, with_compile=False, is_whole=True),
    "searches_tenfold": Variant(SEARCHES, scale=10, with_torchlib=False, with_compile=False, is_whole=True),
    "force_fields": Variant(FORCE_FIELDS, dynamic="lengths", with_torchlib=False, with_compile=False, is_whole=True),
    "loops": Variant(LOOPS, dynamic="lengths", with_torchlib=False, with_compile=False, is_whole=True),
    "in_place": Variant(CACHES, in_place=True),
    "in_place_short": Variant(CACHES, scale=0.1, with_torchlib=False, in_place=True),
}
# Contenders that take the provider's own target.
_SPECIAL: dict[str, dict[str, Any]] = {
    "kernels": {"has_kernels": True},
    WITHOUT_LIBRARY: {"has_kernels": True},
    "opset_24": {"opset": 24},
    "optimized": {},
}


def _timed_export(
    case: Case, provider: str, axes: list[list[int]] | None, is_whole: bool, contender: str
) -> tuple[onnx.ModelProto | None, float]:
    name, *forced = contender.replace(UNCHECKED, "").split("+")
    target = Settings(
        TARGETS.get(name, TARGETS[provider]),
        forced=frozenset(forced),
        wants_checks=UNCHECKED not in contender,
        **_SPECIAL.get(name, {}),
    )
    start = time.perf_counter()
    try:
        model = exported(case, None if name in ("torchlib", "optimized") else target, axes, is_whole)
    except torch.onnx.OnnxExporterError:
        return None, time.perf_counter() - start
    return onnx_ops.optimize(model, target=target) if name == "optimized" else model, time.perf_counter() - start


def _rivals(case: Case, with_compile: bool) -> dict[str, Rival]:
    rivals: dict[str, Rival] = {}
    if with_compile:
        torch.compiler.reset()  # or it would soon stop compiling the module that all cases share
        rivals["compile"] = lambda body, inputs: functools.partial(torch.compile(body, dynamic=False), *inputs)
    if case[0] is neighbour_sum:
        rivals["CSR"] = lambda _, inputs: prebuilt_product(*inputs)
    return rivals


def _rounded(figures: Figures) -> dict[str, Any]:
    fields = {name: x for name, x in dataclasses.asdict(figures).items() if x is not None}
    return {name: float(f"{x:.4g}") if isinstance(x, float) else x for name, x in fields.items()}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.benchmark", description=__doc__)
    parser.add_argument("--provider", choices=runtime.PROVIDERS, default="cpu")
    parser.add_argument("--variant", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    targets = f'default: portable and the provider; also {", ".join(_SPECIAL)}; "cpu+splice" forces a strategy'
    targets += f', and "cpu{UNCHECKED}" has checks=False'
    parser.add_argument("--target", nargs="+", help=targets)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="time torch.compile")
    parser.add_argument("-k", nargs="+", default=[""], help="only workloads whose name contains one of these")
    parser.add_argument("--no-torchlib", action="store_true", help="leave out PyTorch's own translations")
    parser.add_argument("--threads", type=int, nargs="+", default=[2], help="several give a row for each")
    parser.add_argument("--profile", action="store_true", help="print the time of each operator")
    parser.add_argument("--json", type=Path, help="also save the figures, for tools.tables and tools.chart")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    ours = args.target or ["portable", args.provider]
    if unknown := [name for name in ours if name.replace(UNCHECKED, "").split("+")[0] not in TARGETS | _SPECIAL]:
        parser.error(f"unknown target {unknown[0]!r}: choose from {', '.join([*TARGETS, *_SPECIAL])}")
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    runtime.onnxruntime().set_default_logger_severity(4)
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    keep_freed_pages()
    remember_torchlib()
    for axes in (None, [[0], [0]]):  # the first export of each kind pays for imports
        exported(VARIANTS["tiny"].case("read_rows"), "portable", axes)

    tables: dict[str, dict[str, dict[str, Figures]]] = {}
    for title in args.variant:
        variant, table = VARIANTS[title], tables.setdefault(title, {})
        for name in (name for name in variant.workloads if any(text in name for text in args.k)):
            case, axes = variant.case(name), variant.dynamic_axes(name)
            export = functools.partial(_timed_export, case, args.provider, axes, variant.in_place or variant.is_whole)
            export(ours[0])  # fills PyTorch's caches, or the first contender would pay
            columns = ["torchlib", *ours] if variant.with_torchlib and not args.no_torchlib else ours
            models = {column: export(column) for column in columns}
            for threads in args.threads:
                torch.set_num_threads(threads)
                label = f"{name}{results.THREADS}{threads}" if len(args.threads) > 1 else name
                row = measure(
                    case,
                    models,
                    args.provider,
                    args.profile,
                    _rivals(case, args.compile and variant.with_compile),
                    variant.in_place,
                )
                table[label] = {"torchlib": Figures("not run")} | row
                if args.profile:
                    print(profiles(label, row))
        if table:
            print(f"\n## {title}\n\n{report(table, ours)}\n", flush=True)
        if args.json and table:
            saved = {
                name: {column: _rounded(figures) for column, figures in row.items()} for name, row in table.items()
            }
            results.save(args.json, {f"{title}{results.PLACE}": results.environment(args.provider), title: saved})
    return int(any(row[name].status != "ok" for table in tables.values() for row in table.values() for name in ours))


if __name__ == "__main__":
    raise SystemExit(main())
