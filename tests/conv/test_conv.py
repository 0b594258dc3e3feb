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
    ISAS,
    assert_gradients_near,
    assert_near,
    assert_same_bits,
    draw_layout,
)


def conv(*inputs, **options):
    return cpuops.causal_conv1d(*inputs, output_final_state=True, **options)


def inputs_of(batch, channels, tokens, taps=4, dtype=torch.float32, channels_last=False):
    x = torch.randn(batch, channels, tokens).to(dtype)
    weight, bias = torch.randn(channels, taps).to(dtype), torch.randn(channels).to(dtype)
    return x.mT.contiguous().mT if channels_last else x, weight, bias


@pairwise(
    backend=BACKENDS,
    dtype=DTYPES,
    channels_last=[False, True],
    taps=[1, 2, 4, 40],
    tokens=[0, 1, 2, 4, 32, 70],
)
def test_values_and_memory_order(backend, dtype, channels_last, taps, tokens):
    inputs = inputs_of(2, 300, tokens, taps, dtype, channels_last)
    options = {"activation": "silu", "initial_state": torch.randn(2, 300, taps - 1).to(dtype)}
    for arguments, chosen in ((inputs, options), (inputs[:2], {})):
        out, state = conv(*arguments, **chosen)
        expected, expected_state = oracles.causal_conv1d(*arguments, **chosen)
        assert_near(out, expected)
        assert_same_bits(state, expected_state.to(dtype))
        assert (out.mT if channels_last else out).is_contiguous()


@given(data=st.data())
def test_any_shape_and_strides(isa, data):
    channels, tokens, taps = (data.draw(st.integers(1, most)) for most in (70, 40, 5))
    inputs = inputs_of(2, channels, tokens, taps, torch.bfloat16)
    state = torch.randn(2, channels, taps - 1)
    results = conv(*(draw_layout(data, x) for x in inputs), initial_state=draw_layout(data, state))
    assert_same_bits(results, conv(*inputs, initial_state=state))


@pairwise(isa=ISAS, dtype=DTYPES, history=[3, 4, 9], piece=[1, 2, 3])
def test_pieces_after_a_history_equal_one_call(isa, dtype, history, piece):
    x, weight, bias = inputs_of(2, 50, 12, dtype=dtype)
    state = torch.zeros(2, 50, history, dtype=dtype)
    outs = [
        cpuops.causal_conv1d_update(part, state, weight, bias, activation="silu")
        for part in x.split(piece, dim=2)
    ]
    assert_same_bits(torch.cat(outs, 2), conv(x, weight, bias, activation="silu")[0])
    assert_same_bits(state, x[:, :, -history:])


def test_packed_sequences_reset_at_each_boundary(backend):
    inputs, bounds = inputs_of(1, 20, 9), torch.tensor([0, 1, 1, 9])
    for state in (None, torch.randn(3, 20, 3)):
        options = {"initial_state": state, "cu_seqlens": bounds}
        results = conv(*inputs, **options), oracles.causal_conv1d(*inputs, **options)
        for result, expected in zip(*results, strict=True):
            assert_near(result, expected)


def test_update_touches_only_its_slots_of_a_pool(backend):
    (x, weight, bias), bounds = inputs_of(1, 20, 6), torch.tensor([0, 3, 5, 6])
    pool = torch.randn(5, 21, 4)[:, :20]
    expected_pool = pool.double()
    expected, states = oracles.causal_conv1d(x, weight, bias, None, pool[[3, 0, 1]], bounds)
    expected[:, :, 3:5] = 0
    expected_pool[[3, 1]] = states[[0, 2]]
    options = {"state_indices": torch.tensor([3, -1, 1]), "cu_seqlens": bounds}
    assert_near(cpuops.causal_conv1d_update(x, pool, weight, bias, **options), expected)
    assert_same_bits(pool.double(), expected_pool)


@pairwise(
    isa=ISAS,
    dtype=DTYPES,
    channels_last=[False, True],
    activation=[None, "silu"],
    sizes=[(1, 4), (2, 4), (70, 4), (33, 1), (50, 40)],
)
def test_gradients(isa, dtype, channels_last, activation, sizes):
    tokens, taps = sizes

    def with_state(function):
        return lambda x, w, b, state: function(x, w, b, activation=activation, initial_state=state)

    inputs = inputs_of(2, 41, tokens, taps, dtype, channels_last)
    state = torch.randn(2, 41, taps - 1).to(dtype)
    assert_gradients_near(with_state(conv), with_state(oracles.causal_conv1d), *inputs, state)


def test_gradients_of_packed_sequences_without_bias_or_state(isa):
    bounds = torch.tensor([0, 2, 2, 40])
    functions = (cpuops.causal_conv1d, oracles.causal_conv1d)
    wrapped = (lambda *x, f=f: f(*x, cu_seqlens=bounds)[0] for f in functions)
    assert_gradients_near(*wrapped, *inputs_of(1, 300, 40)[:2])


def test_layer_is_a_depthwise_conv(backend):
    layer, x = cpuops.CausalConv1d(6, 3, activation="silu"), torch.randn(2, 6, 9)
    expected = F.silu(F.conv1d(F.pad(x, (2, 0)), layer.weight[:, None], layer.bias, groups=6))
    assert_near(layer(x)[0], expected)


def test_swish_is_silu(backend):
    layer, x = cpuops.CausalConv1d(6, 4, activation="swish"), torch.randn(2, 6, 9)
    expected, _ = cpuops.causal_conv1d(x, layer.weight, layer.bias, activation="silu")
    assert torch.equal(layer(x)[0], expected)


def test_a_reset_draws_what_conv1d_draws():
    ours, theirs = cpuops.CausalConv1d(6, 4), torch.nn.Conv1d(6, 6, 4, groups=6)
    for layer in (ours, theirs):
        torch.manual_seed(1)
        layer.reset_parameters()
    torch.testing.assert_close((ours.weight, ours.bias), (theirs.weight[:, 0], theirs.bias))
