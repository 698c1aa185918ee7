"""Write the tables of the README and the docs from the measurements in results/, and the API reference."""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from opinfo.judge import MATCH, REFUSED, UNTRACEABLE
from opinfo.report import FAILURES, fraction
from opinfo.results import PLACE
from opinfo.samples import OPS, REAL_DTYPES
from tools import reference, report
from tools.measure import UNCHECKED, Figures
from tools.report import markdown
from tools.sweep import LIBRARIES, OK
from tools.zoo.workarounds import WORKAROUNDS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), ROOT / "results" / "opinfo.md"]
_TABLE = re.compile(r"(<!-- table: (.*) -->\n)(?s:.*?)(<!-- end -->)")
_DEVICES = ("cpu", "cuda")
_TITLES = {
    "fused": "Message passing",
    "edge_layers": "Layers that compute on edges",
    "dense_layers": "Layers with a Linear on edges",
    "models": "Four other models",
    "networks": "Whole networks with MLPs on edges",
}


def _load(name: str) -> dict[str, Any]:
    return json.loads((ROOT / "results" / f"{name}.json").read_text())


def _figures(device: str, *variants: str) -> report.Table:
    saved = _load(device)
    return {
        f"{variant}, {name}" if len(variants) > 1 else name: {column: Figures(**x) for column, x in row.items()}
        for variant in variants
        for name, row in saved[variant].items()
    }


def _contenders(table: report.Table) -> list[str]:
    ours = ["portable", *_DEVICES, "kernels", f"kernels{UNCHECKED}", "bodies", "opset_24", "optimized"]
    return [name for name in ours if any(name in row for row in table.values())]


def machines() -> str:
    variants = collections.defaultdict(list)
    for device in _DEVICES:
        for key, place in _load(device).items():
            if key.endswith(PLACE):
                variants[(device.upper(), *place.values())].append(f"`{key.removesuffix(PLACE)}`")
    rows = [[*place, ", ".join(names)] for place, names in variants.items()]
    return markdown(["", "Hardware", "Software", "Variants"], rows)


def means(*variants: str) -> str:
    """Each variant is given as `name:baseline`, and several together as `one+other:baseline`."""
    columns = {
        'CPU, `"portable"`': ("cpu", "portable"),
        'CPU, `"cpu"`': ("cpu", "cpu"),
        "CPU, kernels": ("cpu", "kernels"),
        'CUDA, `"portable"`': ("cuda", "portable"),
        'CUDA, `"cuda"`': ("cuda", "cuda"),
        "CUDA, kernels": ("cuda", "kernels"),
    }

    def cell(device: str, contender: str, names: list[str], over: str) -> str:
        return report.mean_speedup(_figures(device, *names), contender, over) if {*names} <= {*_load(device)} else ""

    rows = [
        [f"`{name}`", over, *(cell(*column, name.split("+"), over) for column in columns.values())]
        for name, over in (variant.split(":") for variant in variants)
    ]
    return markdown(["Variant", "Speed over", *columns], rows)


def times(device: str, over: str, *variants: str) -> str:
    return report.times(table := _figures(device, *variants), _contenders(table), over)


def headline(*variants: str) -> str:
    columns = {
        "CPU, standard operators": ("cpu", "portable"),
        "CPU, with the library": ("cpu", "kernels"),
        "CUDA, standard operators": ("cuda", "portable"),
        "CUDA, with the library": ("cuda", "kernels"),
    }

    def cell(device: str, contender: str, variant: str) -> str:
        measured = variant if variant in _load(device) else f"{variant}_large"  # a GPU gets larger networks
        return report.mean_speedup(_figures(device, measured), contender, report.ANCHOR)

    rows = [[_TITLES[variant], *(cell(*column, variant) for column in columns.values())] for variant in variants]
    return markdown(["Speed over PyTorch", *columns], rows)


