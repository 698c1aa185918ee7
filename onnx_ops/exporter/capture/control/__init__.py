"""Capturing a Python loop as one Loop, and a statement that branches as one If.

source.py finds the statements, and transform.py turns each into a function and a call of statements.py. That traces
the function as a body (bodies.py), once for each of its own paths, and cuts those from the graph (cutting.py). In
their place stands one op (regions.py), which translate/regions.py writes as ONNX.

What a body changes becomes the op's results: Python's variables (variables.py, forms.py) and tensors that it writes in
place (writes.py, aliases.py). Lists of an unknown length are in sequences.py, columns.py and lists.py.
identity.py answers `is` for objects that a Loop or an If has made anew.
"""
