"""Rewrites GGUF's ternary block types as PQ2_0, and PQ2_0 as one of them, without loss.

Every function takes uint8 `[blocks, bytes per block]`. A PQ2_0 block is a float16 scale `d` and
128 two-bit codes, four to a byte from the low end; a weight is `(code - 1) * d`.
"""

import torch
from torch import Tensor

from ..packed import TERNARY, describe

BLOCK, BLOCK_BYTES = describe(TERNARY).block_weights, describe(TERNARY).block_bytes
_FOUR_ZEROS = 0x55


def from_q2_0(blocks: Tensor) -> Tensor:
    """Joins pairs of 64-weight blocks, which must share a scale unless one is all zero."""
    halves = blocks.view(-1, 2, 18)
    scales, codes = halves[..., :2], halves[..., 2:]
    scale = scales.view(torch.float16)[..., 0]
    if not torch.equal(scale[:, 0], scale[:, 1]):
        zero = (scale == 0) | (codes == _FOUR_ZEROS).all(-1)
        if ((scale[:, 0] != scale[:, 1]) & ~zero.any(-1)).any():
            raise ValueError(
                "neighbouring runs of 64 weights have different scales, "
                "which PQ2_0 cannot hold without loss"
            )
        codes = codes.masked_fill(zero[..., None], _FOUR_ZEROS)
        scales = torch.where(zero[..., None], scales.flip(1), scales)
    return torch.cat([scales[:, 0], codes[:, 0], codes[:, 1]], dim=1)


def to_q2_0(blocks: Tensor) -> Tensor:
    """Repeats each scale for both halves of its codes. llama.cpp runs this, and not PQ2_0."""
    scales, first, second = blocks.reshape(-1, BLOCK_BYTES).split([2, 16, 16], dim=1)
    return torch.cat([scales, first, scales, second], dim=1)


def from_q1_0(blocks: Tensor) -> Tensor:
    """A sign bit becomes the high bit of a code: 0 is -d and 2 is +d."""
    bits = blocks[:, 2:].to(torch.int16)
    for shift, mask in ((4, 0x0F0F), (2, 0x3333), (1, 0x5555)):
        bits = (bits | bits << shift) & mask
    return torch.cat([blocks[:, :2], (bits << 1).view(torch.uint8)], dim=1)


def from_tq2_0(blocks: Tensor) -> Tensor:
    """Each run of 32 bytes holds 128 weights, 32 consecutive ones in each two-bit plane."""
    words = blocks[:, :64].clone(memory_format=torch.contiguous_format).view(torch.int32)
    # Transposes the 4 x 4 codes of each word, so that a byte holds four neighbours of one plane.
    for shift, mask in ((6, 0x00CC00CC), (12, 0x0000F0F0)):
        change = (words ^ words >> shift) & mask
        words = words ^ change ^ change << shift
    return _assemble(blocks[:, 64:], words.view(torch.uint8).view(-1, 8, 4).mT.contiguous())


def from_tq1_0(blocks: Tensor) -> Tensor:
    return _assemble(blocks[:, 52:], _base3_codes(blocks, runs=((32, 5), (16, 5), (4, 4))))


def from_ptq1_0(blocks: Tensor) -> Tensor:
    return _assemble(blocks[:, 26:], _base3_codes(blocks, runs=((16, 5), (8, 5), (2, 4))))


def _base3_codes(blocks: Tensor, runs: tuple[tuple[int, int], ...]) -> Tensor:
    """A run of `(width, digits)` gives its bytes' first digits, then their second, and so on.

    A byte is a fraction of 256: times three, its leading digit is what spills past 255.
    """
    columns = blocks.T.contiguous().to(torch.int16)  # long rows, which torch can vectorize
    products, start = [], 0
    for width, digits in runs:
        run = columns[start : start + width]
        for _ in range(digits):
            run = (run & 255) * 3
            products.append(run)
        start += width
    codes = (torch.cat(products) >> 8).view(-1, 4, len(blocks))
    packed = (
        codes[:, 0]
        .add(codes[:, 1], alpha=4)
        .add_(codes[:, 2], alpha=16)
        .add_(codes[:, 3], alpha=64)
    )
    return packed.to(torch.uint8).T.contiguous()


def _assemble(scales: Tensor, codes: Tensor) -> Tensor:
    """PQ2_0 blocks from their parts. A scale that covers 256 weights is repeated."""
    codes = codes.view(len(scales), -1, BLOCK // 4)
    blocks = codes.new_empty(*codes.shape[:2], BLOCK_BYTES)
    blocks[..., 2:] = codes
    for block in blocks.view(torch.int16).unbind(1):
        block[:, 0] = scales.view(torch.int16)[:, 0]
    return blocks.flatten(0, 1)
