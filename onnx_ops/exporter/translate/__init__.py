"""From exported programs to ONNX: the table, the run-time checks, and the steps around PyTorch's exporter."""
