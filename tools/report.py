"""A benchmark's figures as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence

from tools.measure import Figures

Table = Mapping[str, Mapping[str, Figures]]


ANCHOR = "PyTorch"  # the faster of eager PyTorch and torch.compile


def _figures(row: Mapping[str, Figures], name: str) -> Figures:
    if name != ANCHOR:
        return row.get(name, Figures())
    if "compile" not in row:
        return Figures("not run")
    return min((row[way] for way in ("eager", "compile") if row[way].status == "ok"), key=lambda found: found.ms or 0)


def speedup(row: Mapping[str, Figures], name: str, over: str = "torchlib") -> float | None:
    """How many times faster one contender is than another, if both are right."""
    ours, theirs = _figures(row, name), _figures(row, over)
    return theirs.ms / ours.ms if ours.ms and theirs.ms and ours.status == theirs.status == "ok" else None


def mean_speedup(table: Table, name: str, over: str = "torchlib") -> str:
    ratios = [ratio for row in table.values() if (ratio := speedup(row, name, over))]
    return f"{statistics.geometric_mean(ratios):.2f}x" if ratios else ""


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def _columns(table: Table, names: Sequence[str]) -> list[str]:
    return [name for name in names if any(name in row and row[name].status != "not run" for row in table.values())]


def timing(row: Mapping[str, Figures], name: str, over: str) -> str:
    if name not in row:
        return ""
    figures, ratio = row[name], speedup(row, name, over) if name not in (over, "copy") else None
    if figures.ms is None:
        return figures.status
    ms = f"{figures.ms:.3g}" if figures.ms < 1000 else f"{figures.ms:.0f}"
    text = f" ({ratio:.{2 if ratio >= 0.1 else 3}f}x)" if ratio else ""
    return ms + (text if figures.status == "ok" else " **wrong**")


def times(table: Table, ours: Sequence[str], over: str = "torchlib") -> str:
    columns = _columns(table, ["torchlib", *ours, "eager", "compile", "CSR", "copy"])
    rows = [[name, *(timing(row, column, over) for column in columns)] for name, row in table.items()]
    rows.append(
        ["geometric mean", *("" if name in (over, "copy") else mean_speedup(table, name, over) for name in columns)]
    )
    return markdown([f"ms (speed over {over})", *columns], rows)


def costs(table: Table, ours: Sequence[str]) -> str:
    def cell(figures: Figures) -> str:
        graph = f" / {figures.nodes} / {figures.file_kb:.0f}" if figures.nodes else ""
        return figures.status if figures.peak_mb is None else f"{figures.peak_mb:.0f}{graph}"

    columns = _columns(table, ["torchlib", *ours, "eager", "compile"])
    rows = [[name, *(cell(row[column]) for column in columns)] for name, row in table.items()]
    return markdown(["peak MB / nodes / file kB", *columns], rows)


def profiles(name: str, row: Mapping[str, Figures]) -> str:
    slowest = {column: list(figures.profile.items())[:12] for column, figures in row.items() if figures.profile}
    return "\n".join(
        f"{name}, {column}: " + ", ".join(f"{op} {ms:.3f}" for op, ms in ops) for column, ops in slowest.items()
    )


def export_times(table: Table, ours: Sequence[str]) -> str:
    both = [row for row in table.values() if row["torchlib"].nodes]
    seconds = {name: sum(row[name].export_s or 0 for row in both) for name in ["torchlib", *ours]}
    ratios = ", ".join(f"{name} {seconds[name] / seconds['torchlib']:.2f}x" for name in ours if both)
    return f"Export time over torchlib's: {ratios}"


def report(table: Table, ours: Sequence[str]) -> str:
    anchor = ANCHOR if _columns(table, ["compile"]) else "eager"
    means = ", ".join(f"{name} {mean_speedup(table, name)}" for name in ours if _columns(table, ["torchlib"]))
    parts = (
        times(table, ours, anchor),
        f"{ANCHOR} is the faster of eager and compile. " * (anchor == ANCHOR)
        + f"Speed over torchlib: {means or 'not run'}",
        costs(table, ours),
        export_times(table, ours),
    )
    return "\n\n".join(parts)
