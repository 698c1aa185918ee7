"""Where `export` replaces torchlib's translation of an op that is not indexing, because that can be wrong.

Most fixes are decompositions, written in PyTorch: see registry.py. tests/exporter/torchlib_fixes/ shows each fault on
stock export, so that a fix can go once torchlib has it.
"""

from onnx_ops.exporter.torchlib_fixes import elementwise, float64, integers, layers, reductions, special

__all__ = [
    "elementwise",
    "float64",
    "integers",
    "layers",
    "reductions",
    "special",
]  # importing them registers their fixes
