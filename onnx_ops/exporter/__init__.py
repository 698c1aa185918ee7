"""The only code that imports torch: the translation table, `export`, and eager PyTorch for `verify`."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("this needs PyTorch: install onnx_ops with the 'torch' extra", name=error.name) from error
