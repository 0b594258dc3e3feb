from itertools import combinations, product

import pytest
import torch

from tests.pairwise import covering_rows, pairwise
from tests.support import ISAS


@pytest.mark.parametrize("sizes", [(2, 3), (1, 4, 2), (6, 3, 2, 4, 6), (2, 2, 2, 2, 2)])
def test_every_pair_of_values_appears(sizes):
    axes = {f"axis{i}": range(10 * i, 10 * i + size) for i, size in enumerate(sizes)}
    _, cases = pairwise(**axes).args
    found = {pair for case in cases for pair in combinations(case.values, 2)}
    assert found == {pair for two in combinations(axes.values(), 2) for pair in product(*two)}
    assert len(cases) <= 2 * sorted(sizes)[-1] * sorted(sizes)[-2]


def test_an_axis_with_few_values_is_shared_evenly():
    last = [row[-1] for row in covering_rows([5, 20, 2])]
    assert abs(last.count(0) - last.count(1)) <= len(last) // 10


@pairwise(isa=ISAS, other=[None])
def test_the_fixture_still_selects_the_instruction_set(isa, other):
    assert torch.ops.cpuops._isa() == isa
