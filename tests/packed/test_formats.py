"""Each format's values are exactly those that the `gguf` package decodes."""

import gguf
import pytest
import torch

from tests.blocks import FORMATS, block_size, random_blocks, weights_of, with_scales
from tests.pairwise import pairwise
from tests.support import assert_same_bits, relaid
from torch_cpuops import packed

each_format = pytest.mark.parametrize("format", FORMATS)


def test_every_format_is_tested_and_described_as_gguf_does():
    assert list(packed.FORMATS) == FORMATS
    for format in FORMATS:
        row = packed.describe(format)
        assert (row.block_weights, row.block_bytes) == block_size(format)
        assert row.type_id == (142 if format == "PQ2_0" else gguf.GGMLQuantizationType[format])


@each_format
def test_any_bytes_survive_packing_at_the_files_size(isa, format):
    blocks = torch.randint(256, (128, 3 * block_size(format)[1]), dtype=torch.uint8)
    assert packed.pack(blocks, format).data.nbytes == 64 + blocks.nbytes
    for rows in (0, 1, 17, 128):
        matrix = packed.pack(relaid(blocks[:rows]), format)
        assert matrix.in_features == 3 * block_size(format)[0]
        assert torch.equal(packed.unpack(matrix), blocks[:rows])


@each_format
def test_values(backend, format):
    """Under negative, zero, subnormal and the largest scales, and sub-block scales of zero."""
    weights, size = block_size(format)
    blocks = random_blocks(format, 70, 5 * weights).view(70, 5, size)
    blocks[:8, 1] *= torch.randint(2, (8, size), dtype=torch.uint8)
    blocks[8] = 0
    scales = torch.tensor([-3.0, 0.0, 2.0**-24, -(2.0**-15), 65504.0])
    with_scales(blocks[:16], format, scales.expand(16, 5))
    if format == "MXFP4":
        blocks[:16, :, 0] = torch.tensor([0, 1, 2, 127, 250], dtype=torch.uint8)
    expected = weights_of(blocks.flatten(1), format)
    assert_same_bits(packed.dequantize(blocks.flatten(1), format), expected.float())


@pairwise(format=["Q8_0", "Q6_K"], dtype=[torch.float64, torch.bfloat16, torch.float16])
def test_dequantize_rounds_once_across_its_slices(format, dtype):
    blocks = random_blocks(format, 2100, 1024)
    expected = weights_of(blocks, format).to(dtype)
    assert_same_bits(packed.dequantize(blocks, format, dtype), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: packed.pack(random_blocks("Q8_0", 2, 32), "q8_0"), "got 'q8_0'"),
        (lambda: packed.pack(random_blocks("Q8_0", 2, 32), "Q4_K"), r"\[N, K / 256 \* 144\]"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()
