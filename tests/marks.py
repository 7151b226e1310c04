"""Marking some of a test's cases as slow."""

import pytest


def quick_only(cases, *quick):
    """`cases` for `parametrize`, of which all but `quick` run in CI alone."""
    assert set(quick) <= set(cases)
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]
