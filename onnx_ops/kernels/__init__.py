"""The nodes that the native library can run: their families, their standard bodies, and finding that library."""
