"""Parameter grids, cut down to cases in which every value still meets every other."""

from collections import Counter
from itertools import combinations, product

import pytest

_FIXTURES = ("isa", "backend")  # they act on their value, so it must go through them


def covering_rows(sizes):
    """Rows of one index for each axis, among which every pair of any two axes' indices appears."""
    pairs = {row: set(combinations(enumerate(row), 2)) for row in product(*map(range, sizes))}
    missing, rows, uses = set().union(*pairs.values()), [], Counter()

    def merit(row):
        # Ties go to the least used values. Else they would go to the first, often the trivial ones.
        return len(pairs[row] & missing), -sum(uses[value] for value in enumerate(row))

    while missing:
        rows.append(max(pairs, key=merit))
        missing -= pairs[rows[-1]]
        uses.update(enumerate(rows[-1]))
    return sorted(rows)


def _labelled(values):
    if isinstance(values, dict):
        return list(values.items())
    return [(str(value).replace(" ", ""), value) for value in values]


def pairwise(**axes):
    """Parametrizes a test by two or more lists of values, or dicts of them by their ids."""
    assert len(axes) >= 2, "one axis has no pairs"
    columns = [_labelled(values) for values in axes.values()]
    cases = []
    for row in covering_rows(map(len, columns)):
        labels, values = zip(*(c[i] for c, i in zip(columns, row, strict=True)), strict=True)
        cases.append(pytest.param(*values, id="-".join(labels)))
    indirect = [name for name in axes if name in _FIXTURES]
    return pytest.mark.parametrize(list(axes), cases, indirect=indirect)
