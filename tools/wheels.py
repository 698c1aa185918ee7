"""Build the package, and wheels of the kernels for each desktop system. Any one machine builds them all."""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).parent.parent
SYSTEMS = ("linux-x86_64", "linux-aarch64", "windows-x86_64", "macos-aarch64")


def _build(source: Path, output: Path, *options: str) -> None:
    subprocess.run([sys.executable, "-m", "build", str(source), "--outdir", str(output), *options], check=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.wheels", description=__doc__)
    parser.add_argument(
        "-o", "--output", type=Path, required=True, help="the folder for the wheels and source archives"
    )
    parser.add_argument("--system", nargs="+", default=SYSTEMS, help=f"default: {' '.join(SYSTEMS)}")
    args = parser.parse_args(argv)
    _build(ROOT, args.output)
    _build(ROOT / "native", args.output, "--sdist")
    for system in args.system:
        _build(ROOT / "native", args.output, "--wheel", f"-Csystem={system}", "-Ccuda=off")


if __name__ == "__main__":
    main()
