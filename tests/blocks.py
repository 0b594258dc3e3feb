"""Random blocks of every format, and their weights as the `gguf` package decodes them."""

import gguf
import torch

from tests import oracles

# Where each format keeps its fp16 scales, and a size for them that makes weights of about 0.1.
SCALES = {
    "PQ2_0": ([0], 0.1),
    "Q8_0": ([0], 1e-3),
    "Q4_0": ([0], 0.02),
    "Q4_1": ([0, 2], 0.02),
    "Q5_0": ([0], 0.01),
    "Q5_1": ([0, 2], 0.01),
    "Q2_K": ([80, 82], 0.01),
    "Q3_K": ([108], 2e-3),
    "Q4_K": ([0, 2], 4e-4),
    "Q5_K": ([0, 2], 2e-4),
    "Q6_K": ([208], 1e-4),
    "IQ4_NL": ([0], 1e-3),
    "IQ4_XS": ([0], 1e-4),
    "MXFP4": ([], None),
}
FORMATS = list(SCALES)


def block_size(format):
    """Its weights and its bytes."""
    if format == "PQ2_0":
        return 128, 34
    if format == "R8":
        return 1, 1
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]


def with_scales(blocks, format, scales):
    """`blocks` are `[N, count, bytes]`, and `scales` `[N, count]`."""
    for offset in SCALES[format][0]:
        blocks[..., offset : offset + 2] = scales.half()[..., None].view(torch.uint8)
    return blocks.flatten(1)


def random_blocks(format, outputs, inputs, generator=None):
    """Every code and sub-block scale, under scales of both signs."""
    if format == "R8":
        return _random_r8(outputs, inputs, generator)
    weights, size = block_size(format)
    shape = (outputs, inputs // weights)
    blocks = torch.randint(256, (*shape, size), dtype=torch.uint8, generator=generator)
    offsets, largest = SCALES[format]
    for offset in offsets:
        scales = torch.empty(*shape, 1).uniform_(-largest, largest, generator=generator)
        blocks[..., offset : offset + 2] = scales.half().view(torch.uint8)
    if format == "MXFP4":
        blocks[..., 0] = 119 + blocks[..., 0] % 4
    return blocks.flatten(1)


def _random_r8(outputs, inputs, generator):
    """A few columns have factors of their own."""
    codes = torch.randint(-128, 128, (outputs, inputs), generator=generator)
    firsts, seconds = codes[:, : inputs // 2 * 2 : 2], codes[:, 1::2]
    seconds.copy_((firsts + seconds).clamp(-128, 128) - firsts)
    scales = torch.empty(outputs, 1).uniform_(-1e-3, 1e-3, generator=generator)
    kinds = torch.tensor([64] * 28 + [0, 62, 63, 65])
    signs, picks = (torch.randint(n, (inputs,), generator=generator) for n in (2, len(kinds)))
    return r8_blocks(scales, codes, 128 * signs + kinds[picks])


def r8_blocks(scales, codes, column_bytes):
    blocks = torch.zeros(len(codes) + 1, 4 + len(column_bytes), dtype=torch.uint8)
    blocks[:-1, :4], blocks[:-1, 4:] = scales.view(torch.uint8), codes % 256
    blocks[-1, 4:] = column_bytes
    return blocks


def weights_of(blocks, format):
    """In float64."""
    if format == "R8":
        return oracles.r8_rows(blocks) @ oracles.r8_rotation(blocks[-1, 4:])
    if format != "PQ2_0":
        kind = gguf.GGMLQuantizationType[format]
        return torch.from_numpy(gguf.dequantize(blocks.contiguous().numpy(), kind)).double()
    fields = blocks.unflatten(1, (-1, 34))
    codes = torch.stack([fields[..., 2:] >> shift & 3 for shift in (0, 2, 4, 6)], -1).flatten(1)
    return oracles.pq2_weight(
        codes.long(), fields[..., :2].contiguous().view(torch.float16)[..., 0]
    )


def random_matrix(format, outputs, inputs):
    blocks = random_blocks(format, outputs, inputs)
    return blocks, weights_of(blocks, format)
