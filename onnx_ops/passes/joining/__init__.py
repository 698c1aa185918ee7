"""Joining the graphs of a program's paths into one, with an If for each decision between them.

calls.py reads all paths into one store, in which equal work is one call. merging.py joins the two sides of a decision,
so that what they do alike afterwards is done once. placing.py writes each call in the outermost graph where it is safe.
"""
