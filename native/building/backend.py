"""The build backend. flit writes the metadata and the source archive, and this adds the compiled library.

Its settings, which pip takes as `-C name=value`, are listed in docs/guides/installing.md.
"""

from __future__ import annotations

import dataclasses
import importlib.metadata
import os
import platform
import shutil
import sysconfig
import tempfile
from collections.abc import Mapping
from pathlib import Path

import compilers
from flit_core.buildapi import build_sdist, prepare_metadata_for_build_wheel
from wheel.wheelfile import WheelFile

__all__ = ["build_sdist", "build_wheel", "get_requires_for_build_wheel", "prepare_metadata_for_build_wheel"]

_PACKAGE = "onnx_ops_kernels"
_ZIG = ["ziglang==0.17.1"]
# The oldest CUDA 13, whose code every driver for CUDA 13 can load.
_NVCC = [f"nvidia-{name}==13.0.*" for name in ("cuda-nvcc", "cuda-crt", "nvvm", "cuda-cccl", "cuda-runtime")]

Given = Mapping[str, str] | None


@dataclasses.dataclass(frozen=True)
class _Settings:
    system: str
    cuda: str  # where nvcc comes from: "path", "pypi" or "off"
    architectures: str
    sanitize: bool

    @property
    def uses_zig(self) -> bool:
        return self.cuda == "off" and not self.sanitize


def _settings(given: Given) -> _Settings:
    given = given or {}
    for name in given.keys() - {"system", "sanitize", "cuda"}:
        raise SystemExit(f"unknown setting {name}: choose from cuda, system and sanitize")
    system = given.get("system", _this_system())
    sanitize = _is_on(given.get("sanitize", "off"))
    is_native_linux = system == _this_system() and system.startswith("linux")
    cuda = given.get("cuda", "path" if not sanitize and is_native_linux and shutil.which("nvcc") else "off")
    architectures = os.environ.get("CUDAARCHS")
    if system not in compilers.SYSTEMS:
        raise SystemExit(f"the kernels cannot be built for {system}, only for {', '.join(compilers.SYSTEMS)}")
    if cuda not in ("path", "pypi", "off"):
        raise SystemExit(f"unknown setting cuda={cuda}: choose from path, pypi and off")
    settings = _Settings(system, cuda, architectures or compilers.CUDA_ARCHITECTURES, sanitize)
    if not settings.uses_zig and not is_native_linux:
        raise SystemExit("CUDA and the sanitizers need Linux, and a build for the machine that compiles it")
    return settings


def _is_on(value: str) -> bool:
    return value.lower() not in ("off", "0", "false", "no")


def _this_system() -> str:
    name, machine = platform.system().lower(), platform.machine().lower()
    return f"{name.replace('darwin', 'macos')}-{machine.replace('amd64', 'x86_64').replace('arm64', 'aarch64')}"


def get_requires_for_build_wheel(config_settings: Given = None) -> list[str]:
    settings = _settings(config_settings)
    return _ZIG if settings.uses_zig else _NVCC if settings.cuda == "pypi" else []


def build_wheel(wheel_directory: str, config_settings: Given = None, metadata_directory: str | None = None) -> str:
    settings = _settings(config_settings)
    system = compilers.SYSTEMS[settings.system]
    # What the system's compiler built may need that system's libraries.
    tag = f"py3-none-{system.tag if settings.uses_zig else sysconfig.get_platform().replace('-', '_')}"
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as contents:
        _compile(settings, library := Path(scratch, system.library))
        package = shutil.copytree(_PACKAGE, Path(contents, _PACKAGE), ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(library, package)
        metadata = Path(contents, prepare_metadata_for_build_wheel(contents))
        (metadata / "WHEEL").write_text(
            f"Wheel-Version: 1.0\nGenerator: onnx_ops\nRoot-Is-Purelib: false\nTag: {tag}\n"
        )
        name = f"{metadata.stem}-{tag}.whl"
        with WheelFile(Path(wheel_directory, name), "w") as wheel:
            wheel.write_files(contents)
    return name


def _compile(settings: _Settings, library: Path) -> None:
    if settings.uses_zig:
        compilers.with_zig(compilers.SYSTEMS[settings.system], library, library.parent)
    elif settings.sanitize:
        compilers.with_sanitizers(library, library.parent)
    else:
        compilers.with_nvcc(_nvcc(settings.cuda), settings.architectures, library, library.parent)


def _nvcc(source: str) -> Path:
    if source == "pypi":
        return Path(str(importlib.metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13/bin/nvcc")))
    if not (found := shutil.which("nvcc")):
        raise SystemExit("there is no nvcc on PATH: take it from PyPI with -C cuda=pypi")
    return Path(found)
