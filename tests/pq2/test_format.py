import hashlib

import pytest
import torch

from tests import oracles
from tests.support import assert_same_bits, relaid, ternary
from torch_cpuops import pq2


def test_known_bytes():
    block = [0x00, 0x38, 0xE4, 0x55, *[0x00] * 30]  # a scale of 0.5
    weight = pq2.dequantize(torch.tensor([block], dtype=torch.uint8))
    assert weight[0].tolist() == [-0.5, 0, 0.5, 1, 0, 0, 0, 0, *[-0.5] * 120]


def test_quantize_writes_the_reference_bytes(dtype):
    codes, scales = torch.randint(3, (5, 384)), (torch.rand(5, 3) + 0.1).bfloat16().float()
    weight = oracles.pq2_weight(codes, scales).to(dtype)
    assert_same_bits(pq2.quantize(relaid(weight)), oracles.pq2_blocks(codes, scales))


def test_a_block_of_zeros_has_a_zero_scale_and_zero_codes():
    assert pq2.quantize(torch.zeros(1, 128))[0].tolist() == [0, 0, *[0x55] * 32]


@pytest.mark.parametrize("scale", [1.0, -1.0, 2.0**-24, 65504.0, -40000.0])
@pytest.mark.parametrize("used", [[0, 1, 2, 3], [1, 3], [0, 3], [3], [2, 3], [0]])
def test_quantize_undoes_dequantize(scale, used):
    codes, scales = (
        torch.tensor(used)[torch.randint(len(used), (2, 256))],
        torch.full((2, 2), scale),
    )
    weight = pq2.dequantize(oracles.pq2_blocks(codes, scales))
    assert_same_bits(weight.double(), oracles.pq2_weight(codes, scales))
    assert_same_bits(pq2.dequantize(pq2.quantize(weight)), weight)


def test_a_scale_may_be_rounded_to_fp16():
    weight = torch.randint(-1, 2, (3, 128)) * 0.1
    assert_same_bits(pq2.dequantize(pq2.quantize(weight)), weight.half().float())


def test_ordinary_weights_are_refused_with_their_error():
    weight = torch.randn(4, 256)
    error = (pq2.dequantize(pq2.quantize(weight, lossy=True)) - weight).norm() / weight.norm()
    with pytest.raises(ValueError, match=rf"not ternary.* by {100 * error:.3g}%"):
        pq2.quantize(weight)


def test_one_stray_weight_is_found_in_a_large_matrix():
    weight = torch.ones(9000, 256)
    weight[8999, 200] = 0.99
    with pytest.raises(ValueError, match="row 8999, columns 128 to 255"):
        pq2.quantize(weight)


def test_lossy_rounds_half_away_from_zero():
    weight = torch.zeros(1, 128)
    weight[0, :5] = torch.tensor([2, 1, -1, 0.99, -0.99])
    assert pq2.dequantize(pq2.quantize(weight, lossy=True))[0, :5].tolist() == [2, 2, -2, 0, 0]


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e6])
def test_values_beyond_fp16_are_refused_even_when_lossy(value):
    with pytest.raises(ValueError, match="must be finite"):
        pq2.quantize(torch.full((1, 128), value), lossy=True)


def test_a_scale_lost_to_underflow_is_refused():
    with pytest.raises(ValueError, match="100%"):
        pq2.quantize(torch.full((1, 128), 1e-9))


@pytest.mark.parametrize("shape", [(0, 128), (3, 0), (1, 128), (17, 384), (130, 256)])
def test_unpack_undoes_pack(shape):
    blocks, weight = ternary(*shape)
    packed = pq2.pack(relaid(blocks))
    assert (packed.out_features, packed.in_features) == shape
    assert_same_bits(pq2.unpack(packed), blocks)
    assert_same_bits(pq2.dequantize(relaid(blocks, [0, 1]), torch.float64), weight)


def test_layout_version_1_never_changes():
    """Exported programs hold these bytes, so any later layout must still read them."""
    blocks = (torch.arange(70 * 68) * 37 % 251).to(torch.uint8).view(70, 68)
    data = bytes(pq2.pack(blocks).data.tolist())
    assert data[:24] == b"PQ2T\1\0\0\0" + (70).to_bytes(8, "little") + (256).to_bytes(8, "little")
    assert hashlib.sha256(data).hexdigest()[:16] == "11840daf9ddd97b7"
