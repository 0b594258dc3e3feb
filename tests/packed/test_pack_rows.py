"""Packing a slice of rows at a time gives the bytes of packing all at once."""

import pytest
import torch

from tests.blocks import random_blocks
from torch_cpuops import packed
from torch_cpuops.packed import matrix


def assert_packs_alike(blocks, format, monkeypatch):
    monkeypatch.setattr(matrix, "_SLICE_WEIGHTS", 1)
    whole, asked = packed.pack(blocks, format), []

    def blocks_of(rows):
        asked.append(rows)
        return blocks[rows]

    sliced = packed.pack_rows(blocks_of, len(blocks), whole.in_features, format)
    assert len(asked) == 3 and torch.equal(sliced.data, whole.data)


@pytest.mark.parametrize("format", packed.FORMATS)
def test_every_format(format, monkeypatch):
    assert_packs_alike(random_blocks(format, 150, 512), format, monkeypatch)


@pytest.mark.parametrize("codes", [0x55, 0xFF])
def test_one_slice_that_is_not_ternary_marks_the_whole(codes, monkeypatch):
    blocks = torch.zeros(150, 34, dtype=torch.uint8)
    blocks[70, 2] = codes
    assert_packs_alike(blocks, "PQ2_0", monkeypatch)
