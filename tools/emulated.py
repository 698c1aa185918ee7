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
_ARM_CORE = """processor\t: {}
Features\t: fp asimd
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd08
CPU revision\t: 3

"""


@dataclasses.dataclass(frozen=True)
class System:
    conda_platform: str
    wheel_platforms: tuple[str, ...]
    emulator: tuple[str, ...]
    python: str
    site_packages: str


SYSTEMS = {
    "windows-x86_64": System("win-64", ("win_amd64",), ("wine",), "python.exe", "Lib/site-packages"),
    "linux-aarch64": System(
        "linux-aarch64",
        tuple(f"manylinux{glibc}_aarch64" for glibc in ("2014", "_2_17", "_2_26", "_2_27", "_2_28")),
        ("qemu-aarch64",),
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
        [*pip, "--target", str(prefix / system.site_packages), f"{package}[cpu]", str(kernels)],
        check=True,
    )


def _arm_root(folder: Path) -> Path:
    """The files that qemu shows in place of ours. ONNX Runtime crashes if it reads of an x86 processor."""
    (folder / "proc").mkdir(parents=True)
    (folder / "proc/cpuinfo").write_text("".join(map(_ARM_CORE.format, range(os.cpu_count() or 1))))
    (folder / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    return folder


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
                "-E",
                "-m",
                "tests.native.nodes",
                "--all",
            ]
            # NumPy calls functions that Wine 8 lacks, so it takes the C library that comes with that Python.
            settings = {
                "WINEPREFIX": f"{folder}/wine",
                "WINEDEBUG": "-all",
                "WINEDLLOVERRIDES": "ucrtbase=n,b",
                "QEMU_LD_PREFIX": str(_arm_root(Path(folder, "arm"))),
            }
            # Python under Wine takes only pipes.
            done = subprocess.run(
                command, cwd=ROOT, env=os.environ | settings, input="", capture_output=True, text=True
            )
        if done.returncode:
            raise SystemExit(done.stderr)
        print(done.stdout, end="")


if __name__ == "__main__":
    main()
