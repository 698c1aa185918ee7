"""The last steps of `export` and `optimize`: the order of reads and writes, fallback functions, and opsets."""
