"""Writes ternary weights in each GGUF block type, from the formats' definitions alone.

A matrix is given as `codes` (uint8 [N, K], 0 to 3) and `scales` (float16 [N, K/128]), and is
worth `(code - 1) * scale`. TQ1_0, TQ2_0, Q8_0 and BF16 come from the `gguf` package.
"""

import functools

import gguf
import numpy as np

TYPE_IDS = {
    "F32": 0,
    "F16": 1,
    "Q8_0": 8,
    "BF16": 30,
    "TQ1_0": 34,
    "TQ2_0": 35,
    "Q1_0": 41,
    "Q2_0": 42,
    "Q2_0 (legacy)": 42,
    "PQ2_0": 142,
    "PTQ1_0": 143,
}
FLOAT_TYPES = ("F32", "F16", "BF16", "Q8_0")
TERNARY_TYPES = tuple(name for name in TYPE_IDS if name not in FLOAT_TYPES)


KERNEL_TYPES = (
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4"),
)
FALLBACK_TYPES = ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ1_S", "IQ1_M", "NVFP4")


def random_blocks(generator, rows, columns, type_name):
    """The bytes of a matrix of any type that the `gguf` package decodes, and their values."""
    blocks, values = _moderate_blocks(type_name)
    chosen = generator.randint(len(blocks), size=(rows, columns // values.shape[1]))
    return blocks[chosen].reshape(rows, -1), values[chosen].reshape(rows, columns)


@functools.cache
def _moderate_blocks(type_name):
    """Random bytes, kept where they happen to decode to weights of a usual size."""
    gguf_type = gguf.GGMLQuantizationType[type_name]
    weights, size = gguf.GGML_QUANT_SIZES[gguf_type]
    blocks = np.random.RandomState(0).randint(256, size=((1 << 19) // weights, size), dtype="u1")
    if type_name == "NVFP4":
        blocks[:, :4] %= 16  # Four small scales in a row are too rare.
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks.reshape(1, -1), gguf_type).reshape(-1, weights)
        spread = np.sqrt(np.square(values).mean(axis=1))
    keep = (spread > 0.01) & (spread < 0.1)
    return blocks[keep], values[keep]


def values_of(codes, scales):
    return (codes.astype(np.float32) - 1) * np.repeat(scales.astype(np.float32), 128, axis=-1)


def encode_floats(values, type_name):
    """The bytes, and the values that they hold."""
    gguf_type = gguf.GGMLQuantizationType[type_name]
    stored = gguf.quantize(values.astype(np.float32), gguf_type)
    return stored.view(np.uint8), gguf.dequantize(stored, gguf_type).reshape(values.shape)


def encode_ternary(codes, scales, type_name):
    if type_name in ("TQ1_0", "TQ2_0"):
        data, held = encode_floats(values_of(codes, scales), type_name)
        assert np.array_equal(held, values_of(codes, scales))
        return data
    block_codes = codes.reshape(-1, 128)
    scale_bytes = scales.reshape(-1, 1).view(np.uint8)
    if type_name == "Q1_0":
        assert np.isin(codes, (0, 2)).all()
        parts = [scale_bytes, np.packbits(block_codes == 2, axis=1, bitorder="little")]
    elif type_name == "PTQ1_0":
        runs = ((0, 16, 5), (80, 8, 5), (120, 2, 4))
        parts = [*(_base3(block_codes, *run) for run in runs), scale_bytes]
    elif type_name == "Q2_0":
        parts = [scale_bytes.repeat(2, axis=0), _two_bits(block_codes).reshape(-1, 16)]
    else:
        parts = [scale_bytes, _two_bits(block_codes)]
    return np.concatenate(parts, axis=1).reshape(len(codes), -1)


def _two_bits(codes):
    return sum(codes[:, j::4] << 2 * j for j in range(4))


def _base3(codes, start, width, digits):
    number = sum(
        codes[:, start + n * width : start + (n + 1) * width].astype(np.int64) * 3 ** (4 - n)
        for n in range(digits)
    )
    return ((number * 256 + 242) // 243).astype(np.uint8)
