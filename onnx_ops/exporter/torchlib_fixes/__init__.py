"""Where `export` replaces torchlib's translation of an op that is not indexing, because that can be wrong.

tests/exporter/torchlib_fixes/ shows each fault on PyTorch's own export, so that a fix can go once torchlib has it.
"""
