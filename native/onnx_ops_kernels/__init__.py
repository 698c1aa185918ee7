"""Holds the shared library that `onnx_ops.kernels_path()` names."""
