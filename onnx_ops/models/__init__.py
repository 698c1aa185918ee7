"""Whole ONNX models: reading, checking, optimizing, verifying and running them."""
