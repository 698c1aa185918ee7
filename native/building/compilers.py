"""Compiling the library: with Zig's compiler from PyPI, or for CUDA and the sanitizers with the system's."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).parent.parent / "src"
# No fused multiply-add, so that every processor gives the same bits.
_FLAGS = [
    "-std=c++17",
    "-O2",
    "-g0",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-rtti",
    "-Wall",
    "-Wextra",
    "-Wno-psabi",  # every function that takes a vector is inlined
]
_FLAGS += ["-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno", "-fopenmp-simd"]
_SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# chain.cc inlines thousands of lambdas, whose captures would take minutes to check. Its addresses are still checked.
_NOT_FOR_CHAINS = ["-fno-sanitize-address-use-after-scope"]
_NOT_FOR_CHAINS += ["-fno-sanitize=null,alignment,object-size,nonnull-attribute,pointer-overflow"]
# Machine code for compute capability 7.5, 8.0 and 9.0. Later devices compile the PTX of 9.0 on loading.
CUDA_ARCHITECTURES = "75-real;80-real;90"

Command = Sequence[str | Path]


@dataclasses.dataclass(frozen=True)
class System:
    triple: str  # Zig's name for it, with the oldest version that the library runs on
    tag: str  # a wheel's name for it
    library: str


SYSTEMS = {
    "linux-x86_64": System("x86_64-linux-gnu.2.17", "manylinux_2_17_x86_64", "kernels.so"),
    "linux-aarch64": System("aarch64-linux-gnu.2.17", "manylinux_2_17_aarch64", "kernels.so"),
    "windows-x86_64": System("x86_64-windows-gnu", "win_amd64", "kernels.dll"),
    "windows-aarch64": System("aarch64-windows-gnu", "win_arm64", "kernels.dll"),
    "macos-aarch64": System("aarch64-macos.13.0", "macosx_13_0_arm64", "kernels.dylib"),
    "macos-x86_64": System("x86_64-macos.13.0", "macosx_13_0_x86_64", "kernels.dylib"),
}


def with_zig(system: System, library: Path, scratch: Path) -> None:
    zig, target = [sys.executable, "-m", "ziglang"], ["-target", system.triple]
    # standalone.cc stands in for libc++, which Zig would spend minutes building. No other library may see it.
    standalone = ["-D_LIBCPP_DISABLE_VISIBILITY_ANNOTATIONS", "-fvisibility-global-new-delete=force-hidden"]
    # Clang would turn the choices of a search back into branches, which no processor can predict.
    branchless = ["-mllvm", "-x86-cmov-converter=false"] if system.triple.startswith("x86") else []
    command = [*zig, "c++", *target, *_FLAGS, *standalone, *branchless]
    objects = _compiled(dict.fromkeys(_sources("*.cc"), command), scratch)
    _run([*zig, "cc", *target, "-shared", "-O2", "-s", *objects, "-o", library])


def with_sanitizers(library: Path, scratch: Path) -> None:
    commands, chains = _on_the_host(["-O1", *_SANITIZERS]), SOURCES / "cpu" / "chain.cc"
    objects = _compiled(commands | {chains: [*commands[chains], *_NOT_FOR_CHAINS]}, scratch)
    _run([_host_compiler(), "-shared", *_SANITIZERS, *objects, "-ldl", "-o", library])


def with_nvcc(nvcc: Path, architectures: str, library: Path, scratch: Path) -> None:
    """nvcc needs the system's compiler anyway, so that compiles the CPU's kernels too."""
    command: Command = [nvcc, "-ccbin", _host_compiler(), *_code_for(architectures)]
    on_the_device = [*command, "-std=c++17", "-O3", "-fmad=false", "-Xcompiler=-fPIC,-fvisibility=hidden"]
    commands = dict.fromkeys(_sources("*.cu"), on_the_device) | _on_the_host(["-DONNX_OPS_CUDA"])
    # PyPI's packages keep the static runtime in lib, where nvcc looks in lib64.
    _run([*command, "-shared", *_compiled(commands, scratch), f"-L{nvcc.parent.parent / 'lib'}", "-ldl", "-o", library])


def _code_for(architectures: str) -> list[str]:
    """They are listed as for CMake: "80-real" is machine code, "80-virtual" is PTX, and "80" is both."""
    flags = []
    for entry in architectures.split(";"):
        number, _, kind = entry.partition("-")
        codes = {"real": f"sm_{number}", "virtual": f"compute_{number}"}.get(kind, f"[sm_{number},compute_{number}]")
        flags.append(f"-gencode=arch=compute_{number},code={codes}" if number[:1].isdigit() else f"-arch={entry}")
    return flags


def _host_compiler() -> str:
    return os.environ.get("CXX", "c++")


def _on_the_host(flags: Sequence[str]) -> dict[Path, Command]:
    sources = [source for source in _sources("*.cc") if source.name != "standalone.cc"]
    return {source: [_host_compiler(), *_FLAGS, *flags] for source in sources}


def _sources(pattern: str) -> list[Path]:
    return sorted(SOURCES.rglob(pattern))


def _compiled(commands: dict[Path, Command], scratch: Path) -> list[Path]:
    """An object file for each source, made by its command. All cores work at once."""
    objects = {source: scratch / f"{source.parent.name}_{source.stem}.o" for source in commands}
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        list(
            pool.map(
                _run,
                (
                    [*command, f"-I{SOURCES}", "-c", source, "-o", objects[source]]
                    for source, command in commands.items()
                ),
            )
        )
    return list(objects.values())


def _run(command: Command) -> None:
    subprocess.run(command, check=True)
