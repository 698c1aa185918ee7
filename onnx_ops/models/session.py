"""An ONNX Runtime session that has the native kernels."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx

from onnx_ops import runtime, targets
from onnx_ops.formats import families
from onnx_ops.graph import nodes, record
from onnx_ops.graph.expression import DOMAIN
from onnx_ops.kernels import library
from onnx_ops.models import files, optimization

_REUSES_MEMORY_WRONGLY = (1, 30)  # on CUDA, where that can corrupt a dynamic size


def session(
    model: Any,
    provider: str = "cpu",
    options: Any = None,
    *,
    optimize: bool = False,
    provider_options: Mapping[str, Any] | None = None,
) -> Any:
    """An ordinary `onnxruntime.InferenceSession`, with the custom-op library registered. It needs no PyTorch.

    If the model has custom ops and the library is missing, their fallback functions run, with a warning.

    Args:
        model: The path of an .onnx file, a ModelProto or an `ONNXProgram`. It is left as it is.
        provider: "cpu" or "cuda". One that cannot start is an error.
        options: `onnxruntime.SessionOptions`, in which the library is registered. They can be used again.
        optimize: Whether to run `optimize` first, for this provider and with `kernels=True`.
        provider_options: Those of the execution provider, such as `device_id` or `enable_cuda_graph`. On CUDA,
            `use_tf32` is off unless it is given here.

    Raises:
        ValueError: The model was made for a target that is unsafe on this provider, or an option cannot be honoured.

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
    if provider_options and provider == "cpu":
        raise ValueError(f"the CPU provider takes no provider_options, such as {next(iter(provider_options))!r}")
    request = _Request(
        provider, options or runtime.onnxruntime().SessionOptions(), provider_options or {}, options is not None
    )
    if isinstance(model, onnx.ModelProto):
        return request.opened(request.optimized(model, None) if optimize else model)
    if isinstance(model, str | os.PathLike) and not optimize:
        return request.opened(files.read(model), Path(model))
    # A message holds only 2 GB, so these go through a file. A session may read that again, as in `set_providers`.
    with contextlib.ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="onnx_ops-"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        source = _as_a_file(model, folder)
        proto = request.optimized(files.read(source), source.parent) if optimize else files.read(source)
        if request.options.optimized_model_filepath:  # which would refer to the weights in our temporary folder
            return request.opened(_with_its_weights(proto, source.parent))
        if optimize:
            files.write(proto, source.parent, source := folder / "optimized.onnx")
        opened = request.opened(proto, source)
        weakref.finalize(opened, stack.pop_all().close)
    return opened


def _as_a_file(model: Any, folder: Path) -> Path:
    if isinstance(model, str | os.PathLike):
        return Path(model)
    if not hasattr(type(model), "model_proto"):  # as an ONNXProgram has, whose class we cannot name without torch
        raise TypeError(f"session takes a path, a ModelProto or an ONNXProgram, not {type(model).__name__}")
    model.save(path := folder / "exported.onnx")
    return path


def _with_its_weights(proto: onnx.ModelProto, folder: Path) -> onnx.ModelProto:
    if proto.ByteSize() + sum(files.data_files(proto, folder).values()) >= onnx.checker.MAXIMUM_PROTOBUF:
        raise ValueError(
            "optimized_model_filepath needs a model under 2 GB here: save this one first, and give its path"
        )
    files.load_data(proto, folder)
    return proto


@dataclasses.dataclass(frozen=True)
class _Request:
    provider: str
    options: Any
    provider_options: Mapping[str, Any]
    options_are_given: bool

    @property
    def _wants_a_cuda_graph(self) -> bool:
        return str(self.provider_options.get("enable_cuda_graph")) in ("1", "True")

    def optimized(self, proto: onnx.ModelProto, folder: Path | None) -> onnx.ModelProto:
        if self.options_are_given:
            self._require_no_other_initializers(proto)
        return optimization.optimized(proto, folder, targets.resolve(self.provider, kernels=True)).model

    def opened(self, proto: onnx.ModelProto, path: Path | None = None) -> Any:
        self._require_a_safe_target(proto)
        used = {node.op_type for node in files.nodes(proto) if node.domain == DOMAIN} & families.by_name().keys()
        lack = library.lack(self.provider) if used else None
        if lack and not library.is_installed() and not used <= {function.name for function in proto.functions}:
            raise ModuleNotFoundError(f"the model has no fallback functions for its custom ops, and {lack}")
        if self._wants_a_cuda_graph and any(node.doc_string == nodes.CHECK for node in files.nodes(proto)):
            raise ValueError(
                "a CUDA graph cannot hold the model's run-time checks: export or optimize it with checks=False"
            )
        reuses = self.options.enable_mem_reuse and (self.provider, runtime.version()) != (
            "cuda",
            _REUSES_MEMORY_WRONGLY,
        )
        with _set(self.options, enable_mem_reuse=reuses):
            opened = self._load(str(path) if path else proto.SerializeToString(), library.is_installed())
        if lack:
            warnings.warn(f"this model runs several times slower than it could, as {lack}", stacklevel=3)
        return opened

    def _load(self, source: bytes | str, kernels: bool) -> Any:
        return runtime.session(source, self.provider, None, self.options, kernels, self.provider_options)

    def _require_a_safe_target(self, proto: onnx.ModelProto) -> None:
        noted = {entry.value for entry in proto.metadata_props if entry.key == record.TARGET}
        signed = {record.signed_for(node.doc_string) for node in files.nodes(proto)}
        unsafe = {name for name, target in targets.TARGETS.items() if not target.is_safe_on_cuda}
        for name in noted | (signed & unsafe) if self.provider == "cuda" else ():
            raise ValueError(
                f"the model was made for target {name!r}, which is not safe on CUDA: "
                "export or optimize the original for target 'portable' or 'cuda'"
            )

    def _require_no_other_initializers(self, proto: onnx.ModelProto) -> None:
        """`optimize` takes initializers for constants. Options do not list those that they replace, so a probe asks."""
        names = {tensor.name for host in files.hosts(proto) for tensor in getattr(host, "initializer", ())}
        shape, dtype = [0] * 7, onnx.TensorProto.FLOAT
        probe = onnx.helper.make_graph(
            [onnx.helper.make_node("Identity", [name], [f"{name} as given"]) for name in names],
            "probe",
            [],
            [onnx.helper.make_tensor_value_info(f"{name} as given", dtype, None) for name in names],
            [onnx.helper.make_tensor(name, dtype, shape, []) for name in names],
        )
        model = onnx.helper.make_model(probe, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", record.OPSET)])
        level = runtime.onnxruntime().GraphOptimizationLevel.ORT_DISABLE_ALL
        silent = {"optimized_model_filepath": "", "enable_profiling": False, "log_severity_level": 4}
        try:
            with _set(self.options, graph_optimization_level=level, **silent):
                given = (
                    runtime.session(model.SerializeToString(), self.provider, options=self.options).run(None, {})
                    if names
                    else []
                )
            cause = "" if all(list(x.shape) == shape for x in given) else "they replace one"
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            cause = str(error)
        if cause:
            raise ValueError(
                f"optimize=True cannot honour options that add initializers ({cause}): leave out one of them"
            )


@contextlib.contextmanager
def _set(options: Any, **settings: Any) -> Iterator[None]:
    """A session copies its options, so the caller's can be put back."""
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            stack.callback(setattr, options, name, getattr(options, name))
            setattr(options, name, value)
        yield
