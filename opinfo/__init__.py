"""The OpInfo harness: run `python -m opinfo --help`."""
