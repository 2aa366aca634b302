"""Which of a test's cases `make test` runs. The rest are marked `large`."""

import pytest


def case(*values, is_usual, marks=()):
    return pytest.param(*values, marks=[*marks, *[pytest.mark.large] * (not is_usual)])


def diagonal(values, params):
    """Every pair of a value and a `pytest.param`. Each of both is in a pair that is usual."""
    period = min(len(values), len(params))
    return [
        case(value, *param.values, is_usual=row % period == column % period, marks=param.marks)
        for row, value in enumerate(values)
        for column, param in enumerate(params)
    ]
