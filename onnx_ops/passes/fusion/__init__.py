"""Drawing the work on a graph's edges into custom ops, so that no row is stored for each edge.

An edge is whatever a program computes one row for: an edge of a graph, or a node with all its neighbours.

- keeping.py decides which values are stored all the same.
- tracing.py follows the nodes between those, and the rules in operators/ turn each into terms.
- storing.py chooses the axes that count the edges of a stored value.
- teams.py puts the results that share work into one program.
- sorting.py sorts the edges once for layers that share them.
- jobs.py says what each new node is to compute, and fuse.py puts those nodes in.
"""
