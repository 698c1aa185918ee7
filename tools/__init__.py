"""The benchmark: run `python -m tools.benchmark --help`."""
