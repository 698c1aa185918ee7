"""The function library: one short function for each aten overload, and a file for each family."""
