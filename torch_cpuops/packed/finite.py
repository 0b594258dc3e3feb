"""Finds a NaN or an infinity in GGUF's blocks from their scales, without decoding them."""

import torch
from torch import Tensor

from .formats import R8, describe
from .r8 import SCALE_BYTES

# Where a block's float16 fields start, if not at its beginning.
_FIRST_HALF = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208}
_LARGEST_MXFP4_EXPONENT = 252  # With a larger one, the largest level overflows float32.


def is_finite(blocks: Tensor, format: str) -> bool:
    if not blocks.numel():
        return True
    if format == R8:
        scales = blocks[:, :SCALE_BYTES].clone(memory_format=torch.contiguous_format)
        return bool(scales.view(torch.float32).isfinite().all())
    blocks = blocks.reshape(-1, describe(format).block_bytes)
    if format == "MXFP4":
        return int(blocks[:, 0].max()) <= _LARGEST_MXFP4_EXPONENT
    first, exponent_bits = _FIRST_HALF.get(format, 0), 0x7C  # of a float16's high byte
    high_bytes = range(first + 1, first + 2 * describe(format).halves, 2)
    return all(int((blocks[:, at] & exponent_bits).max()) != exponent_bits for at in high_bytes)
