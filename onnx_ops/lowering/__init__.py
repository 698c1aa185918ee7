"""From an indexing operation to ONNX nodes: a plan, then a strategy, then an expression to record."""
