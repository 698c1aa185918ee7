"""An ONNX Runtime session that has the native kernels."""

from __future__ import annotations

import os
import shutil
import tempfile
import warnings
import weakref
from pathlib import Path
from typing import Any

import onnx

from onnx_ops import runtime, targets
from onnx_ops.graph.expression import DOMAIN
from onnx_ops.kernels import families, library
from onnx_ops.models import files, optimization


def session(model: Any, provider: str = "cpu", options: Any = None, *, optimize: bool = False) -> Any:
    """An ordinary `onnxruntime.InferenceSession`, with the native kernels registered. It needs no PyTorch.

    If the model has their nodes and they are missing, it runs all the same, and a warning tells how to get them.

    Args:
        model: The path of an .onnx file, a ModelProto or an `ONNXProgram`. It is left as it is.
        provider: "cpu" or "cuda". One that cannot start is an error. On CUDA, matrix products do not use TF32.
        options: `onnxruntime.SessionOptions`, to which the kernels are added. They may be used again.
        optimize: Whether to run `optimize` first, for this provider and with the kernels.

    Example:
        >>> import onnx
        >>> model = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["": 18]>
        ...     sums (float[2] x, int64[3, 1] at, float[3] new) => (float[2] y) {
        ...         y = ScatterND <reduction = "add"> (x, at, new)
        ...     }''')
        >>> feed = {"x": np.zeros(2, "f"), "at": np.array([[1], [0], [1]]), "new": np.ones(3, "f")}
        >>> onnx_ops.session(model, optimize=True).run(None, feed)
        [array([1., 2.], dtype=float32)]
    """
    runtime.require_known(provider)
    if isinstance(model, onnx.ModelProto):
        proto = optimization.optimize(model, target=provider, kernels=True) if optimize else model
        return _opened(proto.SerializeToString(), proto, provider, options)
    if isinstance(model, str | os.PathLike) and not optimize:
        return _opened(os.fspath(model), files.read(model), provider, options)
    # A message holds only 2 GB, so these go through a file. A session may read that again, as in `set_providers`.
    folder = Path(tempfile.mkdtemp(prefix="onnx_ops-"))
    try:
        path = _saved(model, folder, provider if optimize else None)
        opened = _opened(str(path), files.read(path), provider, options)
    except BaseException:
        shutil.rmtree(folder)
        raise
    weakref.finalize(opened, shutil.rmtree, folder, ignore_errors=True)
    return opened


def _saved(model: Any, folder: Path, target: str | None) -> Path:
    """A file of the model, optimized if there is a target."""
    if isinstance(model, str | os.PathLike):
        path = Path(model)
    elif hasattr(type(model), "model_proto"):  # an ONNXProgram, whose class we cannot name without torch
        model.save(path := folder / "exported.onnx")
    else:
        raise TypeError(f"session takes a path, a ModelProto or an ONNXProgram, not {type(model).__name__}")
    if target is None:
        return path
    better = optimization.optimized(files.read(path), path.parent, targets.resolve(target, kernels=True))
    files.write(better.model, path.parent, folder / "optimized.onnx")
    return folder / "optimized.onnx"


def _opened(source: bytes | str, proto: onnx.ModelProto, provider: str, options: Any) -> Any:
    used = {node.op_type for node in files.nodes(proto) if node.domain == DOMAIN} & families.by_name().keys()
    lack = library.lack(provider) if used else None
    if lack and not library.is_installed() and not used <= {function.name for function in proto.functions}:
        raise ModuleNotFoundError(f"the model has no standard bodies for its kernels' nodes, and {lack}")
    opened = runtime.session(source, provider, options=options, kernels=library.is_installed())
    if lack:
        warnings.warn(f"this model runs several times slower than it could, as {lack}", stacklevel=3)
    return opened
