"""Choosing which cases of a parametrised test `make test` runs."""

import pytest


def thorough(*values, id=None):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.thorough, id=id)


def thorough_except(cases, *quick):
    """The `cases` of one argument, of which `make test` runs only the `quick` ones."""
    assert set(quick) <= set(cases), f"There is no case {set(quick) - set(cases)}."
    return [case if case in quick else thorough(case) for case in cases]
