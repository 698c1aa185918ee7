"""Draw speed over torchlib from the files that `tools.benchmark --json` saved, one panel for each."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from matplotlib import pyplot, ticker

from tools.measure import Figures
from tools.report import speedup

_STYLES = {"portable": ("#1f77b4", "o"), "cpu": ("#d95f02", "D"), "cuda": ("#d95f02", "D"), "eager": ("#777777", "x")}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.chart", description=__doc__)
    parser.add_argument("figures", nargs="+", type=Path, help="each file's name is its panel's title")
    parser.add_argument("-o", "--output", type=Path, required=True)
    args = parser.parse_args()
    pyplot.rcParams["svg.fonttype"] = "none"
    size = (2 + 4.5 * len(args.figures), 6)
    figure, panels = pyplot.subplots(
        1, len(args.figures), figsize=size, sharey=True, squeeze=False, layout="constrained"
    )
    for panel, path in zip(panels[0], args.figures, strict=True):
        saved = json.loads(path.read_text())["static"]
        rows = [{name: Figures(**fields) for name, fields in row.items()} for row in saved.values()]
        for name, (color, marker) in _STYLES.items():
            points = [(ratio, y) for y, row in enumerate(rows) if name in row and (ratio := speedup(row, name))]
            if points:
                label = "eager PyTorch" if name == "eager" else f'target="{name}"'
                panel.scatter(*zip(*points, strict=True), color=color, marker=marker, label=label, alpha=0.8, zorder=2)
        for y, row in enumerate(rows):
            if row["torchlib"].status != "ok":
                panel.text(1.1, y, f"torchlib: {row['torchlib'].status}", va="center", style="italic")
        panel.axvline(1, color="black", linewidth=1)
        panel.set(title=path.stem.upper(), xscale="log", xlabel="speed over torchlib", ylim=(len(rows) - 0.5, -0.5))
        panel.set_yticks(range(len(rows)), list(saved))
        panel.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
        panel.grid(alpha=0.3)
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.09), ncols=3, frameon=False, fontsize="small")
    figure.savefig(args.output)


if __name__ == "__main__":
    main()
