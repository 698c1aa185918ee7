"""Finding the native library, and registering it with a session."""

from __future__ import annotations

import ctypes
import importlib.util
import sys
from pathlib import Path
from typing import Any

_PACKAGE = "onnx_ops_kernels"
_FILE = {"win32": "kernels.dll", "darwin": "kernels.dylib"}.get(sys.platform, "kernels.so")
_COMMANDS = {"cpu": "pip install ./native", "cuda": "pip install --force-reinstall -C cuda=pypi ./native"}


def is_installed() -> bool:
    return importlib.util.find_spec(_PACKAGE) is not None


def kernels_path() -> str:
    """The path of the custom-op library, for ONNX Runtime's `SessionOptions.register_custom_ops_library`.

    Raises:
        ModuleNotFoundError: It is not installed. The message has the command that installs it.

    Example:
        >>> import onnxruntime
        >>> options = onnxruntime.SessionOptions()
        >>> options.register_custom_ops_library(onnx_ops.kernels_path())  # doctest: +SKIP
    """
    package = importlib.util.find_spec(_PACKAGE)
    if package is None or package.origin is None:
        raise ModuleNotFoundError(lack("cpu"), name=_PACKAGE)
    return str(Path(package.origin).with_name(_FILE))


def lack(provider: str) -> str | None:
    """Why there are no kernels for "cpu" or "cuda", and the command that provides them. None if there are."""
    if not is_installed():
        cause = "the custom-op library is not installed"
    elif provider == "cuda" and not hasattr(ctypes.CDLL(kernels_path()), "OnnxOpsHasCuda"):
        cause = "the custom-op library was built without CUDA"
    else:
        return None
    return f"{cause}: in a clone of onnx_ops, run `{_COMMANDS[provider]}`"


def register(options: Any, is_for_cpu: bool) -> None:
    """Doing so twice does no harm. A build without CUDA keeps out of a GPU's runtime, unless it `is_for_cpu`."""
    key = "onnx_ops.cpu_session"
    if is_for_cpu and not _has_entry(options, key):
        options.add_session_config_entry(key, "1")
    options.register_custom_ops_library(kernels_path())


def _has_entry(options: Any, key: str) -> bool:
    try:
        options.get_session_config_entry(key)
    except RuntimeError:
        return False
    return True
