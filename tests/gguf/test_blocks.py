"""Every tensor type is read without loss."""

import io
from contextlib import nullcontext

import gguf
import numpy as np
import pytest

from torch_cpuops.gguf import reader
from torch_cpuops.gguf.files import open_gguf
from torch_cpuops.gguf.header import read_header
from torch_cpuops.gguf.layout import StoredTensor, locate_tensors
from torch_cpuops.gguf.tensor_types import TYPES

from .encoders import (
    FALLBACK_TYPES,
    FLOAT_TYPES,
    KERNEL_TYPES,
    TERNARY_TYPES,
    TYPE_IDS,
    encode_floats,
    encode_ternary,
    random_blocks,
    values_of,
)
from .writer import Contents, RawTensor

ONE, TWO, ZERO = (list(np.float16(value).tobytes()) for value in (1, 2, 0))


def read_all(path, packed=True):
    with open_gguf(path) as stream:
        tensors = locate_tensors(read_header(stream))
        return {
            name: as_values(*reader.read_tensor(stream, t, packed)) for name, t in tensors.items()
        }


def as_values(data, format):
    data = data.numpy()
    if format is None:
        return data
    if format != "PQ2_0":
        return gguf.dequantize(data, gguf.GGMLQuantizationType[format])
    blocks = data.reshape(len(data), -1, 34)
    codes = np.stack([blocks[..., 2 + j // 4] >> 2 * (j % 4) & 3 for j in range(128)], axis=-1)
    return values_of(codes.reshape(len(data), -1), blocks[..., :2].copy().view(np.float16)[..., 0])


def read_row(path, type_name, width, data):
    tensor = RawTensor((1, width), TYPE_IDS[type_name], np.array(data, np.uint8))
    return read_all(
        Contents({"general.architecture": "x", "general.alignment": 2}, {"w": tensor}).write(path)
    )["w"][0]


def random_tensor(type_name, rows=5, columns=512):
    generator = np.random.default_rng(0)
    choices = {
        "Q1_0": (0, 2),
        "Q2_0": (0, 1, 2, 3),
        "Q2_0 (legacy)": (0, 1, 2, 3),
        "PQ2_0": (0, 1, 2, 3),
    }
    codes = generator.choice(choices.get(type_name, (0, 1, 2)), (rows, columns)).astype(np.uint8)
    scales = generator.normal(size=(rows, columns // 256)).astype(np.float16).repeat(2, axis=1)
    scales[0, :2] = 6e-8  # subnormal
    data = encode_ternary(codes, scales, type_name)
    return RawTensor(codes.shape, TYPE_IDS[type_name], data), values_of(codes, scales)


@pytest.mark.parametrize("type_name", TERNARY_TYPES)
@pytest.mark.parametrize("chunk_weights", [768, 1 << 21])
def test_ternary_types(path, monkeypatch, type_name, chunk_weights):
    monkeypatch.setattr(reader, "_CHUNK_WEIGHTS", chunk_weights)
    tensor, expected = random_tensor(type_name)
    assert np.array_equal(read_all(Contents(tensors={"w": tensor}).write(path))["w"], expected)


@pytest.mark.parametrize("type_name", FLOAT_TYPES)
def test_float_types(path, monkeypatch, type_name):
    monkeypatch.setattr(reader, "_CHUNK_WEIGHTS", 128)
    data, expected = encode_floats(np.random.default_rng(0).normal(size=(3, 96)), type_name)
    tensor = RawTensor((3, 96), TYPE_IDS[type_name], data)
    assert np.array_equal(read_all(Contents(tensors={"w": tensor}).write(path))["w"], expected)


@pytest.mark.parametrize("type_name", KERNEL_TYPES + FALLBACK_TYPES)
def test_quantized_types(path, monkeypatch, type_name):
    monkeypatch.setattr(reader, "_CHUNK_WEIGHTS", 768)
    data, values = random_blocks(np.random.RandomState(0), 5, 512, type_name)
    tensor = RawTensor(values.shape, gguf.GGMLQuantizationType[type_name], data)
    Contents(tensors={"w": tensor}).write(path)
    held = encode_floats(values, "Q8_0")[1] if type_name in FALLBACK_TYPES else values
    assert np.array_equal(read_all(path)["w"], held)
    assert np.array_equal(read_all(path, packed=False)["w"], values)


@pytest.mark.parametrize("type_name", [*KERNEL_TYPES, "IQ3_S"])
def test_a_block_is_refused_exactly_if_it_is_not_finite(type_name):
    gguf_type = gguf.GGMLQuantizationType[type_name]
    good, values = random_blocks(np.random.RandomState(0), 1, 256, type_name)
    stored = StoredTensor("w", values.shape, 0, good.size, type_name, TYPES[gguf_type])
    size, refusals = gguf.GGML_QUANT_SIZES[gguf_type][1], 0
    for at in range(good.size - size, good.size):
        data = good.copy()
        data[0, at] = 0xFF
        with np.errstate(all="ignore"):
            is_finite = np.isfinite(gguf.dequantize(data, gguf_type)).all()
        refusals += not is_finite
        with nullcontext() if is_finite else pytest.raises(ValueError, match=r"'w'.*a NaN"):
            reader.read_tensor(io.BytesIO(data.tobytes()), stored)
    assert refusals


def test_known_two_bit_bytes(path):
    row = read_row(path, "PQ2_0", 128, TWO + [0xE4, 0x00] + [0x55] * 30)
    assert row.tolist() == [-2, 0, 2, 4, -2, -2, -2, -2] + [0] * 120


@pytest.mark.parametrize(
    ("type_name", "width", "size", "byte", "positions"),
    [
        ("PTQ1_0", 128, 26, 3, (3, 19)),
        ("PTQ1_0", 128, 26, 17, (81, 89)),
        ("PTQ1_0", 128, 26, 25, (121, 123)),
        ("TQ1_0", 256, 52, 33, (161, 177)),
    ],
)
def test_known_base3_bytes(path, type_name, width, size, byte, positions):
    data = [128] * size + ONE  # 128 holds five zeros
    data[byte] = 185  # holds +1, -1, 0, 0, 0
    expected = np.zeros(width)
    expected[list(positions)] = 1, -1
    assert np.array_equal(read_row(path, type_name, width, data), expected)


@pytest.mark.parametrize("zero_half", [ZERO + [0xE4] * 16, ONE + [0x55] * 16])
def test_q2_0_half_that_is_all_zero_takes_the_other_scale(path, zero_half):
    half, values = TWO + [0xE4] * 16, [-2, 0, 2, 4] * 16
    row = read_row(path, "Q2_0", 384, zero_half + half + half + zero_half + zero_half * 2)
    assert row.tolist() == [0] * 64 + values * 2 + [0] * 192


def test_q2_0_with_two_scales_is_refused(path):
    with pytest.raises(ValueError, match=r"tensor 'w'.*different scales"):
        read_row(path, "Q2_0", 128, ONE + [0xE4] * 16 + TWO + [0xE4] * 16)


@pytest.mark.parametrize("type_name", ["Q2_0", "Q2_0 (legacy)"])
def test_type_42_is_settled_by_every_tensor(path, type_name):
    """The small tensor takes 96 padded bytes in either layout."""
    small, small_values = random_tensor(type_name, 1, 256)
    large, large_values = random_tensor(type_name, 16, 256)
    found = read_all(Contents(tensors={"small": small, "large": large}).write(path))
    assert np.array_equal(found["small"], small_values)
    assert np.array_equal(found["large"], large_values)
    with pytest.raises(ValueError, match=r"'small'.*fits both"):
        read_all(Contents(tensors={"small": small}).write(path))


def test_type_42_in_two_layouts_is_refused(path):
    tensors = {name: random_tensor(name, 16)[0] for name in ("Q2_0", "Q2_0 (legacy)")}
    tensors["last"] = RawTensor.of_floats([1.0])
    with pytest.raises(ValueError, match="neither Q2_0 layout"):
        read_all(Contents(tensors=tensors).write(path))


def test_upstream_q2_0_cut_to_the_legacy_size_is_not_misread(path):
    tensors = {name: random_tensor("Q2_0", 16)[0] for name in "ab"}
    data = Contents(tensors=tensors).write(path).read_bytes()
    path.write_bytes(data[: -16 * 4 * 2])
    with pytest.raises(ValueError, match="cut off in tensor 'b'"):
        read_all(path)
