"""Run the kernels' own tests on another system's wheel: Windows' under Wine, and that of Linux on Arm under qemu.

Each gets that system's Python from conda-forge and its ONNX Runtime from PyPI. It needs micromamba, and from Debian
wine and wine64, or qemu-user and libstdc++6-arm64-cross.
"""

from __future__ import annotations

import argparse
import dataclasses
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
_PYTHON = "3.11"


@dataclasses.dataclass(frozen=True)
class System:
    conda_platform: str
    wheel_platforms: tuple[str, ...]
    emulator: tuple[str, ...]
    python: str
    site_packages: str
    pins: tuple[str, ...] = ()


SYSTEMS = {
    # NumPy 2 calls functions that Wine 8's C library lacks.
    "windows-x86_64": System("win-64", ("win_amd64",), ("wine",), "python.exe", "Lib/site-packages", ("numpy<2",)),
    "linux-aarch64": System(
        "linux-aarch64",
        tuple(f"manylinux{glibc}_aarch64" for glibc in ("2014", "_2_17", "_2_26", "_2_27", "_2_28")),
        ("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"),
        f"bin/python{_PYTHON}",
        f"lib/python{_PYTHON}/site-packages",
    ),
}


def _install(system: System, wheels: Path, prefix: Path) -> None:
    conda = ["micromamba", "create", "--quiet", "--yes", "--channel", "conda-forge", "--prefix", str(prefix)]
    conda += ["--platform", system.conda_platform, "--no-pyc", f"python={_PYTHON}"]
    subprocess.run(conda, check=True, env=os.environ | {"CONDA_OVERRIDE_GLIBC": "2.28"})
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:", "--python-version", _PYTHON]
    pip += [f"--platform={name}" for name in system.wheel_platforms]
    (package,) = wheels.glob("onnx_ops-*.whl")
    (kernels,) = (path for name in system.wheel_platforms for path in wheels.glob(f"onnx_ops_kernels-*{name}.whl"))
    subprocess.run(
        [*pip, "--target", str(prefix / system.site_packages), f"{package}[cpu]", str(kernels), *system.pins],
        check=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.emulated", description=__doc__)
    parser.add_argument("wheels", type=Path, help="the folder that tools.wheels filled")
    parser.add_argument("--system", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    args = parser.parse_args()
    for name in args.system:
        system = SYSTEMS[name]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            _install(system, args.wheels, prefix := Path(folder, "python"))
            print(name, end=": ", flush=True)
            command = [
                *system.emulator,
                str(prefix / system.python),
                "-I",
                str(ROOT / "tests/native/nodes.py"),
                "--all",
            ]
            environment = os.environ | {"WINEPREFIX": f"{folder}/wine", "WINEDEBUG": "-all"}
            subprocess.run(command, check=True, env=environment, input=b"")  # Python under Wine needs an input


if __name__ == "__main__":
    main()
