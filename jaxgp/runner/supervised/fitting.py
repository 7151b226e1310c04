"""Fitting each method."""


def fit(*a):
    raise NotImplementedError
