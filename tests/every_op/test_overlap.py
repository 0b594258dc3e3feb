"""A written tensor is refused exactly when it shares an element with another argument."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_cpuops as cpuops
from tests.support import assert_same_bits, delta_net_inputs
from torch_cpuops.delta_rule import delta_net_step


@settings(max_examples=300)
@given(data=st.data())
def test_any_two_views_of_one_pool(data):
    x_strides = data.draw(st.lists(st.integers(0, 13), min_size=3, max_size=3))
    step = data.draw(st.integers(1, 3))
    state_strides = [
        step * n for n in data.draw(st.sampled_from([(6, 2, 1), (17, 1, 4), (1, 2, 9)]))
    ]
    x_start, state_start = (data.draw(st.integers(0, 20)) for _ in range(2))

    def views(pool):
        return (
            pool.as_strided((2, 3, 2), x_strides, x_start),
            pool.as_strided((2, 3, 2), state_strides, state_start),
        )

    (x, state), weight = views(torch.randn(200)), torch.randn(3, 3)
    if torch.isin(*(view.flatten() for view in views(torch.arange(200)))).any():
        with pytest.raises(ValueError, match="must not share memory with x"):
            cpuops.causal_conv1d_update(x, state, weight)
    else:
        expected = cpuops.causal_conv1d_update(x.clone(), apart := state.clone(), weight)
        assert_same_bits((cpuops.causal_conv1d_update(x, state, weight), state), (expected, apart))


@pytest.mark.parametrize("conv_dtype", [torch.float32, torch.bfloat16])
def test_a_steps_two_states_may_interleave(backend, conv_dtype):
    x, qkv, z, conv_state, state, *weights = delta_net_inputs(3)
    states = [conv_state.to(conv_dtype), state]
    pool = torch.cat([s.flatten(1).view(torch.uint8) for s in states], dim=1)
    pieces = pool.split([s[0].nbytes for s in states], dim=1)
    pooled = [piece.view(s.dtype).view(s.shape) for piece, s in zip(pieces, states, strict=True)]
    outs = [delta_net_step(x, qkv, z, *pair, *weights, 1e-6) for pair in (pooled, states)]
    torch.testing.assert_close((outs[0], pooled), (outs[1], states))