def memory(device: str, *variants: str) -> str:
    def cell(row: Mapping[str, Figures], name: str) -> str:
        return f"{row[name].ms:.3g} ms, {row[name].peak_mb:.0f} MB"

    tables = {variant: _figures(device, variant) for variant in variants}
    columns = [(variant, name) for variant in variants for name in ("kernels", "eager")]
    rows = [[row, *(cell(tables[variant][row], name) for variant, name in columns)] for row in tables[variants[0]]]
    return markdown(["Time, peak memory", *(f"`{variant}`, {name}" for variant, name in columns)], rows)


def _outcomes(run: str, ops: Iterable[str] = OPS, dtypes: Iterable[str] | None = None) -> collections.Counter[str]:
    saved = _load("opinfo")[run]
    cells = [counts for op in ops for dtype, counts in saved.get(op, {}).items() if not dtypes or dtype in dtypes]
    return sum(map(collections.Counter, cells), collections.Counter())


def _by_op(columns: dict[str, tuple[str, list[str] | None]]) -> str:
    groups = {f"`{op}`": [op] for op in OPS} | {"all": list(OPS)}

    def cell(counts: collections.Counter[str]) -> str:
        return "refused" if counts[REFUSED] and fraction(counts) == "-" else fraction(counts)

    rows = [
        [name, *(cell(_outcomes(run, ops, dtypes)) for run, dtypes in columns.values())] for name, ops in groups.items()
    ]
    return markdown(["op", *columns], rows)


def scores(run: str, theirs: str) -> str:
    return _by_op({"torchlib, float32": (theirs, None)} | {dtype: (run, [dtype]) for dtype in REAL_DTYPES})


def engines(*names: str) -> str:
    return _by_op({name: (name, None) for name in names})


def runs(*names: str) -> str:
    def row(name: str) -> list[str]:
        saved, counts = _load("opinfo")[name], _outcomes(name)
        numbers = counts[MATCH], sum(counts[x] for x in FAILURES), counts[REFUSED], counts[UNTRACEABLE]
        return [
            name,
            f"`{saved['options']}`",
            f"{saved['hardware']}; {saved['software']}",
            *(f"{x:,}" for x in numbers),
        ]

    return markdown(["Run", "Options", "Where", "Match", "Fail", "Refused", "Untraceable"], list(map(row, names)))


def exports() -> str:
    saved = _load("sweep")

    def count(library: str, exporter: str) -> str:
        return f"{sum(row[exporter] == OK for row in saved[library].values())} of {len(saved[library])}"

    rows = [[library, count(library, "stock"), count(library, "ours")] for library in LIBRARIES]
    return markdown(["Models that export and match", "`torch.onnx.export`", "`onnx_ops.export`"], rows)


def sweep(*libraries: str) -> str:
    saved = _load("sweep")
    outcomes = {name: row for library in libraries for name, row in saved[library.replace("_", " ")].items()}
    groups = collections.defaultdict(list)
    for name, row in outcomes.items():
        if row["ours"] == OK:
            groups[row["stock"].split(":")[0]].append(name)
    rows = [["; ".join(names), stock, OK, ""] for stock, names in groups.items()]
    rows += [
        [name, row["stock"].split(":")[0], _as_text(row["ours"]), WORKAROUNDS[name]]
        for name, row in outcomes.items()
        if row["ours"] != OK
    ]
    software = f"Measured with {saved['environment']['software']}."
    return markdown(["Models", "`torch.onnx.export`", "`onnx_ops.export`", "Workaround"], rows) + f"\n\n{software}"


def _as_text(message: str) -> str:
    return re.sub(r"([\\`*_|<>\[\]])", r"\\\1", message)


_MAKERS: list[Callable[..., str]] = [
    machines,
    means,
    times,
    headline,
    memory,
    scores,
    engines,
    runs,
    exports,
    sweep,
    reference.functions,
    reference.fields,
    reference.operators,
]


def filled(page: str) -> str:
    """The page with each table written anew. A comment names the function that makes it, and its arguments."""

    def table(found: re.Match[str]) -> str:
        name, *arguments = found[2].split()
        (maker,) = (maker for maker in _MAKERS if maker.__name__ == name)
        return f"{found[1]}{maker(*arguments)}\n{found[3]}"

    return _TABLE.sub(table, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(filled(path.read_text()))
