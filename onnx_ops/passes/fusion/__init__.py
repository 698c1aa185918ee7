"""Drawing the work on a graph's edges into the kernels' nodes, so that no row is stored for each edge.

keeping.py decides which values are stored all the same. tracing.py follows the nodes between those, and turns them
into terms. jobs.py says what each new node is to compute, and fuse.py puts those nodes in.
"""
