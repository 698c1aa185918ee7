"""The stored format of the custom ops: a record for each family of nodes, and the text of a program."""
