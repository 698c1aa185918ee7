"""Building ONNX graphs: tensors and sizes as expressions, and recording them as nodes. Nothing here indexes."""
