from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_cpuops as cpuops
from tests import oracles
from tests.pairwise import pairwise
from tests.support import (
    BACKENDS,
    DTYPES,
    OpsCalled,
    assert_gradients_near,
    assert_near,
    assert_same_bits,
    draw_layout,
    threads,
)

# Heads, key heads, tokens, positions, and the sizes of a key and a value.
SHAPES = [
    (1, 1, 1, 1, 1, 1),
    (3, 3, 12, 12, 32, 32),
    (2, 2, 1, 700, 64, 64),
    (4, 2, 140, 37, 33, 70),
    (1, 1, 30, 530, 16, 16),
]
MASKS = ["none", "right", "left", "holes", "window", "by head", "nothing"]


def inputs_of(shape, batch=2, dtype=torch.float32):
    heads, key_heads, tokens, positions, keys, values = shape
    k, v = (torch.randn(batch, key_heads, positions, n).to(dtype) for n in (keys, values))
    return torch.randn(batch, heads, tokens, keys).to(dtype), k, v


def mask_of(kind, shape):
    heads, _, tokens, positions, *_ = shape
    place, lengths = torch.arange(positions), torch.tensor([positions, positions // 3])
    padding = (place < lengths[:, None])[:, None, None]
    centres = torch.linspace(0, positions, tokens)[:, None]
    return {
        "none": None,
        "right": padding.repeat(1, 1, tokens, 1),
        "left": padding.flip(3),
        "holes": torch.rand(2, 1, 1, positions) < 0.5,
        "window": ((place - centres).abs() < 5)[None, None] & padding,
        "by head": torch.rand(1, heads, tokens, positions) < 0.1,
        "nothing": torch.zeros(1, 1, 1, positions, dtype=torch.bool),
    }[kind]


@pairwise(backend=BACKENDS, shape=SHAPES, dtype=DTYPES, kind=MASKS, scale=[None, 0.3])
def test_matches_the_oracle(backend, shape, dtype, kind, scale):
    inputs, mask = inputs_of(shape, dtype=dtype), mask_of(kind, shape)
    with OpsCalled() as called:
        out = cpuops.EncoderAttention(scale)(*inputs, mask)
    assert called.names == ["encoder_attention"] * (backend != "composite")
    assert out.dtype == dtype
    assert out.is_contiguous()
    assert_near(out, oracles.encoder_attention(*inputs, mask, scale))


@pairwise(backend=BACKENDS, shape=SHAPES[1:], dtype=DTYPES, kind=MASKS)
def test_gradients(backend, shape, dtype, kind):
    options = {"mask": mask_of(kind, shape), "scale": 0.3}
    functions = (partial(module.encoder_attention, **options) for module in (cpuops, oracles))
    assert_gradients_near(*functions, *inputs_of(shape, dtype=dtype))


def test_gradients_never_read_the_padding(isa):
    q, k, v = inputs_of((2, 2, 9, 40, 16, 16))
    k[:, :, :3] = v[:, :, :3] = k[:, :, 30:] = v[:, :, 30:] = torch.nan
    assert_gradients_near(
        partial(cpuops.encoder_attention, mask=k[:, :1, None, :, 0].isfinite()),
        lambda q, k, v: oracles.encoder_attention(q, k[:, :, 3:30], v[:, :, 3:30]),
        *(q, k, v),
    )


def test_the_oracle_is_pytorchs_attention():
    shape = (4, 2, 9, 30, 8, 8)
    inputs, mask = inputs_of(shape, dtype=torch.float64), mask_of("window", shape)
    stock = torch.nn.functional.scaled_dot_product_attention(*inputs, mask, enable_gqa=True)
    torch.testing.assert_close(oracles.encoder_attention(*inputs, mask), stock.transpose(1, 2))


def test_no_keys_give_zeros(backend):
    out = cpuops.encoder_attention(*inputs_of((2, 2, 3, 0, 8, 4)), torch.ones(1, 1, 1, 0).bool())
    assert_same_bits(out, torch.zeros(2, 3, 2, 4))


def test_padding_is_skipped_and_bits_depend_on_no_threads_or_batch(isa):
    q, k, v = inputs_of((2, 2, 300, 300, 32, 32))
    real = slice(7, 270)
    mask = torch.ones(2, 1, 300, 300, dtype=torch.bool)
    mask[1, ..., : real.start] = mask[1, ..., real.stop :] = False
    k[1, :, ~mask[1, 0, 0]] = v[1, :, ~mask[1, 0, 0]] = torch.nan
    with threads(1):
        whole = cpuops.encoder_attention(q, k, v, mask)
    for count in (1, 4):
        with threads(count):
            alone = cpuops.encoder_attention(*(x[1:, :, real] for x in (q, k, v)))
        assert_same_bits(alone[0], whole[1, real])


@given(data=st.data())
def test_any_strides_give_the_same_bits(data):
    shape = (4, 2, data.draw(st.sampled_from([1, 9])), 70, 32, 16)
    tensors = *inputs_of(shape), mask_of("by head", shape)
    q, k, v, mask = (draw_layout(data, tensor) for tensor in tensors)
    assert_same_bits(cpuops.encoder_attention(q, k, v, mask), cpuops.encoder_attention(*tensors))


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"mask": torch.zeros(2, 1, 3, 5)}, TypeError, "mask must be bool, got float32"),
        ({"mask": torch.ones(2, 5).bool()}, ValueError, r"mask must have shape \[B or 1, H or 1"),
        ({"mask": torch.ones(2, 2, 3, 5).bool()}, ValueError, r"= \[2, 4, 3, 5\], got"),
        ({"mask": torch.ones(1, 1, 1, 1).bool()}, ValueError, r"= \[1, 1, 1, 5\], got"),
    ],
)
@pytest.mark.parametrize("backend", BACKENDS[-2:], indirect=True)
def test_errors(backend, changes, kind, message):
    arguments = dict(zip("qkv", inputs_of((4, 2, 3, 5, 8, 8)), strict=True))
    with pytest.raises(kind, match=message):
        cpuops.encoder_attention(**arguments | changes)
