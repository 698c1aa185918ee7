"""Running a model in ONNX Runtime on NumPy arrays, bfloat16 included."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnx_ops.kernels import library

PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
# TF32 matrix products, the default, are off by 1e-3, which would pass for a fault of the model.
_OPTIONS = {PROVIDERS["cuda"]: {"use_tf32": 0}}
_OLDEST_FOR_CUDA = (1, 30)
LISTS_OF_NUMBERS = "onnx_ops.lists_of_numbers"  # a key of a model's metadata: the positions of such outputs


def onnxruntime() -> Any:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        message = "running a model needs ONNX Runtime: install onnx_ops with the 'cpu' or the 'gpu' extra"
        raise ModuleNotFoundError(message, name=error.name) from error
    return onnxruntime


def require_known(provider: str) -> None:
    if provider not in PROVIDERS:
        raise ValueError(f"unknown provider {provider!r}: choose from {', '.join(PROVIDERS)}")


def version() -> tuple[int, ...]:
    return tuple(map(int, onnxruntime().__version__.split(".")[:2]))


def session(
    model: bytes | str,
    provider: str = "cpu",
    threads: int | None = None,
    options: Any = None,
    kernels: bool = False,
    provider_options: Mapping[str, Any] | None = None,
) -> Any:
    """A session on that provider, for a serialized model or a path. ONNX Runtime alone would fall back quietly."""
    ort = onnxruntime()
    name = PROVIDERS.get(provider, provider)
    if name not in ort.get_available_providers():
        raise RuntimeError(f"provider {provider!r} is not available: this runtime has {ort.get_available_providers()}")
    if name == PROVIDERS["cuda"]:
        _prepare_cuda()
    options = options or ort.SessionOptions()
    if threads is not None:
        options.intra_op_num_threads = threads
    if kernels:
        library.register(options, is_for_cpu=name == PROVIDERS["cpu"])
    settings = {**_OPTIONS.get(name, {}), **(provider_options or {})}
    settings = {key: int(value) if isinstance(value, bool) else value for key, value in settings.items()}
    loaded = ort.InferenceSession(model, options, providers=[(name, settings)], enable_fallback=False)
    if name not in loaded.get_providers():
        raise RuntimeError(f"provider {provider!r} failed to start")
    return loaded


def quiet_options() -> Any:
    """The runtime would log what we report."""
    options = onnxruntime().SessionOptions()
    options.log_severity_level = 4
    return options


def _prepare_cuda() -> None:
    if version() < _OLDEST_FOR_CUDA:
        raise RuntimeError(
            f"the CUDA provider of ONNX Runtime {onnxruntime().__version__} is older than onnx_ops supports: "
            'run `pip install "onnxruntime-gpu>=1.30"`, which needs Python 3.11'
        )
    if "torch" not in sys.modules:  # which would have loaded them
        onnxruntime().preload_dlls()


def to_ort(array: NDArray[Any]) -> Any:
    array = np.require(array, requirements="C")
    element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    if element_type == onnx.TensorProto.BFLOAT16:
        return onnxruntime().OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), element_type)
    return onnxruntime().OrtValue.ortvalue_from_numpy(array)


def to_numpy(value: Any) -> NDArray[Any]:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
    if value.element_type() != onnx.TensorProto.BFLOAT16:
        return np.array(value.numpy()).view(dtype)  # int64 arrives as NumPy's other name for it
    array = np.empty(value.shape(), dtype)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def leaves(loaded: Any, outputs: Sequence[Any]) -> list[list[NDArray[Any]]]:
    """For each output, the tensors or numbers that it stands for in PyTorch. Only that of a list has several."""
    of_numbers = loaded.get_modelmeta().custom_metadata_map.get(LISTS_OF_NUMBERS, "").split(",")

    def opened(x: Any, has_numbers: bool) -> list[NDArray[Any]]:
        is_a_list = isinstance(x, list) or (has_numbers and x.ndim)
        return [leaf for item in x for leaf in opened(item, has_numbers)] if is_a_list else [np.asarray(x)]

    return [opened(x, str(place) in of_numbers) for place, x in enumerate(outputs)]


def run(loaded: Any, feed: Mapping[str, NDArray[Any]]) -> list[Any]:
    """An array for each output, or a list of them for a sequence."""
    values = {entry.name: to_ort(feed[entry.name]) for entry in loaded.get_inputs()}
    if any(entry.type.startswith("seq") for entry in loaded.get_outputs()):
        return loaded.run(None, values)
    return [to_numpy(value) for value in loaded.run_with_ort_values(None, values)]


def run_in_place(loaded: Any, feed: Mapping[str, NDArray[Any]], pairs: Mapping[str, str]) -> list[NDArray[Any]]:
    """As `run`, with each of these inputs copied to a buffer that its output is bound to as well."""
    binding, on_gpu, buffers = loaded.io_binding(), PROVIDERS["cuda"] in loaded.get_providers(), {}
    values = {entry.name: to_ort(feed[entry.name]) for entry in loaded.get_inputs()}
    for name, output in pairs.items():
        array = np.array(feed[name], order="C")
        values[name] = buffers[output] = (
            onnxruntime().OrtValue.ortvalue_from_numpy(array, "cuda") if on_gpu else to_ort(array)
        )
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for entry in loaded.get_outputs():
        if entry.name in buffers:
            binding.bind_ortvalue_output(entry.name, buffers[entry.name])
        else:
            binding.bind_output(entry.name)
    loaded.run_with_iobinding(binding)
    return [to_numpy(value) for value in binding.get_outputs()]
