"""The run-time checks of a whole model.

roots.py finds the fewest tensors that stand for all its indices. indices.py checks those, and keeps a bad index from
every node. invariants.py shows which need no check within a Loop. syncs.py has the host wait for a GPU only once.
waiting.py keeps a check in the graph, and removes it.
"""
