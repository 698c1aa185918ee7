"""Passes over a whole ONNX model. None needs torch."""
