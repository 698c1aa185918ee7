"""Helpers for test_identity.py. They stand apart, as a file without a loop or a branch must be rewritten too."""


def is_true(flag):
    return flag is True


def are_one(left, right):
    return left is right
