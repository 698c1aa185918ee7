"""Holds the shared library that `onnx_ops.kernels_path()` names."""

__version__ = "0.3.0"
