from functools import partial

import pytest
import torch
import torch.nn.functional as F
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
    jobs_of,
    threads,
)

# Heads, key heads, tokens, positions, and the sizes of a key and a value.
SHAPES = [
    (1, 1, 1, 1, 1, 1),
    (9, 3, 1, 700, 64, 64),
    (4, 4, 5, 257, 128, 128),
    (8, 1, 1, 256, 256, 256),
    (6, 2, 4, 530, 80, 48),
    (4, 2, 130, 300, 33, 70),
    (100, 1, 2, 17, 16, 16),
]


def inputs_of(shape, batch=2, dtype=torch.float32, cache=None):
    heads, key_heads, tokens, positions, keys, values = shape
    q, gate = (torch.randn(batch, heads, tokens, size).to(dtype) for size in (keys, values))
    k, v = (torch.randn(batch, key_heads, positions, n).to(cache or dtype) for n in (keys, values))
    return q, k, v, gate


@pairwise(backend=BACKENDS, shape=SHAPES, dtype=DTYPES, cache=DTYPES, has_options=[False, True])
def test_matches_the_oracle(backend, shape, dtype, cache, has_options):
    q, k, v, gate = inputs_of(shape, dtype=dtype, cache=cache)
    starts = torch.tensor([k.size(2) // 2, k.size(2) - 1])
    options = {"scale": 0.3, "starts": starts, "gate": gate} if has_options else {}
    with OpsCalled() as called:
        out = cpuops.decode_attention(q, k, v, **options)
    assert called.names == ["decode_attention"] * (backend != "composite")
    assert out.dtype == dtype
    assert_near(out, oracles.decode_attention(q, k, v, **options))


@pairwise(backend=BACKENDS, shape=SHAPES[:5], dtype=DTYPES, has_options=[False, True])
def test_gradients(backend, shape, dtype, has_options):
    q, k, v, gate = inputs_of(shape, dtype=dtype, cache=torch.float32)
    starts = torch.tensor([k.size(2) // 2, k.size(2) - 1])
    options = {"scale": 0.3, "starts": starts} if has_options else {}
    functions = (
        lambda q, k, v, gate=None, f=module.decode_attention: f(q, k, v, gate=gate, **options)
        for module in (cpuops, oracles)
    )
    assert_gradients_near(*functions, q, k, v, *[gate] * has_options)


def test_a_long_prompts_gradients_ignore_its_padding(isa):
    q, k, v, _ = inputs_of((2, 1, 300, 300, 16, 16), batch=1)
    q[:, :, :99] = k[:, :, :99] = v[:, :, :99] = torch.nan

    def stock(*inputs):
        real = (x[:, :, 99:] for x in inputs)
        out = F.scaled_dot_product_attention(*real, is_causal=True, enable_gqa=True)
        return F.pad(out, (0, 0, 99, 0))

    ours = partial(cpuops.decode_attention, starts=torch.tensor([99]))
    assert_gradients_near(ours, stock, q, k, v)


def test_the_oracle_is_pytorchs_causal_attention():
    q, k, v, _ = (t.double() for t in inputs_of((4, 2, 9, 9, 8, 8)))
    stock = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(oracles.decode_attention(q[:, :, 6:], k, v), stock[:, :, 6:])


def test_padding_is_never_read_and_gives_zeros(backend):
    q, k, v, _ = inputs_of((4, 2, 3, 300, 16, 16))
    starts = torch.tensor([298, 300])
    expected = cpuops.DecodeAttention()(q, k, v, starts)
    k[:, :, :298] = v[:, :, :298] = torch.nan
    assert_same_bits(cpuops.DecodeAttention()(q, k, v, starts), expected)
    assert expected[0, :, 1:].all()
    assert not expected[0, :, 0].any()
    assert not expected[1].any()


def test_huge_scores_and_a_nan(backend):
    q, k, v, _ = inputs_of((2, 2, 1, 600, 16, 16))
    k[0, 0, 400] = 1e4 * q[0, 0, 0]
    k[1, 1, 300, 0] = torch.nan
    out = cpuops.decode_attention(q, k, v)
    assert_near(out[0, 0, 0], v[0, 0, 400])
    assert out.isnan().flatten(2).all(2).tolist() == [[False, False], [False, True]]


def test_bits_depend_on_no_threads_batch_padding_or_other_tokens(isa, dtype):
    q, k, v, _ = inputs_of((6, 2, 40, 530, 64, 64), cache=dtype)
    with threads(1):
        whole = cpuops.decode_attention(q, k, v, starts=torch.tensor([0, 7]))
    with threads(4):
        for token in (0, 28, 29, 39):
            seen = slice(7, 491 + token)
            alone = cpuops.decode_attention(q[1:, :, token, None], k[1:, :, seen], v[1:, :, seen])
            assert_same_bits(alone[0, :, 0], whole[1, :, token])


def test_one_token_of_a_long_context_uses_every_thread():
    q, k, v, _ = inputs_of((8, 1, 1, 2048, 64, 64), batch=1)
    with threads(4):
        assert jobs_of(lambda: cpuops.decode_attention(q, k, v)) == [(8, 4, 4)]


@given(data=st.data())
def test_any_strides_give_the_same_bits(data):
    tensors = inputs_of((4, 2, data.draw(st.sampled_from([1, 9])), 270, 32, 16))
    q, k, v, gate = (draw_layout(data, tensor) for tensor in tensors)
    expected = cpuops.decode_attention(*tensors[:3], gate=tensors[3])
    assert_same_bits(cpuops.decode_attention(q, k, v, gate=gate), expected)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        (
            {"q": torch.zeros(2, 3, 1, 8)},
            ValueError,
            "q must have a multiple of k's 2 heads, got 3",
        ),
        ({"q": torch.zeros(2, 4, 6, 8)}, ValueError, "k must hold at least q's 6 tokens, got 5"),
        ({"q": torch.zeros(2, 4, 8)}, ValueError, r"q must have shape \[B, H, T, K\]"),
        ({"v": torch.zeros(2, 2, 4, 8)}, ValueError, r"v must have shape \[B, HK, S, V\]"),
        ({"gate": torch.zeros(2, 4, 1, 7)}, ValueError, r"gate must have shape \[B, H, T, V\]"),
        ({"starts": torch.tensor([0, 6])}, IndexError, "starts must be from 0 to 5, got 6"),
        ({"starts": torch.zeros(2)}, TypeError, "starts must be int32 or int64, got float32"),
        ({"scale": "1"}, TypeError, "scale must be a number, got str"),
    ],
)
@pytest.mark.parametrize("backend", BACKENDS[-2:], indirect=True)
def test_errors(backend, changes, kind, message):
    arguments = dict(zip("qkv", inputs_of((4, 2, 1, 5, 8, 8)), strict=False))
    with pytest.raises(kind, match=message):
        cpuops.decode_attention(**arguments | changes)
