"""Writing with a reduction, where indices may repeat."""
