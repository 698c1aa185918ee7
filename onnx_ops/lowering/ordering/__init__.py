"""Sorting, searching, and the runs of equal elements that sorting leaves."""
